"""Each device's commands against plain numpy."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.devices.matrices import REFERENCE, draw, strided

import nnet.devices as d
from nnet.errors import DeviceError

sizes = st.sampled_from([1, 2, 5, 16, 17, 48, 65, 130, 211])


@given(sizes, sizes, sizes, st.booleans(), st.booleans(), st.sampled_from(["none", "c", "row"]))
def test_matmul(device, rows, cols, depth, transpose_a, transpose_b, plus):
    a, b, c, bias = draw(rows, (rows, depth), (depth, cols), (rows, cols), (1, cols))
    left = strided(device, a.T).T if transpose_a else strided(device, a)
    right = strided(device, b.T).T if transpose_b else strided(device, b)
    out = strided(device, c if plus == "c" else c * np.nan)
    d.matmul(out, left, right, 0.5, {"none": None, "c": out, "row": device.matrix(bias)}[plus], beta=2.0)
    want = 0.5 * a @ b + 2 * {"none": 0, "c": c, "row": bias}[plus]
    np.testing.assert_allclose(out.numpy(), want, atol=1e-4)


@pytest.mark.parametrize("rows", [3, 200])
def test_repeated_products_slide_or_sum(device, rows):
    x, w, bias, dy = draw(0, (rows, 22), (3, 6), (1, 3), (rows, 15))
    windows = [x[:, 4 * k : 4 * k + 6] for k in range(5)]
    on_x, on_dy, y, dw = strided(device, x), strided(device, dy), device.empty(rows, 15), device.empty(3, 6)
    d.matmul(y[:, :3], on_x[:, :6], device.matrix(w).T, plus=device.matrix(bias), repeat=d.Repeat(5, a=4, c=3))
    np.testing.assert_allclose(y.numpy(), np.hstack([window @ w.T + bias for window in windows]), atol=1e-5)
    d.matmul(dw, on_dy[:, :3].T, on_x[:, :6], repeat=d.Repeat(5, a=3, b=4))
    want = sum(dy[:, 3 * k : 3 * k + 3].T @ window for k, window in enumerate(windows))
    np.testing.assert_allclose(dw.numpy(), want, atol=2e-4)
    dx = on_x[:, :6]  # the windows overlap
    d.matmul(dx, on_dy[:, :3], device.matrix(w), plus=dx, repeat=d.Repeat(5, a=3, c=4))
    for k, window in enumerate(windows):
        window += dy[:, 3 * k : 3 * k + 3] @ w
    np.testing.assert_allclose(on_x.numpy(), x, atol=1e-5)


def test_a_product_sees_changed_weights(device):
    x, w, y = device.matrix(np.ones((60, 4))), device.matrix(np.ones((4, 4))), device.empty(60, 4)
    changes = [lambda: None, lambda: w.set(np.eye(4)), lambda: d.assign(w, w, 3.0), lambda: d.matmul(w, x.T, x)]
    for change, want in zip(changes, [4, 1, 3, 240]):
        change()
        d.matmul(y, x, w)
        assert (y.numpy() == want).all()


@d.kernel
def everything(x, across, down, scale):
    shifted = x - d.row_max(x)
    p = d.exp(shifted) / d.row_sum(d.exp(shifted))
    mixed = d.where(x > 0, d.tanh(x * across), d.log(1 + abs(x)) * down) + d.floor(x) * scale - d.sqrt(p)
    return mixed + (d.column() <= d.row()) + d.uniform(7), d.row_sum(mixed), d.column_sum(mixed), d.total(p)


@given(sizes, sizes, st.booleans())
def test_kernels_agree_with_the_reference(device, rows, cols, add):
    results = []
    for on in (device, REFERENCE):
        x, across, down, *outs = (
            strided(on, values)
            for values in draw(1, (rows, cols), (1, cols), (rows, 1), (rows, cols), (rows, 1), (1, cols), (1, 1))
        )
        everything(x, across, down, 0.25, out=tuple(d.added(out, add) for out in outs))
        results.append([out.numpy() for out in outs])
    for got, want in zip(*results):
        np.testing.assert_allclose(got, want, rtol=1e-5, atol=5e-5)


@pytest.mark.parametrize("name", ["exp", "log", "tanh"])
def test_elementary_functions_over_the_whole_range(device, name):
    magnitudes = np.concatenate([np.geomspace(1e-30, 3e38, 4000), np.linspace(0, 100, 4000), [np.inf, np.nan]])
    x = np.float32([magnitudes, -magnitudes])
    out = device.empty(*x.shape)
    d.kernel(getattr(d, name))(device.matrix(x), out=out)
    with np.errstate(all="ignore"):
        want = getattr(np, name)(x.astype(float)).astype(np.float32)
    np.testing.assert_allclose(out.numpy(), want, rtol=1e-6, atol=1e-37)


@given(sizes, sizes, sizes, st.booleans(), st.booleans())
def test_gather_and_its_transpose(device, targets, sources, width, add, columns):
    table = np.random.default_rng(2).integers(-1, sources, (targets, 3))
    dense = (table[:, :, None] == np.arange(sources)).sum(axis=1)
    selection = d.Selection.of(table, sources)
    for chosen, weights in ((selection, dense), (selection.T, dense.T)):
        source, old = draw(3, (chosen.sources, width), (chosen.targets, width))
        turn = np.transpose if columns else np.asarray
        out = strided(device, turn(old if add else old * np.nan))
        (d.gather_columns if columns else d.gather_rows)(out, strided(device, turn(source)), chosen, 0.5, add)
        np.testing.assert_allclose(turn(out.numpy()), 0.5 * weights @ source + add * old, atol=1e-4)


@given(st.integers(0, 10**6))
def test_commands_take_effect_in_order(device, seed):
    """Random commands on overlapping views, which a device that defers and fuses them must not reorder."""

    def run(on):
        rng = np.random.default_rng(seed)
        matrices = [on.matrix(values) for values in draw(seed, *[(400, 8)] * 3)]
        for _ in range(12):
            rows = rng.choice([100, 200, 300])
            a, b, c = (matrices[k].row_range(rng.choice([0, 0, 1, 100]), rows) for k in rng.permutation(3))
            commands = [
                lambda: d.assign(a, b, 0.5, add=True),  # noqa: B023
                lambda: d.assign(a.blocks(4), b.blocks(4), c[:1, :4]),  # noqa: B023
                lambda: d.assign(a[:, :4], b[:, 4:]),  # noqa: B023
                lambda: d.matmul(a, b, c[:8], 0.3),  # noqa: B023
                lambda: mean(b, 1 / rows, out=a[:1]),  # noqa: B023
                lambda: d.gather_rows(a, b, d.Selection.of(rng.permutation(rows), rows)),  # noqa: B023
            ]
            commands[rng.integers(len(commands))]()
        return np.hstack([matrix.numpy() for matrix in matrices])

    np.testing.assert_allclose(run(device), run(REFERENCE), rtol=1e-3, atol=1e-4)


@d.kernel
def mean(x, scale):
    return d.column_sum(x * scale)


def test_relu_keeps_nan(device):
    out = device.matrix([np.nan, -1, 2])
    d.kernel(lambda x: d.maximum(x, 0))(out, out=out)
    np.testing.assert_array_equal(out.numpy(), [[np.nan, 0, 2]])


def test_mixing_devices_names_both(device):
    with pytest.raises(DeviceError, match=f"reference.*{device.name}"):
        d.assign(device.empty(1, 1), REFERENCE.empty(1, 1))


def test_memory_is_reused(device):
    def step():
        return [device.zeros(rows, 100).numpy() for rows in (10, 500, 3000)]

    step()
    before = device.pool.allocations
    step()
    assert device.pool.allocations == before
