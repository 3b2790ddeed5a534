"""What a run does to a model that has been trained before, and what it must leave alone."""

import logging

import numpy as np
import pytest
from conftest import ROOT
from numpy.testing import assert_allclose
from support import toy_training as toy
from support.toy_training import write_egs

import nnet
from nnet.components import BatchNormComponent

BRANCHED = """
input name=input dim=3
batchnorm-component name=first
relu-batchnorm-layer name=low input=Append(-1,0,1) dim=8
linear-component name=narrow dim=6 orthonormal-constraint=-1
relu-batchnorm-layer name=high dim=8
output-layer name=output dim=2
relu-batchnorm-dropout-layer name=side input=narrow dim=7 l2-regularize=0.1
linear-component name=side-narrow dim=3 orthonormal-constraint=1
output-layer name=side-output dim=2 l2-regularize=0.1
"""
NORMS = {"first", "low.batchnorm", "high.batchnorm"}


@pytest.fixture(scope="module")
def trained():
    network = nnet.Network.from_config(BRANCHED, rng=0)
    nnet.train(network, *toy.data(), outputs=["output", "side-output"], **toy.QUICK)
    return network


def other_data():
    feats, labels = toy.data(seed=2)
    return {key: 2 * x + 1 for key, x in feats.items()}, labels


def unchanged(before, after):
    return {name for name, each in before.components.items() if each.to_bytes() == after.components[name].to_bytes()}


def side_branch(network):
    return {name for name in network.components if name.startswith("side")}


@pytest.mark.parametrize("options", [{}, {"average_last": 3, "momentum": 0.5}, {"optimizer": "sgd", "weight_decay": 1}])
def test_a_branch_that_is_not_computed_stays_byte_for_byte(trained, options):
    model = trained.copy()
    nnet.train(model, *other_data(), dropout_schedule="0.1,0.3", **toy.QUICK | {"learning_rate": 0.002} | options)
    assert unchanged(trained, model) == side_branch(model) | NORMS


def test_so_it_does_in_one_pass_over_egs(trained, cli, tmp_path):
    trained.write(tmp_path / "old.raw")
    write_egs(tmp_path / "egs.ark", 30)
    cli("train", tmp_path / "old.raw", f"ark:{tmp_path}/egs.ark", tmp_path / "new.raw")
    assert unchanged(trained, nnet.read(tmp_path / "new.raw")) == side_branch(trained)


def test_at_a_rate_of_zero_the_outputs_stay_exactly(trained, caplog):
    caplog.set_level(logging.INFO, "nnet")
    model, (feats, labels) = trained.copy(), other_data()
    nnet.train(model, feats, labels, average_last=3, **toy.QUICK | {"learning_rate": 0})
    assert (model.compute(feats["utt000"]) == trained.compute(feats["utt000"])).all()
    assert unchanged(trained, model) == set(model.components)  # with their rates, or a later run would be frozen
    assert "keeping the statistics of all 3 trained components" in caplog.text


def test_a_rate_of_zero_that_an_earlier_run_left_is_mentioned(trained, caplog):
    caplog.set_level(logging.INFO, "nnet")
    model = trained.copy()
    for factor in (0, 1):
        assert "their own learning rate" not in caplog.text
        model.edit(f"set-learning-rate-factor name=low* learning-rate-factor={factor}")
        nnet.train(model, *toy.data(), **toy.QUICK)
    assert "1 of 4 components, such as 'low.affine', are frozen by their own learning rate of 0" in caplog.text


@pytest.mark.parametrize(
    ("flags", "kept", "told"),
    [([], set(), "replacing the statistics of 3"), (["--keep-batchnorm-stats"], NORMS, "of all 3 trained components")],
)
def test_one_pass_can_keep_the_statistics_and_says_what_it_did(trained, flags, kept, told, cli, tmp_path):
    trained.write(tmp_path / "old.raw")
    write_egs(tmp_path / "egs.ark", 5)
    assert told in cli("train", *flags, tmp_path / "old.raw", f"ark:{tmp_path}/egs.ark", tmp_path / "new.raw").err
    assert unchanged(trained, nnet.read(tmp_path / "new.raw")) == side_branch(trained) | kept


COMPOSITE = """
input-node name=input dim=3
component name=all type=CompositeComponent num-components=3 component1='type=BatchNormComponent dim=3' \
component2='type=AffineComponent input-dim=3 output-dim=2' component3='type=LogSoftmaxComponent dim=2'
component-node name=all component=all input=input
output-node name=output input=all
"""


@pytest.mark.parametrize(
    ("options", "is_kept"),
    [({"keep_batchnorm_stats": False}, False), ({"learning_rate": 0}, True), ({"average_last": 3}, True)],
)
def test_a_batch_norm_inside_a_composite_keeps_its_statistics_as_others_do(options, is_kept):
    network = nnet.Network.from_config(COMPOSITE, rng=0)
    nnet.train(network, *toy.data(), **toy.QUICK)
    norm = network.components["all"].children[0]
    before, (feats, labels) = norm.to_bytes(), other_data()
    history = nnet.train(network, feats, labels, valid_feats=feats, **toy.QUICK | options)
    assert (norm.to_bytes() == before) == is_kept
    if "learning_rate" in options:
        assert history[0].objective == pytest.approx(history[0].valid_objective, rel=1e-5)


