"""A traced kernel as C, and the two fixed kernels that also work on patches: gathers, and the end of column sums."""

from __future__ import annotations

import ctypes
import math
import struct
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from nnet.devices.gpu.codegen.program import FLOAT, POINTER, Parameter, Program, indexes, matrix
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
}


class _RowReduction(NamedTuple):
    start: float
    join: str  # the new total, from the old one and a term


_REDUCTIONS = {
    "row_sum": _RowReduction(0.0, "{0} + {1}"),
    "row_max": _RowReduction(-math.inf, "{0} < {1} || {1} != {1} ? {1} : {0}"),  # a NaN wins
}

_PATCH_PARAMETERS = indexes("rows cols height width across")
_PATCH = """\
const Index strip = group / across, top = strip * height, left = group % across * width;
const Index bottom = top + height < rows ? top + height : rows, right = left + width < cols ? left + width : cols;"""
_EACH_ROW = "for (Index row = top; row < bottom; row++) {"


def _each_column(lanes: int) -> str:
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


def kernel_program(trace: Trace, lanes: int) -> Program:
    """Arguments: the patches, then a float for each scalar and (buffer, offset, stride) for each matrix.

    For a column sum, the matrix is scratch space, in which each strip of patches leaves one row of sums.
    """
    parameters: list[Parameter] = list(_PATCH_PARAMETERS)
    for operand, kind in enumerate(trace.kinds):
        parameters += [(FLOAT, f"m{operand}")] if kind == SCALAR else matrix(f"m{operand}")
    return Program(f"nnet_{trace.name}", lanes, parameters, _CWriter(trace.lowered(), lanes).write())


@lru_cache(maxsize=4096)
def kernel_text(trace: Trace) -> str:
    """It is the same for traces that give one program."""
    return kernel_program(trace, lanes=1).source(dialect="")


def inline(trace: Trace, arguments: Sequence[str], results: Sequence[str]) -> str:
    """A block that works out a lowered trace whose operands are all scalars, and assigns to `results`."""
    writer = _CWriter(trace, lanes=1)
    writer.lines = [f"const float m{operand} = {argument};" for operand, argument in enumerate(arguments)]
    writer.compute_once([result.value for result in trace.results])
    stores = [f"{name} = v{result.value};" for name, result in zip(results, trace.results, strict=True)]
    return "\n".join(["{", *writer.lines, *stores, "}"])


class _CWriter:
    """Instruction n is the variable vn. One that does not vary along the row has the same value in each thread."""

    def __init__(self, trace: Trace, lanes: int) -> None:
        self.trace, self.lanes = trace, lanes
        self.lines: list[str] = []
        self.known: set[int] = set()  # instructions computed once for the row

    def write(self) -> str:
        stages = self.trace.stages()
        if stages and self.lanes > 1:
            self.lines.append(f"SHARED float tree[{self.lanes}];")
        self.lines += _PATCH, _EACH_ROW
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
            self.lines += [*map(self.store, wide), "}"]
        if narrow := [result for result in results if kinds[result.operand] == COLUMN]:
            if self.lanes > 1:
                self.lines.append("BARRIER;")  # the column may be an input too, which other threads have yet to read
            self.lines += ["if (LANE == 0) {", *map(self.store, narrow), "}"]

    def store(self, result: Result) -> str:
        if not result.summed:
            return f"{self.element(result.operand)} = v{result.value};"
        place = self.element(result.operand, "strip")
        return f"{place} = (row > top ? {place} : 0.0f) + v{result.value};"

    def element(self, operand: int, row: str = "row") -> str:
        name, kind = f"m{operand}", self.trace.kinds[operand]
        if kind == SCALAR:
            return name
        row_start = f"{name}_offset + {row} * {name}_stride"
        return f"{name}[{row_start} + column]" if kind == MATRIX else f"{name}[{row_start}]"

    def compute_once(self, targets: list[int]) -> None:
        """What the targets need that is the same all along the row."""
        for number in self.trace.needed(targets):
            if not self.trace.code[number].varies and number not in self.known:
                self.known.add(number)
                self.compute(number)

    def start_sweep(self, targets: list[int]) -> None:
        """Open a loop along the row, with the rest of what the targets need. The caller closes it."""
        self.lines.append(_each_column(self.lanes))
        for number in self.trace.needed(targets):
            if self.trace.code[number].varies:
                self.compute(number)

    def compute(self, number: int) -> None:
        self.lines.append(f"const float v{number} = {self.expression(self.trace.code[number])};")

    def expression(self, step: Instruction) -> str:
        match step.op:
            case "constant":
                return literal(step.constant)
            case "load":
                return self.element(step.constant)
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


def sum_program(lanes: int) -> Program:
    """Adds up the rows of partial sums that a kernel has left, in order. Each thread takes one column."""
    body = f"""\
const Index sum_column = group * {lanes} + LANE;
if (sum_column < cols) {{
    float sum = 0.0f;
    for (Index row = 0; row < strips; row++) sum += parts[parts_offset + row * parts_stride + sum_column];
    out[out_offset + sum_column] = add ? out[out_offset + sum_column] + sum : sum;
}}"""
    return Program("sum_parts", lanes, [*indexes("cols strips add"), *matrix("out"), *matrix("parts")], body)


def sum_and_kernel_program(trace: Trace, lanes: int) -> Program:
    """The end of a column sum, and then a kernel on one row, whose patches must give each thread the same column."""
    first, second = sum_program(lanes), kernel_program(trace, lanes)
    parameters = [*second.parameters, *first.parameters[1:]]  # they share `cols`
    return Program(f"sum_and_{trace.name}", lanes, parameters, f"{first.body}\n{second.body}")


def gather_program(axis: int, lanes: int) -> Program:
    """The table holds a selection's starts and then, from `entries` on, its indices, as 32-bit integers."""
    target = "column" if axis else "row"
    term = "row * in_stride + index" if axis else "index * in_stride + column"
    body = f"""\
GLOBAL const int* starts = (GLOBAL const int*)table;
{_PATCH}
{_EACH_ROW}
    {_each_column(lanes)}
        float sum = 0.0f;
        for (int entry = starts[{target}]; entry < starts[{target} + 1]; entry++) {{
            const Index index = starts[entries + entry];
            sum += in[in_offset + {term}];
        }}
        GLOBAL float* place = out + out_offset + row * out_stride + column;
        *place = add ? *place + scale * sum : scale * sum;
    }}
}}"""
    settings = [(POINTER, "table"), *indexes("entries add"), (FLOAT, "scale")]
    return Program(f"gather_{target}s", lanes, [*_PATCH_PARAMETERS, *matrix("out"), *matrix("in"), *settings], body)
