"""The runners that a network keeps, for its inner nodes and precisions."""

import weakref

import numpy as np

import nnet
from nnet.runtime import runner

CONFIG = "input name=input dim=3\naffine-layer name=inner dim=4\noutput-layer name=output dim=2"
ZEROS = "component name=inner type=AffineComponent input-dim=3 output-dim=4 param-stddev=0 bias-stddev=0"
X = np.random.default_rng(0).standard_normal((6, 3))


def test_an_inner_node_is_planned_once(monkeypatch):
    plans, plan = [], runner.Plan
    monkeypatch.setattr(runner, "Plan", lambda *arguments: plans.append(arguments) or plan(*arguments))
    network = nnet.Network.from_config(CONFIG, rng=0)
    for _ in range(3):
        network.forward(X, node="inner")
    assert len(plans) == 1


def test_an_inner_node_follows_new_weights_and_new_layers():
    network = nnet.Network.from_config(CONFIG, rng=0)
    for _ in range(5):  # often enough to be recorded
        before = network.compute(X, node="inner")
    network.scale(2)
    np.testing.assert_allclose(network.compute(X, node="inner"), 2 * before, rtol=1e-6)
    network.add_config(ZEROS)
    assert not network.compute(X, node="inner").any()


def test_an_edit_of_a_network_leaves_its_copy_in_another_precision_alone():
    network = nnet.Network.from_config(CONFIG, "reference", rng=0)
    rounded = network.with_precision("bf16")
    before = rounded.compute(X, node="inner")
    network.add_config(ZEROS)
    assert not network.compute(X, node="inner", precision="bf16").any()
    np.testing.assert_array_equal(rounded.compute(X, node="inner"), before)


def test_a_network_that_has_run_is_freed_without_the_cycle_collector():
    network = nnet.Network.from_config(CONFIG, rng=0)
    network.compute(X, node="inner")
    references = weakref.ref(network), weakref.ref(network.runner("inner"))
    del network
    assert [reference() for reference in references] == [None, None]
