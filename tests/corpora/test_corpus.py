import csv
import re

import numpy as np
import pytest
import soundfile
from hypothesis import given
from hypothesis import strategies as st
from support.corpora import read, segments

from nnet.errors import ConfigError

SAID = [("a", "Hello, there", 0.5), ("b", "café", 0.25)]


@pytest.fixture
def folder(tmp_path):
    for key, _, seconds in SAID:
        soundfile.write(tmp_path / f"{key}.wav", np.zeros(int(8000 * seconds), np.int16), 8000)
    return tmp_path


def summary(corpus):
    return [(entry.key, entry.text, entry.seconds) for entry in corpus.entries]


@pytest.mark.parametrize(
    "manifest",
    [
        'audio,text\na.wav,"Hello, there"\nb.wav,café\n',
        '\ufeffText; Audio \r\n\r\nHello, there; a.wav\r\n"café" ;b.wav  \r\n;\r\n',
        "client_id\tpath\tsentence\tvotes\nx\ta.wav\tHello, there\t1\nx\tb.wav\tcafé\t2",
        "a.wav\tHello, there\nb.wav\tcafé\n",
        "a.wav|Hello, there\nb.wav|café\n",
        "sep=;\r\naudio;text\r\na.wav;Hello, there\r\nb.wav;café\r\n",
        'Our "calls, 2024\n\nexported by: Ann\naudio\ttext\na.wav\tHello, there\nb.wav\tcafé\n',
    ],
)
def test_manifests(folder, manifest):
    (folder / "list.csv").write_bytes(manifest.encode())
    assert summary(read(folder / "list.csv")) == SAID


def test_a_manifest_can_cut_segments(folder):
    (folder / "list.csv").write_text("audio,start,end,text\na.wav,0,0.125,one\na.wav,0.25,,two\n")
    assert summary(read(folder / "list.csv")) == [("a", "one", 0.125), ("a#2", "two", 0.25)]


def test_seconds_have_a_decimal_comma_between_semicolons(folder):
    (folder / "list.csv").write_text("audio;start;end;text\na.wav;0,25;0,375;one, two\n")
    assert summary(read(folder / "list.csv")) == [("a", "one, two", 0.125)]


@pytest.mark.parametrize(
    ("titles", "cells"),
    [
        ("start_time,end_time", "0.125,0.375"),
        ("Start (s),End (s)", "0.125,0.375"),
        ("start,stop", "0.125,0.375"),
        ("BEGIN,DURATION", "0.125,0.25"),
        ("offset,duration", "0.125,0.25"),
        ("onset,offset", "0.125,0.375"),
        ("segmentStartMs,end [ms]", "125,375"),
        ("starttime,endtime", "00:00:00.125,0:00.375"),
        ("From,To", '"0,125","00:00:00,375"'),
        ("start,end,time of day", "0.125,0.375,12:30"),
    ],
)
def test_times_under_other_titles_are_used(folder, titles, cells):
    (folder / "list.csv").write_text(f"audio,text,{titles}\na.wav,one,{cells}\n")
    assert segments(read(folder / "list.csv")) == [("a.wav", 0.125, 0.375, "one")]


@pytest.mark.parametrize(
    ("titles", "cells", "named"),
    [
        ("start_sample,end_sample", "1000,3000", "'start_sample' and 'end_sample' may hold times"),
        ("t0,t1", "0,1", "'t0' and 't1' may hold times"),
        ("Anfang,Ende", "0.125,0.375", "'Anfang' and 'Ende' may hold times"),
        ("timestamp", "0:00.125", "'timestamp' may hold times"),
        ("start,fin", "0,1", "'fin' may hold times"),
        ("start", "0\na.wav,two,0.25", "line 3.*the same audio has another transcript"),
        ("start,start_ms", "0.125,125", "both 'start' and 'start_ms'"),
        ("duration,start,stop", "0.25,1000,3000", "'stop' and 'duration' disagree"),
        ("start_ms,end_ms", '0,"1,250"', "column 'end_ms': expected a time"),
        ("start,end", "soon,later", "line 2: column 'start'"),
        ("de,a", "0,1\na.wav,two,1,2", "line 3.*the same audio has another transcript"),
    ],
)
def test_other_columns_that_may_be_times_are_refused_by_name(folder, titles, cells, named):
    (folder / "list.csv").write_text(f"audio,text,{titles}\na.wav,one,{cells}\n")
    with pytest.raises(ConfigError, match=named):
        read(folder / "list.csv")


