"""A traced kernel as C, in one of two layouts.

By columns, a thread goes down a strip of one column. It keeps its column sums in registers, and loads several rows
before it stores any. That is how a GPU reaches its memory's rate, and it needs no barrier.

By rows, a work-group goes along each row of a patch. That is for kernels that reduce rows, and for OpenCL on a CPU.

Both take a column sum in the same order, so a kernel gives the same bits when a merge changes its layout.
"""

from __future__ import annotations

import ctypes
import math
import struct
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from nnet.devices.gpu.codegen.program import FLOAT, Formats, Parameter, Program, indexes, matrix
from nnet.devices.kernels.trace import COLUMN, MATRIX, SCALAR, Instruction, Result, Trace
from nnet.devices.reference import HASH_ROUNDS

_EXPRESSIONS = {
    "add": "{} + {}",
    "subtract": "{} - {}",
    "multiply": "{} * {}",
    "multiply_add": "MULTIPLY_ADD({}, {}, {})",
    "divide": "{} / {}",
    "negative": "-{}",
    "abs": "ABS({})",
    "sqrt": "SQRT({})",
    "floor": "FLOOR({})",
    "less": "{} < {} ? 1.0f : 0.0f",
    "less_equal": "{} <= {} ? 1.0f : 0.0f",
    "equal": "{} == {} ? 1.0f : 0.0f",
    "where": "{} != 0.0f ? {} : {}",
    "row": "(float)(int)row",
    "column": "(float)(int)column",
    "power_of_two": "AS_FLOAT(AS_BITS({} + 8388735.0f) << 23)",  # 2^23 + 127 puts the biased exponent in the low bits
    "exponent": "(float)((int)(AS_BITS({}) >> 23) - 127)",
    "mantissa": "AS_FLOAT((AS_BITS({}) & 0x7fffffu) | 0x3f800000u)",
    "round_to_bf16": "AS_FLOAT((unsigned)TO_BF16({}) << 16)",
}


class _RowReduction(NamedTuple):
    start: float
    join: str  # the new total, from the old one and a term


_REDUCTIONS = {
    "row_sum": _RowReduction(0.0, "{0} + {1}"),
    "row_max": _RowReduction(-math.inf, "{0} < {1} || {1} != {1} ? {1} : {0}"),  # a NaN wins
}

ROWS_AT_ONCE = 4  # whose loads a thread has in flight
_LONG_KERNEL = 150  # instructions; a longer kernel is bound by its arithmetic, and takes one row at a time

PATCH_PARAMETERS = indexes("rows cols height width across")
PATCH = """\
const Index strip = (unsigned)group / (unsigned)across, top = strip * height, left = (group - strip * across) * width;
const Index bottom = top + height < rows ? top + height : rows, right = left + width < cols ? left + width : cols;"""
# It opens a block, for the threads that have a strip. A matrix has at most 2^31 numbers, and 32-bit division is quick.
COLUMN_STRIP = """\
const unsigned thread = (unsigned)group * {lanes} + LANE, strip = thread / (unsigned)cols;
const unsigned column = thread - strip * (unsigned)cols, top = strip * (unsigned)height;
if (top < rows) {{
const unsigned bottom = top + height < rows ? top + height : rows;"""
EACH_ROW = "for (Index row = top; row < bottom; row++) {"


def each_column(lanes: int) -> str:
    return f"for (Index column = left + LANE; column < right; column += {lanes}) {{"


def literal(value: float) -> str:
    """A float32 in C, which has no literals for infinity and NaN."""
    value = ctypes.c_float(value).value
    if math.isfinite(value):
        return f"{value:.8e}f"
    return f"AS_FLOAT(0x{struct.pack('>f', value).hex()}u)"


@lru_cache(maxsize=4096)
def needs_whole_rows(trace: Trace) -> bool:
    """Whether one work-group must see all of a row: to reduce it, or to be the only writer of its result."""
    return bool(trace.stages()) or any(trace.kinds[result.operand] == COLUMN for result in trace.results)


