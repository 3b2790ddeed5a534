import numpy as np
import pytest
from numpy.testing import assert_allclose

import nnet
from nnet.optim.adam import AdamOptimizer
from nnet.optim.optimizer import Slot


def adamw(value, gradient_of, steps, rate, beta1=0.9, beta2=0.999, epsilon=1e-8, decay=0.0):
    """The paper's formula, in float64."""
    m = v = 0
    for t in range(1, steps + 1):
        g = gradient_of(t - 1, value)
        m = beta1 * m + (1 - beta1) * g
        v = beta2 * v + (1 - beta2) * g**2
        value = value - rate * (m / (1 - beta1**t) / (np.sqrt(v / (1 - beta2**t)) + epsilon) + decay * value)
    return value


@pytest.mark.parametrize("settings", [(0.9, 0.999, 1e-8, 0.0), (0.5, 0.8, 0.1, 0.3)])
def test_it_follows_the_formula_across_a_checkpoint(device, settings):
    start, *gradients = np.random.default_rng(0).standard_normal((9, 3, 5))
    gradients[0][0] = 0
    adam, value, one = AdamOptimizer(*settings), device.matrix(start), device.matrix([1.0])
    for step, gradient in enumerate(gradients):
        slot = Slot("w", value, device.matrix(-gradient), lambda: 0.05)
        if step == 4:
            state, adam = adam.state(), AdamOptimizer(*settings)
            adam.restore(state, [slot])
        adam.move(slot, None, one, one)
    assert_allclose(value.numpy(), adamw(start, lambda step, _: gradients[step], 8, 0.05, *settings), atol=2e-6)


def test_a_run_is_adamw_on_the_plain_gradient():
    config = """
    input-node name=input dim=3
    component name=map type=LinearComponent input-dim=3 output-dim=2 max-change=0.001
    component-node name=map component=map input=input
    output-node name=output input=map objective=quadratic
    """
    network, rng = nnet.Network.from_config(config, rng=0), np.random.default_rng(0)
    x, y = rng.standard_normal((20, 3)), rng.standard_normal((20, 2))
    start = network.weights()["map"]["linear_params"]
    options = {"learning_rate": 0.02, "weight_decay": 0.5, "adam_beta1": 0.7, "adam_beta2": 0.9, "adam_epsilon": 0.5}
    nnet.train(network, [x], [y], optimizer="adam", num_epochs=10, **options)
    wanted = adamw(start, lambda _, w: (x @ w.T - y).T @ x, 10, 0.02, 0.7, 0.9, 0.5, 0.5)
    assert_allclose(network.weights()["map"]["linear_params"], wanted, atol=1e-5)
