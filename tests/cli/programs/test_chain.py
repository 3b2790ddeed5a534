"""nnet-chain-train and nnet-chain-compute-prob: against Kaldi's, and on bad input."""

import math
import os
import re
from dataclasses import replace

import numpy as np
import pytest
from support import kaldi_chain_runs as kaldi_runs
from support.chain_cases import acceptor, transcript
from support.kaldi_chain_runs import PDFS, RUNS, STORED, XCONFIG

import nnet
from nnet.formats.fst import Fst, read_fst, write_fst
from nnet.formats.tables.table import TableWriter, read_table

NUMBER = r"(?<=[ =])(-?\d[\d.e+-]*)(?= |$)"
START, DEN, EGS = STORED / "e2e.raw", STORED / "den.fst", f"ark:{STORED}/e2e.cegs"


@pytest.fixture(scope="session", params=["stored", "live"])
def runs(request, tmp_path_factory):
    if request.param == "stored":
        return STORED
    request.getfixturevalue("kaldi")
    kaldi_runs.make(os.environ["KALDI_BIN"].split(":")[0], folder := tmp_path_factory.mktemp("runs"), seed=1)
    return folder


def assert_same_lines(log, kaldi_lines):
    """Kaldi logs its outputs in no fixed order."""

    def parsed(lines):
        pieces = [re.split(NUMBER, line) for line in lines]
        return sorted((each[::2], [float(number) for number in each[1::2]]) for each in pieces)

    ours = parsed(line.partition(") ")[2] for line in log.splitlines() if "Overall" in line or "parsed" in line)
    theirs = parsed(kaldi_lines.splitlines())
    assert ours == [(words, pytest.approx(numbers, rel=1e-4)) for words, numbers in theirs]


@pytest.mark.parametrize("name", RUNS)
def test_training_is_kaldis(name, runs, device, cli, tmp_path):
    egs, flags = RUNS[name]
    files = runs / "start.raw", runs / "den.fst", f"ark:{runs}/{egs}.cegs", tmp_path / "ours.raw"
    log = cli("chain-train", f"--device={device.name}", *flags, *files).err
    start, ours, theirs = (nnet.read(path) for path in (files[0], files[-1], runs / f"{name}.raw"))
    for key, component in start.updatable().items():
        mine, wanted = (each.components[key].vectorize() - component.vectorize() for each in (ours, theirs))
        assert np.linalg.norm(mine - wanted) <= 0.005 * np.linalg.norm(wanted), key
    assert_same_lines(log, (runs / f"{name}.txt").read_text())


@pytest.mark.parametrize("name", [name for name, (egs, _) in RUNS.items() if name == egs])
def test_compute_prob_is_kaldis(name, runs, cli):
    for egs in runs.glob(f"{name}.[cs][ei][gn]*"):  # merged, and single
        log = cli("chain-compute-prob", *RUNS[name][1], runs / f"{name}.raw", runs / "den.fst", f"ark:{egs}").err
        assert_same_lines(log, (runs / f"{name}-prob.txt").read_text())
    assert re.match(r"LOG \(nnet3.*compute-prob.*:PrintTotalStats\(\):nnet.*diagnostics.cc:\d+\) Overall", log)


def test_the_profile_has_the_objectives_parts(cli, tmp_path):
    log = cli("chain-train", "--profile", "--print-interval=1", START, DEN, EGS, tmp_path / "out.raw").err
    assert all(part in log for part in ("(denominator)", "(numerator)", "hidden.affine", "for minibatches 1-1 is"))


def changed_egs(path, source, **changes):
    """The first example's supervision is changed."""
    with TableWriter(f"ark:{path}", "chain") as table:
        for number, (key, example) in enumerate(read_table(f"ark:{STORED}/{source}", "chain")):
            (output,) = example.outputs
            changed = replace(output, supervision=replace(output.supervision, **changes))
            table[key] = example if number else replace(example, outputs=[changed])
    return f"ark:{path}"


def test_a_failed_minibatch_is_reported_and_training_goes_on(cli, tmp_path):
    egs = changed_egs(tmp_path / "egs", "e2e.cegs", fsts=(transcript([0] * 13),) * 3)
    log = cli("chain-train", "--print-interval=1", START, DEN, egs, tmp_path / "out.raw").err
    assert "for minibatches 0-0 is -10 over 36 frames" in log and "failed on 1 of 2 minibatches" in log
    assert np.isfinite(nnet.read(tmp_path / "out.raw").components["output.affine"].vectorize()).all()


