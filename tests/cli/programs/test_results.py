"""Our programs against Kaldi's: against its stored results, and against new ones where it is installed."""

import os
import re
import zipfile
from itertools import pairwise
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose
from support import kaldi_jobs as jobs

import nnet


@pytest.fixture(scope="session", params=["stored", "live"])
def results(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    if request.param == "live":
        request.getfixturevalue("kaldi")
        jobs.make(Path(os.environ["KALDI_BIN"].split(":")[0]), folder)
    else:
        with zipfile.ZipFile(jobs.STORED) as archive:
            archive.extractall(folder)
    return folder


@pytest.fixture
def both(results, cli, tmp_path, monkeypatch):
    """Does a job, and gives the paths of our result and Kaldi's."""
    monkeypatch.chdir(results)

    def run(job, *flags):
        cli(*jobs.arguments(job, tmp_path / "ours"), *flags)
        return tmp_path / "ours", results / jobs.result_name(job)

    return run


def assert_same_model(ours, theirs, tmp_path):
    words = []
    for path in (ours, theirs):
        nnet.read(path).write(tmp_path / "text", binary=False)
        words.append(re.split(r"(?<=\s)(-?\d[\d.e+-]*)(?=\s)", (tmp_path / "text").read_text()))
    assert words[0][::2] == words[1][::2]
    assert_allclose(*(np.array(each[1::2], float) for each in words), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("name", jobs.NETWORKS)
def test_a_copy_has_the_same_bytes_and_survives_text(name, results, cli, tmp_path):
    model = results / f"{name}.raw"
    cli("copy", model, tmp_path / "binary")
    assert (tmp_path / "binary").read_bytes() == model.read_bytes()
    cli("copy", "--binary=false", model, tmp_path / "ours")
    assert_same_model(tmp_path / "ours", model, tmp_path)


@pytest.mark.parametrize("name", jobs.NETWORKS)
def test_kaldi_reads_what_we_make(name, kaldi, tmp_path):
    nnet.Network.from_config(jobs.NETWORKS[name], rng=0).write(tmp_path / "ours", binary=False)
    kaldi("nnet3-copy", tmp_path / "ours", tmp_path / "theirs")
    assert_same_model(tmp_path / "ours", tmp_path / "theirs", tmp_path)


@pytest.mark.parametrize("job", jobs.MODEL_JOBS)
def test_changes_to_models(job, both, tmp_path):
    ours, theirs = both(job)
    assert ours.read_bytes()[:8] == theirs.read_bytes()[:8]
    assert_same_model(ours, theirs, tmp_path)


@pytest.mark.parametrize("job", jobs.SVD_JOBS)
def test_apply_svd(job, both):
    ours, theirs = map(nnet.read, both(job))
    assert {name: ours.dim(name) for name in ours.nodes} == {name: theirs.dim(name) for name in theirs.nodes}
    assert "next_a" in ours.nodes
    feats = np.random.default_rng(0).standard_normal((5, 7))
    assert_allclose(ours.compute(feats), theirs.compute(feats), atol=1e-4)


@pytest.mark.parametrize("job", jobs.COMPUTE_JOBS)
def test_outputs(job, both, device):
    ours, theirs = (dict(nnet.read_table(f"ark:{path}", "auto")) for path in both(job, f"--device={device.name}"))
    assert list(ours) == list(theirs)
    for key, wanted in theirs.items():
        assert_allclose(ours[key], wanted, atol=1e-4 * np.abs(wanted).max(), rtol=0, strict=True)


@pytest.mark.parametrize("name", jobs.TRAIN_JOBS)
def test_training_moves_each_parameter_as_in_kaldi(name, both, results):
    jobs.write_egs(start := results / f"{name}.raw")
    before, ours, theirs = (nnet.read(path).updatable() for path in (start, *both(jobs.TRAIN_JOBS[name])))
    for key, component in before.items():
        mine, wanted = (each[key].vectorize() - component.vectorize() for each in (ours, theirs))
        assert np.linalg.norm(mine - wanted) <= 0.005 * np.linalg.norm(wanted), key


def test_info(results, cli):
    def facts(text):
        return re.findall(r"^(?:[\w-]+: \d+$|\S+-node .*|component name=\S+ type=\w+)", text, re.M)

    assert facts(cli("am-info", results / "layers.mdl").out) == facts((results / "layers.info").read_text())


def test_the_drawing_has_every_edge(results, cli):
    edges = re.findall(r'"([^"]+)" -> "([^"]+)"', cli("info", "--dot", results / "layers.raw").out)
    chain = ["input", "wide", "next", "norm", "drop", "last", "output"]
    assert set(edges) == {*pairwise(chain), ("wide", "side"), ("side", "output-side")}


def test_an_inner_node_can_be_the_output(results, cli, tmp_path):
    cli("compute", "--node=wide", results / "layers.raw", f"ark:{results}/feats.ark", f"ark:{tmp_path}/out")
    weights, feats = (
        nnet.read(results / "layers.raw").weights()["wide"],
        dict(nnet.read_table(f"ark:{results}/feats.ark")),
    )
    for key, output in nnet.read_table(f"ark:{tmp_path}/out"):
        assert_allclose(output, feats[key] @ weights["linear_params"].T + weights["bias_params"], atol=1e-5)
