"""Products in int8, int16 and bf16: on this processor, and in the forms that other processors get."""

from functools import cache

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.devices.other_processors import HOSTS, OtherProcessor

from nnet.devices import Repeat, get_device, matmul
from nnet.devices.cpu.low_precision import scheme_for
from nnet.devices.precision import rounded_factors, rounding_to

INT8_FORMS = [(name, "int8") for name in ("cpu", *HOSTS)]
INT16_FORMS = [(name, "int16") for name in ("cpu", *HOSTS) if name != "arm"]
BF16_FORMS = [("cpu", "bf16"), ("avx512-vnni", "bf16")]
forms = pytest.mark.parametrize(("name", "precision"), INT8_FORMS + INT16_FORMS + BF16_FORMS)


@cache
def open_device(name, precision):
    device = get_device(name) if name in ("cpu", "reference") else OtherProcessor(name)
    if precision not in device.precisions:
        pytest.skip(f"this CPU has no {precision}")
    return device


def multiplied(device, precision, a, b, **keywords):
    c = device.empty(len(a), len(b))
    with rounding_to(precision):
        matmul(c, device.matrix(a), device.matrix(b).T, **keywords)
    return c.numpy()


def relative_error(got, wanted):
    return np.linalg.norm(got - wanted) / np.linalg.norm(wanted)


def assert_rounded(got, exact, precision):
    """Neither wrong, nor so right that it was done in float32."""
    assert 1e-5 < relative_error(got, exact) < {"int8": 0.02, "bf16": 0.004, "int16": 0.002}[precision]


