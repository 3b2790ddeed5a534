"""Compiled lists on the GPUs: batches, loops, CUDA graphs, and results that come early."""

from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.devices import shapes, stand_in_cupy
from support.devices.gpus import REAL_GPUS, assert_lost, open_gpu, raising
from support.devices.shapes import Commands
from support.devices.stand_in_cupy import opencl_cpu

import nnet
import nnet.devices as d
from nnet.devices.commands import Loop
from nnet.devices.gpu.calls import DeviceCall
from nnet.devices.gpu.counting import CountingDevice
from nnet.devices.gpu.geometry import CPU_GEOMETRY, gpu_geometry
from nnet.devices.gpu.replay import compiled as replay
from nnet.devices.gpu.replay import schedule
from nnet.devices.gpu.replay.batching import BUFFER_SLOTS
from nnet.devices.gpu.replay.schedule import Batch
from nnet.devices.reference import ReferenceDevice
from nnet.errors import DeviceError
from nnet.training.step.stepper import Minibatch, Stepper

NETWORK = """
input name=input dim=50
relu-batchnorm-layer name=first input=Append(-1,0) dim=40
relu-batchnorm-layer name=second input=Append(-1,0) dim=40
output-layer name=output dim=4
"""


@pytest.fixture(params=["opencl", "gpu-form", "stand-in", *REAL_GPUS])
def gpu(request, monkeypatch):
    return d.get_device(opencl_cpu()) if request.param == "opencl" else open_gpu(request.param, monkeypatch)


@pytest.fixture
def cuda(monkeypatch):
    return open_gpu("stand-in", monkeypatch)


def random_matrices(device, *sizes):
    rng = np.random.default_rng(0)
    return [device.matrix(rng.standard_normal(size)) for size in sizes]


def compiled(device, function):
    return device.compile(device.arrange(Commands(device, function)))


def layers(device):
    """A routine of three layers, whose first products suit cuBLAS, and all its matrices."""
    matrices = random_matrices(device, *[(9, 100), (40, 100), (1, 40), (9, 40), (2, 40), (9, 9)] * 3)

    def routine():
        for number in range(0, len(matrices), 6):
            x, weights, bias, y, sums, gram = matrices[number : number + 6]
            d.matmul(y, x, weights.T, 0.1, plus=bias)
            shapes.summed(y, out=(y, sums[:1], d.added(sums[1:])))
            d.matmul(gram, y, y.T, plus=gram, beta=0.5)

    return routine, matrices


def assert_replays_match(device, run, matrices, times=3):
    routine, expected = layers(device)
    for _ in range(times):
        run()
        routine()
        for got, want in zip(matrices, expected):
            assert got.numpy().tobytes() == want.numpy().tobytes()


def test_a_replay_has_the_bits_of_the_plain_commands(gpu):
    routine, matrices = layers(gpu)
    assert_replays_match(gpu, compiled(gpu, routine), matrices)


@pytest.mark.parametrize("like_cuda, launches", [(True, 6), (False, 4)])
def test_layers_share_their_launches_and_a_replay_needs_nothing_new(like_cuda, launches):
    device = CountingDevice(like_cuda)
    run = compiled(device, layers(device)[0])
    before = device.pool.allocations, device.traffic.uploads
    run()
    assert device.launches.total() == launches and (device.pool.allocations, device.traffic.uploads) == before


def test_a_batch_with_more_buffers_than_opencl_has_slots():
    device = d.get_device(opencl_cpu())
    matrices = [device.matrix([number]) for number in range(2 * BUFFER_SLOTS + 1)]
    compiled(device, lambda: [d.assign(matrix, matrix, 2.0) for matrix in matrices])()
    assert [matrix.item() for matrix in matrices] == list(range(0, 2 * len(matrices), 2))


def test_two_sums_of_one_kernel_may_add_to_one_place(gpu):
    x, total = gpu.matrix(np.full((3, 70), 2.0)), gpu.zeros(1, 70)
    compiled(gpu, lambda: shapes.summed(x, out=(x, d.added(total), d.added(total))))()
    assert (total.numpy() == 12 + 6).all()


def test_column_sums_share_their_scratch():
    device = CountingDevice()
    x, total = device.empty(512, 1024), device.empty(1, 1024)
    device.compile(Commands(device, lambda: [shapes.summed(x, out=(None, total, None)) for _ in range(50)]))
    assert device.pool.allocations == 3


@d.kernel
def product_then_sum(a, b, c):
    return a * b + c


def test_a_product_is_rounded_before_it_is_added(gpu):
    a, b, c, out = random_matrices(gpu, *[(4, 100)] * 4)
    product_then_sum(a, b, c, out=out)
    assert np.array_equal(out.numpy(), a.numpy() * b.numpy() + c.numpy())


