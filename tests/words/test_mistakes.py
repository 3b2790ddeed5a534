"""What people give nnet-align, nnet-transcribe and nnet-score by mistake loses nothing, and gets the true cause."""

import pytest
from support.toy_language import DATA, write_corpus

import nnet
from nnet.errors import ConfigError

MODEL = DATA / "model"


@pytest.fixture
def files(tmp_path):
    """Two recordings and their transcripts, which must end as they began."""
    write_corpus(tmp_path, 2, seed=0)
    contents = {path: path.read_bytes() for path in sorted(tmp_path.iterdir())}
    yield list(contents)
    assert {path: path.read_bytes() for path in contents} == contents


def test_no_output_replaces_a_recording(files, cli):
    _, first, _, second = files
    for command in (["align", MODEL, first], ["export", MODEL], ["copy", MODEL / "am/final.mdl"]):
        assert "would replace a recording" in cli(*command, second, status=1).err


def test_no_output_replaces_a_transcript(files, cli):
    own_text, sound, other_text, _ = files
    for program, text in (("transcribe", own_text), ("align", other_text)):
        assert "would replace the transcript of" in cli(program, MODEL, sound, text, status=1).err


def test_an_output_of_an_unknown_kind_is_not_taken_for_audio(files, cli):
    assert "must end in one of .ctm" in cli("transcribe", MODEL, files[1], "words.tsv", status=1).err


def test_a_transcript_in_another_encoding_is_refused(tmp_path):
    write_corpus(tmp_path, 1, seed=0)
    (tmp_path / "s0u000.txt").write_text("dog café", "cp1252")
    with pytest.raises(ConfigError, match=r"s0u000\.txt.*'caf.' is not UTF-8"):
        nnet.align(MODEL, tmp_path)


def test_samples_are_not_taken_for_file_names():
    with pytest.raises(ConfigError, match="write samples to a file"):
        nnet.transcribe(MODEL, ([0.0] * 800, 8000))
