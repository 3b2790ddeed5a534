"""Each kind of call to CUDA's libraries, tried on small numbers as a device opens.

NVRTC and cuBLAS load their parts only when needed, so a broken installation would otherwise show in mid-job. All the
numbers are small integers, so the results are exact in any order of sums, and in bf16.
"""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from nnet.devices.device import Matrix, Product, Repeat
from nnet.devices.gpu.calls import call_to, launch_all
from nnet.devices.gpu.codegen.program import POINTER, Program
from nnet.devices.gpu.device import GpuDevice
from nnet.devices.kernels.storage import BF16, FLOAT32, StorageType
from nnet.devices.operations import copy
from nnet.errors import DeviceError

_ROWS, _DEPTH, _COLS = 24, 104, 40  # of a product that goes to cuBLAS; they differ, so that a mix-up shows
_Case = tuple[str, Matrix, np.ndarray]  # what was tried, its result, and the right one


def try_out(device: GpuDevice) -> None:
    """Raise if a call fails, or gives wrong numbers."""
    cases = [_largest_group(device)]
    for storage_type in device.storage_types:
        cases += _products(device, storage_type)
    if BF16 in device.storage_types:
        ties = _stored(device, BF16, np.array([[257, 259, -257.5]]))
        cases.append(("rounding to bf16", copy(ties), np.array([[256, 260, -258]])))
    results = [device.host_array(*matrix.shape) for _, matrix, _ in cases]
    device.start_downloads([(matrix, result) for (_, matrix, _), result in zip(cases, results)])()
    for (what, _, expected), result in zip(cases, results):
        if not np.array_equal(result, expected):
            raise DeviceError(f"{what} gave wrong numbers")


def _stored(device: GpuDevice, storage_type: StorageType, values: np.ndarray) -> Matrix:
    matrix = device.empty_as(storage_type, *values.shape)
    matrix.set(values)
    return matrix


def _products(device: GpuDevice, storage_type: StorageType) -> Iterator[_Case]:
    """Factors of this type in each kind of product: once directly, and then twice as a graph."""
    a = np.arange(_ROWS * _DEPTH).reshape(_ROWS, _DEPTH) % 3 - 1
    b = np.arange(_COLS * _DEPTH).reshape(_COLS, _DEPTH) % 5 // 2 - 1
    bias, half = np.arange(_COLS)[None], _ROWS // 2
    left, right = _stored(device, storage_type, a), _stored(device, storage_type, b)
    added, batch = device.zeros(_ROWS, _COLS), device.empty(_ROWS, _COLS)
    adding = Product(added, left, right, False, True, 1.0, added, 1.0, Repeat())
    halves = Repeat(2, a=half * _DEPTH, c=half * _COLS)
    products = [adding, adding._replace(c=batch[:half], a=left[:half], addend=None, repeat=halves)]
    if storage_type is BF16:
        with_bias = [("bf16", BF16), ("bf16", FLOAT32)]
    else:
        with_bias = [(precision, FLOAT32) for precision in device.precisions]
    for precision, result_type in with_bias:
        c, row = device.empty_as(result_type, _ROWS, _COLS), _stored(device, result_type, bias)
        products.append(adding._replace(c=c, addend=row, precision=precision))

    replay = device.compile(device.arrange([*products]))
    for _ in range(3):
        replay()
    for product in products[2:]:
        yield f"a product of {storage_type.name} with a bias", copy(product.c), a @ b.T + bias
    yield f"a replayed product of {storage_type.name}", added, 3 * a @ b.T
    yield f"a batch of products of {storage_type.name}", batch, a @ b.T


def _largest_group(device: GpuDevice) -> _Case:
    geometry, last_lane = device.geometry, device.empty(1, 1)
    routine = device.routine(_largest_group_program, geometry.shared_floats, lanes=geometry.max_lanes)
    with device.guard:
        launch_all([call_to(routine, 1, [last_lane.buffer.storage])])
    return "a work-group with all the shared memory", last_lane, np.array([[routine.lanes - 1]])


def _largest_group_program(shared_floats: int, lanes: int) -> Program:
    """The last thread passes its number to the first, through the end of shared memory."""
    body = f"""\
if (LANE == {lanes - 1}) shared_room[{shared_floats - 1}] = LANE;
BARRIER;
if (LANE == 0) out[0] = shared_room[{shared_floats - 1}];"""
    return Program("largest_group", lanes, [(POINTER, "out")], body, shared_floats)
