"""What only a real GPU can show: its compiler, its libraries at full size, and its streams. Without one, all skip."""

from itertools import product

import numpy as np
import pytest
from support.devices import shapes
from support.devices.gpus import REAL_GPUS, open_gpu

import nnet.devices as d
from nnet.devices.device import Product, Repeat
from nnet.devices.kernels.storage import BF16, FLOAT32
from nnet.devices.precision import rounded_to_bf16


@pytest.fixture(params=REAL_GPUS)
def gpu(request, monkeypatch):
    return open_gpu(request.param, monkeypatch)


@pytest.mark.parametrize("all_by_blas", [False, True])
@pytest.mark.parametrize("shape", shapes.SHAPES)
def test_each_shape_of_kernel(shape, all_by_blas, gpu, monkeypatch):
    if all_by_blas:
        monkeypatch.setattr("nnet.devices.gpu.products._SMALL_PRODUCT", 0)
        monkeypatch.setattr("nnet.devices.gpu.product_forms._WORTH_ALIGNING", 0)
    shapes.SHAPES[shape](gpu)


def stored(device, storage_type, values):
    matrix = device.empty_as(storage_type, *values.shape)
    matrix.set(values)
    return matrix


@pytest.mark.parametrize("rows, depth, cols", [(4096, 320, 1536), (1001, 1537, 203), (1, 3000, 512), (64, 40_000, 72)])
@pytest.mark.parametrize("storage_type, precision", [(FLOAT32, "float32"), (FLOAT32, "tf32"), (BF16, "bf16")])
def test_products_at_full_size(rows, depth, cols, storage_type, precision, gpu, caplog):
    """Each transposition and addend, plain and replayed. The numbers are small integers, so every sum is exact."""
    if storage_type not in gpu.storage_types or precision not in gpu.precisions:
        pytest.skip(f"{gpu.name} has no {precision}")
    rng = np.random.default_rng(0)
    a, b, bias = (np.float32(rng.integers(-1, 2, size)) for size in ((rows, depth), (depth, cols), (1, cols)))
    exact = a @ b
    for transposes, result_type, has_bias in product(np.ndindex(2, 2), {FLOAT32, storage_type}, (False, True)):
        factors = [stored(gpu, storage_type, x.T if flipped else x) for x, flipped in zip((a, b), transposes)]
        c, addend = gpu.empty_as(result_type, rows, cols), gpu.matrix(bias) if has_bias else None
        work = Product(c, *factors, *map(bool, transposes), 1.0, addend, float(has_bias), Repeat(), precision)
        replay = gpu.compile(shapes.Commands(gpu, lambda: gpu.issue_product(work)))  # noqa: B023
        want = exact + bias * has_bias
        for _ in range(3):
            d.fill(c, np.nan)
            replay()
            np.testing.assert_array_equal(c.numpy(), rounded_to_bf16(want) if result_type is BF16 else want)
    assert not caplog.text  # which would say that a graph could not be made


def test_the_host_may_run_ahead_of_large_copies(gpu):
    x, results = gpu.empty(2048, 1024), []
    for value in range(16):
        x.set(np.full(x.shape, value))
        d.assign(x, x, 2.0)
        results.append(gpu.start_download(x))
    for value, result in enumerate(results):
        assert (result() == 2 * value).all()