@pytest.fixture
def refusal(cli, tmp_path):
    """The one line with which both programs refuse their input."""

    def refuse(*flags, model=START, den=DEN, egs=EGS):
        if isinstance(den, Fst):
            write_fst(tmp_path / "wrong.fst", den)
            den = tmp_path / "wrong.fst"
        if isinstance(model, str):
            nnet.Network.from_config(model, rng=0).write(model := tmp_path / "wrong.raw")
        first = cli("chain-train", *flags, model, den, egs, tmp_path / "out.raw", status=1).err
        second = cli("chain-compute-prob", *flags, model, den, egs, status=1).err
        assert first.count("\n") == 1 and first.partition(") ")[2] == second.partition(") ")[2]
        assert not (tmp_path / "out.raw").exists()
        return first

    return refuse


def test_numbers_of_pdfs_that_disagree(refusal):
    fewer, more = (XCONFIG.replace(f"dim={PDFS}", f"dim={pdfs}") for pdfs in (10, 30))
    assert re.search(r"den.fst: .* at least 2\d pdfs, but .*wrong.raw has 10", refusal(model=fewer))
    assert re.search(r"e2e.cegs: .* have 24 pdfs, but 'output' of .*wrong.raw has 30", refusal(model=more))
    assert re.search(r"e2e.cegs: .* have 24 pdfs .*wrong.fst has only 3;", refusal(den=transcript([0, 1, 2])))


def test_too_little_context(refusal):
    line = refusal(model=XCONFIG.replace("Append(-1,", "Append(-5,"))
    assert re.search(r"e2e.cegs: .* have 2 frames of left context and 4 of right, but .*wrong.raw needs 5 and 1", line)


def test_egs_of_the_other_kind(refusal, cli, tmp_path):
    assert re.search(r"merged.egs.*chain", refusal(egs=f"ark:{STORED.parent}/training/step/merged.egs"))
    assert re.search(r"e2e.cegs.*chain", cli("train", START, EGS, tmp_path / "out.raw", status=1).err)


def test_graphs_that_are_no_denominator(refusal):
    den = read_fst(DEN)
    size = f"{den.num_states} states and {den.num_arcs} arcs"
    assert re.search(f"wrong.fst: .*{size}.*decoding graph", refusal(den=replace(den, olabel=0 * den.olabel)))
    assert "has epsilons" in refusal(den=transcript([-1, 0]))
    assert "longer than 1 frames" in refusal(den=acceptor([(0, 1, 0, 0)], [math.inf, 0]))
    assert "leaving state 0 add up to" in refusal(den=replace(den, weight=den.weight - 50))
    assert "e2e.raw" in refusal(den=START)


def test_files_cut_short(refusal, tmp_path):
    for name in ("den.fst", "e2e.cegs"):
        (tmp_path / name).write_bytes((STORED / name).read_bytes()[:-30])
    assert f"{tmp_path}/den.fst" in refusal(den=tmp_path / "den.fst")
    assert f"{tmp_path}/e2e.cegs" in refusal(egs=f"ark:{tmp_path}/e2e.cegs")


def test_constrained_graphs_that_kaldi_would_not_make(refusal, tmp_path):
    egs = changed_egs(tmp_path / "egs", "constrained.cegs", fsts=(transcript([0, 1]),))
    assert "states in order of time, over 18 frames" in refusal(egs=egs)
    two_paths = [(0, 1, 0, 0), (0, 2, 1, 0), *((state, state + 2, 0, 0) for state in range(1, 35))]
    egs = changed_egs(tmp_path / "egs", "constrained.cegs", fsts=(acceptor(two_paths, [math.inf] * 35 + [0, 0]),))
    assert "graphs end to end" in refusal(egs=egs)


def test_options_that_do_not_fit(refusal):
    assert "expected above 0 and below 1" in refusal("--leaky-hmm-coefficient=0")
    line = refusal("--xent-regularize=0.1", model=XCONFIG.replace("output-xent", "third"))
    assert "xent-regularize needs the output 'output-xent'" in line


def test_a_run_warns_of_failed_minibatches_in_each_epoch(tmp_path, caplog):
    options = {"den_fst": DEN, "minibatch_size": 3, "num_epochs": 2}
    nnet.train(nnet.read(START), egs=EGS, **options)
    assert "failed" not in caplog.text

    egs = changed_egs(tmp_path / "egs", "e2e.cegs", fsts=(transcript([0] * 13),) * 3)
    history = nnet.train(nnet.read(START), egs=egs, **options)
    warnings = [record.message for record in caplog.records if record.levelname == "WARNING"]
    assert [line.partition(" (")[0] for line in warnings if "failed" in line] == [
        "epoch 1: 1 of 2 minibatches failed",
        "epoch 2: 1 of 2 minibatches failed",
    ]
    assert [metrics.terms["output failures"] for metrics in history] == [0.5, 0.5]

    with nnet.TableWriter(tmp_path / "bad", "chain") as table:
        table.write(*next(nnet.read_table(egs, "chain")))
    with pytest.raises(nnet.TrainingError, match=r"1 of 1 minibatches failed .* nothing was learnt"):
        nnet.train(nnet.read(START), egs=tmp_path / "bad", **options)
