"""Each kind of call to CUDA's libraries, tried on small numbers as a device opens.

NVRTC and cuBLAS load their parts only when needed, so a broken installation would otherwise show in mid-job.
"""

from __future__ import annotations

import numpy as np

from nnet.devices.gpu.calls import call_to, launch_all
from nnet.devices.gpu.codegen.program import POINTER, Program
from nnet.devices.gpu.device import GpuDevice
from nnet.devices.operations import assign, matmul
from nnet.errors import DeviceError

_SIZE = 128  # of a product that goes to cuBLAS


def try_out(device: GpuDevice) -> None:
    """Raise if a call fails, or gives wrong numbers."""
    values = np.arange(_SIZE**2).reshape(_SIZE, -1) % 7
    x, square = device.matrix(values), device.empty(*values.shape)
    matmul(square, x, x)
    assign(square, x, 10.0, add=True)
    geometry, last_lane = device.geometry, device.empty(1, 1)
    routine = device.routine(_largest_group_program, geometry.shared_floats, lanes=geometry.max_lanes)
    with device.guard:
        launch_all([call_to(routine, 1, [last_lane.buffer.storage])])
    downloaded = device.host_array(*square.shape)
    device.start_downloads([(square, downloaded)])()
    if not np.array_equal(downloaded, values @ values + 10 * values) or last_lane.item() != routine.lanes - 1:
        raise DeviceError("a kernel and a product gave wrong numbers")


def _largest_group_program(shared_floats: int, lanes: int) -> Program:
    """The last thread passes its number to the first, through the end of shared memory."""
    body = f"""\
if (LANE == {lanes - 1}) shared_room[{shared_floats - 1}] = LANE;
BARRIER;
if (LANE == 0) out[0] = shared_room[{shared_floats - 1}];"""
    return Program("largest_group", lanes, [(POINTER, "out")], body, shared_floats)
