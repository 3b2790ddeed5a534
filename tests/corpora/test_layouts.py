"""Each layout, in small, with the oddities of the real corpus. Every recording lasts two seconds."""

import gzip
import json

import numpy as np
import pytest
import soundfile
from support.corpora import read, segments

from nnet.errors import ConfigError

AUDIO = None  # as a file's contents


def make(folder, files):
    for name, contents in files.items():
        (path := folder / name).parent.mkdir(parents=True, exist_ok=True)
        if contents is AUDIO:
            soundfile.write(path, np.zeros(16000, np.int16), 8000, format="FLAC" if path.suffix == ".flac" else "WAV")
        else:
            path.write_bytes(contents if isinstance(contents, bytes) else contents.encode())


def lines(*objects):
    return "".join(json.dumps(each) + "\n" for each in objects)


def textgrid(**tiers):
    """In Praat's short text format."""
    rows = ['File type = "ooTextFile"', 'Object class = "TextGrid"', "", 0, 2, "<exists>", len(tiers)]
    for name, intervals in tiers.items():
        rows += ['"IntervalTier"', f'"{name}"', 0, 2, len(intervals)]
        rows += [row for start, end, text in intervals for row in (start, end, f'"{text}"')]
    return "".join(f"{row}\n" for row in rows)


RECORDING = {"id": "r", "sources": [{"type": "file", "channels": [0], "source": "a.wav"}], "sampling_rate": 8000}
SUPERVISION = {"id": "s", "recording_id": "r", "start": 0.5, "duration": 0.75, "channel": 0, "text": "one"}
CUT = {"id": "c", "start": 0.25, "duration": 1.5, "supervisions": [SUPERVISION], "recording": RECORDING}

SRT = (
    "\ufeff1\r\n00:00:00,100 --> 00:00:00,900\r\n<i>One,</i>\r\ntwo\r\n\r\n"
    "2\r\n00:00:01,000 --> 00:00:02,000\r\n{\\an8}42\r\n"
)
VTT = """WEBVTT - a title

NOTE not spoken

intro
00:00.100 --> 00:00.900 align:start
<v Ann>One,
two

NOTE nor this

second cue
00:01.000 --> 00:02.000
&gt;&gt; 42
"""
ROLLING_VTT = """WEBVTT
Kind: captions

00:00:00.100 --> 00:00:00.900
\x20
one<00:00:00.500><c> two</c>

00:00:00.900 --> 00:00:00.910
one two
\x20

00:00:00.910 --> 00:00:02.000
one two
three<00:00:01.500><c> four</c>
"""
ROLLING_SRT = "".join(
    f"{number}\n00:00:0{number},000 --> 00:00:0{number},900\n{text}\n\n"
    for number, text in enumerate([">> Ann: one", ">> Ann: one\ntwo", "two\ntwo", "two\n- DR. BO: at 3:30"])
)
SUBTITLED = [("a.wav", 0, 2, "One, two\n42")]