@given(st.sampled_from([CPU_GEOMETRY, gpu_geometry(1024)]), st.integers(1, 10**5), st.integers(1, 10**4))
def test_a_column_sum_has_the_same_strips_beside_a_row_reduction(geometry, rows, cols):
    alone, beside = (geometry.patches(rows, cols, whole_rows, summed=True) for whole_rows in (False, True))
    assert alone.height == beside.height


@d.kernel
def summed_beside_a_row_sum(x):
    return d.row_sum(x), d.column_sum(x * x), d.total(x * x)


def test_sums_have_the_same_bits_by_columns_and_by_rows(monkeypatch):
    """A merge may put a sum into a kernel that goes by rows."""
    monkeypatch.setattr("nnet.devices.gpu.geometry._BUSY_THREADS", 1)
    device, results = open_gpu("gpu-form", monkeypatch), []
    x, down, sums, total = random_matrices(device, (103, 70), (103, 1), (1, 70), (1, 1))
    for row_sums in (None, down):
        summed_beside_a_row_sum(x, out=(row_sums, sums, total))
        results.append((sums.numpy().tobytes(), total.item()))
    assert results[0] == results[1]


views = st.tuples(st.integers(0, 2), st.integers(0, 3), st.integers(0, 3))


@settings(max_examples=60, deadline=None, derandomize=True)
@given(st.lists(st.tuples(views, views, st.booleans()), max_size=30), st.sampled_from([2, 256]))
def test_any_order_within_the_batches_gives_the_same_numbers(steps, max_accesses):
    device = ReferenceDevice("reference")

    def routine(matrices):
        for *places, add in steps:
            out, x = (matrices[which][row : row + 2, column : column + 2] for which, row, column in places)
            d.assign(out, x, 0.5, add)

    plain, arranged = (random_matrices(device, *[(5, 5)] * 3) for _ in range(2))
    routine(plain)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(schedule, "_MAX_ACCESSES", max_accesses)
        commands = replay.arrange(Commands(device, lambda: routine(arranged)), has_blas=False)
    for command in commands:
        (Batch(command.commands[::-1]) if isinstance(command, Batch) else command).issue(device)
    assert all(np.array_equal(first.numpy(), second.numpy()) for first, second in zip(plain, arranged))


def recurrence(states, weights, total, turns):
    def turn(number):
        before, after = states[number : number + 1], states[number + 1 : number + 2]
        d.matmul(after, before, weights, 0.05)
        shapes.summed(after, out=(after, None, d.added(total)))

    return Loop(turns, Commands(states.device, lambda: turn(0)), Commands(states.device, lambda: turn(1)))


@pytest.mark.parametrize("max_unrolled", [0, 100])
def test_a_loop(max_unrolled, gpu, monkeypatch):
    monkeypatch.setattr(replay, "MAX_UNROLLED", max_unrolled)
    plain, replayed = (random_matrices(gpu, (6, 100), (100, 100), (1, 100)) for _ in range(2))
    run = gpu.compile([recurrence(*replayed, turns=5)])
    for _ in range(2):
        recurrence(*plain, turns=5).issue(gpu)
        run()
    assert all(np.array_equal(first.numpy(), second.numpy()) for first, second in zip(plain, replayed))


def test_a_long_loop_compiles_to_nothing_for_each_turn():
    device, turns, bound = CountingDevice(), 10**6, []
    device.bind = bound.extend
    device.compile([recurrence(device.empty(turns + 1, 100), device.empty(100, 100), device.empty(1, 100), turns)])
    assert not bound


def test_a_failed_launch_in_a_replay_is_noticed(monkeypatch):
    device = open_gpu("opencl", monkeypatch)
    x = device.matrix([1.0])
    monkeypatch.setattr(device._cl, "enqueue_nd_range_kernel", lambda *_: SimpleNamespace(command_execution_status=-5))
    with pytest.raises(DeviceError, match="OUT_OF_RESOURCES"):
        compiled(device, lambda: d.assign(x, x, 2.0))()
        x.numpy()  # at the latest: the replay does not wait for the upload before it


def test_cuda_launches_one_graph_from_the_second_replay_on(cuda, caplog):
    machine, run, counts = stand_in_cupy.machine, compiled(cuda, layers(cuda)[0]), []
    cuda.synchronize()  # a launch waits in the backlog until its kernel is compiled
    for _ in range(3):
        machine.launches = 0
        run()
        cuda.synchronize()
        counts.append(machine.launches)
    assert counts == [6, 1, 1] and not machine.violations and not caplog.text


