"""The `cuda` device's calls to cupy, on a stand-in."""

import ctypes
import gc
import inspect
import re
import threading
import time
from argparse import Namespace
from concurrent.futures import ThreadPoolExecutor
from itertools import count
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from support import toy_training as toy
from support.devices import shapes, stand_in_cupy
from support.devices.gpus import raising

import nnet
from nnet.cli.parsing.device_flags import open_device
from nnet.components import component_types
from nnet.devices import assign, get_device, matmul
from nnet.devices.device import Product, Repeat
from nnet.devices.errors import BusyError, OutOfMemoryError
from nnet.devices.gpu.calls import BlasMatrix, Gemm
from nnet.devices.gpu.cuda import cublas
from nnet.devices.gpu.cuda import drivers as cuda_drivers
from nnet.devices.kernels.storage import BF16
from nnet.errors import DeviceError
from nnet.testing import check_component
from nnet.training.step.stepper import Minibatch, Stepper

MIB = 2**20


@pytest.fixture
def machine(monkeypatch):
    return stand_in_cupy.install(monkeypatch, free=[8 * MIB, 32 * MIB, 16 * MIB])


@pytest.fixture
def pauses(monkeypatch):
    seconds = []
    monkeypatch.setattr(time, "sleep", seconds.append)
    return seconds


def use_gpu(value, local_rank=None):
    return open_device(Namespace(device="", use_gpu=value, num_threads=None), local_rank).name


@pytest.mark.parametrize("shape", shapes.SHAPES)
def test_each_shape_of_kernel(shape, machine):
    shapes.SHAPES[shape](get_device("cuda:1"))
    assert machine.contexts == {1}


@pytest.mark.parametrize("name", ["Tdnn", "TimeHeightConvolution"])
def test_components(name, machine):
    assert check_component(component_types()[f"{name}Component"], get_device("cuda:1"), seed=1) == []


def test_training(machine):
    models = [nnet.Network.from_config(toy.NETWORK, device, rng=0) for device in ("cuda:1", "cpu")]
    for model in models:
        nnet.train(model, *toy.data(8), num_epochs=1, minibatch_size=4, learning_rate=0.01)
    for name, component in models[0].updatable().items():
        np.testing.assert_allclose(component.vectorize(), models[1].components[name].vectorize(), atol=1e-3)
    assert machine.contexts == {1}


@pytest.mark.parametrize(
    "shape",
    [
        shapes.products,
        shapes.repeated_products,
        shapes.products_of_taps,
        shapes.long_sums,
        shapes.spliced_taps,
        shapes.stored_as_bf16,
    ],
)
def test_each_shape_of_product_by_cublas(shape, machine, monkeypatch):
    device = get_device("cuda:1")
    monkeypatch.setattr("nnet.devices.gpu.products._SMALL_PRODUCT", 0)
    monkeypatch.setattr("nnet.devices.gpu.product_forms._WORTH_ALIGNING", 0)
    monkeypatch.setattr("nnet.devices.gpu.product_forms._BLAS_LONGEST_SUM", 0)
    machine.products.clear()
    shape(device)
    assert machine.products


@pytest.mark.parametrize("precision, compute_type", [("float32", 68), ("bf16", 75), ("tf32", 77), ("int8", 68)])
def test_the_precision_reaches_cublas(precision, compute_type, machine):
    device = get_device("cuda:1")
    x, y = device.matrix(np.ones((40, 100))), device.empty(40, 40)
    device.multiply(Product(y, x, x, False, True, 1.0, None, 0.0, Repeat(), precision))
    assert machine.products[-1] == (compute_type, 40, 40, 100) and (y.numpy() == 100).all()


@pytest.mark.parametrize("generation, offered", [(7, {"float32"}), (8, {"float32", "bf16", "tf32"})])
def test_tensor_cores_are_offered_from_ampere_on(generation, offered, machine):
    machine.generation = generation
    assert set(get_device("cuda:1").precisions) == offered


def test_no_thread_touches_another_gpu(machine):
    device = get_device("cuda:1")
    x, y = device.matrix(np.eye(2)), device.empty(2, 2)
    device.empty(100, 100)
    calls = [
        device.pool.release_idle,
        lambda: device.empty(200, 200),
        lambda: x.set(np.ones((2, 2))),
        lambda: assign(x, x, 2.0),
        lambda: matmul(y, x, x),
        lambda: device.share(y),
        lambda: device.start_download(y)(),
        *[device.compile([Product(y, x, x, False, False, 1.0, None, 0.0, Repeat())])] * 3,
        y.numpy,
    ]
    for call in calls:
        with ThreadPoolExecutor(1) as new_thread:
            result = new_thread.submit(call).result()
    assert machine.contexts == {1} and (result == 8).all()


