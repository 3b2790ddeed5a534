"""What each call costs on an H200, in seconds. README.md says where each rate comes from.

A kernel takes as long as the slowest of three things: moving its bytes, doing its arithmetic, and waiting. A thread
waits for memory once in each iteration of its loop, and only so many threads can wait at once.
"""

from math import ceil
from typing import NamedTuple

from nnet.devices.gpu.calls import Gemm
from nnet.devices.gpu.codegen.program import Formats
from nnet.devices.kernels.trace import MATRIX

# From the card's specification, or assumed
PROCESSORS, THREADS_EACH, GROUPS_EACH = 132, 2048, 32
OPERATIONS = 30e12  # a second, without fused multiply-adds
HOST_LINK = 50e9  # bytes a second, from page-locked memory
LEAST_KERNEL, GAP = 2e-6, 1e-6  # a kernel that does nothing, and the pause between two
NUMERATOR_WAITS = 16  # waits for memory in one frame of a numerator
DRIVER_TIME = {"launch": 20e-6, "graph": 50e-6, "copy": 20e-6, "side copy": 20e-6, "wait": 10e-6}  # on the host

# From timings of single kernels
MEMORY = 4.0e12  # bytes a second
BLAS_FLOPS = {"float32": 45e12, "tf32": 200e12, "bf16": 450e12}
STAGED_ARC, SLICED_ARC = 1.10e-3 / (50 * 96_004), 1.55e-3 / (50 * 96_004)  # with and without shared memory

# Fitted to the profiles of whole steps
MEMORY_WAIT = 0.28e-6
SUM_TERM = 0.04e-6  # the loads of a plain sum are unrolled
TILE_STEP = 3.3e-6  # 16 terms of the tiled product
TILED_FLOPS = 13e12
BLAS_CALL = 7e-6
BATCHED_TERM = {"float32": 0.035e-6, "tf32": 0.02e-6, "bf16": 0.01e-6}  # bf16's is a guess
HOST_SLOWDOWN = 2.0  # of the H200's host, against the machine that this was fitted on


class Work(NamedTuple):
    groups: int
    bytes: float
    arithmetic: float  # seconds, if the whole GPU shared it
    waiting: float  # seconds, of each work-group


def copy_time(size):
    return LEAST_KERNEL + size / HOST_LINK


def kernel_time(works, lanes):
    """Of one launch, which may hold several calls."""
    resident = PROCESSORS * min(GROUPS_EACH, THREADS_EACH // lanes)
    waiting = max(sum(work.groups * work.waiting for work in works) / resident, *(work.waiting for work in works))
    moving, arithmetic = sum(work.bytes for work in works) / MEMORY, sum(work.arithmetic for work in works)
    return LEAST_KERNEL + max(moving, arithmetic, waiting)


def work(program, settings, groups, given):
    """`settings` are what the program was written from, and `given` has the call's arguments by name."""
    for prefix, describe in PROGRAMS.items():
        if program.name.startswith(prefix):
            return describe(settings, groups, program.lanes, given)
    raise NotImplementedError(f"the program '{program.name}' has no price")


def number_size(settings, name):
    formats = next(each for each in settings if isinstance(each, Formats))
    return 2 if name in formats.halves else 4


def traced_kernel(settings, groups, lanes, given):
    """By columns, a thread waits once for every four rows of its strip."""
    trace, _, by_columns = settings
    rows, cols = given["rows"], given["cols"]
    moved = 0
    for operand in [*trace.reads, *(result.operand for result in trace.results if not result.summed)]:
        if f"m{operand}_stride" in given:
            numbers = (rows if given[f"m{operand}_stride"] else 1) * (cols if trace.kinds[operand] == MATRIX else 1)
            moved += number_size(settings, f"m{operand}") * numbers
    moved += 4 * sum(result.summed for result in trace.results) * ceil(rows / given["height"]) * cols
    operations = sum(step.varies for step in trace.lowered().code) * rows * cols
    height, sweeps = min(given["height"], rows), 1 + len(trace.stages())
    steps = ceil(height / 4) if by_columns else height * ceil(given["width"] / lanes) * sweeps
    return Work(groups, moved, operations / OPERATIONS, steps * MEMORY_WAIT)


def column_sums(settings, groups, lanes, given):
    terms = ceil(min(given["height"], given["rows"]) * given["width"] / lanes)
    return Work(groups, 4 * given["rows"] * given["cols"], 0, MEMORY_WAIT + terms * SUM_TERM)


def gather(settings, groups, lanes, given):
    """Each target is taken to have one source. A thread waits for its index, and then for the number."""
    size = number_size(settings, "in") + (1 + given["add"]) * number_size(settings, "out")
    steps = 1 + 2 * min(given["height"], given["rows"])
    return Work(groups, size * given["rows"] * given["cols"], 0, steps * MEMORY_WAIT)


def tiled_product(settings, groups, lanes, given):
    tile, rows, cols, terms = settings[0], given["rows"], given["cols"], given["depth"] * given["repeats"]
    results, steps = groups / (given["down"] * given["across"]), given["repeats"] * ceil(given["depth"] / tile.depth)
    flops = 2 * groups * tile.height * tile.width * steps * tile.depth
    return Work(groups, 4 * results * (rows * cols + (rows + cols) * terms), flops / TILED_FLOPS, steps * TILE_STEP)


def arc_sums(settings, groups, lanes, given):
    """Sliced arcs take the time that was measured for each. A numerator's few arcs take only each frame's waits."""
    form, frames = settings[0], ceil(given["frames"] / given["splits"])
    moved = 4 * given["frames"] * given["sequences"] * (given["targets"] + given["left_items"] + given["right_items"])
    if not form.sliced:
        return Work(groups, moved, 0, frames * ceil(given["targets"] / lanes) * NUMERATOR_WAITS * MEMORY_WAIT)
    arcs = (given["tables"].uploaded.size - given["arcs_at"]) / (4 if form.wide else 2)
    each = frames * arcs * (STAGED_ARC if form.shared_floats else SLICED_ARC)
    return Work(groups, moved, ceil(groups / PROCESSORS) * each, 0)


def pick(settings, groups, lanes, given):
    """Each number of the wide matrix costs a transfer of 32 bytes."""
    return Work(groups, (4 + 32) * given["rows"] * given["cols"], 0, 2 * MEMORY_WAIT)


PROGRAMS = {
    "nnet_": traced_kernel,
    "sum_parts": column_sums,
    "gather_": gather,
    "product": tiled_product,
    "recur_": arc_sums,
    "sum_": arc_sums,
    "pick": pick,
    "put_back": pick,
}


def library_time(name, count, arguments):
    """cuBLAS works in tiles of 32 or more. It shares out a long sum, except in a batch."""
    gemm = Gemm.of(arguments)
    rows, cols, depth, factor_size = gemm.rows, gemm.cols, gemm.depth, gemm.a.storage_type.size
    precision = "bf16" if factor_size == 2 else gemm.precision.replace("bf16", "tf32")
    padded = 32 * ceil(rows / 32) * 32 * ceil(cols / 32)
    arithmetic = 2 * count * padded * depth / BLAS_FLOPS[precision]
    result_bytes = gemm.c.storage_type.size * rows * cols * (1 + bool(gemm.beta))
    moving = count * (factor_size * depth * (rows + cols) + result_bytes) / MEMORY
    return BLAS_CALL + max(arithmetic, moving, depth * BATCHED_TERM[precision] if count > 1 else 0)
