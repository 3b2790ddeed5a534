"""GPUs that need no GPU, and failures to inject into them.

As a script, it runs one of nnet's programs with `cuda` as the stand-in, and `opencl` in a GPU's form:

    PYTHONPATH=.:tests python -m support.devices.gpus chain-train --device=cuda --precision=bf16 ...
"""

import sys

import pytest
from support.devices import stand_in_cupy

from nnet.devices import get_device
from nnet.devices.gpu.cuda.device import CudaDevice
from nnet.devices.gpu.cuda.drivers import cuda_hardware
from nnet.devices.gpu.geometry import gpu_geometry
from nnet.devices.gpu.opencl.device import OpenClDevice, count_gpus
from nnet.errors import DeviceError

REAL_GPUS = ("real-cuda", "real-opencl")


def raising(error):
    def fail(*args, **options):
        raise error

    return fail


def real_gpu(name):
    """The test is skipped if the machine has no such GPU. It fails if there is one that does not open."""
    try:
        hardware = cuda_hardware() if name == "cuda" else count_gpus()
    except DeviceError as error:
        pytest.skip(str(error))
    return get_device(name) if hardware else pytest.skip("there is no OpenCL GPU")


def open_gpu(kind, monkeypatch):
    """One of REAL_GPUS, or a new device: `opencl` on a CPU, that in the `gpu-form`, or `cuda` on the `stand-in`."""
    if kind in REAL_GPUS:
        return real_gpu(kind.removeprefix("real-"))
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
