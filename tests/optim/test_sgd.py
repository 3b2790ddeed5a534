import numpy as np
import pytest

from nnet.errors import ConfigError
from nnet.optim import DropoutSchedule, Sgd, exponential_decay
from nnet.optim.optimizer import Slot
from nnet.optim.sgd import SgdOptimizer

# From a value of 1, with gradients 2 then 4 and a learning rate of 0.1.
WORKED = [
    ({}, [0.8, 0.4]),
    ({"momentum": 0.5}, [0.8, 0.3]),  # h = 0.2, then 0.1 + 0.4
    ({"momentum": lambda step: 0.25 * step}, [0.8, 0.35]),  # h = 0.2, then 0.05 + 0.4
    ({"momentum": 0.5, "nesterov": True}, [0.7, 0.05]),  # steps of 0.1 + 0.2, then 0.25 + 0.4
    ({"momentum": np.float32(0.5), "nesterov": np.False_, "weight_decay": np.int64(0)}, [0.8, 0.3]),
    ({"weight_decay": 1.0}, [0.7, 0.23]),  # g = 3, then 4.7
]


@pytest.mark.parametrize(("settings", "values"), WORKED)
def test_worked_values(device, settings, values):
    sgd, matrix, array = Sgd(**settings), device.matrix(np.ones((2, 3))), np.ones(5)
    for step, (gradient, wanted) in enumerate(zip([2.0, 4.0], values)):
        sgd.apply(step, 0.1, "matrix", device.matrix(np.full((2, 3), gradient)), matrix)
        sgd.apply(step, 0.1, "array", np.full(5, gradient), array)
        np.testing.assert_allclose(matrix.numpy(), wanted, atol=1e-6)
        np.testing.assert_allclose(array, wanted, atol=1e-12)


@pytest.mark.parametrize(("settings", "values"), [WORKED[number] for number in (0, 1, 3, 5)])
def test_the_steps_optimizer_gives_them_too_across_a_checkpoint(device, settings, values):
    settings = {"momentum": 0.0, "weight_decay": 0.0, "nesterov": False} | settings
    value, one, state = device.matrix([1.0]), device.matrix([1.0]), {}
    for gradient, wanted in zip([2.0, 4.0], values):
        sgd, slot = SgdOptimizer(**settings), Slot("w", value, device.matrix([-gradient]), lambda: 0.1)
        sgd.restore(state, [slot])
        sgd.move(slot, None, one, one)
        state = sgd.state()
        assert value.item() == pytest.approx(wanted, abs=1e-6)


def test_mistakes_are_named():
    with pytest.raises(ConfigError, match=r"'w' has shape \(3,\), but its gradient"):
        Sgd().apply(0, 0.1, "w", np.ones(1), np.ones(3))
    with pytest.raises(ConfigError, match="array of floats"):
        Sgd().apply(0, 0.1, "w", np.ones(1), [1.0])
    with pytest.raises(ConfigError, match="momentum"):
        Sgd(momentum=1.0)


def test_exponential_decay():
    assert [exponential_decay(1e-2, 1e-4, p) for p in (0, 0.5, 1, 2)] == pytest.approx([1e-2, 1e-3, 1e-4, 1e-4])


def test_dropout_schedule():
    schedule = DropoutSchedule("0,0@0.20,0.5@0.50,0 lstm*=0.1,0.3,0.2")
    assert [schedule.proportion("tdnn1", p) for p in (0, 0.2, 0.35, 0.5, 0.75, 1)] == pytest.approx(
        [0, 0, 0.25, 0.5, 0.25, 0]
    )
    assert [schedule.proportion("lstm1", p) for p in (0, 0.25, 0.5, 1)] == pytest.approx([0.1, 0.2, 0.3, 0.2])
    assert DropoutSchedule("a=0,1").proportion("b", 0.5) is None
    assert DropoutSchedule("0,0@0.5,0.4@0.5,0.4").proportion("jump", 0.5) == 0.4


@pytest.mark.parametrize("text", ["0.5", "0,x,0", "0,2", "0,0.1@0.6,0.1@0.4,0", "0,0.1@,0", "0,nan"])
def test_bad_dropout_schedules(text):
    with pytest.raises(ConfigError, match="dropout schedule"):
        DropoutSchedule(text)
