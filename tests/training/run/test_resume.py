import shutil
import subprocess
import sys

import numpy as np
import pytest
from conftest import ROOT
from support import toy_training as toy

# Runs nnet-train, and sends itself a signal at the given call of the given function.
SIGNALLED = """
import itertools, os, signal, sys
import nnet.cli
from nnet.training.step.stepper import Stepper

name, where, when = sys.argv[1:4]
owner, where = {"step": (Stepper, "submit"), "replace": (os, "replace")}[where]
calls = itertools.count(1)
original = getattr(owner, where)

def counted(*args):
    if next(calls) == int(when):
        os.kill(os.getpid(), signal.Signals[name])
    return original(*args)

setattr(owner, where, counted)
sys.exit(nnet.cli.main(["train", *sys.argv[4:]]))
"""


def stop(name, where, when, *args):
    command = [sys.executable, "-c", SIGNALLED, name, where, str(when), *map(str, args)]
    return subprocess.run(command, capture_output=True, text=True, timeout=120)


@pytest.fixture
def job(tmp_path):
    return toy.write(tmp_path), f"--out={tmp_path}/out"


def results(tmp_path):
    return [(tmp_path / "out" / name).read_bytes() for name in ("final.raw", "metrics.csv")]


@pytest.mark.parametrize(
    "flags",
    [
        [],
        ["--momentum=0", "--backstitch-training-scale=0.3", "--backstitch-training-interval=2"],
        ["--optimizer=sgd"],
        [
            "--optimizer=adam",
            "--momentum=0",
            "--weight-decay=0.1",
            "--keep-best",
            "--average-last=1",
            "--valid-feats=ark:feats.ark",
        ],
    ],
    ids=["kaldi", "backstitch", "sgd", "adam"],
)
def test_a_run_that_is_killed_again_and_again_ends_with_the_same_bytes(flags, job, cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    job = *job, *flags, "--checkpoint-interval=0"
    cli("train", *job)
    unbroken = results(tmp_path)
    for where, when in [("step", 4), ("replace", 3), ("step", 9), ("step", 12), ("replace", 6)]:
        assert stop("SIGKILL", where, when, *job).returncode == -9
    assert "resuming at step" in cli("train", *job).err
    assert results(tmp_path) == unbroken


@pytest.mark.parametrize(("name", "status"), [("SIGINT", 130), ("SIGTERM", 143)])
def test_an_interrupt_saves_a_checkpoint(name, status, job, cli, tmp_path):
    cli("train", *job)
    unbroken = results(tmp_path)
    stopped = stop(name, "step", 5, *job)
    assert stopped.returncode == status and "saved a checkpoint at step 5" in stopped.stderr
    assert "Traceback" not in stopped.stderr
    assert "resuming at step 5" in cli("train", *job).err
    assert results(tmp_path) == unbroken


def test_an_unfinished_run_is_kept_from_other_settings_and_damage_is_named(job, cli, tmp_path):
    stop("SIGINT", "step", 5, *job)
    path = tmp_path / "out/checkpoint.msgpack"
    saved = path.read_bytes()
    assert "differs in: momentum; --restart" in cli("train", *job, "--momentum=0.1", status=1).err
    assert path.read_bytes() == saved
    for data, complaint in [
        (b"", "empty"),
        (saved[:2000], "truncated"),
        (saved[:-1] + b"x", "damaged"),
        (saved[:16] + b"\x03" + saved[17:], "newer nnet"),
        ((tmp_path / "feats.ark").read_bytes(), "not an nnet checkpoint"),
    ]:
        path.write_bytes(data)
        assert complaint in cli("train", *job, status=1).err
    assert "resuming" not in cli("train", *job, "--restart").err


def test_format_1_resumes_to_the_metrics_of_an_unbroken_run_but_not_with_newer_options(cli, tmp_path):
    folder = shutil.copytree(ROOT / "tests/data/released/1", tmp_path / "old")
    job = "train", folder / "toy.conf", f"--out={folder}"
    assert "differs in: keep-batchnorm-stats" in cli(*job, "--keep-batchnorm-stats", status=1).err
    assert "differs in: objective" in cli(*job, "--objective=quadratic", status=1).err
    tables = []
    for resumes in (True, False):
        assert ("resuming" in cli(*job).err) == resumes
        tables.append(np.genfromtxt(folder / "metrics.csv", delimiter=","))
    np.testing.assert_allclose(*tables, rtol=1e-4)
