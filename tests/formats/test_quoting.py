import pytest
from hypothesis import given
from hypothesis import strategies as st

from nnet.errors import ConfigError, FormatError
from nnet.formats.io.files import read_text
from nnet.formats.text.config import ConfigLine, to_ints
from nnet.formats.text.quoting import name_lookalikes
from nnet.scalars import to_float


@pytest.mark.parametrize(
    ("text", "wanted"),
    [
        ("\u22121", "<U+2212 MINUS SIGN>1"),
        ("a\xa0b", "a<U+00A0 NO-BREAK SPACE>b"),
        ("a\u200b", "a<U+200B ZERO WIDTH SPACE>"),
        ("\u201ca", "<U+201C LEFT DOUBLE QUOTATION MARK>a"),
        ("1\uff0c2", "1<U+FF0C FULLWIDTH COMMA>2"),
        ("\u043eutput", "<U+043E CYRILLIC SMALL LETTER O>utput"),
        ("été выход 出力 제로", "été выход 出力 제로"),
    ],
)
def test_only_lookalikes_are_named(text, wanted):
    assert name_lookalikes(text) == wanted


@given(st.text())
def test_a_message_may_pass_through_twice(text):
    assert name_lookalikes(name_lookalikes(text)) == name_lookalikes(text)


def test_config_lines_and_file_names_name_them():
    line = ConfigLine.parse("component scale=\u22120.5 offsets=\u20131,0", "x:1")
    with pytest.raises(ConfigError, match=r"x:1: scale=<U\+2212 MINUS SIGN>0.5: expected a number"):
        line.take("scale", to_float)
    with pytest.raises(ConfigError, match="EN DASH"):
        line.take("offsets", to_ints)
    with pytest.raises(ConfigError, match="NON-BREAKING HYPHEN"):
        ConfigLine.parse("component input\u2011dim=3")
    with pytest.raises(FormatError, match="LEFT SINGLE QUOTATION MARK"):
        read_text("\u2018absent\u2019")
