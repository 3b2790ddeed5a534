import csv
import re

import numpy as np
import pytest
from conftest import ROOT
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from support import toy_training as toy
from support.toy_training import QUICK

import nnet


def network(config=toy.NETWORK, device="cpu"):
    return nnet.Network.from_config(config, device, rng=0)


def test_xor_is_learnt(device, cli, tmp_path):
    printed = cli("train", ROOT / "conf/xor.conf", f"--out={tmp_path}", f"--device={device.name}", "--srand=3").out
    assert_allclose([float(line.split()[-1]) for line in printed.splitlines()], [0, 1, 1, 0], atol=0.1)


def test_kaldi_gets_our_xor_answers(kaldi, cli, tmp_path):
    printed = cli("train", ROOT / "conf/xor.conf", f"--out={tmp_path}").out
    kaldi(
        "nnet3-compute", "--use-gpu=no", tmp_path / "final.raw", f"ark:{ROOT}/egs/xor/feats.txt", f"ark:{tmp_path}/out"
    )
    answers = [value.item() for _, value in nnet.read_table(f"ark:{tmp_path}/out")]
    assert_allclose([float(line.split()[-1]) for line in printed.splitlines()], answers, atol=1e-4)


def test_a_conf_gives_a_model_metrics_and_a_picture(device, cli, tmp_path):
    feats, labels = toy.data(seed=1)
    valid = toy.write_table(tmp_path / "valid.ark", feats), toy.write_table(tmp_path / "valid.ali", labels, "ints")
    flags = f"--valid-feats={valid[0]}", f"--valid-targets={valid[1]}", "--plot", f"--device={device.name}"
    cli("train", toy.write(tmp_path), f"--out={tmp_path}/out", *flags)
    assert {path.name for path in (tmp_path / "out").iterdir()} == {"final.raw", "metrics.csv", "learning-curve.png"}
    rows = list(csv.DictReader((tmp_path / "out/metrics.csv").read_text().splitlines()))
    assert [float(row["frames"]) for row in rows] == [sum(map(len, toy.data()[1].values()))] * 3
    assert float(rows[-1]["learning_rate"]) == 0.002 and float(rows[-1]["valid_accuracy"]) > 0.9
    assert toy.accuracy(nnet.read(tmp_path / "out/final.raw")) > 0.9


