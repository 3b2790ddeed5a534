"""GPUs that need no GPU, and failures to inject into them.

As a script, it runs one of nnet's programs with `cuda` as the stand-in, and `opencl` in a GPU's form:

    PYTHONPATH=.:tests python -m support.devices.gpus chain-train --device=cuda --precision=bf16 ...
"""

import sys

import pytest
from support.devices import stand_in_cupy

from nnet.devices.gpu.cuda.device import CudaDevice
from nnet.devices.gpu.geometry import gpu_geometry
from nnet.devices.gpu.opencl.device import OpenClDevice
from nnet.errors import DeviceError


def raising(error):
    def fail(*args, **options):
        raise error

    return fail


def open_gpu(kind, monkeypatch):
    """A new device: `opencl` as it comes, OpenCL on a CPU in the `gpu-form`, or `cuda` on the `stand-in`."""
    if kind == "stand-in":
        stand_in_cupy.install(monkeypatch)
        return CudaDevice("cuda:0")
    return OpenClDevice(stand_in_cupy.opencl_cpu(), gpu_geometry(max_threads=1024) if kind == "gpu-form" else None)


def assert_lost(matrix, command):
    with pytest.raises(DeviceError, match="injected"):
        command()
        matrix.numpy()
    with pytest.raises(DeviceError, match="earlier failure"):
        matrix.numpy()


if __name__ == "__main__":
    from nnet.cli import run

    patch = pytest.MonkeyPatch()
    machine = stand_in_cupy.install(patch, free=[2**36])
    patch.setattr("nnet.devices.gpu.opencl.device._geometry_for", lambda hardware: gpu_geometry(max_threads=1024))
    status = run(sys.argv[1:])
    assert not machine.violations, machine.violations
    sys.exit(status)
