"""nnet-finetune and nnet-recover, from end to end, on the toy language."""

import csv
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from conftest import ROOT
from support.finetuning import MODEL, NEW_VOICE, QUICK, contents, table, with_graph
from support.kaldi_graphs import build_graphs, shell, write_rows
from support.toy_language import LEXICON, SILENCE, write_corpus

import nnet
from nnet.corpora.problems import Problems
from nnet.finetuning.examples import LONGEST, select_examples
from nnet.finetuning.options import FinetuneOptions
from nnet.finetuning.report import bad_news
from nnet.finetuning.run import finetune
from nnet.formats.fst import read_fst, read_fst_symbols
from nnet.objectives.chain import DenominatorGraph
from nnet.words.matched_corpus import open_corpus
from nnet.words.recognition.scoring import score
from nnet.words.recognition.word_errors import WordErrors


@pytest.fixture(scope="module")
def few(tmp_path_factory):
    folder = tmp_path_factory.mktemp("few")
    write_corpus(folder, 12, seed=1, pitch=NEW_VOICE)
    return folder


def test_fine_tuning_learns_a_new_voice_in_spite_of_bad_data(cli, tmp_path):
    pytest.importorskip("vosk")
    data, out, original = tmp_path / "data", tmp_path / "out", contents(MODEL)
    said = write_corpus(data, 60, seed=2, pitch=NEW_VOICE)
    wrong = list(said)[::10]
    for key in wrong:
        (data / f"{key}.txt").write_text("either either dog" if "either" not in said[key][0] else "a do a do")
    (data / "s2u001.txt").write_text("Dog, zebra; Zebra!")
    (data / "s2u002.txt").write_text("dog " * 40)
    (data / "s2u003.txt").write_text("...")
    (data / "s2u004.txt").unlink()
    test = write_corpus(tmp_path / "test", 20, seed=3, pitch=NEW_VOICE)

    def error_rate(model):
        """Taking "its" for "it's" is no error: they sound the same, and are equally likely."""
        heard = score(model, tmp_path / "test").hypotheses
        each = (WordErrors.between(test[key][0], heard[key].replace("its", "it's").split()) for key in test)
        return sum(each, WordErrors()).rate

    log = cli("finetune", "--learning-rate=0.002", "--num-epochs=5", MODEL, data, out).err

    assert log.index("the model lacks: zebra (2)") < log.index("epoch")
    assert {row["utterance"]: row["reason"] for row in table(tmp_path / "out.run/dropped.tsv")} == {
        "s2u001": "words that the model lacks",
        "s2u002": "too short for its transcript",
        "s2u003": "no words in its transcript",
        "s2u004": "no transcript",
    }
    assert {row["utterance"] for row in table(tmp_path / "out.run/scores.tsv") if row["suspect"] == "yes"} == set(wrong)
    assert "held-back part, before" in log and "held-back part, after" in log
    assert error_rate(MODEL) > 30
    assert error_rate(out) < 5
    assert contents(MODEL) == original
    assert [str(name) for name, data in original.items() if (out / name).read_bytes() != data] == ["am/final.mdl"]


def test_every_device_trains_alike(few, tmp_path, device):
    options = {"num_epochs": 1, "score": False, "penalty": 0.2}
    finetune(MODEL, few, tmp_path / "cpu", **options)
    finetune(MODEL, few, tmp_path / "other", device=device, **options)
    start, want, got = (
        nnet.read(folder / "am/final.mdl").weights()["output.affine"]["linear_params"]
        for folder in (MODEL, tmp_path / "cpu", tmp_path / "other")
    )
    assert np.linalg.norm(got - want) < 0.02 * np.linalg.norm(want - start)


