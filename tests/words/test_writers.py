import json
import re
from pathlib import Path

from hypothesis import given
from hypothesis import strategies as st

from nnet.speech.audio.reading import Recording
from nnet.words.timed.subtitles import cues
from nnet.words.timed.text import TimedText, TimedWord
from nnet.words.timed.writers import TimedOutput


def text_of(written, key="talk", start=0.0, source="talk.wav"):
    """A word each half second. One that starts with ~ has no time."""
    words = [
        TimedWord(word[1:], None, None, 0.0, "", after)
        if word.startswith("~")
        else TimedWord(word, place / 2, place / 2 + 0.4, 0.9, "", after)
        for place, (word, after) in enumerate(re.findall(r"(\S+)(\s*)", written))
    ]
    return TimedText(Recording(key, Path(source), start=start), len(words) / 2, words)


def written(path, *texts):
    TimedOutput(path, [text.recording for text in texts], ".ctm").write(texts)
    return path.read_text("utf-8") if path.exists() else None


def test_each_format_keeps_the_user_s_spelling(tmp_path):
    text = text_of('Say "R&D". ~Never ~said. <Café>')
    ctm = 'talk 1 0.00 0.40 Say 0.90\ntalk 1 0.50 0.40 "R&D". 0.90\ntalk 1 2.00 0.40 <Café> 0.90\n'
    assert written(tmp_path / "a.ctm", text) == written(tmp_path / "a", text) == ctm
    srt = '1\n00:00:00,000 --> 00:00:00,900\nSay "R&D".\n\n2\n00:00:02,000 --> 00:00:02,400\n<Café>\n\n'
    assert written(tmp_path / "a.SRT", text) == srt
    assert written(tmp_path / "a.vtt", text) == (
        'WEBVTT\n\n00:00:00.000 --> 00:00:00.900\nSay "R&amp;D".\n\n00:00:02.000 --> 00:00:02.400\n&lt;Café&gt;\n\n'
    )
    (utterance,) = json.loads(written(tmp_path / "a.json", text))
    assert utterance["words"][2] == {"word": "Never", "start": None, "end": None, "confidence": 0.0}
    assert 'text = """R&D""."' in written(tmp_path / "a.TextGrid", text)


def test_a_textgrid_s_intervals_tile_the_file_even_if_utterances_overlap(tmp_path):
    grid = written(tmp_path / "a.TextGrid", text_of("a b c", "one", 3600), text_of("d e", "two", 3600.2))
    intervals = re.findall(r'xmin = (\S+)\s+xmax = (\S+)\s+text = "(.*)"', grid)
    starts, ends, labels = zip(*intervals)
    assert starts[1:] == ends[:-1] and float(starts[0]) == 0 and ends[-1] == "3601.5"
    assert " ".join(labels).split() == list("adbec") and f"intervals: size = {len(intervals)}" in grid


def test_subtitles_of_several_audio_files_get_a_file_each(tmp_path):
    assert not written(tmp_path / "out.srt", text_of("a", "one", 3661), text_of("b", "../two", source="other.wav"))
    assert "01:01:01,000" in (tmp_path / "out.one.srt").read_text()
    assert len(list(tmp_path.iterdir())) == 2


def test_cues_follow_lines_and_sentences_and_keep_a_missed_word():
    text = text_of("Mr. Smith ~is here. It is\nlate ~now. ~Not ~said. ~So bye")
    assert [cue.label for cue in cues(text.words)] == ["Mr. Smith is here.", "It is", "late now.", "So bye"]


@given(st.lists(st.text("ab,.한", min_size=1, max_size=12), max_size=80))
def test_cues_hold_every_word_and_are_short(words):
    found = list(cues(text_of(" ".join(words)).words))
    assert " ".join(cue.label for cue in found).split() == words
    assert all(cue.end - cue.start <= 7 and cue.label.count("\n") <= 1 and len(cue.label) <= 85 for cue in found)
