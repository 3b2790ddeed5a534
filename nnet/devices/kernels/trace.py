"""A traced kernel as straight-line code, which each device evaluates or compiles."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import Any, NamedTuple

from nnet.devices.kernels.elementary import EXPANSIONS
from nnet.devices.kernels.expression import DEFINITIONS, Expr

# The kinds of operand. A matrix of one row is read with a stride of 0, so it needs no kind of its own.
MATRIX, COLUMN, SCALAR = "matrix", "column", "scalar"
ROW_REDUCTIONS = ("row_sum", "row_max")


class Instruction(NamedTuple):
    op: str
    args: tuple[int, ...]  # earlier instructions
    constant: Any  # the number of a "constant", or the operand that a "load" reads
    varies: bool  # along a row; if not, it can be computed once per row
    stage: int  # how many sweeps along the row must finish before it is known


class Result(NamedTuple):
    operand: int
    value: int  # the instruction to store
    summed: bool  # over the rows
    added: bool  # to what the operand holds; only sums need this, as other results load the operand themselves


class Trace:
    """`kinds` has the kind of each operand, and `results` what is written to some of them.

    Each of `outputs` is an operand's number, its value, and whether that is added to what the operand holds.
    """

    def __init__(
        self,
        name: str,
        kinds: list[str],
        outputs: list[tuple[int, Expr, bool]],
        expansions: Mapping[str, Callable[..., Expr]] = DEFINITIONS,
    ) -> None:
        self.name, self.kinds, self._outputs, self._expansions = name, kinds, outputs, expansions
        self.code: list[Instruction] = []
        self._numbers: dict[Hashable, int] = {}  # by Expr and by content, which merges common subexpressions
        self.results = [self._result(*output) for output in outputs]
        self.reads = {step.constant for step in self.code if step.op == "load"}
        self.operands_read = sorted(self.reads | {result.operand for result in self.results if result.added})

    def lowered(self) -> Trace:
        """The same kernel with exp, log and tanh written out, for devices that compile it."""
        return Trace(self.name, self.kinds, self._outputs, DEFINITIONS | EXPANSIONS)

    def with_totals_by_column(self) -> tuple[Trace, list[int]]:
        """The same kernel, but that it leaves each `total` as a row of column sums; and the operands that get those.

        A total then needs no work-group to see a whole row.
        """
        kinds, outputs, totals = list(self.kinds), [], []
        for operand, expr, added in self._outputs:
            if expr.op == "column_sum" and expr.args[0].op == "row_sum" and kinds[operand] == COLUMN:
                expr, kinds[operand] = Expr("column_sum", *expr.args[0].args), MATRIX
                totals.append(operand)
            outputs.append((operand, expr, added))
        return Trace(self.name, kinds, outputs, self._expansions) if totals else self, totals

    def stages(self) -> list[list[int]]:
        """The row reductions that each sweep before the last one computes."""
        found = [number for number, step in enumerate(self.code) if step.op in ROW_REDUCTIONS]
        count = max((self.code[number].stage for number in found), default=0)
        return [[number for number in found if self.code[number].stage == stage + 1] for stage in range(count)]

    def needed(self, targets: Iterable[int]) -> list[int]:
        """The instructions that give `targets`, in order, short of row reductions, which are known by then."""
        wanted = set(targets)
        for number in reversed(range(len(self.code))):
            if number in wanted and self.code[number].op not in ROW_REDUCTIONS:
                wanted.update(self.code[number].args)
        return [number for number in sorted(wanted) if self.code[number].op not in ROW_REDUCTIONS]

    def _result(self, operand: int, expr: Expr, added: bool) -> Result:
        summed = expr.op == "column_sum"
        if summed:
            expr = expr.args[0]
        elif added:
            expr = expr + Expr("load", constant=operand)
        value = self._number(expr)
        if self.kinds[operand] == COLUMN and self.code[value].varies:
            raise ValueError(f"kernel {self.name}: a result that varies along a row needs a matrix of full width")
        return Result(operand, value, summed, added and summed)

    def _number(self, expr: Expr) -> int:
        if expr not in self._numbers:
            if expr.op == "column_sum":
                raise ValueError(f"kernel {self.name}: a column sum can only be returned")
            if expr.op in self._expansions:
                self._numbers[expr] = self._number(self._expansions[expr.op](*expr.args))
            else:
                self._numbers[expr] = self._append(expr.op, tuple(map(self._number, expr.args)), expr.constant)
        return self._numbers[expr]

    def _append(self, op: str, args: tuple[int, ...], constant: Any) -> int:
        if (op, args, constant) not in self._numbers:
            reduces = op in ROW_REDUCTIONS
            varies = op in ("column", "uniform") or (op == "load" and self.kinds[constant] == MATRIX)
            varies = varies or (not reduces and any(self.code[arg].varies for arg in args))
            stage = max((self.code[arg].stage for arg in args), default=0) + reduces
            self._numbers[op, args, constant] = len(self.code)
            self.code.append(Instruction(op, args, constant, varies, stage))
        return self._numbers[op, args, constant]