def test_two_ranks_train_together_and_one_writes(few, tmp_path):
    flags = "--num-epochs=2", "--score=false", "--minibatch-frames=100"
    command = [Path(sys.executable).with_name("mpiexec"), "-n", "2", sys.executable, ROOT / "bin/nnet-finetune", *flags]
    done = subprocess.run([*command, MODEL, few, tmp_path / "out"], capture_output=True, text=True, timeout=300)
    assert done.returncode == 0 and done.stderr.count("wrote the model folder") == 1, done.stderr
    assert contents(tmp_path / "out/am") != contents(MODEL / "am")


def test_the_guards_against_forgetting(few, tmp_path):
    audio = next(few.glob("*.wav"))

    def tuned(name, **options):
        finetune(MODEL, few, tmp_path / name, **QUICK | {"penalty": 0.0, "interpolation": 1.0} | options)
        return nnet.read_folder(tmp_path / name)

    original, free, half = nnet.read_folder(MODEL), tuned("free"), tuned("half", interpolation=0.5)
    start, end, middle = (each.network.weights() for each in (original, free, half))
    for key, array in middle["output.affine"].items():
        assert array == pytest.approx((start["output.affine"][key] + end["output.affine"][key]) / 2, abs=1e-6)

    def statistics(folder):
        return folder.network.components["front.batchnorm"].info()

    assert statistics(free) == statistics(original) != statistics(tuned("renormalised", keep_batchnorm_stats=False))

    def drift(folder):
        return np.linalg.norm(folder.compute(audio) - original.compute(audio))

    assert drift(tuned("held", penalty=3.0)) < drift(free)


def test_general_audio_keeps_the_old_voice_and_tests_show_it(cli, tmp_path):
    pytest.importorskip("vosk")
    write_corpus(tmp_path / "data", 30, seed=2, pitch=1.4)  # two of its tones are near other phones of the old voice
    write_corpus(tmp_path / "general", 2, seed=9, words=(25, 26))
    write_corpus(old := tmp_path / "old", 12, seed=10)
    for path in (tmp_path / "general").glob("*.txt"):
        path.unlink()
    options = {"num_epochs": 8, "learning_rate": 0.004, "interpolation": 1, "test": old}
    special = finetune(MODEL, tmp_path / "data", tmp_path / "special", **options)
    general = finetune(MODEL, tmp_path / "data", tmp_path / "out", general=tmp_path / "general", **options)

    before, after = general.tests[str(old)]
    assert before == special.tests[str(old)][0]
    assert after.errors < special.tests[str(old)][1].errors / 2
    assert general.after.errors < general.before.errors / 2
    assert special.forgetting is None and general.forgetting > 0
    with (tmp_path / "out.run/metrics.csv").open() as file:
        best = list(csv.DictReader(file))[general.best_epoch - 1]
    terms = sorted([float(best["valid output"]), -general.forgetting])
    assert terms[0] < float(best["valid_objective"]) < terms[1]  # both count in the choice of epoch


def test_the_log_ends_by_saying_how_to_stay_general(cli, few, tmp_path):
    pytest.importorskip("vosk")
    printed = cli("finetune", "--num-epochs=1", "--score=false", f"--test={few}", MODEL, few, tmp_path / "out")
    *_, overlap, last = printed.err.splitlines()
    assert "11 of its 12 utterances were trained on" in overlap
    assert "specialist" in last and "--general=" in last


def test_a_model_s_dropout_and_cross_entropy_branch_are_used(few, tmp_path):
    shutil.copytree(MODEL, tmp_path / "model")
    network = nnet.read(MODEL / "am/final.mdl")
    network.add_config(
        """
        component name=dropout type=GeneralDropoutComponent dim=24 dropout-proportion=0 continuous=true
        component-node name=dropout component=dropout input=block.noop
        component-node name=output.affine component=output.affine input=dropout
        component name=xent type=AffineComponent input-dim=24 output-dim=84
        component-node name=xent component=xent input=dropout
        component name=softmax type=LogSoftmaxComponent dim=84
        component-node name=softmax component=softmax input=xent
        output-node name=output-xent input=softmax
        """
    )
    network.write(tmp_path / "model/am/final.mdl")

    def tuned(name, **options):
        finetune(tmp_path / "model", few, tmp_path / name, num_epochs=1, score=False, **options)
        return nnet.read(tmp_path / name / "am/final.mdl")

    def weights(model, name):
        return model.weights()[name]["linear_params"].tolist()

    both, no_dropout, no_xent = tuned("a"), tuned("b", dropout=0), tuned("c", xent_regularize=0)
    assert weights(both, "xent") != weights(network, "xent") == weights(no_xent, "xent")
    assert weights(both, "output.affine") != weights(no_dropout, "output.affine")
    assert both.components["dropout"].dropout_proportion == 0


