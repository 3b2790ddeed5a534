import re
import sys
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from nnet.cli.parsing.device_flags import add_device_options, open_device
from nnet.cli.parsing.flags import Flags, to_path
from nnet.cli.parsing.kaldi_flags import COMPUTATION_FLAGS
from nnet.errors import ConfigError, DeviceError, NnetError
from nnet.formats.text.settings import Setting
from nnet.options import Options, option


class ChunkOptions(Options):
    chunk_size: int = option(50, "frames", at_least=1)


def flags():
    made = Flags("nnet-demo", "Show 100% of the flags.")
    made.argument("model-in", "a model")
    made.argument("out", "where it goes", "?")
    made.option("binary", True, "write binary")
    made.option("apply-exp", False, "exponentiate")
    made.options(ChunkOptions)
    made.option("scale", 1.0, "a factor, not a %")
    made.option("edits", "", "directives")
    made.option("folder", None, "a folder", to_path)
    made.option("optimization.min-deriv-time", 0, "honoured, though its group is ignored")
    made.ignore(*COMPUTATION_FLAGS)
    add_device_options(made)
    return made


def test_flags_stand_before_between_and_after_the_arguments():
    args = flags().parse(["--apply-exp", "-", "--Chunk_Size=7", "ark:| gzip --fast", "--binary=F", "--edits=a=b; c"])
    assert (args.model_in, args.out) == ("-", "ark:| gzip --fast")
    assert (args.apply_exp, args.chunk_size, args.binary, args.scale, args.edits) == (True, 7, False, 1.0, "a=b; c")
    assert args.given == {"apply-exp", "chunk-size", "binary", "edits"}


def test_everything_after_two_hyphens_is_an_argument():
    args = flags().parse(["--", "--help", "-binary"])
    assert (args.model_in, args.out) == ("--help", "-binary")


def test_internals_are_ignored_unless_the_program_has_the_option():
    args = flags().parse(["--optimization.optimize=false", "--optimization.min-deriv-time=-3", "a"])
    assert (args.optimization_min_deriv_time, args.given) == (-3, {"optimization.min-deriv-time"})


@pytest.mark.parametrize(
    ("argv", "message"),
    [
        ("--bin=false a", "unknown option --bin; did you mean '--binary'?"),
        ("--zzz a", "unknown option --zzz; see nnet-demo --help"),
        ("--optimization.optimise=true a", "did you mean '--optimization.optimize'?"),
        ("-binary=false a", "did you mean '--binary=false'?"),
        ("--chunk-size 7 a", "--chunk-size needs a value, as in --chunk-size=N"),
        ("--chunk-size=0 a", "--chunk-size=0: expected at least 1"),
        ("--chunk-size=1.5 a", "expected an integer"),
        ("--scale=nan a", "expected a finite number"),
        ("--scale=\u22121 a", "--scale=<U+2212 MINUS SIGN>1: expected a number"),
        ("--chunk\u2011size=1 a", "unknown option --chunk<U+2011 NON-BREAKING HYPHEN>size; did you mean"),
        ("--binary=false\xa0a", "--binary=false<U+00A0 NO-BREAK SPACE>a: expected true or false"),
        ("\u2013binary=false a", "<U+2013 EN DASH>binary=false; did you mean '--binary=false'?"),
        ("--scale=-- a", "--scale needs a value"),
        ("--binary= a", "expected true or false"),
        ("--use-gpu=yse a", "did you mean 'yes'?"),
        ("", "required: <model-in>; usage: nnet-demo [options] <model-in> [<out>]"),
        ("a b c", "unrecognized arguments: c"),
        ("--config=absent.conf a", "absent.conf: cannot read"),
        ("--import=absent.py a", "--import=absent.py: FileNotFoundError"),
        ("--import=absent_module a", "No module named 'absent_module'"),
    ],
)
def test_refusals(argv, message):
    with pytest.raises(NnetError, match=re.escape(message)):
        flags().parse(argv.split(" ") if argv else [])


def test_the_command_line_overrides_a_config_which_overrides_a_conf(tmp_path):
    config = tmp_path / "my options"
    config.write_bytes(b"\xef\xbb\xbf--scale=2 # why\r\n\r\n\t--chunk_size=9\r\n--apply-exp")
    conf = [Setting.parse(text, "x.conf:1", Path("conf")) for text in ("--scale=5", "--folder=data", "--binary=0")]
    args = flags().parse(["--chunk-size=3", f"--config={config}", "a"], conf)
    assert (args.scale, args.chunk_size, args.apply_exp, args.binary) == (2.0, 3, True, False)
    assert args.folder == Path("conf/data")


@pytest.mark.parametrize(
    ("line", "message"),
    [("scale=2", "expected --option=value"), ("--scal=2", "unknown option --scal"), ("--config=x", "one --config")],
)
def test_a_fault_in_a_config_names_its_line(tmp_path, line, message):
    (tmp_path / "c").write_text(f"# first\n{line}\n")
    with pytest.raises(ConfigError, match=f"c:2: {message}"):
        flags().parse([f"--config={tmp_path / 'c'}", "a"])


@given(st.lists(st.text("-=_ abeinry10.", max_size=12) | st.sampled_from(["--binary", "--scale=2", "--"]), max_size=4))
def test_any_words_parse_or_are_refused(argv):
    try:
        args = flags().parse(argv)
    except NnetError as error:
        assert "\n" not in str(error)
    else:
        assert args.model_in in argv


def test_help_shows_kaldis_style_and_the_defaults(capsys):
    with pytest.raises(SystemExit):
        flags().parse(["-h"])
    text = " ".join(capsys.readouterr().out.split())
    assert "--chunk-size=N frames (default: 50)" in text and "--optimization.*" in text and "100% of" in text


def test_help_lists_a_group_once_with_all_its_options():
    made = flags()
    with made.group("device"):
        made.option("late", 0, "added later")
    made.option("plain", 0, "in no group")
    before, after = made.format_help().split("\ndevice:\n")
    assert "--plain=N" in before and "--late=N" in after and "--use-gpu" in after


def test_device_comes_before_use_gpu_and_threads_are_set(monkeypatch):
    device = open_device(flags().parse(["--use-gpu=yes", "--device=cpu", "a"]))
    monkeypatch.setattr(device, "threads", 5)
    assert open_device(flags().parse(["--num-threads=1", "a"])).threads == 1


def test_only_an_optional_gpu_may_be_missing(monkeypatch, caplog):
    monkeypatch.setitem(sys.modules, "cupy", None)
    monkeypatch.setattr("nnet.devices.choice._opened", {})
    with pytest.raises(DeviceError, match="--use-gpu=yes"):
        open_device(flags().parse(["--use-gpu=yes", "a"]))
    assert open_device(flags().parse(["--use-gpu=optional", "a"])).name == "cpu"
    assert "using the cpu" in caplog.text