def test_columns_that_are_no_positions_leave_the_whole_recording(folder):
    titles = "from,to,created_time,timestamp,length,duration[ms],up_votes,down_votes"
    (folder / "list.csv").write_text(f"audio,text,{titles}\na.wav,one,ann,bo,2024-01-02,1700000000,3,470,0,2\n")
    assert summary(read(folder / "list.csv")) == [("a", "one", 0.5)]


@given(st.sampled_from(",;|\t"), st.permutations(range(4)), st.text("ab é,;|'\"", min_size=1), st.booleans())
def test_whatever_the_csv_module_writes_is_read_back(folder, delimiter, order, text, quotes_all):
    rows = [["File Name", "Sentence", "Begin", "End"], ["a.wav", f"x{text}y", "0.125", "0.375"]]
    with (folder / "list.csv").open("w", encoding="utf-8", newline="") as file:
        quoting = csv.QUOTE_ALL if quotes_all else csv.QUOTE_MINIMAL
        csv.writer(file, delimiter=delimiter, quoting=quoting).writerows([row[n] for n in order] for row in rows)
    ((name, start, end, got),) = segments(read(folder / "list.csv"))
    assert (name, start, end) == ("a.wav", 0.125, 0.375)
    assert re.findall(r"\w+", got) == re.findall(r"\w+", rows[1][1])


def test_lines_keep_their_numbers_under_a_title(folder):
    (folder / "list.tsv").write_text("Calls\n\naudio\ttext\na.wav\tone\ttwo\n")
    with pytest.raises(ConfigError, match="line 4: expected 2 cells, found 3; a cell cannot hold a tab"):
        read(folder / "list.tsv")


def test_all_faults_of_a_manifest_are_listed(folder):
    (folder / "list.csv").write_text("audio,text\na.wav,Hello, there\nc.wav,gone\n,nothing\n")
    with pytest.raises(ConfigError, match=r"(?s)3 things.*line 2: expected 2 cells.*line 4: it names no.*c\.wav"):
        read(folder / "list.csv")


def test_audio_with_text_files(folder):
    (folder / "a.txt").write_bytes(b"\xef\xbb\xbfHello,\r\nthere\r\n")
    corpus = read(folder)
    assert (summary(corpus), corpus.untranscribed) == ([("a", "Hello,\nthere", 0.5)], ["b"])
    (folder / "c.txt").write_text("its audio is lost")
    with pytest.raises(ConfigError, match=r"c\.txt: there is no audio"):
        read(folder)


def test_a_kaldi_folder_with_segments_and_a_command(folder):
    (folder / "wav.scp").write_text(f"a cat {folder}/a.wav |\nb b.wav\n")
    (folder / "segments").write_text("a1 a 0 0.125\na2 a 0.25 0.5\nb1 b 0 0.25\n")
    (folder / "text").write_text("a1 one\na2\ttwo  words \n")
    (folder / "utt2spk").write_text("a1 x\na2 y\n")
    corpus = read(folder, allow_pipes=True)
    assert summary(corpus) == [("a1", "one", 0.125), ("a2", "two words", 0.25)]
    assert ([entry.speaker for entry in corpus.entries], corpus.untranscribed) == (["x", "y"], ["b1"])
    (folder / "a.wav").unlink()
    assert len(corpus.entries[1].recording.read().samples) == 2000  # the command does not run again


def test_damaged_audio_is_listed(folder):
    for key in "ab":
        (folder / f"{key}.wav").write_text("not sound")
        (folder / f"{key}.txt").write_text("word")
    with pytest.raises(ConfigError, match=r"(?s)2 things.*a\.wav: cannot be read.*b\.wav: cannot be read"):
        read(folder)