def kernel_program(trace: Trace, formats: Formats, by_columns: bool, lanes: int) -> Program:
    """Arguments: the patches, then a float for each scalar and (buffer, offset, stride) for each matrix.

    For a column sum, the matrix is scratch space, in which each strip of patches leaves one row of sums.
    """
    parameters: list[Parameter] = list(PATCH_PARAMETERS)
    for operand, kind in enumerate(trace.kinds):
        parameters += [(FLOAT, f"m{operand}")] if kind == SCALAR else matrix(f"m{operand}")
    writer = (_ColumnWriter if by_columns else _RowWriter)(trace.lowered(), formats, lanes)
    return Program(f"nnet_{trace.name}", lanes, parameters, writer.write(), formats=formats)


@lru_cache(maxsize=4096)
def kernel_text(trace: Trace) -> str:
    """A text that is the same for traces that give one program."""
    return kernel_program(trace, Formats(), by_columns=False, lanes=1).source(dialect="")


def inline(trace: Trace, arguments: Sequence[str], results: Sequence[str]) -> str:
    """A block that works out a lowered trace whose operands are all scalars, and assigns to `results`."""
    writer = _RowWriter(trace, Formats(), lanes=1)
    writer.lines = [f"const float m{operand} = {argument};" for operand, argument in enumerate(arguments)]
    writer.compute_once([result.value for result in trace.results])
    stores = [f"{name} = v{result.value};" for name, result in zip(results, trace.results, strict=True)]
    return "\n".join(["{", *writer.lines, *stores, "}"])


class _Writer:
    """Instruction n is the variable vn."""

    def __init__(self, trace: Trace, formats: Formats, lanes: int) -> None:
        self.trace, self.formats, self.lanes = trace, formats, lanes
        self.lines: list[str] = []
        self.known: set[int] = set()  # the instructions that have been computed outside the innermost loop

    def place(self, operand: int, row: str = "row") -> str:
        """The index of the present element in the operand's buffer."""
        row_start = f"m{operand}_offset + {row} * m{operand}_stride"
        return f"{row_start} + column" if self.trace.kinds[operand] == MATRIX else row_start

    def load(self, operand: int, row: str = "row") -> str:
        name = f"m{operand}"
        return name if self.trace.kinds[operand] == SCALAR else self.formats.load(name, self.place(operand, row))

    def store(self, operand: int, value: str, row: str = "row") -> str:
        return self.formats.store(f"m{operand}", self.place(operand, row), value)

    def compute(self, number: int) -> None:
        self.lines.append(f"const float v{number} = {self.expression(self.trace.code[number])};")

    def expression(self, step: Instruction) -> str:
        match step.op:
            case "constant":
                return literal(step.constant)
            case "load":
                return self.load(step.constant)
            case "uniform":
                return self.uniform(step.args[0])
        return _EXPRESSIONS[step.op].format(*(f"v{arg}" for arg in step.args))

    def uniform(self, seed: int) -> str:
        h = f"hash{seed}"
        self.lines.append(f"unsigned {h} = 0;")
        for term in (f"(int)v{seed}", "row", "column"):
            self.lines.append(f"{h} += (unsigned){term};")
            self.lines += [f"{h} = ({h} ^ ({h} >> {shift})) * {factor}u;" for shift, factor in HASH_ROUNDS]
        return f"(float)(int)({h} >> 8) * {literal(2**-24)}"


class _ColumnWriter(_Writer):
    """An output may be an input, so no compiler would move a load ahead of a store. This does so itself."""

    def write(self) -> str:
        sums = [result for result in self.trace.results if result.summed]
        self.lines += COLUMN_STRIP.format(lanes=self.lanes), "Index first = top;"
        self.compute_for_all_rows()
        self.lines += [f"float sum{result.operand} = 0.0f;" for result in sums]
        if len(self.trace.code) <= _LONG_KERNEL:
            self.go_down(ROWS_AT_ONCE)
        self.go_down(1)
        self.lines += [self.store(result.operand, f"sum{result.operand}", "strip") for result in sums]
        return "\n".join([*self.lines, "}"])

    def go_down(self, at_once: int) -> None:
        """A loop that takes this many rows at a time, for as long as the strip has so many left."""
        code = self.trace.code
        loads = [number for number, step in enumerate(code) if step.op == "load" and number not in self.known]
        each_row = f"#pragma unroll\nfor (int k = 0; k < {at_once}; k++) {{\nconst Index row = first + k;"
        self.lines.append(f"#pragma unroll 1\nfor (; first + {at_once} <= bottom; first += {at_once}) {{")
        self.lines += [f"float loaded{number}[{at_once}];" for number in loads]
        self.lines.append(each_row)
        self.lines += [f"loaded{number}[k] = {self.load(code[number].constant)};" for number in loads]
        self.lines += "}", each_row
        self.finish_row(loads)
        self.lines += "}", "}"

    def compute_for_all_rows(self) -> None:
        """What is the same all down the column, such as a bias."""
        self.lines.append("const Index row = 0;")
        for number, step in enumerate(self.trace.code):
            if step.op == "load":
                is_same = self.trace.kinds[step.constant] == SCALAR or f"m{step.constant}" in self.formats.single_rows
            else:
                is_same = step.op not in ("row", "uniform") and self.known.issuperset(step.args)
            if is_same:
                self.known.add(number)
                self.compute(number)

    def finish_row(self, loads: list[int]) -> None:
        for number in range(len(self.trace.code)):
            if number in loads:
                self.lines.append(f"const float v{number} = loaded{number}[k];")
            elif number not in self.known:
                self.compute(number)
        for operand, value, summed, _ in self.trace.results:
            self.lines.append(f"sum{operand} += v{value};" if summed else self.store(operand, f"v{value}"))


