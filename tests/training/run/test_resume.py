import shutil
import subprocess
import sys

import numpy as np
import pytest
from conftest import ROOT
from support import toy_training as toy

import nnet
from nnet.training.options import TrainOptions
from nnet.training.run import checkpoint
from nnet.training.run.identity import RECOMPUTED, changes_since


def stop(name, where, when, *args):
    command = [sys.executable, "-c", toy.SIGNALLED, name, where, str(when), *map(str, args)]
    return subprocess.run(command, capture_output=True, text=True, timeout=120)


@pytest.fixture
def job(tmp_path):
    return toy.write(tmp_path), f"--out={tmp_path}/out"


def results(tmp_path):
    return [(tmp_path / "out" / name).read_bytes() for name in ("final.raw", "metrics.csv")]


@pytest.mark.parametrize(
    "flags",
    [
        [],
        ["--momentum=0", "--backstitch-training-scale=0.3", "--backstitch-training-interval=2"],
        ["--optimizer=sgd"],
        [
            "--optimizer=adam",
            "--momentum=0",
            "--weight-decay=0.1",
            "--keep-best",
            "--average-last=1",
            "--valid-feats=ark:feats.ark",
        ],
    ],
    ids=["kaldi", "backstitch", "sgd", "adam"],
)
def test_a_run_that_is_killed_again_and_again_ends_with_the_same_bytes(flags, job, cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    job = *job, *flags, "--checkpoint-interval=0"
    cli("train", *job)
    unbroken = results(tmp_path)
    for where, when in [("step", 4), ("replace", 3), ("step", 9), ("step", 12), ("replace", 6)]:
        assert stop("SIGKILL", where, when, *job).returncode == -9
    assert "resuming at step" in cli("train", *job).err
    assert results(tmp_path) == unbroken


@pytest.mark.parametrize(("name", "status"), [("SIGINT", 130), ("SIGTERM", 143)])
def test_an_interrupt_saves_a_checkpoint(name, status, job, cli, tmp_path):
    cli("train", *job)
    unbroken = results(tmp_path)
    stopped = stop(name, "step", 5, *job)
    assert stopped.returncode == status and "saved a checkpoint at step 5" in stopped.stderr
    assert "Traceback" not in stopped.stderr
    assert "resuming at step 5" in cli("train", *job).err
    assert results(tmp_path) == unbroken


def test_an_unfinished_run_is_kept_from_other_settings_and_damage_is_named(job, cli, tmp_path):
    stop("SIGINT", "step", 5, *job)
    path = tmp_path / "out/checkpoint.msgpack"
    saved = path.read_bytes()
    assert "differs in: momentum; --restart" in cli("train", *job, "--momentum=0.1", status=1).err
    assert path.read_bytes() == saved
    for data, complaint in [
        (b"", "empty"),
        (saved[:2000], "truncated"),
        (saved[:-1] + b"x", "damaged"),
        (saved[:16] + b"\x03" + saved[17:], "newer nnet"),
        ((tmp_path / "feats.ark").read_bytes(), "not an nnet checkpoint"),
    ]:
        path.write_bytes(data)
        assert complaint in cli("train", *job, status=1).err
    assert "resuming" not in cli("train", *job, "--restart").err


def test_format_1_resumes_to_the_metrics_of_an_unbroken_run_but_not_with_newer_options(cli, tmp_path):
    folder = shutil.copytree(ROOT / "tests/data/released/1", tmp_path / "old")
    job = "train", folder / "toy.conf", f"--out={folder}"
    assert "differs in: keep-batchnorm-stats" in cli(*job, "--keep-batchnorm-stats", status=1).err
    assert "differs in: objective" in cli(*job, "--objective=quadratic", status=1).err
    tables = []
    for resumes in (True, False):
        assert ("resuming" in cli(*job).err) == resumes
        tables.append(np.genfromtxt(folder / "metrics.csv", delimiter=","))
    np.testing.assert_allclose(*tables, rtol=1e-4)


def stopped_after_an_epoch(network, *data, **options):
    with pytest.raises(ZeroDivisionError):
        nnet.train(network.copy(), *data, callback=lambda _: 1 / 0, checkpoint_interval=0, **options)


@pytest.mark.parametrize("changed", ["features", "targets", "i-vectors", "validation features"])
def test_a_run_does_not_resume_after_one_number_in_the_middle_of_its_data_has_changed(changed, tmp_path):
    config = "input name=ivector dim=1\ninput name=input dim=3\n"
    network = nnet.Network.from_config(
        config + "output-layer name=output input=Append(0,ReplaceIndex(ivector,t,0)) dim=2"
    )
    (feats, labels), valid = toy.data(5), toy.data(5)[0]
    ivectors = {key: np.zeros(1) for key in feats}
    options = {"ivectors": ivectors, "valid_feats": valid, "keep_best": True, "out": tmp_path}
    stopped_after_an_epoch(network, feats, labels, **options)
    array = {"features": feats, "targets": labels, "i-vectors": ivectors}.get(changed, valid)["utt002"]
    before, array.flat[0] = array.flat[0], 1 - array.flat[0]
    with pytest.raises(nnet.ConfigError, match=f"differs in: {changed}"):
        nnet.train(network.copy(), feats, labels, **options)
    array.flat[0] = before
    assert len(nnet.train(network, feats, labels, **options)) == 4


def test_nor_after_a_label_far_into_an_archive_of_egs_has_changed(tmp_path, monkeypatch):
    monkeypatch.setattr("nnet.training.data.egs_source._DIGESTED", 10)
    network, egs = nnet.Network.from_config(toy.NETWORK), tmp_path / "egs.ark"
    toy.write_egs(egs, 5)
    stopped_after_an_epoch(network, egs=egs, out=tmp_path)
    data = egs.read_bytes()
    weight = data.index(np.float32(1).tobytes(), len(data) // 2)
    egs.write_bytes(data[:weight] + np.float32(0.5).tobytes() + data[weight + 4 :])
    with pytest.raises(nnet.ConfigError, match="differs in: egs"):
        nnet.train(network, egs=egs, out=tmp_path)


def test_an_earlier_releases_run_goes_on_replacing_the_statistics_but_todays_must_say_so(tmp_path):
    network, data = nnet.Network.from_config(toy.NETWORK, rng=0), toy.data(6)
    nnet.train(network, *data)
    wanted = nnet.train(network.copy(), *data, keep_batchnorm_stats=False)
    stopped_after_an_epoch(network, *data, keep_batchnorm_stats=False, out=tmp_path)
    with pytest.raises(nnet.ConfigError, match="differs in: keep-batchnorm-stats"):
        nnet.train(network.copy(), *data, out=tmp_path)
    state = checkpoint.load(tmp_path / "checkpoint.msgpack")
    del state["contents"]
    checkpoint.save(tmp_path / "checkpoint.msgpack", state, 1, [checkpoint.pack(state.pop("stepper"))])
    assert nnet.train(network, *data, out=tmp_path) == wanted


def test_a_failure_to_write_the_results_loses_no_training(tmp_path, caplog):
    caplog.set_level("INFO", "nnet")
    network, options = nnet.Network.from_config(toy.NETWORK, rng=0), {"out": tmp_path, "files": {"notes": "mine"}}
    block = lambda metrics: (tmp_path / "notes").mkdir(exist_ok=True)  # noqa: E731
    with pytest.raises(nnet.FormatError, match="notes: cannot write"):
        nnet.train(network.copy(), *toy.data(6), checkpoint_interval=0, callback=block, **options)
    (tmp_path / "notes").rmdir()
    nnet.train(network, *toy.data(6), **options)
    assert "in epoch 4" in caplog.text and (tmp_path / "notes").read_text() == "mine"


def test_only_an_earlier_releases_digest_of_recomputed_features_is_taken_on_trust():
    then = TrainOptions(keep_batchnorm_stats=False).shaping_result() | {"data": "a", "network": "n"}
    now = then | {"data": "b", RECOMPUTED: True}
    assert changes_since(then, now) == "" and changes_since(then, now | {"network": "m"}) == "network"
    assert changes_since(then | {RECOMPUTED: True}, now) == changes_since(then, then | {"data": "b"}) == "data"
