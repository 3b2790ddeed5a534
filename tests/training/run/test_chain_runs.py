"""Chain egs as minibatches, and whole runs from a conf or `nnet.train`."""

import csv
import logging
from dataclasses import replace
from itertools import pairwise
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.chain_cases import PDFS, judge, random_graph
from support.kaldi_chain_runs import STORED, XCONFIG

import nnet
from nnet.formats.fst import Fst
from nnet.formats.tables.table import read_table
from nnet.indexes import time_of
from nnet.objectives.chain import ChainObjective, ChainOptions, ChainSupervision, DenominatorGraph
from nnet.objectives.chain.splitting import split_sequences
from nnet.training.data.chain_egs import ChainEgs
from nnet.training.step.stepper import Stepper

DEN = STORED / "den.fst"
OPTIONS = {"den_fst": DEN, "xent_regularize": 0.1, "minibatch_size": 4, "learning_rate": 0.02, "num_epochs": 4}


def examples(name):
    return [example for _, example in read_table(f"ark:{STORED}/{name}", "chain")]


@pytest.mark.parametrize("kind", ["constrained", "unconstrained", "e2e"])
def test_merging_gives_the_step_that_kaldis_merging_does(kind):
    results = []
    for group in (examples(f"{kind}.single")[:6], examples(f"{kind}.cegs")[:2]):
        network = nnet.read(STORED / "start.raw")
        egs = ChainEgs(network, DEN, ChainOptions(xent_regularize=0.1))
        assert len({egs.shape(example) for example in group}) == 1
        scores = Stepper(network, None, 0, egs.objective).step(egs.merge(group, 1))
        results.append([*(score.total for score in scores.values()), *network.components["hidden.affine"].vectorize()])
    np.testing.assert_allclose(*results, rtol=1e-4, atol=1e-6)


def test_egs_of_other_kinds_or_weights_are_not_merged():
    egs = ChainEgs(nnet.read(STORED / "start.raw"), DEN)
    names = ("constrained.single", "constrained.cegs", "unconstrained.cegs", "weighted.cegs")
    assert len({egs.shape(examples(name)[0]) for name in names}) == len(names)


def test_the_frames_shift_by_epoch_and_the_ivector_stays():
    egs, example = ChainEgs(nnet.read(STORED / "start.raw"), DEN), examples("e2e.single")[0]
    assert [egs.frame_shift(example, epoch, 0) for epoch in range(4)] == [0, 1, -1, 0]
    assert egs.frame_shift(example, 0, 1) == 1
    minibatch = egs.merge([example], 1)
    assert [time_of(minibatch.inputs[name].keys)[0] for name in ("input", "ivector")] == [-1, 0]
    assert time_of(minibatch.supervision["output"].keys).tolist() == list(range(0, 36, 3))


def test_egs_with_no_context_to_spare_are_not_shifted(caplog):
    egs = ChainEgs(nnet.Network.from_config(XCONFIG.replace("Append(-1,", "Append(-2,"), rng=0), DEN)
    with caplog.at_level(logging.WARNING):
        assert [egs.frame_shift(examples("e2e.single")[0], epoch, 0) for epoch in range(6)] == [0, 0, -1] * 2
    assert caplog.text.count("not shifted") == 1


def lattice(rng, frames):
    """For each frame, (pdfs, costs) as [from, to] tables; and the final costs."""
    widths = [1, *rng.integers(1, 4, frames)]
    layers = [(rng.integers(PDFS, size=shape), rng.uniform(0, 2, shape)) for shape in pairwise(widths)]
    return layers, rng.uniform(0, 2, widths[-1])


def joined(lattices):
    """End to end, as Kaldi merges them."""
    arcs, first, final = [], 0, np.zeros(1)
    for ((pdfs, costs), *rest), next_final in lattices:
        for pdfs_here, costs_here in [(pdfs.repeat(len(final), axis=0), costs + final[:, None]), *rest]:
            following = first + len(costs_here)
            arcs += [(first + i, following + j, pdfs_here[i, j] + 1, c) for (i, j), c in np.ndenumerate(costs_here)]
            first = following
        final = next_final
    source, destination, label, cost = np.array(arcs).T
    return Fst.from_arcs(0, [*[np.inf] * first, *final], source, label, label, cost, destination)


@given(st.integers(0, 999), st.integers(1, 4), st.integers(1, 5))
def test_splitting_undoes_merging(seed, sequences, frames):
    rng = np.random.default_rng(seed)
    lattices, y = [lattice(rng, frames) for _ in range(sequences)], rng.normal(size=(frames, sequences, PDFS))
    objective = ChainObjective(DenominatorGraph(random_graph(rng, 3, 3), PDFS))
    (values, derivatives), (want_values, want) = (
        judge(nnet.get_device("reference"), objective, ChainSupervision(acceptors, frames, PDFS), y)
        for acceptors in (split_sequences(joined(lattices), sequences, frames), [joined([each]) for each in lattices])
    )
    assert values == pytest.approx(want_values, abs=1e-5)
    np.testing.assert_allclose(derivatives["output"], want["output"], atol=1e-5)


def test_the_conf_trains_on_egs_of_several_shapes(cli, tmp_path):
    files = f"--model={STORED}/start.raw", f"--egs={STORED}/*.single", f"--den-fst={DEN}", f"--out={tmp_path}"
    conf = Path(__file__).parents[3] / "conf" / "chain.conf"
    cli("train", conf, *files, f"--valid-egs={STORED}/e2e.cegs", "--xent-regularize=0.1")
    with open(tmp_path / "metrics.csv") as file:
        first, *_, last = epochs = list(csv.DictReader(file))
    assert len(epochs) == 8 and float(last["frames"]) == 3 * 72 and float(last["output failures"]) == 0
    for column in ("objective", "valid_objective"):
        assert float(last[column]) > float(first[column])
    start, final = (nnet.read(path).components for path in (STORED / "start.raw", tmp_path / "final.raw"))
    moved = [
        name for name in start if name.endswith("affine") and (start[name].vectorize() != final[name].vectorize()).any()
    ]
    assert moved == ["hidden.affine", "output.affine", "output-xent.affine"]


def test_an_interrupted_run_resumes_exactly(tmp_path):
    def train(out, callback=None):
        network = nnet.read(STORED / "start.raw")
        nnet.train(network, egs=f"{STORED}/*.single", out=out, callback=callback, checkpoint_interval=0, **OPTIONS)
        return (out / "final.raw").read_bytes()

    def crash(metrics):
        if metrics.epoch == 2:
            raise InterruptedError

    with pytest.raises(InterruptedError):
        train(tmp_path / "broken", crash)
    epochs = []
    assert train(tmp_path / "broken", lambda metrics: epochs.append(metrics.epoch)) == train(tmp_path / "whole")
    assert epochs == [2, 3, 4]


def test_learning_without_forgetting_needs_its_posteriors():
    with pytest.raises(nnet.ConfigError, match="__LWF-posteriors"):
        nnet.train(nnet.read(STORED / "start.raw"), egs=f"{STORED}/e2e.single", lwf_scale=0.1, **OPTIONS)


def test_an_output_given_twice_is_refused():
    example = examples("e2e.single")[0]
    with pytest.raises(nnet.ConfigError, match="'output' twice"):
        ChainEgs(nnet.read(STORED / "start.raw"), DEN).merge([replace(example, outputs=example.outputs * 2)], 0)
