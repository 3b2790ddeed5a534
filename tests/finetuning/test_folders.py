"""What a run leaves in its two folders, what it never touches, and when it resumes."""

import errno
import shutil
import subprocess
import sys

import numpy as np
import pytest
import soundfile
from conftest import ROOT
from hypothesis import given
from hypothesis import strategies as st
from support.finetuning import MODEL, NEW_VOICE, contents, minibatches_made, table, with_graph
from support.toy_language import DATA, write_corpus

import nnet
from nnet.finetuning.records import RunRecords
from nnet.formats.io.jobs import locked

SHORT = {"num_epochs": 1, "score": False}
STOPPABLE = {"num_epochs": 2, "score": False, "checkpoint_interval": 0, "minibatch_frames": 100}


@pytest.fixture(autouse=True)
def work(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(MODEL, "model")
    write_corpus(tmp_path / "data", 12, seed=1, pitch=NEW_VOICE)


def tune(model="model", out="tuned", **options):
    return nnet.finetune(model, "data", out, **SHORT | options)


def stop_a_run(steps=3, **options):
    with minibatches_made(steps), pytest.raises(KeyboardInterrupt):
        tune(**STOPPABLE | options)


def test_only_a_decoder_s_files_and_notices_are_published(tmp_path):
    (tmp_path / "private").mkdir()
    for name in ("private/README", "model/LICENSE.txt", "model/notes.txt", "model/am/train.log"):
        (tmp_path / name).write_text(name)
    (tmp_path / "model/conf/extra").symlink_to("../../private")
    (tmp_path / "model/README").symlink_to("../private/README")
    tune()
    assert contents(tmp_path / "tuned").keys() == {"LICENSE.txt", *contents(MODEL)}
    assert len(table(tmp_path / "tuned.run/scores.tsv")) == 12

    (tmp_path / "model/graph/phones").symlink_to("../../private")
    (tmp_path / "private/diary").write_text("secret")
    tune()
    assert contents(tmp_path / "tuned").keys() == {"LICENSE.txt", *contents(MODEL)}
    (tmp_path / "model/graph/disambig_tid.int").symlink_to("../../private/diary")
    with pytest.raises(nnet.ConfigError, match=r"disambig_tid\.int: this link leads out of the model"):
        tune()


@pytest.mark.parametrize("store", ["blobs/{number}", "recipe/{name}"])
def test_a_model_whose_files_are_links_is_copied(tmp_path, store):
    (tmp_path / "model/README.md").write_text("about")
    files = contents(tmp_path / "model")
    for number, name in enumerate(files):
        target = tmp_path / store.format(number=number, name=name)
        target.parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "model" / name).rename(target)
        (tmp_path / "model" / name).symlink_to(target)
    tune()
    assert [name for name, data in files.items() if (tmp_path / "tuned" / name).read_bytes() != data] == [
        "am/final.mdl"
    ]
    assert not any(path.is_symlink() for path in (tmp_path / "tuned").rglob("*"))


def as_zamia_s(model):
    (model / "am").rename(model / "model")
    (model / "graph").rename(model / "model/graph")
    (model / "conf/mfcc.conf").rename(model / "conf/mfcc_hires.conf")
    (model / "conf/model.conf").unlink()


def with_pitch(model):
    """The network takes three more columns, and ignores them."""
    network = nnet.read(model / "am/final.mdl")
    network.add_config(
        """
        input-node name=input dim=13
        dim-range-node name=mfcc input-node=input dim-offset=0 dim=10
        component-node name=norm component=norm input=mfcc
        """
    )
    network.write(model / "am/final.mdl")
    (model / "conf/pitch.conf").write_text("--sample-frequency=8000\n")


@pytest.mark.parametrize("change", [as_zamia_s, with_pitch])
def test_other_kinds_of_folder_keep_their_layout(tmp_path, change):
    change(tmp_path / "model")
    assert tune().best_epoch == 1
    assert contents(tmp_path / "tuned").keys() == contents(tmp_path / "model").keys()
    assert nnet.read_folder("tuned").compute("data/s1u000.wav").shape[1] == 84


