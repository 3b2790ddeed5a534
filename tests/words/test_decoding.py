"""nnet-transcribe and nnet-score on the toy language."""

import json
import shutil

import numpy as np
import pytest
import soundfile
from support.toy_language import DATA, RATE, write_corpus

from nnet.words.recognition import decoder
from nnet.words.recognition.scoring import score
from nnet.words.recognition.transcription import transcribe

pytest.importorskip("vosk")

MODEL = DATA / "model"


def with_graph(name, folder):
    shutil.copytree(MODEL, folder, ignore=shutil.ignore_patterns("graph"))
    shutil.copytree(DATA / name, folder / "graph")
    return folder


def as_said(text):
    """The model's "its" and "it's" sound the same."""
    return text.replace("its", "it's").split()


@pytest.mark.parametrize("graph", ["ngram", "lookahead"])
def test_score_prints_the_errors_with_a_grammar_for_either_kind_of_graph(cli, tmp_path, graph):
    said = write_corpus(data := tmp_path / "data", 3, seed=8)
    words = [word for text, _ in said.values() for word in text]
    (data / "s8u000.txt").write_text(" ".join(["[laughter]", *said["s8u000"][0], "<noise> Zebra!"]), "utf-8")
    (tmp_path / "phrases").write_text("dog\nCafé\nit's\neither\n", "utf-8")
    flags = f"--grammar={tmp_path}/phrases", f"--hypotheses={tmp_path}/decoded"
    printed = cli("score", *flags, with_graph(graph, tmp_path / "model"), data).out
    assert f"of {len(words) + 1} words: 0 substitutions, 1 deletions, 0 insertions" in printed
    letters = len("".join(words).replace("'", "")) + 5
    assert f"of {letters} characters: 0 substitutions, 5 deletions, 0 insertions" in printed
    assert (tmp_path / "decoded").read_text("utf-8").splitlines() == [" ".join([key, *said[key][0]]) for key in said]


def test_a_grammar_that_cannot_be_obeyed_is_refused(cli, tmp_path):
    write_corpus(data := tmp_path / "data", 1, seed=8)
    (phrases := tmp_path / "phrases").write_text("dog\na zebra\n")
    assert "only for a model with HCLr.fst" in cli("score", f"--grammar={phrases}", MODEL, data, status=1).err
    model = with_graph("ngram", tmp_path / "model")
    assert "lacks zebra (line 2)" in cli("transcribe", f"--grammar={phrases}", model, data, status=1).err


def test_a_result_depends_on_neither_the_order_nor_the_threads(tmp_path):
    """The audio is so faint that the dither decides what is decoded."""
    shutil.copytree(MODEL, model := tmp_path / "model")
    with (model / "conf/mfcc.conf").open("a") as conf:
        conf.write("\n--dither=2000\n")
    write_corpus(tmp_path / "data", 12, seed=1)
    files = sorted((tmp_path / "data").glob("*.wav"))
    forwards, backwards = transcribe(model, files, num_threads=1), transcribe(model, files[::-1], num_threads=3)
    assert [each.words for each in forwards] == [each.words for each in backwards[::-1]]
    assert [each.words for each in forwards] != [each.words for each in transcribe(MODEL, files)]


def test_a_long_recording_at_another_rate_is_transcribed_with_times(cli, tmp_path, monkeypatch):
    monkeypatch.setattr(decoder, "_SHORTEST_PIECE", 3)
    monkeypatch.setattr(decoder, "_LONGEST_PIECE", 8)
    ((words, times),) = write_corpus(tmp_path, 1, seed=4, words=(50, 51)).values()
    samples = soundfile.read(tmp_path / "s4u000.wav")[0]
    soundfile.write(tmp_path / "talk.flac", np.fft.irfft(np.fft.rfft(samples), 2 * len(samples)) * 2, 2 * RATE)
    (phrases := tmp_path / "phrases").write_text("dog\ncafé\nit's\neither\n", "utf-8")
    model = with_graph("ngram", tmp_path / "model")
    cli("transcribe", f"--grammar={phrases}", model, tmp_path / "talk.flac", tmp_path / "out.json")
    (found,) = json.loads((tmp_path / "out.json").read_text("utf-8"))
    assert found["text"].split() == words and found["seconds"] == pytest.approx(len(samples) / RATE, abs=0.01)
    assert [word["start"] for word in found["words"]] == pytest.approx([start for start, _ in times], abs=0.5)
    assert all(0 < word["confidence"] <= 1 for word in found["words"])


def test_several_recordings_are_printed_with_their_keys(cli, tmp_path):
    said = write_corpus(tmp_path, 2, seed=8)
    lines = cli("transcribe", MODEL, *sorted(tmp_path.glob("*.wav"))).out.splitlines()
    assert list(map(as_said, lines)) == [[key, *words] for key, (words, _) in said.items()]
    assert "is also the key" in cli("transcribe", MODEL, tmp_path, tmp_path / "s8u000.wav", status=1).err


def test_no_output_replaces_an_input(cli, tmp_path):
    write_corpus(tmp_path, 1, seed=1)
    model = shutil.copytree(MODEL, tmp_path / ".model")
    assert "also an input" in cli("score", f"--hypotheses={tmp_path}/s1u000.txt", model, tmp_path, status=1).err
    assert "also an input" in cli("transcribe", model, tmp_path, model / "graph/words.txt", status=1).err


LAYOUTS = {
    "prepare_online_decoding.sh": ("final.mdl", "conf/mfcc.conf", "graph_tgsmall"),
    "Zamia": ("model/final.mdl", "conf/mfcc_hires.conf", "model/graph"),
    "older Vosk": ("final.mdl", "mfcc.conf", "."),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_other_layouts_score_as_vosk_s_does(tmp_path, layout):
    network, features, graph = (tmp_path / "model" / name for name in LAYOUTS[layout])
    for source, target in ((MODEL / "am/final.mdl", network), (MODEL / "conf/mfcc.conf", features)):
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(source, target)
    shutil.copytree(MODEL / "graph", graph, dirs_exist_ok=True)
    if layout == "prepare_online_decoding.sh":
        features.with_name("online.conf").write_text("--feature-type=mfcc\n--mfcc-config=/gone/conf/mfcc.conf\n")
    said = write_corpus(tmp_path / "data", 3, seed=8)
    hypotheses = score(tmp_path / "model", tmp_path / "data").hypotheses
    assert [as_said(text) for text in hypotheses.values()] == [words for words, _ in said.values()]


def test_a_recording_that_ends_at_an_endpoint_does_not_reach_into_the_next(tmp_path):
    """The pauses have every length, so that one of them ends just where Vosk finds the end of a sentence."""
    write_corpus(tmp_path, 1, seed=4)
    speech = soundfile.read(tmp_path / "s4u000.wav")[0]
    files = [tmp_path / f"{pause}.wav" for pause in range(15)]
    for pause, path in enumerate(files):
        soundfile.write(path, np.append(speech, np.zeros(pause * RATE // 5)), RATE)
    alone = [transcribe(MODEL, path)[0].words for path in files]
    assert [each.words for each in transcribe(MODEL, files, num_threads=1)] == alone
