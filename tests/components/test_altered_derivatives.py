"""Components whose backprop is not the true derivative, against their formulas."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from nnet import components as c
from nnet.components.standalone import Arrangement
from nnet.indexes import frames

X, DY = np.random.default_rng(0).standard_normal((2, 12, 6))


def dx_of(component, x=X, dy=DY, seed=0, update=True):
    return component.forward(x, rng=seed)[1](dy, to_update=component.copy() if update else None)


def norms(rows):
    return np.linalg.norm(rows, axis=-1, keepdims=True)


def close(got, wanted):
    assert_allclose(got, wanted, rtol=1e-4, atol=1e-5)


def assert_half_are_pushed(component, x, dy, push):
    """Self-repair acts on half of the minibatches, with twice the strength."""
    plain = dx_of(component, x, dy, update=False)
    extras = [dx_of(component, x, dy, seed) - plain for seed in range(60)]
    pushed = [extra for extra in extras if np.abs(extra).max() > 1e-5]
    assert 18 <= len(pushed) <= 42
    for extra in pushed:
        close(extra, 2 * push)


def test_no_op_scales(device):
    close(dx_of(c.NoOpComponent(dim=6, backprop_scale=0.25, device=device)), DY / 4)


def test_clipping_of_elements(device):
    close(dx_of(c.ClipGradientComponent(dim=6, clipping_threshold=0.5, device=device)), DY.clip(-0.5, 0.5))


def test_clipping_of_rows_is_counted(device):
    clipper = c.ClipGradientComponent(dim=6, clipping_threshold=2, norm_based_clipping=True, device=device)
    close(clipper.forward(X)[1](DY, to_update=(counts := clipper.copy())), DY * np.minimum(1, 2 / norms(DY)))
    assert (float(counts.num_clipped), counts.count) == ((norms(DY) > 2).sum(), 12)


def test_clipping_repairs_by_pulling_the_input_in(device):
    settings = {"clipping_threshold": 2, "norm_based_clipping": True, "self_repair_target": 0.5}
    clipper = c.ClipGradientComponent(dim=6, device=device, **settings)
    clipper.forward(X)[1](DY, to_update=(counts := clipper.copy()))
    clipped, excess = DY * np.minimum(1, 2 / norms(DY)), X - X.clip(-0.5, 0.5)
    pulled = clipped - 2 * (norms(DY) > 2).mean() * norms(clipped).sum() / norms(excess).sum() * excess
    assert_half_are_pushed(counts, X, DY, (pulled * norms(clipped).sum() / norms(pulled).sum() - clipped) / 2)


def test_truncation_zeroes_large_rows_at_intervals(device):
    settings = {"scale": 0.5, "clipping_threshold": 1.2, "zeroing_threshold": 0.9, "zeroing_interval": 3}
    x, dy = X.reshape(2, 6, 6), DY.reshape(2, 6, 6)
    boundary = (np.arange(6) - np.arange(2)[:, None])[..., None] % 3 == 0
    wanted = dy / 2 * np.minimum(1, 1.2 / norms(dy / 2)) * ~(boundary & (norms(dy / 2) > 0.9))
    assert not norms(wanted).all()
    close(dx_of(c.BackpropTruncationComponent(dim=6, device=device, **settings), x, dy), wanted)


STUCK = X + np.array([9, -9, 0, 0, 0, 0])


@pytest.mark.parametrize(
    ("name", "direction"),
    [("Sigmoid", -np.tanh(STUCK / 2)), ("Tanh", -np.tanh(STUCK)), ("RectifiedLinear", -np.sign(STUCK))],
)
def test_stuck_units_are_pushed_back(name, direction, device):
    unit = getattr(c, f"{name}Component")(dim=6, self_repair_scale=0.01, device=device)
    unit.forward(STUCK)
    assert_half_are_pushed(unit, STUCK, DY, 0.01 * direction * (np.arange(6) < 2))


def test_a_saturated_lstm_gate_is_pushed_back(device):
    x, dy = np.random.default_rng(1).standard_normal((2, 40, 5)) * 0.3
    x[:, 3] += 9  # the output gate
    cells = [
        c.LstmNonlinearityComponent(cell_dim=1, param_stddev=0, self_repair_scale=scale, learning_rate=0, device=device)
        for scale in (0.01, 0)
    ]
    for cell in cells:
        cell.forward(x)[1](dy[:, :2], to_update=cell)
    extra = dx_of(cells[0], x, dy[:, :2]) - dx_of(cells[1], x, dy[:, :2])
    close(extra, -0.01 * np.tanh(x / 2) * (np.arange(5) == 3))


@pytest.mark.parametrize(("name", "parts"), [("Gru", 4), ("OutputGru", 3)])
def test_a_saturated_gru_cell_is_pushed_back(name, parts, device):
    cell = getattr(c, f"{name}NonlinearityComponent")(cell_dim=1, param_stddev=0, self_repair_scale=0.01, device=device)
    is_h = np.arange(parts) == parts - 2
    x = X[:, :parts] + 9 * is_h
    assert_half_are_pushed(cell, x, DY[:, :2], -0.01 * np.tanh(x) * is_h)


def exact_dx(component, x, dy):
    device = component.device
    rows = Arrangement.of(component, frames(0, len(x)), frames(0, len(dy)))
    call = c.Call(True, np.random.default_rng(0), component.layout(rows.inputs, rows.outputs), exact=True)
    x, y, dx = device.matrix(x), device.zeros(*np.shape(dy)), device.zeros(*np.shape(x))
    component.propagate(x, y, call)
    component.backprop(x, y, device.matrix(dy), dx, None, call)
    return dx.numpy()


def test_equal_maxima_share_the_exact_derivative(device):
    box = {
        f"{key}_{axis}_{end}": 1
        for axis in "xyz"
        for key, end in [("input", "dim"), ("pool", "size"), ("pool", "step")]
    }
    pool = c.MaxpoolingComponent(device=device, **box | {"input_x_dim": 3, "pool_x_size": 3})
    close(dx_of(pool, [[2, 2, 0]], [[1]]), [[1, 1, 0]])
    close(exact_dx(pool, [[2, 2, 0]], [[1]]), [[0.5, 0.5, 0]])


def test_a_variance_under_its_floor_has_no_exact_derivative(device):
    window = {"left_context": 0, "right_context": 1, "output_stddevs": True, "variance_floor": 0.25}
    pool = c.StatisticsPoolingComponent(input_dim=5, device=device, **window)
    close(exact_dx(pool, [[1, 0, 0, 0.01, 4]], [[0, 0, 1, 1]]), [[0, 0, 0, 0, 0.25]])


def test_a_scale_that_is_held_away_from_zero_is_what_the_exact_derivative_uses(device):
    layer = c.ScaleAndOffsetComponent(dim=1, device=device)
    layer.scales.set([0.0])
    close(exact_dx(layer, [[1]], [[1e4]]), [[1]])
