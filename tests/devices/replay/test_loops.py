"""`repeat` gives what its iterations would have given, whether or not they make a `Loop`."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from nnet.devices import Selection, assign, copy, fill, gather_rows, get_device, matmul
from nnet.devices.cpu.scheduling.team import loop_job
from nnet.devices.replay.loops import repeat

ITERATIONS, DIM = 20, 5


def repeated(device, run_iteration):
    """The iterations for which the Python ran."""
    called = []

    def noted(iteration):
        called.append(iteration)
        run_iteration(iteration)

    repeat(device, ITERATIONS, noted)
    assert device.commands is device
    return called


@pytest.mark.parametrize("rows", [1, 3, 100])
@pytest.mark.parametrize("direction", [1, -1])
def test_even_iterations_become_a_loop(device, rows, direction):
    rng = np.random.default_rng(0)
    x, weights = rng.standard_normal((ITERATIONS + 1, rows, DIM)), rng.standard_normal((DIM, DIM)) / 4
    h, w = device.matrix(x.reshape(-1, DIM)), device.matrix(weights)
    frames = range(ITERATIONS + 1)[::direction]

    def run_iteration(iteration):
        before, now = (h.row_range(frame * rows, rows) for frame in frames[iteration : iteration + 2])
        scratch = device.empty(rows, DIM)
        gather_rows(scratch, before, Selection.of(np.arange(rows)[::-1], rows))
        matmul(now, copy(scratch), w, plus=now)

    flops_before = device.flops
    assert repeated(device, run_iteration) == [0, 1, 2]
    assert device.flops - flops_before == ITERATIONS * 2 * rows * DIM * DIM
    for iteration in range(ITERATIONS):
        x[frames[iteration + 1]] += x[frames[iteration], ::-1] @ weights
    assert_allclose(h.numpy(), x.reshape(-1, DIM), atol=1e-4)


def test_a_loop_may_change_its_own_weights(device):
    w, x, y = device.matrix(np.eye(DIM)), device.matrix(np.ones((1, DIM))), device.empty(ITERATIONS, DIM)

    def run_iteration(iteration):
        matmul(y.row_range(iteration, 1), x, w)
        assign(w, w, 2.0)

    assert len(repeated(device, run_iteration)) < ITERATIONS
    assert_array_equal(y.numpy()[:, 0], 2.0 ** np.arange(ITERATIONS))


UNEVEN = {
    "shape": lambda y, iteration: assign(y.row_range(0, iteration + 1), 1.0, add=True),
    "number": lambda y, iteration: fill(y.row_range(iteration, 1), float(iteration)),
    "count": lambda y, iteration: [assign(y, 1.0, add=True) for _ in range(iteration % 2 + 1)],
    "selection": lambda y, iteration: gather_rows(
        y[iteration : iteration + 1], y[-2:], Selection.of([iteration % 2], 2)
    ),
    "upload": lambda y, iteration: y.row_range(iteration, 1).set([iteration]),
    "download": lambda y, iteration: y.numpy(),
}


@pytest.mark.parametrize("difference", UNEVEN)
def test_iterations_that_differ_in_more_than_offsets_are_all_run(difference):
    device = get_device("cpu")
    y = device.zeros(ITERATIONS * ITERATIONS, 1)
    assert repeated(device, lambda iteration: UNEVEN[difference](y, iteration)) == list(range(ITERATIONS))


def test_a_matrix_that_one_iteration_leaves_to_the_next_is_not_scratch():
    device = get_device("cpu")
    sums = [device.zeros(1, 1)]

    def run_iteration(iteration):
        sums[0] = copy(sums[0])
        assign(sums[0], 1.0, add=True)

    repeated(device, run_iteration)
    assert sums[0].item() == ITERATIONS


def test_the_commands_of_another_thread_stay_out_of_the_loop():
    device = get_device("cpu")
    ours, theirs = device.zeros(1, 1), device.zeros(1, 1)

    def run_iteration(iteration):
        assign(ours, 1.0, add=True)
        pool.submit(assign, theirs, 1.0, add=True).result()

    with ThreadPoolExecutor(1) as pool:
        called = repeated(device, run_iteration)
    assert (ours.item(), theirs.item(), len(called)) == (ITERATIONS, 3, 3)


def test_an_error_in_an_iteration_leaves_the_device_as_it_was():
    device = get_device("cpu")
    with pytest.raises(ZeroDivisionError):
        repeat(device, ITERATIONS, lambda iteration: 1 / (iteration - 2))
    assert device.commands is device


def test_a_cpus_loop_whose_jobs_do_not_grow_evenly_is_unrolled():
    first, second, even, uneven = (np.array([7, address]).tobytes() for address in (100, 104, 136, 140))
    assert loop_job(first, second, even, iterations=10)
    assert loop_job(first, second, uneven, iterations=10) is None
    assert loop_job(first, second, even + even, iterations=10) is None
