"""The fast forms of a filter on the cpu device, against the reference device."""

from functools import cache

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from nnet.devices import Repeat, assign, get_device, matmul
from nnet.devices.cpu import CpuDevice, filters
from nnet.devices.cpu.codegen.compiler import Compiler, Host, this_host

KINDS = ["output", "backprop", "gradient"]


class Wide(Host):
    """LLVM splits the vectors, so this runs all of the AVX-512 form but its instructions."""

    def has(self, feature):
        return feature == "avx512f" or super().has(feature)


@cache
def cpu(wide=False, threads=1):
    device = CpuDevice("cpu")
    device.threads = threads
    if wide:
        device.compiler = Compiler(Wide(*this_host()))
    return device


@pytest.fixture(autouse=True, scope="module")
def only_fast_forms():
    """Every filter takes the fast form, however small it is, and any other product fails."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(filters._Filter, "pays", lambda self: True)
        patch.setattr("nnet.devices.cpu.products._multiply_packed", None)
        patch.setattr("nnet.devices.cpu.products._multiply_transposed", None)
        yield


def operands(taps, distance, rows, width, cols, mean=0.0):
    rng = np.random.default_rng(0)
    shapes = [(rows + (taps - 1) * abs(distance), width), (cols, taps * width), (rows, cols)]
    x, w, y = (rng.standard_normal(shape).astype(np.float32) for shape in shapes)
    return x + np.float32(mean), w, y


def inside_nans(device, array):
    """A view, and the matrix that holds it with a border of NaN, which must be neither read nor written."""
    whole = device.matrix(np.pad(array, 1, constant_values=np.nan))
    return whole[1:-1, 1:-1], whole


def run(device, kind, taps, distance, arrays, plus="itself", alpha=1.0):
    """The result, with its border."""
    (x, whole_x), (w, whole_w), (y, whole_y) = (inside_nans(device, array) for array in arrays)
    first = x.row_range(0 if distance > 0 else (taps - 1) * -distance, y.rows)
    step, weights = distance * x.stride, w.columns(0, x.cols)

    def addend(result):
        return {"itself": result, "row": device.matrix(np.arange(result.cols)), "nothing": None}[plus]

    if kind == "output":
        matmul(y, first, weights.T, alpha, addend(y), repeat=Repeat(taps, a=step, b=x.cols))
        return whole_y.numpy()
    if kind == "backprop":
        matmul(first, y, weights, alpha, first, repeat=Repeat(taps, b=x.cols, c=step))
        return whole_x.numpy()
    matmul(weights, y.T, first, alpha, addend(weights), repeat=Repeat(taps, b=step, c=x.cols))
    return whole_w.numpy()


def assert_close(got, want, tolerance=2e-6):
    np.testing.assert_allclose(got, want, atol=tolerance * np.nanmax(np.abs(want)), rtol=0)


@pytest.mark.parametrize("wide", [False, True], ids=["native", "16 lanes"])
@pytest.mark.parametrize("kind", KINDS)
@settings(max_examples=60)
@given(
    taps=st.sampled_from([2, 3]),
    distance=st.sampled_from([1, -1, 3, 5, -12, 32, 96, -150]),
    rows=st.integers(1, 600),
    width=st.sampled_from([1, 31, 96, 275, 530]),
    cols=st.sampled_from([15, 32, 96, 107, 200]),
    plus=st.sampled_from(["itself", "row", "nothing"]),
    alpha=st.sampled_from([1.0, -0.3]),
    mean=st.sampled_from([0.0, 100.0]),
)
def test_it_equals_the_plain_sum(wide, kind, taps, distance, rows, width, cols, plus, alpha, mean):
    case = kind, taps, distance, operands(taps, distance, rows, width, cols, mean), plus, alpha
    assert_close(run(cpu(wide), *case), run(get_device("reference"), *case))


@pytest.mark.parametrize("kind", ["output", "backprop"])
@given(
    taps=st.sampled_from([2, 3]),
    distance=st.sampled_from([1, -3, 32]),
    row=st.integers(0, 130),
    value=st.sampled_from([np.nan, np.inf, 1e30]),
)
def test_a_row_reaches_only_the_results_that_read_it(kind, taps, distance, row, value):
    x, w, y = operands(taps, distance, 131, 32, 32)
    clean = run(cpu(), kind, taps, distance, (x, w, y))
    (x if kind == "output" else y)[row] = value
    direction = -1 if kind == "output" else 1
    readers = [row + direction * tap * abs(distance) for tap in range(taps)]
    others = np.setdiff1d(np.arange(len(clean)) - 1, readers) + 1  # the border is one row
    np.testing.assert_array_equal(run(cpu(), kind, taps, distance, (x, w, y))[others], clean[others])


@pytest.mark.parametrize("taps", [2, 3])
@pytest.mark.parametrize("rows", [101, 102])
def test_padding_that_has_no_derivative_is_not_in_the_gradient(taps, rows):
    x, w, dy = operands(taps, 1, 120, 32, 32)
    dy[rows:] = 0
    clean = run(cpu(), "gradient", taps, 1, (x, w, dy))
    x[rows + taps - 1 :] = 1e30
    np.testing.assert_array_equal(run(cpu(), "gradient", taps, 1, (x, w, dy)), clean)


@pytest.mark.parametrize("kind", KINDS)
@given(taps=st.sampled_from([2, 3]), distance=st.sampled_from([1, 3, 5, 96]), rows=st.integers(100, 700))
@settings(max_examples=10)
def test_threads_do_not_change_a_bit(kind, taps, distance, rows):
    case = kind, taps, distance, operands(taps, distance, rows, 96, 96)
    np.testing.assert_array_equal(run(cpu(threads=3), *case), run(cpu(), *case))


@pytest.mark.parametrize("distance", [1, 3, 5, 12, 32])
def test_it_keeps_its_place_among_kernels_and_follows_its_weights(distance):
    def two_steps(device):
        x, w, y = map(device.matrix, operands(2, distance, 403, 96, 96))
        for _ in range(2):
            assign(x, x, 2.0)
            matmul(y, x[: y.rows], w[:, :96].T, 0.1, repeat=Repeat(2, a=distance * 96, b=96))
            assign(y, y, 3.0)
            assign(x[: y.rows], y)
            assign(w[:, 96:], w[:, 96:], -1.0)
        return x.numpy()

    assert_close(two_steps(cpu(threads=3)), two_steps(get_device("reference")))