@forms
@settings(max_examples=15)
@given(
    rows=st.sampled_from([1, 5, 49, 130]),
    depth=st.integers(32, 200),
    cols=st.sampled_from([20, 29, 32]),
    taps=st.integers(1, 3),
    addend=st.sampled_from(["none", "bias", "c"]),
    transpose=st.booleans(),
    threads=st.integers(1, 2),
)
def test_sum_over_taps_writes_only_its_result(name, precision, rows, depth, cols, taps, addend, transpose, threads):
    """The size of a rounding error is a statistic, so small products are drawn until they give a thousand numbers."""
    device, rng = open_device(name, precision), np.random.default_rng(depth)
    case = precision, rows, depth, cols, taps, addend, transpose, threads
    got, exact = np.stack([sum_over_taps(device, rng, *case) for _ in range(1 + 1000 // (rows * cols))], axis=1)
    assert_rounded(got, exact, precision)


def sum_over_taps(device, rng, precision, rows, depth, cols, taps, addend, transpose, threads):
    x, before = rng.normal(size=(rows + 2 * taps, depth + 3)), rng.normal(size=(rows + 1, cols + 2))
    weights, bias = rng.normal(size=(taps, depth, cols)), rng.normal(size=cols)
    x[:, depth:] = np.nan
    whole = device.matrix(before)
    c = whole[:rows, 1:-1]
    if transpose:
        b, b_step = device.matrix(np.vstack(weights).T)[:, :depth].T, depth
    else:
        b, b_step = device.matrix(np.hstack(weights))[:, :cols], cols
    plus, added = {"none": (None, 0), "bias": (device.matrix(bias), bias), "c": (c, before[:rows, 1:-1])}[addend]
    usual_threads, device.threads = device.threads, threads
    with rounding_to(precision):
        matmul(c, device.matrix(x)[:rows, :depth], b, -0.5, plus, repeat=Repeat(taps, a=2 * (depth + 3), b=b_step))
    after, device.threads = whole.numpy(), usual_threads
    exact = -0.5 * sum(x[2 * tap : 2 * tap + rows, :depth] @ weights[tap] for tap in range(taps))
    left, right = np.hstack([x[2 * tap : 2 * tap + rows, :depth] for tap in range(taps)]), np.vstack(weights)
    if precision == "bf16":  # its rounding is defined to the bit
        rounded = np.matmul(*rounded_factors(left.astype(np.float32), right.astype(np.float32), "bf16"), dtype=float)
        np.testing.assert_allclose(after[:rows, 1:-1], added - 0.5 * rounded, atol=1e-4)
    got = after[:rows, 1:-1] - added
    after[:rows, 1:-1] = before[:rows, 1:-1]
    np.testing.assert_array_equal(after, before.astype(np.float32))
    return got, exact


@forms
@pytest.mark.parametrize(("depth", "a_step", "c_step"), [(96, 32, 32), (40, 5, 32), (33, 11, 32), (32, 32, 8)])
def test_windows_of_a_convolution(name, precision, depth, a_step, c_step):
    device, rng, windows = open_device(name, precision), np.random.default_rng(0), 5
    x, weights = rng.normal(size=(50, depth + (windows - 1) * a_step)), rng.normal(size=(32, depth))
    exact = np.zeros((50, 32 + (windows - 1) * c_step))
    y = device.matrix(exact)
    for window in range(windows):
        exact[:, window * c_step :][:, :32] += x[:, window * a_step :][:, :depth] @ weights.T
    with rounding_to(precision):
        repeat = Repeat(windows, a=a_step, c=c_step)
        matmul(y[:, :32], device.matrix(x)[:, :depth], device.matrix(weights).T, plus=y[:, :32], repeat=repeat)
    assert_rounded(y.numpy(), exact, precision)


@forms
@pytest.mark.parametrize(("rows", "depth", "cols"), [(7, 300, 768), (100, 5000, 32), (30, 130, 100)])
def test_wide_and_deep_products(name, precision, rows, depth, cols):
    rng = np.random.default_rng(0)
    a, b = rng.normal(size=(rows, depth)), rng.normal(size=(cols, depth))
    assert_rounded(multiplied(open_device(name, precision), precision, a, b), a @ b.T, precision)


@pytest.mark.parametrize(("name", "precision"), INT8_FORMS)
def test_the_largest_bytes_do_not_overflow(name, precision):
    a = np.ones((4, 512)) * [[1], [-1], [1e20], [1e-20]]
    b = np.ones((32, 512)) * np.resize([1, -1], (32, 1))
    half_a_step = 0.5 / 31  # where four equal weights share the 126 steps
    np.testing.assert_allclose(multiplied(open_device(name, precision), precision, a, b), a @ b.T, rtol=half_a_step)


@pytest.mark.parametrize(("name", "precision"), INT16_FORMS)
def test_parallel_rows_and_lone_numbers_do_not_overflow(name, precision):
    a = np.vstack([np.ones(4096), -np.ones(4096), np.eye(30, 4096)])
    np.testing.assert_allclose(multiplied(open_device(name, precision), precision, a, a), a @ a.T, rtol=2e-3)


@forms
def test_zeros_are_exact_and_nan_is_not_lost(name, precision):
    a, b = np.random.default_rng(0).normal(size=(2, 32, 64))
    a[0], a[1, 7], a[2, 63], a[3, 0], b[4], b[5, 9] = 0, np.nan, -np.nan, np.inf, 0, np.nan
    c = multiplied(open_device(name, precision), precision, a, b)
    with np.errstate(invalid="ignore"):
        exact = a @ b.T
    np.testing.assert_array_equal(np.isfinite(c), np.isfinite(exact))
    assert (c[exact == 0] == 0).all()


@pytest.mark.parametrize(
    ("name", "precision"), [("avx-vnni", "int8"), ("avx512-vnni", "int8"), ("arm", "int8"), *INT16_FORMS, *BF16_FORMS]
)
def test_it_rounds_as_the_reference_does(name, precision):
    a, b = np.random.default_rng(1).normal(0.5, size=(2, 32, 77)).astype(np.float32)
    reference = multiplied(open_device("reference", precision), precision, a, b)
    rounding_error = relative_error(reference, a @ b.T)
    assert relative_error(multiplied(open_device(name, precision), precision, a, b), reference) < 0.05 * rounding_error


@pytest.mark.parametrize(("name", "precision"), BF16_FORMS)
@pytest.mark.parametrize(("depth", "repeat"), [(33, Repeat()), (300, Repeat(2, a=3, b=5)), (130, Repeat(2, b=1, c=48))])
def test_weight_gradient(name, precision, depth, repeat):
    dy, x = np.random.default_rng(0).normal(size=(2, depth, 60)).astype(np.float32)
    results = []
    for device in (open_device(name, precision), get_device("reference")):
        gradient = device.matrix(np.ones((37, 96)))
        c = gradient[:, :45]
        with rounding_to(precision):
            matmul(c, device.matrix(dy)[:, :37].T, device.matrix(x)[:, :45], 2.0, plus=c, repeat=repeat)
        results.append(gradient.numpy())
    np.testing.assert_allclose(*results, atol=1e-3)


@forms
def test_weights_are_packed_again_when_they_change(name, precision):
    device, rng = open_device(name, precision), np.random.default_rng(0)
    x = rng.normal(size=(60, 64))
    c, weights = device.empty(60, 32), device.empty(32, 64)
    for values in rng.normal(size=(2, 32, 64)):
        weights.set(values)
        with rounding_to(precision):
            matmul(c, device.matrix(x), weights.T)
        assert_rounded(c.numpy(), x @ values.T, precision)


def test_code_that_fails_its_trial_is_not_used(caplog):
    class Faulty(OtherProcessor):
        def translated(self, source):
            return super().translated(source).replace("zext", "sext")

    a, b = np.random.default_rng(0).normal(size=(2, 32, 64))
    assert relative_error(multiplied(Faulty("avx-vnni"), "int8", a, b), a @ b.T) < 1e-6
    assert "vpdpbusd gives wrong results" in caplog.text


@pytest.mark.parametrize(("name", "precision"), [*INT8_FORMS[1:], *INT16_FORMS[1:], BF16_FORMS[1]])
def test_the_real_instructions_compile(name, precision):
    import llvmlite.binding as llvm

    from nnet.devices.cpu.low_precision.product_code import product_source

    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    host = HOSTS[name]
    scheme = scheme_for(precision, host)
    machine = llvm.Target.from_triple(host.triple).create_target_machine(host.cpu, host.features, opt=0)
    module = llvm.parse_assembly(product_source(scheme, scheme.tiles[-1], host))
    module.verify()
    assert scheme.instruction in machine.emit_assembly(module)


def test_bf16_is_the_nearest_with_8_bits():
    values = np.array([[1 + 2**-8, 1 + 3 * 2**-8, -(1 + 2**-7), 3e38, 0]])
    expected = [[1, 1 + 2**-6, -(1 + 2**-7), 226 * 2.0**120, 0]]
    np.testing.assert_array_equal(rounded_factors(values, values.T, "bf16")[0], expected)