def test_adapting_the_language_model_adds_the_new_words_that_are_not_held_back(few, tmp_path):
    pytest.importorskip("vosk")
    shutil.copytree(few, data := tmp_path / "data")
    names = {path.stem: f"hound{letter}" for path, letter in zip(sorted(data.glob("*.txt")), "abcdefghijkl")}
    for key, name in names.items():
        (data / f"{key}.txt").write_text((few / f"{key}.txt").read_text("utf-8").replace("dog", name), "utf-8")
    write_rows(tmp_path / "extra", ([name, "dog"] for name in names.values()))
    options = {"num_epochs": 1, "held_back": 0.5, "lexicon": tmp_path / "extra", "adapt_lm": True}
    finetune(with_graph("ngram", tmp_path / "model"), data, tmp_path / "out", **options)

    held_back = {row["utterance"] for row in table(tmp_path / "out.run/held-back.tsv")}
    said = {key for key, name in names.items() if name in (data / f"{key}.txt").read_text("utf-8")}
    words = read_fst_symbols(tmp_path / "out/graph/Gr.fst")[1].values()
    assert said & held_back and {key for key, name in names.items() if name in words} == said - held_back
    with pytest.raises(nnet.ConfigError, match="its language model compiled in"):
        finetune(MODEL, data, tmp_path / "other", **options)
    assert not (tmp_path / "other.run").exists()


def test_a_conf_with_a_lexicon_a_grammar_and_lookahead_graphs(cli, few, tmp_path):
    pytest.importorskip("vosk")
    with_graph("ngram", tmp_path / "model")
    shutil.copytree(few, tmp_path / "data")
    for path in (tmp_path / "data").glob("*.txt"):
        path.write_text(path.read_text("utf-8").replace("dog", "Hound"), "utf-8")
    (tmp_path / "extra").write_text("hound dog\n")
    (tmp_path / "phrases").write_text("hound\nCafé\nit's\neither\n", "utf-8")
    names = "model-dir=model", "data=data", "out-dir=tuned", "lexicon=extra", "grammar=phrases", "num-epochs=1"
    write_rows(tmp_path / "tuning.conf", ([f"--{name}"] for name in names))
    cli("finetune", tmp_path / "tuning.conf")
    assert table(tmp_path / "tuned.run/dropped.tsv") == []
    assert [row["model"] for row in table(tmp_path / "tuned.run/word-errors.tsv")] == ["before", "after"]


def test_everything_that_is_wrong_is_in_one_error(cli, few, tmp_path):
    shutil.copytree(MODEL, model := tmp_path / "model", ignore=shutil.ignore_patterns("HCLG.fst"))
    network = nnet.read(MODEL / "am/final.mdl")
    network.priors = np.linspace(0.01, 0.02, 84, dtype=np.float32)
    network.write(model / "am/final.mdl")
    (data := tmp_path / "data").mkdir()
    (data / "text").write_text("a\nb\nc\n")
    (data / "wav.scp").write_text("a lost.wav\nb gone.wav\n")
    log = cli("finetune", model, data, model / "out", status=1).err
    faults = (
        "never changed",
        "not a chain model",
        "no decoding graph",
        "no transcripts",
        "lost.wav",
        "gone.wav",
        "'c' has",
    )
    assert "7 things are wrong" in log and all(fault in log for fault in faults)
    assert not (model / "out").exists()
    assert "files that are not from fine-tuning" in cli("finetune", MODEL, few, data, status=1).err
    assert (
        "--interpolation=2: expected at least 0 and at most 1"
        in cli("finetune", "--interpolation=2", MODEL, few, "x", status=1).err
    )


