"""The mean of several trainings, and the scale of the outputs."""

import numpy as np
import pytest
from support.finetuning import MODEL, NEW_VOICE, contents, minibatches_made
from support.toy_language import write_corpus

import nnet
from nnet.finetuning.averaging import calibrate

OPTIONS = {"num_epochs": 2, "score": False, "checkpoint_interval": 0, "minibatch_frames": 100, "interpolation": 1}


@pytest.fixture
def tune(tmp_path):
    write_corpus(tmp_path / "data", 30, seed=1, pitch=NEW_VOICE)
    return lambda out, **options: nnet.finetune(MODEL, tmp_path / "data", tmp_path / out, **OPTIONS | options)


def test_the_result_is_the_mean_of_repeats_that_differ(tune, tmp_path):
    assert tune("out", repeats=2).best_epoch
    files = "out.run/final.mdl", "out.run/repeat-2/final.mdl", "out/am/final.mdl"
    first, second, result = (nnet.read(tmp_path / name).weights()["front.affine"]["linear_params"] for name in files)
    assert abs(first - second).max() > 1e-3
    assert result == pytest.approx((first + second) / 2, abs=1e-6)


def test_a_run_that_stops_in_a_later_repeat_resumes_exactly(tune, tmp_path):
    with minibatches_made() as whole:
        assert tune("whole", repeats=3).best_epoch
    for stop in (len(whole) // 3, len(whole) // 2):  # between two repeats, and within one
        with minibatches_made(stop), pytest.raises(KeyboardInterrupt):
            tune(f"out{stop}", repeats=3)
        with pytest.raises(nnet.ConfigError, match="differs in: repeats"):
            tune(f"out{stop}", repeats=2)
        with minibatches_made() as rest:
            tune(f"out{stop}", repeats=3)
        assert len(rest) == len(whole) - stop
        assert contents(tmp_path / f"out{stop}") == contents(tmp_path / "whole")


def test_no_repeat_of_an_earlier_run_is_used_by_another(tune, tmp_path):
    tune("out", repeats=2)
    tune("out", repeats=2, srand=1)
    tune("fresh", repeats=2, srand=1)
    assert contents(tmp_path / "out") == contents(tmp_path / "fresh")


def test_a_training_that_gains_nothing_leaves_the_weights_alone(tune, tmp_path):
    assert tune("out", learning_rate=0).best_epoch == 0
    assert not (tmp_path / "out.run/repeat-2").exists()
    np.testing.assert_equal(*(nnet.read(each / "am/final.mdl").weights() for each in (MODEL, tmp_path / "out")))


def test_calibration_scales_the_outputs_by_the_best_factor():
    network, feats = nnet.read(MODEL / "am/final.mdl"), np.random.default_rng(0).standard_normal((9, 10))
    before = network.compute(feats)
    assert calibrate(network, lambda: -abs(network.compute(feats) - 0.78 * before).sum()) == 0.8
    assert network.compute(feats) == pytest.approx(0.8 * before, abs=1e-5)

    network.add_config("output-node name=output input=Sum(output.affine, Offset(output.affine, 1))")
    assert calibrate(network, lambda: pytest.fail("no one layer makes this output")) == 1
