"""Every kernel of nnet compiles for CUDA."""

import importlib
import inspect
import pkgutil
from itertools import product

import numpy as np
import pytest
from support import toy_training as toy
from support.chain_cases import judge, random_case
from support.devices import shapes
from support.devices.nvrtc import compile_for_a_gpu, library

import nnet
from nnet.components import component_types
from nnet.devices import LOG_PROBABILITIES, PROBABILITIES
from nnet.devices.gpu.codegen.arc_code import ArcForm, arc_program, pick_program
from nnet.devices.gpu.codegen.gather_code import gather_program
from nnet.devices.gpu.codegen.kernel_code import kernel_program, needs_whole_rows
from nnet.devices.gpu.codegen.product_code import product_program
from nnet.devices.gpu.codegen.program import CUDA, FLOAT, Formats
from nnet.devices.gpu.codegen.sum_code import sum_program
from nnet.devices.gpu.geometry import gpu_geometry
from nnet.devices.gpu.replay.batching import BUFFER_SLOTS, batch_program
from nnet.devices.kernels.expression import as_expr
from nnet.devices.kernels.kernel import Kernel
from nnet.devices.kernels.trace import MATRIX, Trace
from nnet.devices.reference import ReferenceDevice
from nnet.testing import check_component

GEOMETRY = gpu_geometry(max_threads=1024)
WIDEST = Trace("widest", [MATRIX] * 32, [(0, as_expr(0.0), False)])  # as many operands as a merged kernel may have
ALL_HALVES = Formats(frozenset({"m0", "m1", "m2", "in", "out", "a", "b", "c", "plus"}))


class Collector(ReferenceDevice):
    """It notes the trace of each kernel that it runs."""

    prefers_large_products = True

    def __init__(self):
        super().__init__("reference")
        self.traces = {}

    def launch(self, trace, operands, rows, cols):
        self.traces[trace] = None
        super().launch(trace, operands, rows, cols)


def our_kernels():
    """Those at the top of a module, and the methods of classes."""
    found = {}
    for package in ("devices", "optim", "components", "runtime", "objectives", "training", "speech"):
        path = importlib.import_module(f"nnet.{package}").__path__
        for module in pkgutil.walk_packages(path, f"nnet.{package}."):
            values = list(vars(importlib.import_module(module.name)).values())
            values += [member for value in values if inspect.isclass(value) for member in vars(value).values()]
            found |= dict.fromkeys(value for value in values if isinstance(value, Kernel))
    return list(found)


def run_real_work(device):
    for kind in component_types().values():
        if kind.__module__.startswith("nnet."):
            check_component(kind, device, seed=1)
    for options in (
        {"momentum": 0.5},
        {"optimizer": "adam"},
        {"optimizer": "sgd", "momentum": 0.5},
        {"backstitch_training_scale": 0.3},
    ):
        network = nnet.Network.from_config(toy.NETWORK, device, rng=0)
        nnet.train(network, *toy.data(8), num_epochs=2, minibatch_size=4, learning_rate=0.01, **options)
    judge(device, *random_case(0, 6, 3))
    for check in shapes.SHAPES.values():
        if check is not shapes.chain_passes:  # whose programs are not traced kernels
            check(device)


def run_on_plain_matrices(kernel, device):
    """For a kernel that the work above does not reach: with each setting of its flags, and a matrix for all else."""
    parameters = inspect.signature(kernel.function).parameters.values()
    x = device.matrix(np.ones((1, 3)))
    for arguments in product(*([False, True] if each.annotation == "bool" else [x] for each in parameters)):
        returned = kernel(*(each if isinstance(each, bool) else nnet.devices.column() for each in arguments))
        count = len(returned) if isinstance(returned, tuple) else 1
        kernel(*arguments, out=tuple(device.zeros(1, 3) for _ in range(count)))


@pytest.fixture(scope="module")
def programs():
    library()
    device, called = Collector(), set()
    call = Kernel.__call__

    def noting_call(kernel, *args, **keywords):
        called.add(kernel)
        return call(kernel, *args, **keywords)

    kernels = our_kernels()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Kernel, "__call__", noting_call)
        for kernel in kernels:
            patch.setattr(kernel, "_traces", {})  # so that those inside others are called again
        run_real_work(device)
    for kernel in kernels:
        if kernel not in called:
            run_on_plain_matrices(kernel, device)
    lanes, tile = GEOMETRY.lanes, GEOMETRY.tile
    found = []
    for number, whole in enumerate([WIDEST, *device.traces]):
        trace, _ = whole.with_totals_by_column()
        formats = ALL_HALVES if number % 4 == 0 else Formats()
        found.append(kernel_program(trace, formats, not needs_whole_rows(trace), lanes))
    for formats in (Formats(), ALL_HALVES):
        found += [sum_program(formats, lanes), product_program(tile, formats, tile.threads)]
        found += [gather_program(axis, formats, True, lanes) for axis in (0, 1)]
    found += [batch_program(program, slots=0) for program in found[::10] + found[-8:]]  # all get the same preamble
    forms = {}, {"sliced": True, "shared_floats": 13312}, {"sliced": True, "wide": True}
    for semiring, recursion, form in product((PROBABILITIES, LOG_PROBABILITIES), (False, True), forms):
        found.append(arc_program(ArcForm(semiring, recursion, **form), 1024))
    found += [pick_program(put_back, lanes) for put_back in (False, True)]
    return list({program.source(""): program for program in found}.values())


def test_a_wrong_kernel_does_not_compile():
    with pytest.raises(RuntimeError, match="undefined"):
        compile_for_a_gpu("__global__ void f() { missing(); }")


def test_every_kernel_compiles(programs):
    """As one file, because NVRTC is slow to start."""
    assert len(programs) > 100
    renamed = [program._replace(name=f"{program.name}_{number}") for number, program in enumerate(programs)]
    compile_for_a_gpu(CUDA + "".join(program.source("") for program in renamed))


def test_every_kernels_arguments_fit_the_least_that_opencl_allows(programs):
    """That is 1,024 bytes. CUDA allows 4,096."""
    for program in (*programs, batch_program(programs[0], BUFFER_SLOTS)):
        assert sum(4 if kind == FLOAT else 8 for kind, _ in program.parameters) <= 1024, program.name
