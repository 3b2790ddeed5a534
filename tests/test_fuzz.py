import subprocess
import sys

from conftest import ROOT


def test_mutated_files_give_no_traceback_hang_or_runaway_allocation():
    done = subprocess.run([sys.executable, ROOT / "tests/fuzz.py", "1500"], capture_output=True, text=True)
    assert done.stdout == "1500 inputs, 0 failures\n", done.stdout + done.stderr