class _RowWriter(_Writer):
    """An instruction that does not vary along the row has the same value in each thread."""

    def write(self) -> str:
        stages = self.trace.stages()
        if stages and self.lanes > 1:
            self.lines.append(f"SHARED float tree[{self.lanes}];")
        self.lines += PATCH, EACH_ROW
        for reductions in stages:
            self.reduce(reductions)
        self.finish_row()
        return "\n".join([*self.lines, "}"])

    def reduce(self, reductions: list[int]) -> None:
        code = self.trace.code
        terms = [code[number].args[0] for number in reductions]
        self.compute_once(terms)
        self.lines += [f"float v{number} = {literal(self.reduction(number).start)};" for number in reductions]
        self.start_sweep(terms)
        self.lines += [self.join(number, f"v{term}") for number, term in zip(reductions, terms)]
        self.lines.append("}")
        if self.lanes > 1:
            for number in reductions:
                self.across_lanes(number)

    def join(self, number: int, term: str) -> str:
        """The statement that takes one more term into a reduction."""
        total = f"v{number}"
        return f"{total} = {self.reduction(number).join.format(total, term)};"

    def reduction(self, number: int) -> _RowReduction:
        return _REDUCTIONS[self.trace.code[number].op]

    def across_lanes(self, number: int) -> None:
        """A tree in shared memory, which leaves the result in every thread."""
        self.lines += [
            f"tree[LANE] = v{number};",
            "BARRIER;",
            f"for (unsigned gap = {self.lanes // 2}; gap > 0; gap /= 2) {{",
            f"if (LANE < gap) tree[LANE] = {self.join(number, 'tree[LANE + gap]')}",
            "BARRIER;",
            "}",
            f"v{number} = tree[0];",
            "BARRIER;",
        ]

    def finish_row(self) -> None:
        results, kinds = self.trace.results, self.trace.kinds
        self.compute_once([result.value for result in results])
        if wide := [result for result in results if kinds[result.operand] == MATRIX]:
            self.start_sweep([result.value for result in wide])  # every load comes before any store
            self.lines += [*map(self.store_result, wide), "}"]
        if narrow := [result for result in results if kinds[result.operand] == COLUMN]:
            if self.lanes > 1:
                self.lines.append("BARRIER;")  # the column may be an input too, which other threads have yet to read
            self.lines += ["if (LANE == 0) {", *map(self.store_result, narrow), "}"]

    def store_result(self, result: Result) -> str:
        if not result.summed:
            return self.store(result.operand, f"v{result.value}")
        so_far = f"(row > top ? {self.load(result.operand, 'strip')} : 0.0f)"
        return self.store(result.operand, f"{so_far} + v{result.value}", "strip")

    def compute_once(self, targets: list[int]) -> None:
        """What the targets need that is the same all along the row."""
        for number in self.trace.needed(targets):
            if not self.trace.code[number].varies and number not in self.known:
                self.known.add(number)
                self.compute(number)

    def start_sweep(self, targets: list[int]) -> None:
        """Open a loop along the row, with the rest of what the targets need. The caller closes it."""
        self.lines.append(each_column(self.lanes))
        for number in self.trace.needed(targets):
            if self.trace.code[number].varies:
                self.compute(number)
