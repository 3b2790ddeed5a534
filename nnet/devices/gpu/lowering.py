"""From commands to the calls that carry them out. Plain commands and replays both come this way, and so agree."""

from __future__ import annotations

import ctypes
from functools import lru_cache
from itertools import combinations
from typing import Any, cast

from nnet.devices.device import ArcSums, Command, Device, Matrix, Product
from nnet.devices.gpu.arcs import arc_calls, pick_call
from nnet.devices.gpu.calls import BlasMatrix, DeviceCall, Gemm, Launcher, Routine, Target, call_to, formats_of, layout
from nnet.devices.gpu.codegen.gather_code import gather_program
from nnet.devices.gpu.codegen.kernel_code import kernel_program, needs_whole_rows
from nnet.devices.gpu.codegen.product_code import product_program
from nnet.devices.gpu.codegen.program import Formats
from nnet.devices.gpu.codegen.sum_code import sum_program
from nnet.devices.gpu.geometry import Patches, sum_patches
from nnet.devices.gpu.products import blas_batches, is_aligned, suits_blas, without_overlap
from nnet.devices.kernels.expression import Expr
from nnet.devices.kernels.trace import MATRIX, SCALAR, Trace
from nnet.devices.replay.rewrites.overlap import overlap
from nnet.devices.selection import Selection
from nnet.integers import ceil_div

_SCALED = Trace("fill", [MATRIX, SCALAR, MATRIX], [(2, Expr("load", constant=0) * Expr("load", constant=1), False)])
_with_totals_by_column = lru_cache(maxsize=4096)(Trace.with_totals_by_column)