@pytest.mark.parametrize("name", ["tuned/finetune/a.txt", "tuned/am/final.mdl", "tuned.run/final.mdl", "tuned.run"])
def test_a_user_s_folder_is_not_taken_for_a_run_s(tmp_path, name):
    (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
    (tmp_path / name).write_text("mine")
    before = contents(tmp_path)
    with pytest.raises(nnet.ConfigError, match="not from fine-tuning"):
        tune()
    assert contents(tmp_path) == before


def test_another_model_replaces_the_whole_of_an_earlier_one_unless_that_was_edited(tmp_path):
    tune()
    (tmp_path / "tuned/.gitattributes").write_text("mine")
    tune(other := with_graph("ngram", tmp_path / "other"))
    assert contents(tmp_path / "tuned").keys() == {".gitattributes", *contents(other)}
    (tmp_path / "tuned/conf/model.conf").write_text("--beam=20\n")
    with pytest.raises(nnet.ConfigError, match=r"have changed since: conf/model\.conf"):
        tune()


def test_a_second_run_cannot_share_the_folder(tmp_path):
    (tmp_path / "tuned.run").mkdir()
    (tmp_path / "alias").symlink_to("tuned")
    with locked(tmp_path / "tuned.run"):
        command = [sys.executable, ROOT / "bin/nnet-finetune", "model", "data", "alias"]
        done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 1 and "another run is using this folder" in done.stderr


def test_a_full_disk_loses_neither_the_training_nor_the_earlier_model(tmp_path, monkeypatch):
    tune()
    earlier = contents(tmp_path / "tuned")

    def fail(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch, pytest.raises(nnet.NnetError, match="No space left"):
        patch.setattr(shutil, "copyfileobj", fail)
        tune(srand=1)
    assert contents(tmp_path / "tuned") == earlier
    with minibatches_made() as made:
        tune(srand=1)
    assert not made and contents(tmp_path / "tuned") != earlier


def test_another_interpolation_needs_no_training(tmp_path):
    first = tune(interpolation=1)
    tune(out="fresh", interpolation=0.5)
    with minibatches_made() as made:
        assert tune(interpolation=0.5) == first
        assert not made and contents(tmp_path / "tuned") == contents(tmp_path / "fresh")
        tune(interpolation=0.5, restart=True)
        assert made


def test_a_stopped_run_resumes_exactly(tmp_path):
    write_corpus(tmp_path / "general", 1, seed=9, words=(30, 31))
    options = {"penalty": 0.2, "general": "general"}
    with minibatches_made() as whole:
        tune(out="whole", **STOPPABLE | options)
    stop_a_run(7, **options)
    assert not (tmp_path / "tuned").exists()
    with minibatches_made() as rest:
        tune(**STOPPABLE | options)
    assert len(rest) == len(whole) - 7
    assert contents(tmp_path / "tuned") == contents(tmp_path / "whole") != contents(MODEL)


def test_a_run_does_not_resume_on_other_inputs(tmp_path):
    for path in (tmp_path / "data").glob("*.wav"):
        samples, rate = soundfile.read(path, dtype="int16")
        soundfile.write(path, np.c_[samples, samples[::-1]], rate)
    stop_a_run(channel=0)
    records = contents(tmp_path / "tuned.run")

    def require_refusal(what, **options):
        with pytest.raises(nnet.ConfigError, match=f"differs in: {what}; --restart"):
            tune(**STOPPABLE | {"channel": 0} | options)
        assert contents(tmp_path / "tuned.run") == records

    require_refusal("audio", channel=1)
    require_refusal("pauses", pauses=0.1)
    for name, change, what in (
        ("data/s1u006.txt", b" dog", "transcripts"),
        ("model/conf/mfcc.conf", b"--low-freq=60\n", "the model's conf/mfcc.conf"),
    ):
        kept = (tmp_path / name).read_bytes()
        (tmp_path / name).write_bytes(kept + change)
        require_refusal(what)
        (tmp_path / name).write_bytes(kept)


@pytest.mark.parametrize("place", ["tuned/finetune", "tuned.run"])
def test_a_run_that_release_0151e52_stopped_resumes(tmp_path, cli, place):
    """That release stopped at step 8 of `nnet-finetune --num-epochs=3 --minibatch-frames=100` on this data."""
    shutil.copytree(DATA / "stopped_by_0151e52", tmp_path / place)
    flags = "--minibatch-frames=100", "--score=false", "model", "data", "tuned"
    assert "differs in: num-epochs" in cli("finetune", "--num-epochs=4", *flags, status=1).err
    assert "resuming at step 8" in cli("finetune", "--num-epochs=3", *flags).err
    assert contents(tmp_path / "tuned").keys() == contents(MODEL).keys()
    assert "is used again" in cli("finetune", "--num-epochs=3", "--interpolation=0.5", *flags).err


def test_an_older_run_resumes_on_data_that_is_now_cut_otherwise(tmp_path, cli):
    shutil.copytree(DATA / "stopped_by_0151e52", tmp_path / "tuned/finetune")
    write_corpus(tmp_path / "data", 1, seed=4, words=(60, 61), pitch=1.0)
    flags = "--num-epochs=3", "--minibatch-frames=100", "--score=false"
    assert "in epoch 2" in cli("finetune", *flags, "model", "data", "tuned").err


@given(st.text(st.sampled_from("=+-@\N{FULLWIDTH EQUALS SIGN}\t\r\n \"'a1")))
def test_no_cell_of_a_table_is_a_formula(tmp_path, text):
    records = RunRecords(tmp_path / "tuned")
    records.path.mkdir(exist_ok=True)
    ((cell, number),) = (row.values() for row in table(records.write_table("a.tsv", ["a", "b"], [[text, -1.5]])))
    assert not cell.startswith(tuple("=+-@\N{FULLWIDTH EQUALS SIGN}\t\r\n ")) and number == "-1.5"
    assert cell.lstrip("'").split() == " ".join(text.split()).lstrip("'").split()
