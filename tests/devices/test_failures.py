"""A command that fails must raise, and its stale numbers must never be read."""

import os
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest
from conftest import ROOT
from support.devices.gpus import assert_lost, open_gpu, raising
from support.devices.stand_in_cupy import opencl_cpu

from nnet.devices import assign, kernel
from nnet.devices.cpu import CpuDevice
from nnet.devices.errors import OutOfMemoryError
from nnet.devices.gpu.opencl.device import OpenClDevice
from nnet.devices.gpu.opencl.drivers import opencl_hardware, pyopencl
from nnet.devices.resources.cache import CodeCache
from nnet.errors import DeviceError


@kernel
def double(x):
    return x + x


@pytest.mark.parametrize("part", ["_build", "_write", "_read", "_finish", "launch"])
@pytest.mark.parametrize("kind", ["opencl", "stand-in"])
def test_a_failed_gpu_command(kind, part, monkeypatch):
    device = open_gpu(kind, monkeypatch)
    fail = raising(device._cl.RuntimeError("injected") if kind == "opencl" else RuntimeError("injected"))
    matrix = device.matrix(np.ones((3, 2)))
    if part == "launch":
        device._build = lambda program: fail
    else:
        setattr(device, part, fail)
    assert_lost(matrix, lambda: double(device.matrix(np.ones((3, 2))), out=matrix))


def test_a_command_that_fails_after_it_was_queued():
    device = OpenClDevice(opencl_cpu())
    matrix = device.matrix(np.ones((3, 2)))
    device._track(SimpleNamespace(command_execution_status=-5))
    with pytest.raises(DeviceError, match="OUT_OF_RESOURCES"):
        matrix.numpy()


def test_a_failed_cpu_build():
    device = CpuDevice("cpu")
    matrix = device.matrix(np.ones((3, 2)))
    device.compiler.build = raising(RuntimeError("injected"))
    assert_lost(matrix, lambda: assign(matrix, matrix, 2.0))


def test_a_failed_allocation_loses_nothing():
    device = OpenClDevice(opencl_cpu())
    matrix = device.matrix(np.ones((3, 2)))
    with pytest.MonkeyPatch.context() as patch, pytest.raises(DeviceError, match="cannot allocate"):
        patch.setattr(device, "_reserve", raising(MemoryError()))
        device.empty(1000, 1000)
    assert matrix.numpy().sum() == 6


@pytest.mark.parametrize("when", ["queued", "run"])
def test_opencl_runs_out_of_memory_at_first_use_and_frees_its_pool(when, monkeypatch):
    device = OpenClDevice(opencl_cpu())
    cl, fill, refusals = device._cl, device._cl.enqueue_fill_buffer, []
    kept = device.matrix(np.ones((3, 2)))
    device.empty(100, 100)  # it goes back to the pool

    def first_use(*args):
        if not refusals:
            return fill(*args)
        refusals.pop()
        if when == "queued":
            raise cl.MemoryError(cl._cl._ErrorRecord("clEnqueueFillBuffer", -4, ""))
        return SimpleNamespace(wait=raising(cl.RuntimeError("clWaitForEvents")), command_execution_status=-4)

    monkeypatch.setattr(cl, "enqueue_fill_buffer", first_use)
    refusals += [1]
    large = device.zeros(500, 500)
    assert not refusals and not device.pool._free and not large.numpy().any()
    refusals += [1, 2, 3]
    with pytest.raises(OutOfMemoryError, match=f"{device.name}: out of memory"):
        device.empty(600, 600)
    assert len(refusals) == 1 and kept.numpy().sum() == 6


def test_a_matrix_larger_than_the_driver_allows():
    device = OpenClDevice(opencl_cpu())
    with pytest.raises(OutOfMemoryError, match=r"past the driver's limit of \d+ MiB"):
        device.allocate(device._hardware.max_mem_alloc_size // 4 + 1)


def test_a_queued_command_that_runs_out_of_memory():
    device = OpenClDevice(opencl_cpu())
    device._track(SimpleNamespace(command_execution_status=-4))
    with pytest.raises(OutOfMemoryError, match="MEM_OBJECT_ALLOCATION_FAILURE"):
        device.synchronize()


def test_a_pocl_that_does_not_know_the_processor_is_refused_by_name(monkeypatch):
    def platform(version, processor):
        found = SimpleNamespace(version=f"OpenCL 3.0 PoCL {version}  Linux, Release")
        version = f"OpenCL 3.0 PoCL HSTR: pthread-x86_64-unknown-linux-gnu-{processor}"
        found.device = SimpleNamespace(version=version, platform=found, available=1, compiler_available=1, type=2)
        found.get_devices = lambda: [found.device]
        return found

    old, new = platform("3.0-rc2", "generic"), platform("7.0", "skylake-avx512")
    monkeypatch.setattr(pyopencl(), "get_platforms", lambda: [old, new])
    assert opencl_hardware.__wrapped__() == [new.device]
    monkeypatch.setattr(pyopencl(), "get_platforms", lambda: [old])
    with pytest.raises(DeviceError, match=r"PoCL 3\.0-rc2 cannot compile for this processor.*pocl-opencl-icd"):
        opencl_hardware.__wrapped__()


@pytest.mark.parametrize("name", ["cuda:99", "opencl:99", "gpu"])
def test_a_missing_device_is_an_error(name, cli, tmp_path):
    cli("train", ROOT / "conf/xor.conf", f"--device={name}", f"--out={tmp_path}", status=1)
    assert not list(tmp_path.iterdir())


def test_the_cache_ignores_damaged_files_and_those_that_others_could_write(tmp_path, monkeypatch):
    monkeypatch.setenv("NNET_CACHE_DIR", str(tmp_path))
    cache = CodeCache()
    cache.put("key", b"code")
    assert cache.get("key") == b"code" and not cache.folder.stat().st_mode & 0o077
    (path := cache.folder / "key").chmod(0o666)
    assert cache.get("key") is None
    path.chmod(0o600)
    path.write_bytes(path.read_bytes()[:-1])
    assert cache.get("key") is None
    cache.folder.chmod(0o777)
    assert not CodeCache().usable


def test_the_cache_keeps_the_latest_files_of_one_kind(tmp_path, monkeypatch):
    monkeypatch.setenv("NNET_CACHE_DIR", str(tmp_path))
    kernels, others = CodeCache(), CodeCache("others")
    kernels.put("a", b"code")
    for age, key in enumerate("bca"):
        others.put(key, b"data")
        os.utime(others.folder / key, (0, 100 - age))
    others.keep_latest(2)
    assert [others.get(key) for key in "abc"] == [None, b"data", b"data"] and kernels.get("a") == b"code"


@pytest.mark.parametrize("folder", ["empty", "file/below"])
def test_processes_share_a_new_cache_or_do_without_one(folder, tmp_path):
    (tmp_path / "file").touch()
    env = os.environ | {"NNET_CACHE_DIR": str(tmp_path / folder), "PYTHONPATH": str(ROOT)}
    script = "import nnet.components as c; print(c.RectifiedLinearComponent(dim=2)([[-1, 2]]))"
    jobs = [subprocess.Popen([sys.executable, "-c", script], env=env, stdout=subprocess.PIPE) for _ in range(4)]
    assert [job.communicate()[0] for job in jobs] == [b"[[0. 2.]]\n"] * 4
