import subprocess
import sys

from conftest import ROOT


def run_python(*arguments):
    return subprocess.run([sys.executable, *arguments], capture_output=True, text=True, cwd=ROOT / "tests")


def test_mutated_files_give_no_traceback_hang_runaway_allocation_or_nameless_error():
    done = run_python("fuzz.py", "10000")
    assert done.stdout.endswith("\n10000 inputs, 0 failures\n"), done.stdout + done.stderr[-2000:]


def test_the_fuzzer_runs_no_command_and_notices_each_kind_of_fault(tmp_path):
    script = """
import os, sys, fuzz, nnet, numpy
from support.fuzzing.targets import Target

def spin(path):
    while True:
        pass

os.chdir(sys.argv[1])
fuzz.confine()
fuzz.CPU_SECONDS = 0.5
for read in (
    lambda path: nnet.read("touch ran |"),
    lambda path: nnet.read("another"),
    lambda path: numpy.ones(1 << 40),
    lambda path: numpy.float32(1e30) ** 2,
    spin,
    nnet.read,
):
    print(fuzz.outcome(Target("", 1, read, []), b"junk").splitlines()[-1])
"""
    done = run_python("-c", script, tmp_path)
    expected = ["tried to run", "does not name case", "MemoryError", "overflow", "took too long", "refused"]
    for wanted, line in zip(expected, done.stdout.splitlines(), strict=True):
        assert wanted in line, done.stderr
    assert not (tmp_path / "ran").exists()