def test_transcripts_of_other_recordings_are_refused(tmp_path):
    said = write_corpus(tmp_path / "data", 20, seed=11, words=(4, 7))
    for key, (words, _) in zip(np.roll(list(said), 1), said.values()):
        (tmp_path / f"data/{key}.txt").write_text(" ".join(words), "utf-8")
    with pytest.raises(nnet.ConfigError, match="most transcripts do not fit their audio"):
        finetune(MODEL, tmp_path / "data", tmp_path / "out", **QUICK)
    assert not (tmp_path / "out").exists()


def test_bad_results_are_named():
    before = WordErrors(100, substitutions=20)
    assert "collapsed to silence" in bad_news(before, WordErrors(100, deletions=90))
    assert "worse than the original" in bad_news(before, WordErrors(100, insertions=21))
    assert not bad_news(before, WordErrors(100, substitutions=20))


def test_a_long_recording_is_cut_into_pieces_that_have_just_their_words(tmp_path):
    """Its first words, and some in the middle, are not written, and a word that is written is unknown."""
    ((key, (text, times)),) = write_corpus(tmp_path, 1, seed=4, words=(200, 201)).items()
    (tmp_path / f"{key}.txt").write_text(" ".join([*text[30:100], *text[120:], "zebra"]), "utf-8")
    with open_corpus(MODEL, tmp_path, Problems(), FinetuneOptions()) as corpus:
        corpus.pronounce()
        selection = select_examples(corpus)
    assert selection.dropped[-1].detail.endswith("zebra")
    pieces = [piece.cut_from(corpus.utterances) for piece in selection.usable]
    assert sum(len(piece.words) for piece in pieces) > 130
    for piece in pieces:
        inside = [
            word for word, span in zip(text, times) if piece.recording.start < np.mean(span) < piece.recording.end
        ]
        assert piece.seconds <= LONGEST and piece.text.split() == inside


def test_recovered_files_are_used_when_they_are_put_in_the_folder(cli, few, tmp_path):
    cli("recover", MODEL, tmp_path / "found")
    lines = [" ".join(map(str, [word, *each])) for word in LEXICON for each in LEXICON[word]]
    assert sorted((tmp_path / "found/lexicon.txt").read_text("utf-8").splitlines()) == sorted(lines)
    assert (tmp_path / "found/optional_silence.int").read_text() == f"{SILENCE}\n"
    assert DenominatorGraph(read_fst(tmp_path / "found/den.fst"), 84).states > 7

    shutil.copytree(MODEL, tmp_path / "model")
    shutil.copytree(tmp_path / "found", tmp_path / "model/graph", dirs_exist_ok=True)
    log = cli("finetune", "--num-epochs=1", "--score=false", tmp_path / "model", few, tmp_path / "out").err
    assert all(f"using the {part}" in log for part in ("tree", "lexicon", "denominator graph"))


def test_kaldi_builds_the_same_graphs_from_the_recovered_tree(cli, kaldi, tmp_path):
    cli("recover", MODEL, tmp_path / "found")
    build_graphs(tmp_path)
    (tmp_path / "text").write_text("u 7 2 3 6\n")
    graphs = [
        shell(f"compile-train-graphs {tree} 0.mdl L.fst ark:text ark,t:-", tmp_path) for tree in ("tree", "found/tree")
    ]
    assert graphs[0] == graphs[1] and len(graphs[0]) > 100
    assert "num-pdfs 84" in shell("tree-info found/tree", tmp_path)
