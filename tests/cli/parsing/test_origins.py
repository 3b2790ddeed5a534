"""An error about an option says which line of which file set it."""

import pytest

from nnet.cli import run


@pytest.mark.parametrize(
    ("conf", "flags", "ending"),
    [
        ("--dither=0\n--num-ceps=30\n", [], "--num-mel-bins=23 (--num-ceps is set at my.conf:2)"),
        ("--num-ceps=10\n", ["--num-ceps=30"], "--num-ceps=30 is more than --num-mel-bins=23"),
        ("--dither=-1\n", [], "my.conf:1: --dither=-1: expected at least 0 and at most 32768"),
        ("--dither=x\n", [], "my.conf:1: --dither=x: expected a number"),
    ],
)
def test_a_bad_value_is_traced_to_its_line(tmp_path, monkeypatch, capsys, conf, flags, ending):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "my.conf").write_text(conf)
    assert run(["features", "--config=my.conf", *flags, "a.wav", "ark:out"]) == 1
    assert capsys.readouterr().err.endswith(f"{ending}\n")
