"""Moving numbers from one network to another, and rewrites that must leave a user's subclass alone."""

import numpy as np
from numpy.testing import assert_allclose, assert_array_equal
from support import toy_training as toy

import nnet
from nnet.components import Component, FixedScaleComponent
from nnet.devices import kernel, tanh
from nnet.graph.edits.collapse import collapsed

X = np.random.default_rng(0).standard_normal((5, 3))


def test_the_weights_of_a_trained_network_make_a_fresh_one_compute_the_same():
    trained, fresh = (nnet.Network.from_config(toy.NETWORK, rng=seed) for seed in (0, 1))
    nnet.train(trained, *toy.data(), **toy.QUICK)
    fresh.set_weights(trained.weights())
    assert_array_equal(fresh.compute(X), trained.compute(X))


def test_a_fresh_network_takes_its_own_weights_unchanged():
    network = nnet.Network.from_config(toy.NETWORK, rng=0)
    before = network.compute(X)
    network.set_weights(network.weights())
    assert_array_equal(network.compute(X), before)


def test_networks_with_the_same_names_are_added_by_name():
    config = "input name=input dim=3\naffine-layer name=a dim=3\naffine-layer name=b dim=3\noutput name=output"
    network = nnet.Network.from_config(config, rng=0)
    reordered, before = network.copy(), network.compute(X)
    reordered.rebuild(reordered.nodes.values(), dict(reversed(list(reordered.components.items()))))
    network.add(1, reordered)
    network.scale(0.5)
    assert_allclose(network.compute(X), before, atol=1e-6)


def test_a_scale_with_another_function_is_not_merged_into_the_affine_before_it():
    class Squashed(FixedScaleComponent, registered=False):
        @kernel
        def function(x, scales):
            return tanh(x * scales)

    config = """
        input-node name=input dim=3
        component name=a type=AffineComponent input-dim=3 output-dim=3
        component-node name=a component=a input=input
        component-node name=s component=s input=a
        output-node name=output input=s
    """
    network = nnet.Network.from_config(config, rng=0, components={"s": Squashed(dim=3, scale=2.0)})
    assert_array_equal(collapsed(network).compute(X), network.compute(X))


def test_a_batch_norm_in_test_mode_keeps_its_statistics_inside_a_composite():
    composite = Component.from_config(
        "type=CompositeComponent num-components=1 component1='type=BatchNormComponent dim=3'"
    )
    (norm,) = composite.children
    norm.forward(X)
    norm.test_mode = True
    composite.zero_stats()
    assert norm.count == len(X)
