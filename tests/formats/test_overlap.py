import subprocess
import sys

import pytest
from conftest import ROOT

from nnet.errors import FormatError
from nnet.overlap import read_ahead, writing_behind


def test_reading_ahead_gives_every_item_and_then_ends():
    assert list(read_ahead((number for number in range(9)), depth=3)) == list(range(9))


def test_a_reader_that_is_blocked_on_a_pipe_does_not_keep_the_program_alive():
    script = """
import os, threading
from nnet.overlap import read_ahead
blocked = threading.Event()
def items():
    yield 1
    blocked.set()
    yield os.read(os.pipe()[0], 1)
reader = read_ahead(items())
print(next(reader), blocked.wait())
"""
    done = subprocess.run([sys.executable, "-c", script], cwd=ROOT, capture_output=True, text=True, timeout=120)
    assert (done.returncode, done.stdout, done.stderr) == (0, "1 True\n", "")


@pytest.mark.parametrize("count", [3, 9])
def test_writes_keep_their_order_and_stop_at_a_failure(count):
    written = []

    def write(number):
        if number == 2:
            raise FormatError("full")
        written.append(number)

    with pytest.raises(FormatError, match="full"), writing_behind(write) as hand_over:
        for number in range(count):
            hand_over(number)
    assert written == [0, 1]