# The files; what is given as the data; and each utterance's file, start, end and text.
CASES = {
    "LJSpeech": (
        {
            "metadata.csv": 'LJ-1|"Dr. No, 1|"Doctor No, one\nLJ-2|two"\n',
            "wavs/LJ-1.wav": AUDIO,
            "wavs/LJ-2.wav": AUDIO,
        },
        [".", "metadata.csv"],
        [("LJ-1.wav", 0, 2, '"Doctor No, one'), ("LJ-2.wav", 0, 2, 'two"')],
    ),
    "a speaker in the middle": (
        {"l.txt": "a.wav|7|one two\n", "a.wav": AUDIO},
        ["l.txt"],
        [("a.wav", 0, 2, "one two")],
    ),
    "a speaker at the end": ({"l.txt": "a.wav|one two|7\n", "a.wav": AUDIO}, ["l.txt"], [("a.wav", 0, 2, "one two")]),
    "NeMo": (
        {
            "m.json": lines(
                {"audio_filepath": "a.wav", "duration": 0.5, "text": "one"},
                {"audio_filepath": "a.wav", "offset": 0.5, "duration": 1, "text": "two", "lang": "en"},
                {"audio_filepath": "b.wav", "offset": None, "duration": 1.95, "text": "all"},
            ),
            "a.wav": AUDIO,
            "b.wav": AUDIO,
        },
        [".", "m.json"],
        [("a.wav", 0, 0.5, "one"), ("a.wav", 0.5, 1.5, "two"), ("b.wav", 0, 2, "all")],
    ),
    "a JSON array": (
        {"m.json": json.dumps([{"audio": {"path": "a.wav"}, "sentence": "one"}], indent=1), "a.wav": AUDIO},
        ["m.json"],
        [("a.wav", 0, 2, "one")],
    ),
    "Hugging Face": (
        {
            "test/metadata.jsonl": lines({"file_name": "b.wav", "transcription": "one"}),
            "test/b.wav": AUDIO,
            "train/metadata.csv": "file_name,transcription\ndata/a.wav,two\n",
            "train/data/a.wav": AUDIO,
        },
        ["."],
        [("b.wav", 0, 2, "one"), ("a.wav", 0, 2, "two")],
    ),
    "Common Voice": (
        {
            "train.tsv": "client_id\tpath\tsentence_id\tsentence\tup_votes\tdown_votes\tsegment\n"
            'x\ta.wav\t9f\tSay "one\t2\t0\t\n',
            "clips/a.wav": AUDIO,
        },
        ["train.tsv"],
        [("a.wav", 0, 2, 'Say "one')],
    ),
    "LibriSpeech": (
        {"SPEAKERS.TXT": ";", "dev/19/8/19-8.trans.txt": "19-8-0000 ONE TWO\n", "dev/19/8/19-8-0000.flac": AUDIO},
        [".", "dev/19/8/19-8.trans.txt"],
        [("19-8-0000.flac", 0, 2, "ONE TWO")],
    ),
    "LibriTTS": (
        {"SPEAKERS.txt": ";", "8/a.original.txt": "Dr.", "8/a.normalized.txt": "Doctor", "8/a.wav": AUDIO},
        ["."],
        [("a.wav", 0, 2, "Doctor")],
    ),
    "MLS": (
        {"transcripts.txt": "1_2_0\tone\n", "segments.txt": "1_2_0\turl\t1\t3\n", "audio/1/2/1_2_0.flac": AUDIO},
        ["."],
        [("1_2_0.flac", 0, 2, "one")],
    ),
    "AISHELL": (
        {"transcript/aishell_transcript_v0.8.txt": "B1 你 好\n", "wav/train/S2/B1.wav": AUDIO},
        ["."],
        [("B1.wav", 0, 2, "你 好")],
    ),
    "CMU ARCTIC": (
        {"etc/txt.done.data": '( a1 "One, two." )\n', "wav/a1.wav": AUDIO},
        ["."],
        [("a1.wav", 0, 2, "One, two.")],
    ),
    "VoxForge": ({"etc/PROMPTS": "ann-1/mfc/a1 ONE\n", "wav/a1.wav": AUDIO}, ["."], [("a1.wav", 0, 2, "ONE")]),
    "TIMIT": ({"SA1.TXT": "0 16000 One.\n", "SA1.PHN": "", "SA1.WAV": AUDIO}, ["."], [("SA1.WAV", 0, 2, "One.")]),
    "VCTK": (
        {"txt/p1/p1_1.txt": "One.\n", "speaker-info.txt": "", "wav48_silence_trimmed/p1/p1_1_mic1.flac": AUDIO},
        ["."],
        [("p1_1_mic1.flac", 0, 2, "One.")],
    ),
    "FLEURS": (
        {"dev.tsv": "3\t12.wav\tOne!\tone\to n e |\t16000\tMALE\n", "audio/dev/12.wav": AUDIO},
        ["dev.tsv"],
        [("12.wav", 0, 2, "one")],
    ),
    "TED-LIUM": (
        {
            "stm/t.stm": ";; notes\nt 1 gap 0 0.5 <o,,unknown> ignore_time_segment_in_scoring\n"
            "t 1 ann 0.5 1.5 <o,f0,female> {NOISE} it 's the(2) <sil> one\n",
            "sph/t.wav": AUDIO,
        },
        [".", "stm", "stm/t.stm"],
        [("t.wav", 0.5, 1.5, "it's the <sil> one")],
    ),
    "Lhotse's cuts": (
        {"cuts.jsonl.gz": gzip.compress(lines(CUT).encode()), "a.wav": AUDIO},
        [".", "cuts.jsonl.gz"],
        [("a.wav", 0.75, 1.5, "one")],
    ),
    "Lhotse's supervisions": (
        {"x_supervisions.jsonl": lines(SUPERVISION), "x_recordings.jsonl": lines(RECORDING), "a.wav": AUDIO},
        [".", "x_supervisions.jsonl"],
        [("a.wav", 0.5, 1.25, "one")],
    ),
    "SRT": ({"a.srt": SRT, "a.wav": AUDIO}, [".", "a.wav", "a.srt"], SUBTITLED),
    "VTT": ({"a.en-GB.vtt": VTT, "a.wav": AUDIO}, [".", "a.wav", "a.en-GB.vtt"], SUBTITLED),
    "YouTube's VTT": ({"a.vtt": ROLLING_VTT, "a.wav": AUDIO}, ["."], [("a.wav", 0, 2, "one two\nthree four")]),
    "rolling, with speakers": (
        {"a.srt": ROLLING_SRT, "a.wav": AUDIO},
        ["."],
        [("a.wav", 0, 2, "one\ntwo\ntwo\nat 3:30")],
    ),
    "a speaker's name at the end": (
        {"l.txt": "a|one two three|Bo Li\n", "a.wav": AUDIO},
        ["l.txt"],
        [("a.wav", 0, 2, "one two three")],
    ),
    "inner times": (
        {"m.jsonl": lines({"audio": "a.wav", "text": "one", "segment": {"start": 0.25, "end": 1}}), "a.wav": AUDIO},
        ["m.jsonl"],
        [("a.wav", 0.25, 1, "one")],
    ),
    "text before subtitles": ({"a.srt": SRT, "a.txt": "one", "a.wav": AUDIO}, ["."], [("a.wav", 0, 2, "one")]),
    "a TextGrid of speakers": (
        {
            "a.TextGrid": textgrid(ann=[(0, 1, "café"), (1, 2, "")], bo=[(1.5, 2, "two")]).encode("utf-16"),
            "a.wav": AUDIO,
        },
        ["."],
        [("a.wav", 0, 1, "café"), ("a.wav", 1.5, 2, "two")],
    ),
    "an aligner's TextGrid": (
        {"a.TextGrid": textgrid(words=[(0, 1, "one"), (1, 2, "two")], phones=[(0, 2, "w")]), "a.wav": AUDIO},
        ["."],
        [("a.wav", 0, 2, "one two")],
    ),
    "a mixture": (
        {"a.lab": "one", "a.wav": AUDIO, "b.wav": AUDIO, "x.trans.txt": "a wrong\nb two\n"},
        ["."],
        [("a.wav", 0, 2, "one"), ("b.wav", 0, 2, "two")],
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_a_layout_is_read(tmp_path, name):
    files, givens, expected = CASES[name]
    make(tmp_path, files)
    for given in givens:
        corpus = read(tmp_path / given)
        assert (segments(corpus), corpus.untranscribed) == (expected, [])
        assert len({entry.key for entry in corpus.entries}) == len(expected)


@pytest.mark.parametrize(
    ("files", "given", "error"),
    [
        ({"train.tsv": "", "dev.tsv": ""}, ".", "several manifests.*dev.tsv, train.tsv"),
        ({}, ".", "found no transcripts"),
        ({}, "a.wav", r"^\S+: expected its transcript beside it[^\n]*$"),
        ({"m.csv": "a.wav,one,0.25,1\n"}, "m.csv", "further columns need a header"),
        ({"m.json": lines({"wav": "a.wav", "text": "x", "times": [0, 1]})}, "m.json", "'times.0' and 'times.1' may"),
        ({"a.en.srt": SRT, "a.fr.srt": SRT}, ".", "a.fr.srt is for the same recording"),
        ({"a.srt": "just text"}, ".", "a.srt: expected subtitles"),
        ({"a.vtt": "just text"}, ".", "a.vtt: this is not WebVTT"),
        ({"a.TextGrid": "just text"}, ".", "a.TextGrid: this is not a TextGrid"),
        ({"m.jsonl": '{"path": "a.wav", "text": "x"}\n{"path"\n'}, "m.jsonl", "m.jsonl: line 2: expected a JSON"),
        ({"m.jsonl.gz": gzip.compress(b"{}" * 99)[:-9]}, "m.jsonl.gz", "m.jsonl.gz: it is truncated"),
        ({"c.jsonl": lines(CUT | {"recording": RECORDING | {"transforms": [{"name": "Speed"}]}})}, ".", "perturbed"),
        ({"metadata.csv": "a|one\nb|two\n"}, ".", "line 2.*there is no such audio file"),
        ({"x.trans.txt": "b one\n", "1/b.wav": AUDIO, "2/b.wav": AUDIO}, ".", "'b' could be"),
        ({"t.stm": "a 1 ann 0.5\n"}, ".", "t.stm: line 1: expected a recording"),
    ],
)
def test_a_fault_is_named(tmp_path, files, given, error):
    make(tmp_path, {"a.wav": AUDIO} | files)
    with pytest.raises(ConfigError, match=error):
        read(tmp_path / given)


def test_a_linked_subfolder_is_read(tmp_path):
    make(tmp_path, {"data/a.wav": AUDIO, "data/a.txt": "one", "more/b.wav": AUDIO, "more/b.txt": "two"})
    (tmp_path / "data/more").symlink_to("../more")
    assert [entry.text for entry in read(tmp_path / "data").entries] == ["one", "two"]