class Lowering:
    """It takes commands as a device does, and turns them into `stages` of calls, to be run in order.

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
        """For a column sum or a total, each strip leaves a row of partial sums, and later calls add those up."""
        geometry = self._geometry
        trace, totals = _with_totals_by_column(trace)
        sums = [result for result in trace.results if result.summed]
        whole_rows = needs_whole_rows(trace)
        patches = geometry.patches(rows, cols, whole_rows, summed=bool(sums))
        placed = list(operands)
        for result in sums:
            placed[result.operand] = self._scratch(patches.strips, cols if trace.kinds[result.operand] == MATRIX else 1)

        by_columns = geometry.is_gpu and not whole_rows
        formats = _kernel_formats(trace, placed, by_columns and rows > 1)
        lanes = geometry.lanes if by_columns else geometry.row_lanes(cols)
        routine = self._target.routine(kernel_program, trace, formats, by_columns, lanes=lanes)
        arguments: list[Any] = []
        for operand in placed:
            arguments += layout(operand) if isinstance(operand, Matrix) else [_single(operand)]
        self._add_stage(_call_on_patches(routine, patches, by_columns, arguments))
        for operand in totals:  # all its partial sums go into one number
            placed[operand] = placed[operand].blocks(1)
        self._finish_sums([(operands[result.operand], placed[result.operand], result.added) for result in sums])

    def _finish_sums(self, sums: list[tuple[Matrix, Matrix, bool]]) -> None:
        """Each is the arguments of `_add_up`. They share their stages, unless two of them write to one place."""
        must_wait = any(overlap(one[0], other[0]) for one, other in combinations(sums, 2))
        first_stage = last_stage = self._next_stage
        for out, parts, add in sums:
            self._next_stage = last_stage if must_wait else first_stage
            self._add_up(out, parts, add)
            last_stage = max(last_stage, self._next_stage)
        self._next_stage = last_stage

    def _add_up(self, out: Matrix, parts: Matrix, add: bool) -> None:
        """The row `out` gets the sum of the rows of `parts`. Many rows are first added in strips, into fewer."""
        routine = self._target.routine(sum_program, Formats(), lanes=self._geometry.lanes)
        while (patches := sum_patches(*parts.shape, routine.lanes)).strips > 1:
            fewer = self._scratch(patches.strips, parts.cols)
            self._add_stage(_call_on_patches(routine, patches, False, [0, *layout(fewer), *layout(parts)]))
            parts = fewer
        routine = self._target.routine(sum_program, formats_of(out=out), lanes=routine.lanes)
        patches = sum_patches(*parts.shape, routine.lanes)._replace(height=parts.rows)
        self._add_stage(_call_on_patches(routine, patches, False, [int(add), *layout(out), *layout(parts)]))

    def gather(self, out: Matrix, source: Matrix, selection: Selection, axis: int, scale: float, add: bool) -> None:
        target, geometry = self._target, self._geometry
        if target not in selection.uploaded:
            selection.uploaded[target] = target.upload_tables([selection.starts, selection.indices])
        formats = formats_of(**{"out": out, "in": source})
        routine = target.routine(gather_program, axis, formats, geometry.is_gpu, lanes=geometry.lanes)
        arguments = [*layout(out), *layout(source), selection.uploaded[target].buffer.storage]
        arguments += len(selection.starts), int(add), _single(scale)
        self._add_stage(_call_on_patches(routine, geometry.patches(*out.shape), geometry.is_gpu, arguments))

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
        for part in blas_batches(product):
            c, addend, repeat = part.c, part.addend, part.repeat
            settings = part.precision, part.transpose_a, part.transpose_b, int(c.rows), int(c.cols), int(part.depth)
            matrices = BlasMatrix.of(part.a, repeat.a), BlasMatrix.of(part.b, repeat.b), BlasMatrix.of(c, repeat.c)
            gemm = Gemm(*settings, _single(part.alpha), _single(part.beta if addend else 0), *matrices)
            if addend and addend is not c:
                gemm = self._with_bias(gemm, part, addend)
            self._add_stage(DeviceCall(blas, repeat.times, gemm.arguments(), None))

    def _with_bias(self, gemm: Gemm, product: Product, bias: Matrix) -> Gemm:
        """The BLAS adds the bias as it stores each result, if it can. If not, c is first filled with the bias."""
        c = product.c
        is_usual = product.repeat.times == 1 and product.beta == 1 and bias.storage_type is c.storage_type
        with_epilogue = gemm._replace(beta=0.0, bias=BlasMatrix.of(bias))
        are_aligned = all(map(is_aligned, (product.a, product.b, c, bias)))
        if is_usual and are_aligned and self._target.blas_adds_bias(with_epilogue):
            return with_epilogue
        if product.repeat.times > 1:
            self._multiply_tiled(product._replace(alpha=0.0), depth=0)
        else:
            self.launch(_SCALED, [bias, product.beta, c], c.rows, c.cols)
        return gemm._replace(beta=1.0)

    def _multiply_tiled(self, product: Product, depth: int) -> None:
        """Of each sum, only the first `depth` terms are taken. The results are all apart, or all summed."""
        c, a, b, addend, repeat = product.c, product.a, product.b, product.addend, product.repeat
        tile = self._geometry.tile
        formats = formats_of(a=a, b=b, c=c, plus=addend or c)
        routine = self._target.routine(product_program, tile, formats, lanes=tile.threads)
        tile = tile.within(routine.lanes)
        down, across = ceil_div(c.rows, tile.height), ceil_div(c.cols, tile.width)
        results, products_each = (repeat.times, 1) if repeat.c else (1, repeat.times)
        arguments: list[Any] = [c.rows, c.cols, depth, down, across, products_each]
        arguments += int(not product.transpose_a), int(product.transpose_b)
        arguments += *layout(a), repeat.a, *layout(b), repeat.b, *layout(c), repeat.c
        arguments += *layout(addend or c), repeat.c if addend is c else 0
        arguments += _single(product.alpha), _single(product.beta if addend else 0)
        self._add_stage(call_to(routine, results * down * across, arguments))


def _kernel_formats(trace: Trace, operands: list[Any], with_single_rows: bool) -> Formats:
    matrices = {f"m{number}": operand for number, operand in enumerate(operands) if isinstance(operand, Matrix)}
    formats = formats_of(**matrices)
    if not with_single_rows:
        return formats
    read = matrices.keys() & {f"m{number}" for number in trace.reads}
    return formats._replace(single_rows=frozenset(name for name in read if matrices[name].rows == 1))


def _call_on_patches(routine: Routine, patches: Patches, by_columns: bool, arguments: list[Any]) -> DeviceCall:
    """Each patch gets a thread if the program goes `by_columns`, and otherwise a work-group."""
    groups = ceil_div(patches.total, routine.lanes) if by_columns else patches.total
    return call_to(routine, groups, [*patches, patches.across, *arguments])


def _single(value: float) -> float:
    """Rounded to float32; too large a number becomes infinite."""
    return ctypes.c_float(value).value
