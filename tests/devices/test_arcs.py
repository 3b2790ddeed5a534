"""Sums over arcs, on each device, against dense numpy."""

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

import nnet.devices as d
from nnet.devices.cpu import CpuDevice

STATES, PDFS, ARCS, FRAMES = 9, 5, 30, 4
SEQUENCES = st.sampled_from([1, 3, 8, 19, 32, 70])


class Case:
    """Random graphs with their dense form, [sequence, to, from, pdf]. The last state has no arc into it."""

    def __init__(self, sequences, shared, in_logs):
        rng, graphs = np.random.default_rng(sequences), 1 if shared else sequences
        owner, to, source, pdf = (rng.integers(n, size=ARCS * graphs) for n in (graphs, STATES - 1, STATES, PDFS))
        weights = rng.uniform(0.1, 1, ARCS * graphs)
        self.dense = np.zeros((graphs, STATES, STATES, PDFS))
        np.add.at(self.dense, (owner, to, source, pdf), weights)
        self.dense = np.broadcast_to(self.dense, (sequences, STATES, STATES, PDFS))
        self.states = rng.uniform(0.1, 1, (FRAMES + 1, STATES, sequences))
        self.scores = rng.uniform(0.1, 1, (FRAMES, PDFS, sequences))
        self.shares, self.leaks = rng.uniform(0.1, 1, STATES), rng.uniform(0.01, 0.1, STATES)
        self.encode, self.decode = (np.log, np.exp) if in_logs else (np.asarray, np.asarray)
        self.arcs = d.Arcs(
            d.LOG_PROBABILITIES if in_logs else d.PROBABILITIES,
            d.Items(to, STATES),
            d.Items(source, STATES),
            d.Items(pdf, PDFS),
            self.encode(weights),
            None if shared else d.Items(owner, sequences),
            self.encode(self.shares),
            self.encode(self.leaks),
        )

    def send(self, device, values):
        """As a view among NaNs, which a stray read or write would show."""
        flat = self.encode(values).reshape(len(values), -1)
        view = device.matrix(np.full((flat.shape[0] + 2, flat.shape[1] + 5), np.nan))[1:-1, 2:-3]
        view.set(flat)
        return view

    def step(self, states, scores):
        return np.einsum("njip,in,pn->jn", self.dense, states, scores)


def check_sums(device, sequences, shared, in_logs):
    case = Case(sequences, shared, in_logs)
    out = case.send(device, case.states[1:])
    d.sum_arcs(out, case.send(device, case.states[:-1]), case.send(device, case.scores), case.arcs)
    want = [case.step(states, scores).ravel() for states, scores in zip(case.states, case.scores)]
    np.testing.assert_allclose(case.decode(out.numpy()), want, rtol=1e-5)


def check_recursion(device, sequences, shared, in_logs, backward):
    case = Case(sequences, shared, in_logs)
    states = case.send(device, case.states)
    totals = d.recur(states, case.send(device, case.scores), case.arcs, backward)
    want, want_totals, join = case.states.copy(), np.zeros((FRAMES, sequences)), np.maximum if in_logs else np.add
    for frame in reversed(range(FRAMES)) if backward else range(FRAMES):
        before, after = (frame + 1, frame) if backward else (frame, frame + 1)
        sums = case.step(want[before], case.scores[frame])
        want_totals[frame] = join.reduce(sums * case.shares[:, None])
        want[after] = join(sums / want_totals[frame], case.leaks[:, None])
    np.testing.assert_allclose(case.decode(totals.numpy()), want_totals, rtol=1e-5)
    np.testing.assert_allclose(case.decode(states.numpy()), want.reshape(FRAMES + 1, -1), rtol=1e-5)


def check_every_form(device, sequences):
    for shared, in_logs in ((True, False), (False, True)):
        check_sums(device, sequences, shared, in_logs)
        check_recursion(device, sequences, shared, in_logs, backward=in_logs)


@settings(max_examples=12)
@given(SEQUENCES, st.booleans(), st.booleans())
def test_sums(device, sequences, shared, in_logs):
    check_sums(device, sequences, shared, in_logs)


@settings(max_examples=12)
@given(SEQUENCES, st.booleans(), st.booleans(), st.booleans())
@example(70, True, False, True)
@example(19, False, True, False)
def test_recursions(device, sequences, shared, in_logs, backward):
    check_recursion(device, sequences, shared, in_logs, backward)


def test_the_reference():
    check_every_form(d.get_device("reference"), 3)


def test_threads_share_out_frames_and_sequences():
    device = CpuDevice("cpu")
    device.threads = 3
    check_every_form(device, 300)


def test_a_total_of_zero_leaves_the_leaks(device):
    case = Case(3, shared=True, in_logs=False)
    states = case.send(device, case.states)
    assert not d.recur(states, case.send(device, 0 * case.scores), case.arcs).numpy().any()
    np.testing.assert_allclose(states.numpy()[-1], case.leaks.repeat(3), rtol=1e-6)


def test_what_does_not_fit_is_refused():
    device, case = d.get_device("cpu"), Case(3, shared=False, in_logs=False)
    with pytest.raises(ValueError, match="3 graphs do not fit 2 sequences"):
        d.recur(device.zeros(3, 2 * STATES), device.zeros(2, 2 * PDFS), case.arcs)
    with pytest.raises(ValueError, match="is not 2 frames of 5 items for 3 sequences"):
        d.recur(device.zeros(3, 3 * STATES), device.zeros(2, 3 * PDFS + 1), case.arcs)
    with pytest.raises(IndexError, match="outside its 2 items"):
        d.Arcs(d.PROBABILITIES, *[d.Items(np.array([2]), 2)] * 3, np.ones(1))