def test_another_librarys_gpu_stays_current(machine):
    stand_in_cupy.select(2)
    assert get_device("cuda:1").zeros(2, 2).numpy().sum() == 0
    assert stand_in_cupy.thread.gpu == 2 and machine.contexts == {1, 2}


def test_a_shared_view_has_the_matrixs_memory_and_keeps_it(machine):
    device = get_device("cuda:1")
    matrix = device.matrix(np.arange(20).reshape(4, 5))
    view = device.share(matrix[1:3, 2:])
    view[0, 0] = -1
    assert matrix.numpy()[1, 2] == -1
    del matrix
    gc.collect()
    device.zeros(4, 5)
    assert view.tolist() == [[-1, 8, 9], [12, 13, 14]]


@pytest.mark.parametrize("value", ["yes", "true", "wait", "optional"])
def test_the_gpu_with_most_free_memory_is_taken(value, machine, pauses):
    assert use_gpu(value) == "cuda:1"
    assert machine.contexts == {1} and not pauses


def test_a_gpu_that_is_taken_is_passed_over(machine, pauses):
    machine.taken = {1}
    assert use_gpu("yes") == "cuda:2" and machine.contexts == {2} and not pauses
    with pytest.raises(BusyError, match="cuda:1 is in use"):
        get_device("cuda:1")


def test_busy_gpus_are_tried_once_more(machine, pauses, caplog):
    machine.taken, machine.free[2] = {0, 1}, 0
    with pytest.raises(DeviceError, match="--use-gpu=yes: no GPU is free"):
        use_gpu("yes")
    assert use_gpu("optional") == "cpu" and "using the cpu" in caplog.text
    assert pauses == [20, 2]


@pytest.mark.parametrize("local_rank, name, pauses_needed", [(None, "cuda:2", 3), (0, "cuda:0", 5), (1, "cuda:1", 4)])
def test_wait_waits(local_rank, name, pauses_needed, machine, monkeypatch, caplog):
    machine.taken, pauses = {0, 1, 2}, []

    def sleep(seconds):
        pauses.append(seconds)
        machine.taken.discard(5 - len(pauses))

    monkeypatch.setattr(time, "sleep", sleep)
    assert use_gpu("wait", local_rank) == name
    assert pauses == [5] * pauses_needed and caplog.text.count("trying again every 5 s") == 1


def test_wait_does_not_wait_for_a_gpu_to_be_installed(machine, pauses):
    machine.free = []
    with pytest.raises(DeviceError, match="there is no CUDA device"):
        use_gpu("wait")


@pytest.mark.parametrize(
    "driver_version, advice", [(12080, r'"\.\[cuda\]"'), (13000, r'"\.\[cuda13\]"'), (11080, "CUDA 12 or later")]
)
@pytest.mark.parametrize("broken", ["NVRTC", "cuBLAS"])
def test_a_broken_installation_fails_as_the_device_opens(broken, driver_version, advice, machine, monkeypatch):
    machine.driver_version = driver_version
    if broken == "NVRTC":
        monkeypatch.setattr(stand_in_cupy, "RawKernel", raising(RuntimeError("CuPy failed to load\nlibnvrtc.so.12")))
    else:
        monkeypatch.setattr(cublas, "library", raising(OSError("libcublas.so.12")))
    monkeypatch.setattr(time, "sleep", raising(AssertionError("it waits")))
    with pytest.raises(DeviceError, match=f"cuda:1 does not work: .*lib.*{advice}"):
        use_gpu("wait")


@pytest.mark.parametrize(
    "owner, call, named",
    [
        (stand_in_cupy.Blas, "GemmEx", "a replayed product of float32"),
        (stand_in_cupy.BlasLt, "Matmul", "a product of float32 with a bias"),
        (stand_in_cupy.Graph, "launch", "a replayed product of float32"),
        (stand_in_cupy.RawKernel, "run", "shared memory"),
    ],
)
def test_a_call_that_does_the_wrong_thing_is_named_as_the_device_opens(owner, call, named, machine, monkeypatch):
    monkeypatch.setattr(owner, call, lambda *args: None)
    with pytest.raises(DeviceError, match=f"cuda:1 does not work: .*{named} gave wrong numbers"):
        get_device("cuda:1")


