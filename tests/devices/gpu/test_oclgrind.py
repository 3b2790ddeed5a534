"""The kernels' GPU form under Oclgrind, a simulator that reports races, stray accesses and divergent barriers."""

import os
import shutil
import subprocess
import sys
from importlib.util import find_spec

import pytest
from conftest import HAS_EVERYTHING, ROOT
from support.devices.shapes import SHAPES

# With --uniform-writes, it is a race too if two threads write the same value.
CHECKS = ["--data-races", "--uniform-writes", "--check-api"]


@pytest.fixture
def oclgrind(tmp_path):
    """Runs a shape, and gives the process and Oclgrind's findings."""
    if not shutil.which("oclgrind") or not find_spec("pyopencl"):
        assert not HAS_EVERYTHING, "oclgrind or pyopencl is not installed"
        pytest.skip("oclgrind or pyopencl is not installed")

    def run(*arguments):
        log = tmp_path / "findings"
        command = [
            "oclgrind",
            *CHECKS,
            "--max-errors",
            "3",
            "--log",
            log,
            sys.executable,
            "-m",
            "support.devices.shapes",
        ]
        env = os.environ | {"PYTHONPATH": f"{ROOT}:{ROOT / 'tests'}", "NNET_CACHE_DIR": str(tmp_path)}
        done = subprocess.run([*command, *arguments], env=env, capture_output=True, text=True)
        return done, log.read_text() if log.exists() else None

    return run


@pytest.mark.parametrize("shape", SHAPES)
def test_a_shape_is_clean(shape, oclgrind):
    done, findings = oclgrind(shape)
    assert done.returncode == 0, done.stderr
    assert findings == ""


@pytest.mark.parametrize(
    "shape, right, wrong, finding",
    [
        ("row_reductions", "BARRIER;", "", "data race at global memory"),
        ("products", "BARRIER;", "", "data race at local memory"),
        ("chain_passes", "BARRIER;", "", "data race"),
        ("gathers_and_scatters", "out_offset + row * out_stride", "out_offset", "data race"),
        ("sums_in_several_rounds", "BARRIER;", "", "data race at local memory"),
        ("batches", "group -= batch_row[0];", "group = 0;", "data race"),
        ("elementwise", "1 <= bottom", "1 <= bottom + 64", "Invalid read"),
    ],
)
def test_a_planted_fault_is_found(shape, right, wrong, finding, oclgrind):
    _, findings = oclgrind(shape, right, wrong)
    assert finding in findings
