"""The random parts of training, by their statistics. Each bound is about four standard deviations."""

import numpy as np
import pytest

import nnet
from nnet.training.step.stepper import Minibatch, StepOptions, Stepper


def chain_of(component, dim):
    return nnet.Network.from_config(
        f"""
        input-node name=input dim={dim}
        component name=tested {component}
        component-node name=tested component=tested input=input
        output-node name=output input=tested objective=quadratic
        """,
        rng=0,
    )


def test_the_share_of_dropped_values_follows_the_schedule():
    dropped = []

    def count_zeros(y, target):
        dropped.append((y == 0).mean())
        return 0.0, np.zeros_like(y)

    ones = np.ones((1, 100, 100))
    network = chain_of("type=DropoutComponent dim=100 dropout-proportion=0.9", 100)
    nnet.train(network, ones, ones, objective=count_zeros, num_epochs=9, dropout_schedule="0,0.6@0.25,0.3")
    assert dropped == pytest.approx([0, 0.3, 0.6, 0.55, 0.5, 0.45, 0.4, 0.35, 0.3], abs=0.02)


def test_the_orthonormal_constraint_acts_on_a_quarter_of_the_steps():
    network = chain_of("type=LinearComponent input-dim=4 output-dim=2 orthonormal-constraint=1 learning-rate=0", 4)
    layer, stepper = network.components["tested"], Stepper(network, rng=0)
    start, minibatch, moved = layer.vectorize(), Minibatch.from_arrays(np.ones((1, 4)), np.ones((1, 2))), []
    for _ in range(800):
        stepper.step(minibatch)
        moved.append((layer.vectorize() != start).any())
        layer.unvectorize(start)
    assert np.mean(moved) == pytest.approx(0.25, abs=0.06)


def test_backstitch_takes_one_step_of_each_interval_at_any_phase():
    network, phases = chain_of("type=AffineComponent input-dim=2 output-dim=2", 2), []
    options = StepOptions(backstitch_training_scale=0.3, backstitch_training_interval=3)
    minibatch = Minibatch.from_arrays(np.ones((1, 2)), np.ones((1, 2)))
    for seed in range(90):
        stepper = Stepper(network, options, seed)
        phases += [step for step in range(3) if "output_backstitch" in stepper.step(minibatch)]
    assert len(phases) == 90 and np.bincount(phases).min() > 12