@pytest.mark.parametrize(
    ("frozen", "kept"), [("low*", {"first", "low.batchnorm"}), ("high*", {"high.batchnorm"}), ("narrow", set())]
)
def test_frozen_layers_keep_their_statistics(trained, frozen, kept, caplog):
    caplog.set_level(logging.INFO, "nnet")
    model = trained.copy()
    model.edit(f"set-learning-rate-factor name={frozen} learning-rate-factor=0")
    nnet.train(model, *other_data(), keep_batchnorm_stats=False, **toy.QUICK)
    assert unchanged(trained, model) & NORMS == kept
    assert f"replacing the statistics of {3 - len(kept)} components" in caplog.text
    is_still = (model.components["narrow"].vectorize() == trained.components["narrow"].vectorize()).all()
    assert is_still == (frozen == "narrow")


def test_all_can_be_kept_through_a_resumed_run_and_training_then_sees_what_inference_does(trained, tmp_path):
    trained, (feats, labels) = trained.copy(), other_data()
    trained.components["narrow"].orthonormal_constraint = 0.0  # it would move the weights at any rate
    options = toy.QUICK | {"keep_batchnorm_stats": True, "valid_feats": feats, "learning_rate": 1e-7, "out": tmp_path}
    with pytest.raises(ZeroDivisionError):
        nnet.train(model := trained.copy(), feats, labels, callback=lambda _: 1 / 0, checkpoint_interval=0, **options)
    assert unchanged(trained, model) >= NORMS
    history = nnet.train(trained.copy(), feats, labels, **options)
    assert unchanged(trained, nnet.read(tmp_path / "final.raw")) >= NORMS
    assert history[0].objective == pytest.approx(history[0].valid_objective, rel=1e-3)


def test_a_new_batch_norm_gets_statistics_even_so():
    network = nnet.Network.from_config(toy.NETWORK, rng=0)
    nnet.train(network, *toy.data(), keep_batchnorm_stats=True, **toy.QUICK)
    assert network.components["hidden.batchnorm"].count > 0 and toy.accuracy(network) > 0.9


def test_a_subclass_of_batch_norm_trains_as_its_parent():
    class MyNorm(BatchNormComponent, registered=False):
        pass

    parent = nnet.Network.from_config(toy.NETWORK, rng=0)
    child = parent.copy()
    child.rebuild(child.nodes.values(), {**child.components, "hidden.batchnorm": MyNorm(dim=12)})
    histories = [nnet.train(each, *toy.data(), valid_feats=toy.data()[0], **toy.QUICK) for each in (parent, child)]
    assert histories[0] == histories[1]
    np.testing.assert_equal(child.weights(), parent.weights())


def test_the_priors_of_a_hybrid_model_follow_its_training(trained, cli, tmp_path):
    trained.write(tmp_path / "final.raw")
    with open(tmp_path / "old.mdl", "wb") as file:
        file.write((ROOT / "tests/data/formats/plain.trans").read_bytes() + (tmp_path / "final.raw").read_bytes()[2:])
        file.write(b"<LeftContext> \4\1\0\0\0<RightContext> \4\1\0\0\0<Priors> FV \4\2\0\0\0")
        file.write(np.float32([0.5, 0.5]).tobytes())
    feats = toy.data()[0]
    labels = {key: (x[:, 1] > 1).astype(int) for key, x in feats.items()}
    nnet.train(nnet.read(tmp_path / "old.mdl"), feats, labels, out=tmp_path, **toy.QUICK)
    model = nnet.read(tmp_path / "final.mdl")
    posteriors = np.exp(np.vstack([model.compute(x) for x in feats.values()]))
    assert_allclose(model.priors, posteriors.mean(axis=0), rtol=1e-4)
    assert model.priors[1] < 0.3
    write_egs(tmp_path / "egs.ark", 3)
    log = cli("train", tmp_path / "old.mdl", f"ark:{tmp_path}/egs.ark", tmp_path / "new.mdl").err
    assert "one pass keeps the old priors" in log


def test_the_best_epoch_is_kept_and_patience_ends_the_run():
    """Validation has other labels, so it improves only until the training labels are learnt too well."""
    feats, labels = toy.data()
    noisy = {key: value ^ (np.arange(len(value)) % 4 == 0) for key, value in labels.items()}
    network, seen = nnet.Network.from_config(toy.NETWORK, rng=0), []
    options = toy.QUICK | {
        "num_epochs": 30,
        "keep_best": True,
        "patience": 2,
        "valid_feats": feats,
        "learning_rate": 0.002,
    }
    history = nnet.train(
        network, feats, labels, valid_targets=noisy, callback=lambda _: seen.append(network.weights()), **options
    )
    best = max(history, key=lambda metrics: metrics.valid_objective).epoch
    assert 1 < best == len(history) - 2 < 28
    for name in network.updatable():
        np.testing.assert_equal(network.weights()[name], seen[best - 1][name])


def test_the_starting_model_wins_if_training_only_harms(trained, caplog):
    model, (feats, labels) = trained.copy(), toy.data()
    wrong = {key: 1 - value for key, value in labels.items()}
    nnet.train(model, feats, wrong, valid_feats=feats, valid_targets=labels, keep_best=True, **toy.QUICK)
    np.testing.assert_equal(model.weights(), trained.weights())
    assert "no epoch did better" in caplog.text
    with pytest.raises(nnet.ConfigError, match="need a validation set"):
        nnet.train(model, feats, labels, keep_best=True)


def test_a_run_in_which_nothing_could_learn_is_refused(trained):
    model = trained.copy()
    model.set_learning_rate(0.0)
    with pytest.raises(nnet.ConfigError, match="nothing would be trained: 4 of 4 components"):
        nnet.train(model, *toy.data(), **toy.QUICK)
