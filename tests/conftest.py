import os
import subprocess
import sys
import wave
from pathlib import Path

import numpy as np
import pytest
from hypothesis import HealthCheck, settings
from hypothesis.internal.conjecture import providers

ROOT = Path(__file__).parents[1]

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, max_examples=40, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")
# Hypothesis also draws the literals of whichever modules have been imported, so a test's examples would change with the
# tests that ran before it. It has no setting for that.
providers._get_local_constants = lambda: providers._local_constants  # which then stays empty


# CI sets this once it has installed PyTorch, Kaldi, Oclgrind and an OpenCL driver, so that no test can skip for them.
HAS_EVERYTHING = bool(os.environ.get("NNET_TEST_EVERYTHING"))
_PASSED = "nnet/passed"  # a key in pytest's cache


def pytest_addoption(parser):
    parser.addoption("--not-passed", action="store_true", help="run only the tests that the last run did not pass")


def pytest_collection_modifyitems(config, items):
    if config.getoption("--not-passed"):
        passed = set(config.cache.get(_PASSED, []))
        items[:] = [item for item in items if item.nodeid not in passed]


def pytest_terminal_summary(terminalreporter, config):
    if config.pluginmanager.has_plugin("cacheprovider"):
        config.cache.set(_PASSED, [report.nodeid for report in terminalreporter.stats.get("passed", [])])


def require(module):
    """Import a package that the dev extra lacks, or skip the test."""
    return __import__(module) if HAS_EVERYTHING else pytest.importorskip(module)


def runner(command_of):
    def run(program, *args, check=True, **options):
        done = subprocess.run([*command_of(program), *map(str, args)], capture_output=True, **options)
        assert not check or done.returncode == 0, done.stderr
        return done

    return run


@pytest.fixture(scope="session")
def kaldi():
    """Runs one of Kaldi's programs: `kaldi("nnet3-copy", a, b)` gives the CompletedProcess."""
    folder = os.environ.get("KALDI_BIN", "").split(":")[0]
    if not folder:
        pytest.skip("KALDI_BIN is not set")
    return runner(lambda program: [str(Path(folder) / program)])


@pytest.fixture(scope="session")
def program():
    """Runs one of ours from bin/: `program("nnet-copy", a, b)`."""
    return runner(lambda name: [sys.executable, str(ROOT / "bin" / name)])


@pytest.fixture
def cli(capfd):
    """Runs one of ours in this process, and gives its output and log: `cli("copy", a, b).err`."""
    from nnet.cli import run

    def run_here(*args, status=0):
        got, printed = run([str(arg) for arg in args]), capfd.readouterr()
        assert got == status, printed.err
        return printed

    return run_here


@pytest.fixture(scope="session", params=["cpu", "opencl", "cuda"])
def device(request):
    """Each kind of device. The `dev` extra's OpenCL driver does not know every processor."""
    from support.devices.gpus import real_gpu

    from nnet.devices import get_device
    from nnet.errors import DeviceError

    if request.param == "cuda":
        return real_gpu("cuda")
    try:
        return get_device(request.param)
    except DeviceError as error:
        if request.param == "opencl" and not HAS_EVERYTHING:
            pytest.skip(str(error))
        raise


@pytest.fixture(scope="session")
def tones(tmp_path_factory):
    """A folder of tones that stand in for recordings of digits."""
    folder, rng = tmp_path_factory.mktemp("tones"), np.random.default_rng(0)
    for digit, speaker, index in np.ndindex(10, 2, 12):
        times = np.arange(rng.integers(1000, 3000)) / 8000
        sound = 5000 * np.sin(2 * np.pi * 300 * (digit + 1 + speaker / 3) * times) + rng.normal(0, 300, len(times))
        with wave.open(str(folder / f"{digit}_s{speaker}_{index}.wav"), "wb") as file:
            file.setparams((1, 2, 8000, 0, "NONE", ""))
            file.writeframes(sound.astype("<i2").tobytes())
    return folder
