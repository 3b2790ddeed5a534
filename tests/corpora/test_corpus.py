import numpy as np
import pytest
import soundfile

from nnet.corpora.corpus import read_corpus
from nnet.corpora.problems import Problems
from nnet.errors import ConfigError

SAID = [("a", "Hello, there", 0.5), ("b", "café", 0.25)]


@pytest.fixture
def folder(tmp_path):
    for key, _, seconds in SAID:
        soundfile.write(tmp_path / f"{key}.wav", np.zeros(int(8000 * seconds), np.int16), 8000)
    return tmp_path


def read(data, **options):
    problems = Problems()
    corpus = read_corpus(data, problems, **options)
    corpus.find_audio(problems)
    problems.raise_if_any()
    corpus.check_audio(problems, data if data.is_dir() else data.parent)
    problems.raise_if_any()
    return corpus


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
    assert (summary(corpus), corpus.untranscribed) == (SAID[:1], ["b"])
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
