"""Runs of many epochs on archives of egs."""

import gc
import gzip
import tracemalloc
from contextlib import ExitStack

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import toy_training as toy
from support.kaldi_training_runs import STORED
from support.toy_training import write_egs

import nnet
from nnet.training.data.egs import OrdinaryEgs
from nnet.training.data.egs_source import EgsSource
from nnet.training.options import TrainOptions


def numbers_in(minibatch):
    return np.rint(1000 * minibatch.inputs["input"].values[: minibatch.sequences, -1]).astype(int).tolist()


def network():
    return nnet.Network.from_config(toy.NETWORK, rng=0)


@pytest.fixture(scope="module")
def egs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("egs [1]")
    for archive in range(3):
        write_egs(folder / f"egs.{archive}.ark", 40, 40 * archive)
    write_egs(folder / "valid.ark", 30, 500)
    return folder


@given(st.integers(1, 50), st.integers(0, 200))
def test_each_example_comes_once_in_an_epoch_with_others_of_its_shape(egs, size, buffer):
    options = TrainOptions(minibatch_size=size, shuffle_buffer_size=buffer)
    source = EgsSource(egs / "egs.*.ark", OrdinaryEgs(network()), options, ExitStack())
    groups = [numbers_in(source.minibatch(batch)) for batch in source.epoch(1)]
    assert sorted(number for group in groups for number in group) == list(range(120))
    assert all(len({number % 3 == 0 for number in group}) == 1 for group in groups)
    assert sum(len(group) != size for group in groups) <= 2 and len(groups) == len(source.epoch(2))


def test_shuffling_is_new_in_each_epoch_and_stays_within_the_buffer(egs):
    options = TrainOptions(minibatch_size=1, shuffle_buffer_size=10)
    source = EgsSource(egs / "egs.0.ark", OrdinaryEgs(network()), options, ExitStack())
    first, second = (np.concatenate([batch.examples for batch in source.epoch(epoch)]) for epoch in range(2))
    assert 3 < np.abs(first - np.arange(40)).max() <= 10 and (first != second).mean() > 0.5


def test_the_format_shifts_each_archive_by_epoch_but_not_validation(egs):
    class Shifting(OrdinaryEgs):
        def frame_shift(self, example, epoch, archive_number):
            return 10 * epoch + archive_number

        def merge(self, examples, frame_shift):
            seen.add((numbers_in(minibatch := super().merge(examples, 0))[0] // 40, frame_shift))
            return minibatch

    for shifts, wanted in [(True, {(0, 20), (1, 21), (2, 22)}), (False, {(0, 0), (1, 0), (2, 0)})]:
        seen, options = set(), TrainOptions(minibatch_size=2)
        source = EgsSource(egs / "egs.*.ark", Shifting(network()), options, ExitStack(), shifts=shifts)
        list(map(source.minibatch, source.epoch(2)))
        assert seen == wanted


def test_a_conf_learns_from_egs_and_a_call_resumes_to_the_same_bytes(egs, cli, tmp_path):
    options = {"num_epochs": 5, "minibatch_size": 8, "learning_rate": 0.02, "momentum": 0.5}
    flags = "".join(f"--{key.replace('_', '-')}={value}\n" for key, value in options.items())
    (egs / "egs.conf").write_text(f"--egs='egs.*.ark'\n--valid-egs=ark:valid.ark\n{flags}{toy.NETWORK}")
    cli("train", egs / "egs.conf", f"--out={tmp_path}/conf")
    assert toy.accuracy(nnet.read(tmp_path / "conf/final.raw")) > 0.8

    options |= {"egs": f"ark:{egs}/egs.*.ark", "valid_egs": egs / "valid.ark", "out": tmp_path}
    with pytest.raises(ZeroDivisionError):
        nnet.train(network(), callback=lambda metrics: 1 / (metrics.epoch - 3), checkpoint_interval=0, **options)
    with pytest.raises(nnet.ConfigError, match="differs in: data"):
        nnet.train(network(), **options | {"egs": egs / "egs.0.ark"})
    seen = []
    nnet.train(network(), callback=seen.append, **options)
    assert [metrics.epoch for metrics in seen] == [3, 4, 5] and seen[-1].valid_accuracy > 0.9
    for name in ("final.raw", "metrics.csv"):
        assert (tmp_path / name).read_bytes() == (tmp_path / "conf" / name).read_bytes()


def test_pipes_and_compressed_files_train_as_the_archive_does(egs, tmp_path):
    archive = egs / "egs.0.ark"
    (tmp_path / "egs.gz").write_bytes(gzip.compress(archive.read_bytes()))
    tables = archive, f"ark:cat '{archive}' |", f"ark:gunzip -c {tmp_path}/egs.gz |"
    first, *others = (nnet.train(network(), egs=table, num_epochs=2, minibatch_size=8) for table in tables)
    assert others == [first, first]


def test_merged_egs_count_as_their_sequences_and_train_all_their_outputs():
    history = nnet.train(nnet.read(STORED / "start.raw"), egs=STORED / "merged.egs", minibatch_size=12, num_epochs=1)
    assert history[0].steps == 4 and set(history[0].terms) == {"side-output"}


def test_memory_is_the_same_for_ten_times_the_egs(tmp_path):
    def peak(count):
        write_egs(tmp_path / "egs.ark", count, dim=1000)
        model = nnet.Network.from_config("input name=input dim=1000\noutput-layer name=output dim=2", rng=0)
        gc.collect()
        tracemalloc.start()
        nnet.train(model, egs=tmp_path / "egs.ark", num_epochs=1, minibatch_size=8, optimizer="sgd")
        size = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return size

    peak(96)  # kernels are compiled
    few, many = peak(96), peak(960)
    assert many - few < 0.05 * (tmp_path / "egs.ark").stat().st_size


def test_bad_egs_are_named(egs, tmp_path):
    def refused(complaint, model=None, **options):
        with pytest.raises(nnet.NnetError, match=complaint):
            nnet.train(model or network(), **{"egs": egs / "egs.0.ark"} | options)

    data = (egs / "egs.0.ark").read_bytes()
    (tmp_path / "cut.ark").write_bytes(data[:-30])
    (tmp_path / "nan.ark").write_bytes(data.replace(np.float32(0.017).tobytes(), np.float32("nan").tobytes()))
    refused(r"cut.ark: key 'eg39'.*truncated", egs=tmp_path / "cut.ark")
    refused(r"nan.ark: key 'eg17'.*NaN", egs=tmp_path / "nan.ark")
    refused(r"cegs.\*.ark: no file matches", egs=egs / "cegs.*.ark")
    refused("egs.0.ark: key 'eg0'.*dimension 2 in the data, but 7", nnet.Network.from_config(toy.NETWORK[:-2] + "7"))
    refused("egs.0.ark: key 'eg", nnet.Network.from_config(toy.NETWORK.replace("-1,0,1", "-3,0,1")))
    refused("take no tables", feats=[np.ones((3, 3))])
    refused("frames-per-chunk is for tables", frames_per_chunk=10)
    refused("xent-regularize is for chain training", xent_regularize=0.1)
