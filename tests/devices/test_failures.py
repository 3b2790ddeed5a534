"""A command that fails must raise, and its stale numbers must never be read."""

import os
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest
from conftest import ROOT
from devices import stand_in_cupy

from nnet.devices import assign
from nnet.devices.cache import CodeCache
from nnet.devices.cpu import CpuDevice
from nnet.devices.cuda import CudaDevice
from nnet.devices.opencl import OpenClDevice
from nnet.errors import DeviceError


def raising(error):
    def fail(*args, **options):
        raise error

    return fail


def assert_lost(matrix, command):
    with pytest.raises(DeviceError, match="injected"):
        command()
        matrix.numpy()
    with pytest.raises(DeviceError, match="earlier failure"):
        matrix.numpy()


@pytest.mark.parametrize("part", ["_build", "_write", "_read", "_finish", "launch"])
@pytest.mark.parametrize("kind", ["opencl", "stand-in"])
def test_a_failed_gpu_command(kind, part, monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy", stand_in_cupy)
    device = OpenClDevice("opencl:0") if kind == "opencl" else CudaDevice("cuda:0")
    fail = raising(device._cl.RuntimeError("injected") if kind == "opencl" else RuntimeError("injected"))
    matrix = device.matrix(np.ones((3, 2)))
    setattr(device, *(("_build", lambda program: fail) if part == "launch" else (part, fail)))
    assert_lost(matrix, lambda: assign(matrix, device.matrix(np.ones((3, 2))), 2.0))


def test_a_command_that_fails_after_it_was_queued():
    device = OpenClDevice("opencl:0")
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
    device = OpenClDevice("opencl:0")
    matrix = device.matrix(np.ones((3, 2)))
    with pytest.MonkeyPatch.context() as patch, pytest.raises(DeviceError, match="cannot allocate"):
        patch.setattr(device, "_reserve", raising(MemoryError()))
        device.empty(1000, 1000)
    assert matrix.numpy().sum() == 6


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


@pytest.mark.parametrize("folder", ["empty", "file/below"])
def test_processes_share_a_new_cache_or_do_without_one(folder, tmp_path):
    (tmp_path / "file").touch()
    env = os.environ | {"NNET_CACHE_DIR": str(tmp_path / folder), "PYTHONPATH": str(ROOT)}
    script = "import nnet.components as c; print(c.RectifiedLinearComponent(dim=2)([[-1, 2]]))"
    jobs = [subprocess.Popen([sys.executable, "-c", script], env=env, stdout=subprocess.PIPE) for _ in range(4)]
    assert [job.communicate()[0] for job in jobs] == [b"[[0. 2.]]\n"] * 4
