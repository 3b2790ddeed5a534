import io
import logging
import sys

from nnet.progress import Progress, track, write_line


class Terminal(io.StringIO):
    def isatty(self):
        return True


def test_a_log_gets_plain_lines_only_when_they_are_due(caplog, capsys):
    caplog.set_level(logging.INFO, "nnet")
    with Progress("training", "steps", 9, done=4, seconds=0) as progress:
        progress.advance(2, "loss 0.5")
    with Progress("training", "steps", seconds=1e9) as progress:
        progress.advance()
    assert caplog.messages == ["training: 6 of 9 steps, loss 0.5"]
    assert capsys.readouterr().err == ""


def test_a_terminal_gets_a_bar_with_other_lines_above_it(monkeypatch):
    monkeypatch.setattr(sys, "stderr", screen := Terminal())
    for item in track("ab", "reading", "letters", 2):
        write_line(f"saw {item}")
    lines = [line.rpartition("\r")[2] for line in screen.getvalue().split("\n")]
    assert lines[:2] == ["saw a", "saw b"] and lines[2].startswith("reading: 100%")
