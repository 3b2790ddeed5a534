import unicodedata

import pytest
from hypothesis import given
from hypothesis import strategies as st

from nnet.errors import ConfigError
from nnet.words.lexicon.vocabulary import Vocabulary, Word

WORDS = ["it's", "café", "well", "known", "x-ray", "US", "us", "mr.", "[noise]", "제로", "3", "5", "straße"]


def matched(text, vocabulary=None):
    words = (vocabulary or Vocabulary(WORDS)).match(text)
    return " ".join("+".join(word.spelling) or f"?{word.text}" for word in words)


@pytest.mark.parametrize(
    ("typed", "expected"),
    [
        ("It\N{RIGHT SINGLE QUOTATION MARK}s a CAFÉ!", "it's ?a café"),
        (unicodedata.normalize("NFD", "Café 제로。"), "café 제로"),
        ('"Well-known" \N{EM DASH} X-ray...', "well+known x-ray"),
        ("US us Us", "US us us"),
        ("Mr., [NOISE].", "mr. [noise]"),
        ("3.5 & 5%", "?3.5 ?& ?5%"),
        ("well\N{NO-BREAK SPACE}\N{ZERO WIDTH SPACE}known STRASSE", "well known straße"),
        ("Well-read,", "?well-read"),
    ],
)
def test_transcripts_are_matched_as_people_type_them(typed, expected):
    assert matched(typed) == expected


@pytest.mark.parametrize(
    ("words", "typed", "expected"),
    [
        ("마을 마 을 에서 에 서 ted", "마을에서, TED에 마을뷁", "마을+에서 ted+에 ?마을뷁"),
        ("我们 我 们 喜欢 北京 大学 ok", "「我们喜欢北京、大学OK。」鼐鼐我", "我们 喜欢 北京 大学 ok ?鼐鼐 我"),
        ("私 は 学生 です コーヒー", "私はコーヒーです。", "私 は コーヒー です"),
        ("l' usine qu' il john 's", "L\N{RIGHT SINGLE QUOTATION MARK}usine qu'il John's", "l'+usine qu'+il john+'s"),
        ("the re sa there a", "Theresa", "?theresa"),
        ("masse maße", "Maße MASSE Masse", "maße masse masse"),
        ("MASSE MAßE", "Maße masse", "MAßE MASSE"),
        ("Masse Maße", "maße masse", "Maße Masse"),
        ("istanbul \u0131ş\u0131k", "İstanbul Iş\u0131k", "istanbul \u0131ş\u0131k"),
        ("laughter noise door a", "[laughter] a<noise> {door slams}, (Laughter) <i>a</i> (door) ♪", "a a door"),
    ],
)
def test_pieces_case_and_tags(words, typed, expected):
    assert matched(typed, Vocabulary(words.split())) == expected


@given(st.text("wel knos'-.«»[]<>\n我们、제로") | st.text())
def test_the_words_keep_all_of_the_user_s_text(text):
    if words := Vocabulary([*WORDS, "我", "제"]).match(text):
        assert "".join(word.before + word.written + word.after for word in words) == unicodedata.normalize("NFC", text)


def test_a_lexicon_of_phones_gets_a_short_error(tmp_path):
    (tmp_path / "extra").write_text("".join(f"word{number} W ER D {'Z' * 500}\n" for number in range(500)))
    with pytest.raises(ConfigError, match="not phones") as error:
        Vocabulary(WORDS).with_lexicon(tmp_path / "extra")
    assert len(str(error.value)) < 1000


@given(st.text())
def test_any_text_gives_words_of_the_model_or_unknown_ones(text):
    for word in Vocabulary(WORDS).match(text):
        assert word.text
        assert set(word.spelling) <= set(WORDS)


def test_a_lexicon_spells_new_words_with_old_ones(tmp_path):
    (tmp_path / "extra").write_bytes("\ufeffWelkafe\twell  Café \r\n\r\n".encode())
    vocabulary = Vocabulary(WORDS).with_lexicon(tmp_path / "extra")
    assert vocabulary.match("WELKAFE!") == [Word("welkafe", ("well", "café"))]


def test_all_faults_of_a_lexicon_are_listed(tmp_path):
    (tmp_path / "extra").write_text("one wun\ntwo\none well\n")
    with pytest.raises(
        ConfigError, match=r"line 1: the model lacks 'wun'; line 2: 'two' needs.*line 3: 'one' is spelt"
    ):
        Vocabulary(WORDS).with_lexicon(tmp_path / "extra")
