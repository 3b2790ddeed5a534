"""The training step and its log, against Kaldi's."""

import re

import numpy as np
import pytest
from numpy.testing import assert_allclose
from support import kaldi_training_runs as kaldi_runs

import nnet

NUMBER = r"(?<= )(-?\d[\d.e+-]*)(?= )"


@pytest.fixture(scope="session", params=["stored", "live"])
def runs(request, tmp_path_factory):
    if request.param == "stored":
        return kaldi_runs.STORED
    kaldi_runs.make(request.getfixturevalue("kaldi"), folder := tmp_path_factory.mktemp("runs"), seed=1)
    return folder


def assert_same_lines(log, kaldi_lines):
    ours = [line.partition(") ")[2] for line in log.splitlines() if "Overall" in line or "enforced" in line]
    assert len(ours) == len(kaldi_lines.splitlines())
    for mine, wanted in zip(sorted(ours), sorted(kaldi_lines.splitlines())):
        mine, wanted = re.split(NUMBER, mine), re.split(NUMBER, wanted)
        assert mine[::2] == wanted[::2]
        assert_allclose(np.array(mine[1::2], float), np.array(wanted[1::2], float), rtol=1e-3)


@pytest.mark.parametrize("name", kaldi_runs.RUNS)
def test_sixteen_steps(name, runs, device, cli, tmp_path):
    files = runs / "start.raw", f"ark:{runs}/merged.egs", tmp_path / "ours.raw"
    log = cli("train", f"--device={device.name}", *kaldi_runs.RUNS[name], *files).err
    start, ours, theirs = (nnet.read(path) for path in (files[0], files[2], runs / f"{name}.raw"))
    for key, component in start.updatable().items():
        mine, wanted = (each.components[key].vectorize() - component.vectorize() for each in (ours, theirs))
        assert np.linalg.norm(mine - wanted) <= 0.005 * np.linalg.norm(wanted), key
    assert ours.components["norm"].count == pytest.approx(theirs.components["norm"].count)
    for field, wanted in theirs.weights()["norm"].items():
        assert_allclose(ours.weights()["norm"][field], wanted, atol=1e-3)
    assert_same_lines(log, (runs / f"{name}.txt").read_text())


@pytest.mark.parametrize(("name", "flags"), [("prob", []), ("prob-batch", ["--batchnorm-test-mode=false"])])
def test_compute_prob(name, flags, runs, cli):
    log = cli("compute-prob", *flags, runs / "plain.raw", f"ark:{runs}/merged.egs").err
    assert_same_lines(log, (runs / f"{name}.txt").read_text())
