"""What people give the trainer, and what they must get."""

import re
from collections import Counter

import numpy as np
import pytest
from support import toy_training as toy
from support.toy_training import write_egs

import nnet


def network(config=toy.NETWORK):
    return nnet.Network.from_config(config, rng=0)


def test_labels_without_a_log_softmax_are_refused_but_one_pass_goes_on_as_kaldi_does(caplog, cli, tmp_path):
    nnet.train(network(), *toy.data(), num_epochs=1)
    bare = network(toy.NETWORK.rstrip() + " include-log-softmax=false")
    nnet.train(bare, *toy.data(), num_epochs=1, objective="quadratic")
    assert "log-softmax" not in caplog.text
    with pytest.raises(nnet.ConfigError, match="'output' does not end in a log-softmax"):
        nnet.train(bare, *toy.data(), num_epochs=2)
    bare.write(tmp_path / "bare.raw")
    write_egs(tmp_path / "egs.ark", 3)
    log = cli("train", tmp_path / "bare.raw", f"ark:{tmp_path}/egs.ark", tmp_path / "new.raw").err
    assert log.count("does not end in a log-softmax") == 1


def test_numpys_scalars_do_what_pythons_do(tmp_path):
    options = {"num_epochs": 3, "frame_subsampling_factor": 3, "srand": -5, "momentum": 0.5, "learning_rate": 2**-7}
    options |= {"frames_per_chunk": 17, "zero_component_stats": False, "max_deriv_time": 9, "checkpoint_interval": 0}
    wanted = nnet.train(network(), *toy.data(), callback=lambda metrics: metrics.epoch == 2, **options)
    options = {name: np.array(value)[()] for name, value in options.items()} | {"momentum": np.float32(0.5)}
    got = nnet.train(network(), *toy.data(), callback=lambda each: np.int64(each.epoch) == 2, out=tmp_path, **options)
    assert got == wanted and len(got) == 2
    with pytest.raises(nnet.ConfigError, match=r"--num-epochs=2\.5: expected an integer"):
        nnet.train(network(), *toy.data(), num_epochs=2.5)


@pytest.mark.parametrize(("factor", "given"), [(3, 1), (3, 2), (4, 1)])
def test_subsampled_targets_name_the_flag(factor, given):
    feats, labels = toy.data()
    labels = {key: value[::factor] for key, value in labels.items()}
    with pytest.raises(nnet.ConfigError, match=f"--frame-subsampling-factor={factor}$"):
        nnet.train(network(), feats, labels, frame_subsampling_factor=given)


def test_speakers_names_are_labels_and_their_numbers_are_saved(cli, tmp_path):
    conf, feats = toy.write(tmp_path), toy.data()[0]
    speakers = {key: ["zoë", "al"][number % 2] for number, key in enumerate(feats)}
    toy.write_table(tmp_path / "feats.ark", {key: x + 4 * (speakers[key] == "zoë") for key, x in feats.items()})
    (tmp_path / "utt2spk").write_text("".join(f"{key} {name}\n" for key, name in speakers.items()))
    job = "train", conf, f"--targets=ark:{tmp_path}/utt2spk", f"--out={tmp_path}"
    cli(*job)
    assert (tmp_path / "labels.txt").read_text() == "al 0\nzoë 1\n"
    model = nnet.read(tmp_path / "final.raw")
    assert [model.compute(np.full((1, 3), level)).argmax() for level in (0, 4)] == [0, 1]
    with pytest.raises(nnet.ConfigError, match="no training utterance has the label 'zoe'"):
        nnet.train(network(), feats, speakers, valid_feats=feats, valid_targets=dict.fromkeys(feats, "zoe"))
    with pytest.raises(nnet.ConfigError, match="24 names, but 'output' has dimension 2"):
        nnet.train(network(), feats, {key: key for key in feats})


def test_the_numbers_of_labels_replace_an_earlier_runs_but_not_the_users_targets(cli, tmp_path):
    text, path = "".join(f"{key} al\n" for key in toy.data()[0]), tmp_path / "labels.txt"
    path.write_text(text)
    job = "train", toy.write(tmp_path), f"--out={tmp_path}"
    cli(*job)
    assert "would replace this file" in cli(*job, f"--targets={path}", status=1).err
    assert path.read_text() == text
    path.rename(tmp_path / "utt2spk")
    path.write_text("bo 0\ncy 1\n")
    cli(*job, f"--targets={tmp_path}/utt2spk")
    assert path.read_text() == "al 0\n"


def test_targets_that_read_two_ways_are_asked_about(tmp_path):
    (tmp_path / "both").write_text("0 [ 0 1 ] \n1 [ 1 1 ] \n")
    data = np.eye(3)[:2], f"ark:{tmp_path}/both"
    with pytest.raises(nnet.FormatError, match="--targets-type"):
        nnet.train(network(), *data)
    weights = [nnet.train(network(), *data, targets_type=kind)[0].frames for kind in ("dense", "posterior")]
    assert weights == [3, 2]


def test_help_is_grouped_and_says_each_thing_once(cli):
    text = cli("train", "--help").out
    flags = Counter(re.findall(r"^  (--[\w.-]+)", text, re.M))
    assert max(flags.values()) == 1 and flags.keys() >= {"--egs", "--feats", "--binary", "--momentum", "--version"}
    assert len(text.splitlines()) < 160
    assert set(re.findall(r"^(\w.*):$", text, re.M)) >= {"the network", "the run", "the step", "one pass"}


def test_the_curve_shows_accuracy(tmp_path, monkeypatch):
    from matplotlib.figure import Figure

    figures = []
    monkeypatch.setattr(Figure, "savefig", lambda figure, *args, **options: figures.append(figure))
    history = nnet.train(network(), *toy.data(), valid_feats=toy.data()[0], plot=True, out=tmp_path, **toy.QUICK)
    panel = figures[0].axes[-1]
    assert "accuracy" in panel.get_ylabel()
    assert list(panel.lines[0].get_ydata()) == [each.valid_accuracy for each in history]


def test_a_run_that_diverges_takes_no_further_step():
    """The host learns of a step's objective only during the next step, which must then move nothing."""
    network = nnet.Network.from_config(
        "input name=input dim=1\noutput-layer name=output dim=1 include-log-softmax=false"
    )
    values = iter([-1.0, -1e6, -1.0])

    def objective(y, target):
        return next(values), np.ones_like(y)

    rows = np.zeros((3, 1, 1))
    with pytest.raises(nnet.TrainingError, match="step 1: the objective has diverged"):
        nnet.train(network, rows, rows, objective=objective, optimizer="sgd", learning_rate=1, minibatch_size=1)
    assert network.compute([[0]]).item() == 2  # each step adds 1 to the bias
