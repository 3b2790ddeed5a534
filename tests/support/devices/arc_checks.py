"""Checks of sums over arcs against dense numpy, for any device."""

from unittest.mock import patch

import numpy as np

import nnet.devices as d
from nnet.devices.arcs import packing
from nnet.devices.arcs.picking import Pick

STATES, PDFS, ARCS, FRAMES = 9, 5, 30, 4
MANY_ARCS = 1200  # each state's are then several runs, and all the runs are more than one slice


def laid_out(device, values):
    """From [frame, item, sequence] to the device's rows."""
    return (values if device.sequences_side_by_side else values.swapaxes(1, 2)).reshape(len(values), -1)


class Case:
    """Random graphs with their dense form, [sequence, to, from, pdf]. The last state has no arc into it."""

    def __init__(self, sequences, shared, in_logs, arcs=ARCS):
        rng, graphs = np.random.default_rng(sequences), 1 if shared else sequences
        owner, to, source, pdf = (rng.integers(n, size=arcs * graphs) for n in (graphs, STATES - 1, STATES, PDFS))
        weights = rng.uniform(0.1, 1, arcs * graphs)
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
        flat = laid_out(device, self.encode(values))
        view = device.matrix(np.full((flat.shape[0] + 2, flat.shape[1] + 5), np.nan))[1:-1, 2:-3]
        view.set(flat)
        return view

    def step(self, states, scores):
        return np.einsum("njip,in,pn->jn", self.dense, states, scores)


def check_sums(device, sequences, shared, in_logs, arcs=ARCS):
    case = Case(sequences, shared, in_logs, arcs)
    out = case.send(device, case.states[1:])
    d.sum_arcs(out, case.send(device, case.states[:-1]), case.send(device, case.scores), case.arcs)
    want = [case.step(states, scores) for states, scores in zip(case.states, case.scores)]
    np.testing.assert_allclose(case.decode(out.numpy()), laid_out(device, np.array(want)), rtol=1e-5)


def check_recursion(device, sequences, shared, in_logs, backward, arcs=ARCS):
    case = Case(sequences, shared, in_logs, arcs)
    states = case.send(device, case.states)
    totals = d.recur(states, case.send(device, case.scores), case.arcs, backward)
    want, want_totals, join = case.states.copy(), np.zeros((FRAMES, sequences)), np.maximum if in_logs else np.add
    for frame in reversed(range(FRAMES)) if backward else range(FRAMES):
        before, after = (frame + 1, frame) if backward else (frame, frame + 1)
        sums = case.step(want[before], case.scores[frame])
        want_totals[frame] = join.reduce(sums * case.shares[:, None])
        want[after] = join(sums / want_totals[frame], case.leaks[:, None])
    np.testing.assert_allclose(case.decode(totals.numpy()), want_totals, rtol=1e-5)
    np.testing.assert_allclose(case.decode(states.numpy()), laid_out(device, want), rtol=1e-5)


def check_every_form(device, sequences):
    for shared, in_logs in ((True, False), (False, True)):
        check_sums(device, sequences, shared, in_logs)
        check_recursion(device, sequences, shared, in_logs, backward=in_logs)


def check_picks(device):
    rng, columns = np.random.default_rng(0), np.array([[4, -1, 0], [-1, 2, 69]])
    values = rng.standard_normal((46, 70)).astype(np.float32)
    wide, narrow, table = device.matrix(values), device.empty(46, 3), device.matrix(columns)
    chosen = np.tile(columns, (23, 1))
    picked = np.where(chosen < 0, 0, 2 * np.take_along_axis(values, chosen, 1))
    device.commands.run(Pick(narrow, wide, table, 2.0))
    assert np.array_equal(narrow.numpy(), picked)
    device.commands.run(Pick(narrow, wide, table, -0.5, put_back=True))
    values[np.nonzero(chosen >= 0)[0], chosen[chosen >= 0]] = 0
    assert np.array_equal(wide.numpy(), values)


def check_gpu_forms(device):
    """A numerator's form, and a denominator's: in shared memory, then on a GPU with too little, then with wide arcs."""

    def check(shared, arcs):
        check_recursion(device, 2, shared, not shared, backward=not shared, arcs=arcs)
        check_sums(device, 2, shared, not shared, arcs)

    check(False, ARCS)
    check(True, MANY_ARCS)
    with patch.object(device, "geometry", device.geometry._replace(shared_floats=1024)):
        check(True, MANY_ARCS)
        with patch.object(packing, "_NARROW_ITEMS", 1):
            check(True, MANY_ARCS)
    check_picks(device)
