"""Running a network up to one of its inner nodes."""

import numpy as np

import nnet
from nnet.runtime.execution import runnable

CONFIG = "input name=input dim=3\naffine-layer name=inner dim=4\noutput-layer name=output dim=2"
ZEROS = "component name=inner type=AffineComponent input-dim=3 output-dim=4 param-stddev=0 bias-stddev=0"
X = np.random.default_rng(0).standard_normal((6, 3))


def test_an_inner_node_is_planned_once(monkeypatch):
    plans, plan = [], runnable.Plan
    monkeypatch.setattr(runnable, "Plan", lambda *arguments: plans.append(arguments) or plan(*arguments))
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