@pytest.mark.parametrize(
    "planted, call",
    [
        (lambda device: device._reserve(4), "cudaMalloc"),
        (lambda device: device._finish(), "cudaStreamSynchronize"),
        (lambda device: stand_in_cupy.RawKernel("", "", ["--fmad=false"]).compile(), "cuModuleLoadData"),
    ],
)
def test_after_a_spoilt_capture_the_job_goes_on_with_one_warning(planted, call, cuda, caplog):
    def violate(groups, arguments):
        if stand_in_cupy.machine.capturing:
            planted(cuda)

    bind = cuda.bind
    cuda.bind = lambda calls: bind([*calls[:3], DeviceCall(violate, 0, [], None), *calls[3:]])
    for _ in range(2):
        routine, matrices = layers(cuda)
        assert_replays_match(cuda, compiled(cuda, routine), matrices)
    assert stand_in_cupy.machine.violations == [call] and caplog.text.count("launched one by one") == 1


@pytest.mark.parametrize("in_another_thread", [False, True])
def test_finalisers_wait_for_the_end_of_a_capture(in_another_thread, cuda):
    machine = stand_in_cupy.machine
    garbage = [cuda._reserve(400), compiled(cuda, layers(cuda)[0])]
    address = garbage[0].address
    garbage[1]()
    garbage[1]()  # now it has a graph

    def drop(groups, arguments):
        if machine.capturing and in_another_thread:
            with ThreadPoolExecutor(1) as thread:
                thread.submit(garbage.clear).result()
        elif machine.capturing:
            garbage.clear()

    run = cuda.bind([DeviceCall(drop, 0, [], None)])
    run()
    run()
    assert not garbage and not machine.violations and address not in machine.blocks


def test_an_early_result_is_what_the_matrix_held_then(gpu):
    x, out = gpu.matrix(np.arange(6).reshape(2, 3)), np.zeros((2, 4))[:, ::2]
    waits = gpu.traffic.synchronizations
    whole, part, nothing = gpu.start_download(x), gpu.start_download(x[:, 1:], out), gpu.start_download(x[:0])
    d.assign(x, x, 2.0)
    assert part() is out and out.tolist() == [[1, 2], [4, 5]]
    assert whole().tolist() == [[0, 1, 2], [3, 4, 5]] and nothing().shape == (0, 3)
    assert gpu.traffic.synchronizations == waits


@pytest.mark.parametrize("columns", [slice(None), slice(1, None)])
def test_several_downloads_fill_rows_of_a_host_array(columns, gpu):
    x = gpu.matrix(np.arange(12).reshape(4, 3))[:, columns]
    array = gpu.host_array(4, x.cols)
    wait = gpu.start_downloads([(x[2:], array[:2]), (x[:0], array[:0]), (x[:2], array[2:])])
    wait()
    wait()
    assert np.array_equal(array, np.roll(x.numpy(), 2, axis=0))


def test_cuda_waits_for_an_early_result_and_not_for_its_stream(cuda):
    waits = stand_in_cupy.machine.stream_waits
    assert cuda.start_download(cuda.matrix([3.0]))().item() == 3
    assert stand_in_cupy.machine.stream_waits == waits


def test_opencl_gives_an_early_result_while_later_commands_are_held_up():
    device = d.get_device(opencl_cpu())
    cl, x = device._cl, device.matrix([3.0])
    result, gate = device.start_download(x), cl.UserEvent(device._context)
    cl.enqueue_barrier(device._queue, wait_for=[gate])
    try:
        d.assign(x, x, 2.0)
        assert result().item() == 3
    finally:
        gate.set_status(cl.command_execution_status.COMPLETE)
    assert x.item() == 6


def test_a_failure_before_an_early_result(cuda, monkeypatch):
    x = cuda.matrix([3.0])
    monkeypatch.setattr(stand_in_cupy.Event, "synchronize", raising(RuntimeError("injected")))
    assert_lost(x, cuda.start_download(x))


def test_replayed_training_has_the_bits_of_plain_training():
    device, results = d.get_device(opencl_cpu()), []
    for is_replayed in (True, False):
        rng = np.random.default_rng(0)
        network = nnet.Network.from_config(NETWORK, device, rng=0)
        stepper = Stepper(network, rng=0)
        if not is_replayed:
            stepper._key = lambda *arguments: None
        for _ in range(7):
            stepper.step(Minibatch.from_arrays(rng.standard_normal((4, 12, 50)), rng.integers(4, size=(4, 10)), 2))
        assert (stepper.replays.replays >= 2) == is_replayed
        results.append([component.vectorize().tobytes() for component in network.updatable().values()])
    assert results[0] == results[1]