@given(st.lists(st.integers(1, 70), min_size=1, max_size=9), st.integers(1, 30), st.integers(1, 3), st.booleans())
def test_every_frame_is_used_once_with_its_own_context(lengths, chunk, step, subsampled):
    feats = [np.array([(number, t, 0) for t in range(length)], float) for number, length in enumerate(lengths)]
    labels = [np.arange(length)[:: step if subsampled else 1] % 2 for length in lengths]
    batcher = toy.source(
        network(), feats, labels, frames_per_chunk=chunk, minibatch_size=3, frame_subsampling_factor=step
    )
    seen = []
    for minibatch in map(batcher.minibatch, batcher.epoch(1)):
        x, targets = (
            minibatch.inputs["input"].values.reshape(-1, minibatch.sequences, 3),
            minibatch.supervision["output"].target,
        )
        for row, label in zip(targets.row_numbers, targets.columns):
            window = x[row // minibatch.sequences * step :, row % minibatch.sequences][:3].astype(int)
            number, t = window[1, :2]
            assert window[:, 1].tolist() == np.clip([t - 1, t, t + 1], 0, lengths[number] - 1).tolist()
            assert label == t % 2
            seen.append((number, t))
    assert sorted(seen) == [(number, t) for number, length in enumerate(lengths) for t in range(0, length, step)]


def test_labels_posteriors_and_dense_rows_train_alike(tmp_path):
    feats, labels = toy.data()
    (tmp_path / "post").write_text("".join(f"{k} {' '.join(f'[ {n} 1 ]' for n in v)}\n" for k, v in labels.items()))
    results = []
    for targets in (labels, f"ark:{tmp_path}/post", {key: np.eye(2)[value] for key, value in labels.items()}):
        results.append([epoch.objective for epoch in nnet.train(network(), feats, targets, **QUICK)])
    assert_allclose(results[1:], [results[0]] * 2, rtol=1e-3)


POOLED = """
input name=input dim=3
relu-layer name=frames input=Append(-1,0,1) dim=8
stats-layer name=stats config=mean+stddev(0:1:1:100)
output-layer name=output dim=2
"""


@pytest.mark.parametrize("config", [POOLED, toy.NETWORK], ids=["pooled", "framewise"])
def test_one_label_for_each_utterance(config):
    feats = [x + 2 * (number % 2) for number, x in enumerate(toy.data(40)[0].values())]
    nnet.train(model := network(config), feats, np.arange(40) % 2, **QUICK | {"frames_per_chunk": 0})
    scores = [model.embed(x, min_chunk_size=3) if config is POOLED else model.compute(x).sum(axis=0) for x in feats]
    assert (np.argmax(scores, axis=1) == np.arange(40) % 2).mean() > 0.9


@pytest.mark.parametrize("way", ["utterance", "speaker", "online"])
def test_ivectors_reach_the_network(way, cli, tmp_path):
    feats = toy.data()[0]
    sides = {key: number % 2 for number, key in enumerate(feats)}
    (tmp_path / "utt2spk").write_text("".join(f"{key} s{side}\n" for key, side in sides.items()))
    values, kind, flags = {
        "utterance": ({key: [side - 0.5] for key, side in sides.items()}, "vector", []),
        "speaker": ({"s0": [-0.5], "s1": [0.5]}, "vector", [f"--utt2spk=ark:{tmp_path}/utt2spk"]),
        "online": (
            {k: np.full((4, 1), side - 0.5) for k, side in sides.items()},
            "matrix",
            ["--online-ivector-period=10"],
        ),
    }[way]
    flags.append(f"--{'online-' * (way == 'online')}ivectors={toy.write_table(tmp_path / 'iv', values, kind)}")
    conf = toy.write(tmp_path)
    toy.write_table(tmp_path / "labels.ark", {key: [sides[key]] * len(x) for key, x in feats.items()}, "ints")
    network_lines = "input name=ivector dim=1\ninput name=input dim=3\n"
    network_lines += "output-layer name=output dim=2 input=Append(input, ReplaceIndex(ivector, t, 0))"
    conf.write_text(toy.CONF.replace(toy.NETWORK, network_lines))
    cli("train", conf, f"--out={tmp_path}", *flags)
    model = nnet.read(tmp_path / "final.raw")
    assert [model.compute(np.zeros((1, 3)), [side - 0.5]).argmax() for side in (0, 1)] == [0, 1]


def test_the_last_models_are_averaged_and_a_callback_can_stop():
    model, seen = network(), []
    nnet.train(model, *toy.data(), average_last=2, callback=lambda _: seen.append(model.weights()), **QUICK)
    last_two = [weights["hidden.affine"]["linear_params"] for weights in seen[-2:]]
    assert_allclose(model.weights()["hidden.affine"]["linear_params"], np.mean(last_two, axis=0), atol=1e-6)
    assert len(nnet.train(model, *toy.data(), callback=lambda metrics: metrics.epoch == 2, **QUICK)) == 2


def test_batch_norm_ends_with_the_statistics_of_the_final_model():
    feats = np.random.default_rng(0).standard_normal((16, 16, 3))
    model = network(toy.NETWORK)
    nnet.train(model, feats, (feats[..., 0] > 0).astype(int), **QUICK)
    rows = np.vstack([model.compute(x, node="hidden.relu") for x in feats])
    assert_allclose(model.weights()["hidden.batchnorm"]["stats_mean"][0], rows.mean(axis=0), atol=1e-5)


def test_the_orthonormal_constraint_acts_in_training():
    nnet.train(model := network(), *toy.data(), **QUICK | {"num_epochs": 10, "learning_rate": 0.001})
    before, after = (np.linalg.cond(each.weights()["narrow"]["linear_params"]) for each in (network(), model))
    assert before > 2 and after < 1.1


@pytest.mark.parametrize("scale", [0, 0.01])
def test_self_repair_revives_a_dead_unit(scale):
    model = network(
        f"input name=input dim=3\nrelu-layer name=h dim=2 self-repair-scale={scale}\noutput-layer name=output dim=2"
    )
    model.set_weights({"h.affine": {"linear_params": np.zeros((2, 3)), "bias_params": [[-1, -1]]}})
    nnet.train(model, *toy.data(), **QUICK)
    assert (model.weights()["h.affine"]["bias_params"] > -0.9).all() == (scale > 0)


def test_fine_tuning_keeps_an_acoustic_model_whole_and_frozen_layers_still(cli, tmp_path):
    conf = toy.write(tmp_path)
    cli("train", conf, f"--out={tmp_path}")
    transitions = (ROOT / "tests/data/formats/plain.trans").read_bytes()
    with open(tmp_path / "old.mdl", "wb") as file:
        file.write(transitions + (tmp_path / "final.raw").read_bytes()[2:])
        file.write(b"<LeftContext> \4\1\0\0\0<RightContext> \4\1\0\0\0<Priors> FV \4\0\0\0\0")
    conf.write_text(toy.CONF.replace(toy.NETWORK, "output-layer name=output input=narrow dim=5"))
    edits = "--edits=set-learning-rate-factor name=hidden* learning-rate-factor=0"
    cli("train", conf, f"--model={tmp_path}/old.mdl", edits, f"--out={tmp_path}/new")
    old, new = nnet.read(tmp_path / "old.mdl"), nnet.read(tmp_path / "new/final.mdl")
    assert (tmp_path / "new/final.mdl").read_bytes().startswith(transitions)
    assert new.dim("output") == 5 and toy.accuracy(new) > 0.9
    moved = {
        key: (each.vectorize() != old.components[key].vectorize()).any()
        for key, each in list(new.updatable().items())[:2]
    }
    assert moved == {"hidden.affine": False, "narrow": True}


def test_keys_without_partners_are_counted(caplog):
    feats, labels = toy.data()
    del feats["utt001"], labels["utt002"], labels["utt003"]
    nnet.train(network(), feats, labels, num_epochs=1)
    assert "1 keys that have no features: utt001" in caplog.text
    assert "2 keys that have no targets: utt002, utt003" in caplog.text


@pytest.mark.parametrize(
    ("table", "change", "complaint"),
    [
        (1, lambda labels: np.pad(labels, (0, 1)), r"'utt005' has \d+ targets, but \d+ frames"),
        (1, lambda labels: labels + 2, "'utt005'.*label . is out of the network's range"),
        (0, lambda x: x * np.nan, "'utt005'.*NaN"),
        (0, lambda x: x[:, :2], "'utt005'.*2.*3"),
    ],
)
def test_bad_data_is_refused_by_its_key(table, change, complaint):
    tables = toy.data()
    tables[table]["utt005"] = change(tables[table]["utt005"])
    with pytest.raises(nnet.ConfigError, match=complaint):
        nnet.train(network(), *tables)


def test_divergence_names_its_step_and_component_and_keeps_the_checkpoint(tmp_path):
    config = "input name=input dim=3\noutput-layer name=output dim=3 objective-type=quadratic include-log-softmax=false"
    feats, options = toy.data()[0], QUICK | {"optimizer": "sgd", "learning_rate": 0.2, "checkpoint_interval": 0}
    with pytest.raises(nnet.TrainingError, match=r"step \d+: .*'output.affine'"):
        nnet.train(network(config), feats, feats, out=tmp_path, **options)
    assert (tmp_path / "checkpoint.msgpack").exists() and not (tmp_path / "final.raw").exists()


def test_an_unwritable_folder_is_found_before_training(cli, tmp_path):
    log = cli("train", conf := toy.write(tmp_path), f"--out={conf}/out", status=1).err
    assert re.fullmatch(r"ERROR \(nnet-train\) .*toy.conf/out.*\n", log)
