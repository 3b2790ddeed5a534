"""From commands to the calls that carry them out. Plain commands and replays both come this way, and so agree."""

from __future__ import annotations

import ctypes
from itertools import combinations
from typing import Any, cast

from nnet.devices.commands import Launch, matrices_of
from nnet.devices.device import ArcSums, Command, Device, Matrix, Product
from nnet.devices.gpu.arcs import arc_calls, pick_call
from nnet.devices.gpu.calls import BlasFactor, DeviceCall, Launcher, Target, call_to, layout
from nnet.devices.gpu.codegen.kernel_code import (
    gather_program,
    kernel_program,
    needs_whole_rows,
    sum_and_kernel_program,
    sum_program,
)
from nnet.devices.gpu.codegen.product_code import product_program
from nnet.devices.gpu.geometry import Patches
from nnet.devices.gpu.products import blas_batches, prefilled, suits_blas, without_overlap
from nnet.devices.kernels.trace import Trace
from nnet.devices.replay.rewrites.overlap import overlap
from nnet.devices.selection import Selection
from nnet.integers import ceil_div


class Lowering:
    """It takes commands as a device does, and leaves `stages`, to be run in order.

    The calls of one stage do not depend on each other. All that they need is built, allocated and uploaded by then.
    """

    def __init__(self, target: Target) -> None:
        self.stages: list[list[DeviceCall]] = []
        self._target = target
        self._geometry = target.geometry
        self._next_stage = 0
        self._scratch_used = 0

    @property
    def calls(self) -> list[DeviceCall]:
        return [call for stage in self.stages for call in stage]

    def alongside(self, command: Command) -> None:
        """Take a command that is independent of those so far, and so starts from the first stage."""
        self._next_stage = 0
        self.run(command)

    def run(self, command: Command) -> None:
        command.issue(cast("Device", self))

    def _add_stage(self, *calls: DeviceCall) -> None:
        if self._next_stage == len(self.stages):
            self.stages.append([])
        self.stages[self._next_stage] += calls
        self._next_stage += 1

    def _scratch(self, rows: int, cols: int) -> Matrix:
        start = self._scratch_used
        self._scratch_used += rows * cols
        return self._target.scratch(self._scratch_used).columns(start, rows * cols).blocks(cols)

    def launch(self, trace: Trace, operands: list[Any], rows: int, cols: int) -> None:
        """A column sum takes two programs: each strip of patches leaves a row of partial sums, which are then added."""
        sums = [result for result in trace.results if result.summed]
        patches = self._geometry.patches(rows, cols, needs_whole_rows(trace), summed=bool(sums))
        parts = {result.operand: self._scratch(patches.down, operands[result.operand].cols) for result in sums}
        placed = [parts.get(number, operand) for number, operand in enumerate(operands)]
        arguments = _kernel_arguments(Launch(trace, placed, rows, cols), patches)
        routine = self._target.routine(kernel_program, trace, lanes=self._geometry.lanes)
        self._add_stage(call_to(routine, patches.down * patches.across, arguments))

        endings = [self._finish_sum(operands[result.operand], parts[result.operand], result.added) for result in sums]
        if any(overlap(operands[first.operand], operands[second.operand]) for first, second in combinations(sums, 2)):
            for ending in endings:
                self._add_stage(ending)
        elif endings:
            self._add_stage(*endings)

    def _finish_sum(self, out: Matrix, parts: Matrix, add: bool) -> DeviceCall:
        routine = self._target.routine(sum_program, lanes=self._geometry.lanes)
        arguments = [parts.cols, parts.rows, int(add), *layout(out), *layout(parts)]
        return call_to(routine, ceil_div(out.cols, routine.lanes), arguments)

    def launch_pair(self, first: Launch, second: Launch) -> None:
        """Two that `can_pair`: the second shares the launch that finishes the sum of the first."""
        self.launch(*first)
        (ending,) = self.stages.pop()
        routine = self._target.routine(sum_and_kernel_program, second.trace, lanes=self._geometry.lanes)
        patches = Patches(height=1, width=routine.lanes, down=1, across=ceil_div(second.cols, routine.lanes))
        arguments = _kernel_arguments(second, patches) + ending.arguments[1:]
        self.stages.append([call_to(routine, patches.across, arguments)])

    def gather(self, out: Matrix, source: Matrix, selection: Selection, axis: int, scale: float, add: bool) -> None:
        target = self._target
        if target not in selection.uploaded:
            selection.uploaded[target] = target.upload_tables([selection.starts, selection.indices])
        patches = self._geometry.patches(out.rows, out.cols)
        arguments = _patch_arguments(out.rows, out.cols, patches)
        arguments += *layout(out), *layout(source)
        arguments += selection.uploaded[target].buffer.storage, len(selection.starts), int(add), _single(scale)
        routine = target.routine(gather_program, axis, lanes=self._geometry.lanes)
        self._add_stage(call_to(routine, patches.down * patches.across, arguments))

    def sum_arcs(self, sums: ArcSums) -> None:
        for call in arc_calls(self._target, sums):
            self._add_stage(call)

    def pick(self, narrow: Matrix, wide: Matrix, columns: Matrix, scale: float, put_back: bool) -> None:
        self._add_stage(pick_call(self._target, narrow, wide, columns, scale, put_back))

    def multiply(self, product: Product) -> None:
        blas = self._target.blas
        for part in without_overlap(product):
            if blas and suits_blas(part):
                self._multiply_by_blas(part, blas)
            else:
                self._multiply_tiled(part, part.depth)

    def _multiply_by_blas(self, product: Product, blas: Launcher) -> None:
        fill, product = prefilled(product)
        if isinstance(fill, Launch):
            self.launch(*fill)
        elif fill:
            self._multiply_tiled(fill, depth=0)
        for part in blas_batches(product):
            repeat = part.repeat
            arguments = [part.precision, part.transpose_a, part.transpose_b, *part.c.shape, part.depth]
            arguments += _single(part.alpha), _single(part.beta if part.addend else 0)
            for matrix, step in ((part.a, repeat.a), (part.b, repeat.b), (part.c, repeat.c)):
                leading = matrix.stride if matrix.rows > 1 else matrix.cols  # it must cover even a lone row
                arguments += BlasFactor(matrix.buffer.storage, matrix.offset, leading, step)
            self._add_stage(DeviceCall(blas, repeat.times, arguments, None))

    def _multiply_tiled(self, product: Product, depth: int) -> None:
        """Of each sum, only the first `depth` terms are taken. The results are all apart, or all summed."""
        c, a, b, addend, repeat = product.c, product.a, product.b, product.addend, product.repeat
        tile = self._geometry.tile
        routine = self._target.routine(product_program, tile, lanes=tile.threads)
        tile = tile.within(routine.lanes)
        down, across = ceil_div(c.rows, tile.height), ceil_div(c.cols, tile.width)
        results, products_each = (repeat.times, 1) if repeat.c else (1, repeat.times)
        arguments: list[Any] = [c.rows, c.cols, depth, down, across, products_each]
        arguments += int(not product.transpose_a), int(product.transpose_b)
        arguments += *layout(a), repeat.a, *layout(b), repeat.b, *layout(c), repeat.c
        arguments += *layout(addend or c), repeat.c if addend is c else 0
        arguments += _single(product.alpha), _single(product.beta if addend else 0)
        self._add_stage(call_to(routine, results * down * across, arguments))


def can_pair(first: Launch, second: Launch) -> bool:
    """Whether the first has one column sum, and the second needs no more of it than each element's own column.

    A batch-norm's variance and the scale that comes of it are such a pair.
    """
    sums = [out for result, out in zip(first.trace.results, first.writes()) if result.summed]
    if len(sums) != 1 or sums[0].shape != (second.rows, second.cols):
        return False
    if needs_whole_rows(second.trace) or any(result.summed for result in second.trace.results):
        return False
    return all(matrix.same_view(sums[0]) or not overlap(matrix, sums[0]) for matrix in matrices_of(second))


def _kernel_arguments(launch: Launch, patches: Patches) -> list[Any]:
    arguments = _patch_arguments(launch.rows, launch.cols, patches)
    for operand in launch.operands:
        arguments += layout(operand) if isinstance(operand, Matrix) else [_single(operand)]
    return arguments


def _patch_arguments(rows: int, cols: int, patches: Patches) -> list[Any]:
    return [rows, cols, patches.height, patches.width, patches.across]


def _single(value: float) -> float:
    """Rounded to float32; too large a number becomes infinite."""
    return ctypes.c_float(value).value
