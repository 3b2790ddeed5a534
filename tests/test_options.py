"""An option means the same, or gets the same error, as a flag, a line of a conf and a keyword."""

from __future__ import annotations

import pickle
import re
from dataclasses import FrozenInstanceError, replace
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from nnet.cli.parsing.flags import Flags, keywords
from nnet.errors import ConfigError, shortened
from nnet.formats.text.settings import keywords_of, read_settings, settings_in_line
from nnet.objectives.chain.options import ChainOptions
from nnet.options import Options, Seed, as_text, option, split_keywords
from nnet.runtime.options import ComputeOptions
from nnet.speech.features.options import MfccOptions
from nnet.training.options import TrainOptions


class DemoOptions(Options):
    IGNORED_FLAGS = frozenset({"old"})

    count: int = option(1, "", at_least=0, below=10)
    share: float | None = option(None, "", above=0, at_most=1)
    loud: bool = option(False, "", flag="sound.loud", shapes_result=False)
    srand: Seed = option(0, "")
    kind: str = option("a", "", choices=("a", "b"))
    note: str = option("", "")
    tags: tuple[str, ...] = option((), "")
    folder: Path | None = option(None, "")


def outcome(make):
    """The options, or the error without its place."""
    try:
        return make()
    except ConfigError as error:
        return str(error).removeprefix("c:1: ")


def by_flags(kind, argv, conf=()):
    flags = Flags("nnet-demo", None)
    flags.options(kind)
    return kind(**keywords(flags.parse(argv, conf), kind))


OPTIONS = [
    (kind, declared)
    for kind in (DemoOptions, TrainOptions, ChainOptions, ComputeOptions, MfccOptions)
    for declared in kind.declared().values()
]
WORDS = ["true", "false", "F", "1", "0", "-1", "2", "0.1", "1e-3", "1.5", "nan", "inf", "9999999999", "b", "adam", ""]


@settings(max_examples=400)
@given(st.sampled_from(OPTIONS), st.sampled_from(WORDS))
def test_text_means_the_same_by_every_way(chosen, text):
    kind, declared = chosen
    line = f"--{declared.flag}={text}"
    wanted = outcome(lambda: kind(**{declared.name: text}))
    assert outcome(lambda: by_flags(kind, [line])) == wanted
    assert outcome(lambda: by_flags(kind, [], settings_in_line(f"{line} # why", "c:1"))) == wanted
    assert outcome(lambda: kind(**keywords_of(settings_in_line(line, "c:1"), kind))) == wanted


@settings(max_examples=300)
@given(
    st.sampled_from([each for each in OPTIONS if each[1].kind in ("bool", "int", "Seed", "float")]),
    st.booleans() | st.integers(-3, 3) | st.integers(-(2**70), 2**70) | st.floats().filter(lambda x: x % 1 != 0),
    st.booleans(),
)
def test_a_python_value_means_what_the_flag_that_spells_it_does(chosen, value, as_numpy):
    kind, declared = chosen
    wanted = outcome(lambda: by_flags(kind, [f"--{declared.flag}={as_text(value)}"]))
    assert outcome(lambda: kind(**{declared.name: np.array(value) if as_numpy else value})) == wanted


def test_values_come_out_in_their_declared_types():
    options = DemoOptions(
        count=3.0, share=np.float32(0.5), loud="false", srand=-(2**40), note=None, tags="t", folder="a b"
    )
    assert list(vars(options).values()) == [3, 0.5, False, -(2**40), "a", "", ("t",), Path("a b")]
    assert type(options.count) is int and type(options.share) is float and "loud" not in options.shaping_result()


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"count": 10}, "--count=10: expected at least 0 and below 10"),
        ({"count": None}, "--count=None: expected an integer"),
        ({"share": [0.5]}, "--share=[0.5]: expected a number"),
        ({"loud": 2}, "--sound.loud=2: expected true or false"),
        ({"note": 3}, "--note=3: expected a string"),
        ({"cuont": 1}, "unknown option 'cuont'; did you mean 'count'?"),
    ],
)
def test_refusals(given, message):
    with pytest.raises(ConfigError, match=re.escape(message)):
        DemoOptions.from_keywords(given)


TEXT = st.text("ab #=-'\\", max_size=8)


@given(st.builds(DemoOptions, st.integers(0, 9), st.floats(0.01, 1), st.booleans(), note=TEXT, tags=st.lists(TEXT)))
def test_a_conf_that_options_write_reads_back_as_them(tmp_path_factory, options):
    conf = tmp_path_factory.getbasetemp() / "written.conf"
    conf.write_text(options.as_conf())
    assert DemoOptions(**keywords_of(read_settings(conf), DemoOptions)) == options
    assert by_flags(DemoOptions, [f"--config={conf}"]) == options


def test_a_file_of_settings_has_kaldis_comments_and_may_hold_ignored_flags(tmp_path):
    (tmp_path / "c").write_text("--sound.loud --old=3\n--count=2#was --count=3\n--note=x#y\n--verbose=1\n")
    assert keywords_of(read_settings(tmp_path / "c"), DemoOptions) == {"loud": True, "count": 2, "note": "x"}


def test_options_are_values():
    options = DemoOptions(2, note="x")
    assert options == pickle.loads(pickle.dumps(options)) == replace(DemoOptions(note="x"), count="2") != DemoOptions()
    assert len({options, DemoOptions(2, note="x")}) == 1 and repr(options).startswith("DemoOptions(count=2, share=None")
    with pytest.raises(FrozenInstanceError):
        options.count = 3


def test_keywords_are_split_among_classes():
    parts = split_keywords({"count": 2, "lwf_scale": 1, "node": "x"}, DemoOptions, (ChainOptions, ComputeOptions))
    assert parts == [{"count": 2}, {"lwf_scale": 1, "node": "x"}]


@given(st.text("a\uc548\udcff\n", max_size=4), st.integers(0, 3000))
def test_no_line_of_an_error_is_long_and_its_ends_are_kept(piece, times):
    message = str(ConfigError(f"my.conf:3: {piece * times}; do this"))
    assert message.startswith("my.conf:3: ") and message.endswith("; do this") and shortened(message) == message
    assert all(len(line.encode(errors="backslashreplace")) < 900 for line in message.split("\n"))
