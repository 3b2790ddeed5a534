"""The kernel language: powers, tuples, derivatives, and memory that is shared with other libraries."""

import gc
import pickle
from typing import NamedTuple

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from nnet import devices as d
from nnet.devices import added, get_device, kernel, matmul
from nnet.devices.kernels.derivative import backpropagate


def run(device, function, *arrays):
    out = device.empty(*np.shape(arrays[0]))
    kernel(function)(*(device.matrix(each) if np.ndim(each) else each for each in arrays), out=out)
    return out.numpy()


@pytest.mark.parametrize("exponent", [-2, 0, 1, 2.0, 3, 0.5, 1.7, 11])
def test_powers_are_numpys(device, exponent):
    x = np.array([[-2.5, -1, 0.3, 1, 4]])
    with np.errstate(invalid="ignore"):
        wanted = x**exponent
    np.testing.assert_allclose(run(device, lambda x: x**exponent, x), wanted, rtol=1e-5)
    np.testing.assert_allclose(run(device, lambda x, p: x**p, x, exponent), wanted, rtol=1e-5)


def test_powers_of_zero_and_of_a_number(device):
    assert run(device, lambda x, p: x**p, [[0, 0]], [[0, 2.5]]).tolist() == [[1, 0]]
    np.testing.assert_allclose(run(device, lambda x: 2**x, [[-1, 3]]), [[0.5, 8]], rtol=1e-6)


class Line(NamedTuple):
    slope: object
    offset: object


def test_arguments_and_outputs_may_be_named_tuples(device):
    @kernel
    def lines(x, first, others):
        return first.slope * x + first.offset, Line(others[0].slope * x, x + others[0].offset)

    x, y, z = device.matrix([[1, 2]]), device.empty(1, 2), device.matrix([[10, 10]])
    lines(x, Line(2, x), (Line(3, 4),), out=(y, Line(None, added(z))))
    assert (y.numpy().tolist(), z.numpy().tolist()) == ([[3, 6]], [[15, 16]])
    lines(x, Line(x, 1), (Line(3, 4),), out=(y, None))
    assert y.numpy().tolist() == [[2, 5]]


UNARY = [
    lambda x: -x,
    abs,
    d.tanh,
    d.sigmoid,
    lambda x: d.exp(d.tanh(x)),
    lambda x: d.log(1 + x * x),
    lambda x: d.sqrt(1 + x**2),
    lambda x: d.clip(x, -0.51, 0.73),
    d.row_sum,
    d.row_max,
]
BINARY = [
    lambda a, b: a + b,
    lambda a, b: a - 0.7 * b,
    lambda a, b: a * b,
    lambda a, b: a / (1 + b**2),
    lambda a, b: (0.5 + d.sigmoid(a)) ** d.tanh(b),
    lambda a, b: d.maximum(a, b + 0.123),
    lambda a, b: d.where(a > 0.321, a, b),
]
FUNCTIONS = st.recursive(
    st.just(lambda x: x),
    lambda inner: (
        st.builds(lambda f, a: lambda x: f(a(x)), st.sampled_from(UNARY), inner)
        | st.builds(lambda f, a, b: lambda x: f(a(x), b(x)), st.sampled_from(BINARY), inner, inner)
    ),
    max_leaves=6,
)


@given(FUNCTIONS)
def test_derivatives_match_finite_differences(function):
    device = get_device("reference")
    x, dy, direction = np.random.default_rng(0).standard_normal((3, 4, 5))
    dx = run(device, lambda x, dy: backpropagate(function(x), dy, [x])[0], x, dy)
    ahead, behind = (run(device, function, x + step * direction) for step in (1e-6, -1e-6))
    assert (dx * direction).sum() == pytest.approx(((ahead - behind) * dy).sum() / 2e-6, rel=1e-5, abs=1e-6)


def test_an_overflow_that_has_no_effect_gives_no_nan(device):
    def mish(x):
        return x * d.tanh(d.log(1 + d.exp(x)))

    def softplus(x):
        return d.where(x > 20, x, d.log(1 + d.exp(x)))

    for function in (mish, softplus):
        dx = run(device, lambda x, dy: backpropagate(function(x), dy, [x])[0], [[-200, 200]], 1.0)  # noqa: B023
        assert dx.tolist() == [[0, 1]]


def test_a_matrix_is_an_array_and_pickles(device):
    matrix = device.matrix(np.arange(6).reshape(2, 3))[:, 1:]
    assert np.asarray(matrix).tolist() == [[1, 2], [4, 5]]
    twin = pickle.loads(pickle.dumps(matrix))
    assert twin.device is device and np.array_equal(twin, matrix)


def test_a_product_sees_what_was_written_to_shared_memory():
    cpu = get_device("cpu")
    x, weights, y = cpu.matrix(np.ones((100, 4))), cpu.matrix(np.eye(4)), cpu.empty(100, 4)
    matmul(y, x, weights)
    shared_weights, shared_y = np.from_dlpack(weights), np.asarray(y, copy=False)
    for scale in (2, 3):
        shared_weights[...] = scale * np.eye(4)
        with cpu.sole_writer():
            matmul(y, x, weights)
        assert (shared_y == scale).all()
    for scale in (4, 5):
        shared_weights[...] = scale * np.eye(4)
        matmul(y, x, weights)
        assert (shared_y == scale).all()


def test_shared_memory_outlives_its_matrix():
    cpu = get_device("cpu")
    shared = np.from_dlpack(cpu.matrix(np.ones((7, 9))))
    gc.collect()
    others = [cpu.matrix(np.zeros((7, 9))) for _ in range(20)]
    assert shared.all() and not any(np.asarray(other).any() for other in others)
