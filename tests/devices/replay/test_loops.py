"""`repeat` gives what its turns would have given, whether or not they make a `Loop`."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from nnet.devices import Selection, assign, copy, fill, gather_rows, get_device, matmul
from nnet.devices.replay.loops import repeat

TURNS, DIM = 20, 5


def repeated(device, run_turn):
    """The turns for which the Python ran."""
    called = []

    def noted(turn):
        called.append(turn)
        run_turn(turn)

    repeat(device, TURNS, noted)
    assert device.commands is device
    return called


@pytest.mark.parametrize("rows", [1, 3, 100])
@pytest.mark.parametrize("direction", [1, -1])
def test_even_turns_become_a_loop(device, rows, direction):
    rng = np.random.default_rng(0)
    x, weights = rng.standard_normal((TURNS + 1, rows, DIM)), rng.standard_normal((DIM, DIM)) / 4
    h, w = device.matrix(x.reshape(-1, DIM)), device.matrix(weights)
    frames = range(TURNS + 1)[::direction]

    def run_turn(turn):
        before, now = (h.row_range(frame * rows, rows) for frame in frames[turn : turn + 2])
        scratch = device.empty(rows, DIM)
        gather_rows(scratch, before, Selection.of(np.arange(rows)[::-1], rows))
        matmul(now, copy(scratch), w, plus=now)

    flops_before = device.flops
    assert repeated(device, run_turn) == [0, 1, 2, 3]
    assert device.flops - flops_before == TURNS * 2 * rows * DIM * DIM
    for turn in range(TURNS):
        x[frames[turn + 1]] += x[frames[turn], ::-1] @ weights
    assert_allclose(h.numpy(), x.reshape(-1, DIM), atol=1e-4)


def test_a_loop_may_change_its_own_weights(device):
    w, x, y = device.matrix(np.eye(DIM)), device.matrix(np.ones((1, DIM))), device.empty(TURNS, DIM)

    def run_turn(turn):
        matmul(y.row_range(turn, 1), x, w)
        assign(w, w, 2.0)

    assert len(repeated(device, run_turn)) < TURNS
    assert_array_equal(y.numpy()[:, 0], 2.0 ** np.arange(TURNS))


UNEVEN = {
    "offset": lambda y, turn: fill(y.row_range(turn * turn, 1), 1.0),
    "shape": lambda y, turn: assign(y.row_range(0, turn + 1), 1.0, add=True),
    "number": lambda y, turn: fill(y.row_range(turn, 1), float(turn)),
    "count": lambda y, turn: [assign(y, 1.0, add=True) for _ in range(turn % 2 + 1)],
    "selection": lambda y, turn: gather_rows(y[turn : turn + 1], y[-2:], Selection.of([turn % 2], 2)),
    "upload": lambda y, turn: y.row_range(turn, 1).set([turn]),
    "download": lambda y, turn: y.numpy(),
}


@pytest.mark.parametrize("difference", UNEVEN)
def test_turns_that_differ_in_more_than_even_offsets_are_all_run(difference):
    device = get_device("cpu")
    y = device.zeros(TURNS * TURNS, 1)
    assert repeated(device, lambda turn: UNEVEN[difference](y, turn)) == list(range(TURNS))


def test_a_matrix_that_one_turn_leaves_to_the_next_is_not_scratch():
    device = get_device("cpu")
    sums = [device.zeros(1, 1)]

    def run_turn(turn):
        sums[0] = copy(sums[0])
        assign(sums[0], 1.0, add=True)

    repeated(device, run_turn)
    assert sums[0].item() == TURNS


def test_the_commands_of_another_thread_stay_out_of_the_loop():
    device = get_device("cpu")
    ours, theirs = device.zeros(1, 1), device.zeros(1, 1)

    def run_turn(turn):
        assign(ours, 1.0, add=True)
        pool.submit(assign, theirs, 1.0, add=True).result()

    with ThreadPoolExecutor(1) as pool:
        called = repeated(device, run_turn)
    assert (ours.item(), theirs.item(), len(called)) == (TURNS, 4, 4)


def test_an_error_in_a_turn_leaves_the_device_as_it_was():
    device = get_device("cpu")
    with pytest.raises(ZeroDivisionError):
        repeat(device, TURNS, lambda turn: 1 / (turn - 2))
    assert device.commands is device