@pytest.mark.parametrize("has_epilogues", [True, False])
def test_a_bias_is_added_in_the_product_where_cublaslt_can(has_epilogues, machine):
    machine.has_epilogues = has_epilogues
    device = get_device("cuda:1")
    x, y, biases = device.matrix(np.ones((40, 100))), device.empty(40, 40), device.matrix(np.arange(44))
    machine.epilogues = 0
    for start in (4, 1):  # the second is not aligned
        matmul(y, x, x.T, plus=biases.columns(start, 40))
        assert (y.numpy() == 100 + start + np.arange(40)).all()
    assert machine.epilogues == has_epilogues


def test_the_pool_is_freed_when_memory_runs_out(machine):
    device = get_device("cuda:0")
    idle = [device.empty(1, MIB // 16) for _ in range(12)]  # 3 of the 8 MiB
    idle.append(idle)  # so that only the collector finds them
    del idle
    assert device.zeros(1, 7 * MIB // 4).numpy().sum() == 0


def test_a_matrix_that_dies_in_a_cycle_is_not_freed_and_also_lent_again(machine):
    device = get_device("cuda:1")
    cycle = [device.empty(300, 300)]
    cycle.append(cycle)
    del cycle
    gc.collect()
    first, second = (device.matrix(np.full((300, 300), value)) for value in (2, 3))
    assert (first.numpy() == 2).all() and (second.numpy() == 3).all()
    addresses = {matrix.buffer.storage.address for matrix in (first, second)}
    del first, second
    device.pool.release_idle()
    assert not machine.violations and addresses.isdisjoint(machine.blocks)


@pytest.mark.parametrize("integer", [np.int32, np.int64])
def test_numpy_integers_may_place_a_view(integer, machine):
    device = get_device("cuda:1")
    x, y = device.zeros(130, 128), device.empty(128, 128)
    view = x.row_range(integer(2), integer(128)).columns(integer(0), integer(128))
    view.set(np.ones((128, 128)))
    matmul(y, view, view)
    assign(view, y, add=True)
    for values in (view.numpy(), device.start_download(view)(), device.share(view)):
        assert (values == 129).all()


def test_the_host_goes_on_while_kernels_compile(machine, monkeypatch):
    device, may_finish, compile_kernel = get_device("cuda:1"), threading.Event(), stand_in_cupy.RawKernel.compile
    monkeypatch.setattr(stand_in_cupy.RawKernel, "compile", lambda self: may_finish.wait(60) and compile_kernel(self))
    x, y = device.matrix(np.ones((128, 128))), device.empty(128, 128)
    launches = machine.launches
    shapes.summed(x, out=(x, None, None))
    matmul(y, x, x)
    x.set(np.full(x.shape, 5))
    assign(y, x, add=True)
    assert machine.launches == launches
    may_finish.set()
    assert (y.numpy() == 2 * 2 * 128 + 5).all()


def test_the_first_kernel_compiles_alone(machine, monkeypatch):
    begun, second, compile_kernel = count(), threading.Event(), stand_in_cupy.RawKernel.compile

    def compile_as_cupy_does(kernel):
        if next(begun):
            second.set()
        elif second.wait(0.5):
            raise RuntimeError("Failed to auto-detect CUDA root directory")
        compile_kernel(kernel)

    monkeypatch.setattr(stand_in_cupy.RawKernel, "compile", compile_as_cupy_does)
    monkeypatch.setattr("nnet.system.usable_cores", lambda: 4)
    assert get_device("cuda:1").zeros(1, 1).item() == 0 and second.is_set()


def test_the_host_may_run_ahead_of_both_streams(machine):
    """Each round drops its upload and its result, whose memory must not serve the next round before the copies ran."""
    device, results = get_device("cuda:1"), []
    x = device.empty(30, 40)
    for value in range(4):
        x.set(np.full(x.shape, value))
        results.append(device.start_download(x))
        device.start_downloads([(device.matrix(np.ones(x.shape)), device.host_array(*x.shape))])
    assert all(stream.queued for stream in machine.streams)
    assert [np.unique(result()).tolist() for result in results] == [[0], [1], [2], [3]]
    device.synchronize()
    del results
    assert not machine.pinned


def test_running_out_of_memory_loses_nothing(machine):
    large = get_device("cuda:0").matrix(np.ones((1280, 1024)))
    with pytest.raises(OutOfMemoryError, match="cuda:0: out of memory: cannot allocate 5 MiB more"):
        large[:, 1:].numpy()  # it needs a contiguous copy
    assert large.numpy().all()


def test_running_out_of_memory_in_training_names_the_minibatch_size(machine):
    stepper = Stepper(nnet.Network.from_config(toy.NETWORK, "cuda:0", rng=0))
    minibatch = Minibatch.from_arrays(np.zeros((64, 12, 3)), np.zeros((64, 10), int), 1)
    stepper.begin(["output"])  # what this needs does not depend on the minibatch
    machine.free[0] = 0
    with pytest.raises(DeviceError, match=r"cuda:0: out of memory: .*; the minibatch size is 64"):
        stepper.step(minibatch)


def parameter_names(function):
    """Cython leaves a signature only as the docstring's first line."""
    if match := re.match(r"[\w.]+\((.*)\)", function.__doc__ or ""):
        return [parameter.split("=")[0].split()[-1] for parameter in match[1].split(", ") if parameter]
    return list(inspect.signature(function).parameters)


def assert_same_names(ours, real):
    for name, value in vars(ours).items():
        theirs = getattr(real, name)
        if isinstance(value, SimpleNamespace):
            assert_same_names(value, theirs)
        elif isinstance(value, int):
            assert value == theirs, name
        elif name != "CompileException":
            mine, wanted = list(inspect.signature(value).parameters), parameter_names(theirs)
            is_class = name[0].isupper()  # classes have more keywords than are used
            assert mine == [each for each in wanted if each in mine or not is_class], name


def test_the_stand_in_has_cupys_own_names_constants_and_parameters():
    """cupy loads without a GPU."""
    cupy = pytest.importorskip("cupy")
    assert_same_names(stand_in_cupy.cuda, cupy.cuda)
    assert_same_names(SimpleNamespace(RawKernel=stand_in_cupy.RawKernel), cupy)
    assert_same_names(SimpleNamespace(launch=stand_in_cupy.Graph.launch), cupy.cuda.Graph)
    for name in ("begin_capture", "end_capture"):
        assert_same_names(SimpleNamespace(**{name: getattr(stand_in_cupy.Stream, name)}), cupy.cuda.Stream)
    for name in parameter_names(stand_in_cupy.ndarray):  # its own signature is (*args, **kwargs)
        assert re.search(rf"^\s+{name}\b.*:", cupy.ndarray.__doc__, re.MULTILINE), name
    assert cuda_drivers.is_out_of_memory(cupy.cuda.runtime.CUDARuntimeError(2))
    assert cuda_drivers.is_busy(cupy.cuda.runtime.CUDARuntimeError(46))
    assert not cuda_drivers.is_busy(cupy.cuda.runtime.CUDARuntimeError(35))


@pytest.mark.parametrize("name, header_name", [("cublas", "cublas_api.h"), ("cublasLt", "cublasLt.h")])
def test_cupys_own_cublas_has_our_prototypes_and_constants(name, header_name):
    """It loads without a GPU too, and comes with its headers."""
    pytest.importorskip("cupy")
    header = (Path(cublas.library(name)._name).parents[1] / "include" / header_name).read_text()
    header = re.sub(r"/\*.*?\*/|//[^\n]*", "", header, flags=re.DOTALL)
    wide = (
        r".*[*[]|.*(long long|size_t|int64_t|(Handle|Stream|Desc|Layout|Preference)_t)"  # the rest are ints and enums
    )
    for function, ours in cublas.PROTOTYPES[name].items():
        declared = re.search(rf"CUBLASWINAPI\s+{function}\((.*?)\);", header, re.DOTALL)[1]
        sizes = [8 if re.match(wide, parameter.strip()) else 4 for parameter in declared.split(",")]
        assert sizes == list(map(ctypes.sizeof, ours)), function
    for constant, value in cublas.CONSTANTS.items():
        if constant.startswith(f"{name.upper()}_"):
            assert f"{constant} = {value}," in header
    assert cuda_drivers.is_out_of_memory(RuntimeError(cublas.library("cublas").cublasGetStatusName(3).decode()))


def test_the_real_cublaslt_takes_our_descriptors(monkeypatch):
    """They are made on the host, and the library checks the size of each attribute. Only the search needs a GPU."""
    pytest.importorskip("cupy")
    real, searches = cublas.library("cublasLt"), []
    monkeypatch.setattr(real, "cublasLtCreate", lambda handle: 0)
    monkeypatch.setattr(real, "cublasLtMatmulAlgoGetHeuristic", lambda *arguments: searches.append(arguments))
    matrix = BlasMatrix(None, BF16, 0, 64, 0)
    gemm = Gemm("bf16", False, True, 8, 16, 32, 1.0, 0.0, matrix, matrix, matrix, matrix)
    assert cublas._BiasEpilogue(stream=0, workspace=256).plan(gemm) is None and len(searches) == 1
    with pytest.raises(RuntimeError, match="INVALID_VALUE"):
        cublas._set(real.cublasLtMatmulDescSetAttribute, searches[0][1], "DESC_EPILOGUE", ctypes.c_uint64(4))
