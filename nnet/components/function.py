"""A component's `function` with its arguments: enough to run it forward and backward, and to know its flags."""

from __future__ import annotations

import inspect
from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple

from nnet.devices import Expr, Matrix, added, column, column_sum, kernel
from nnet.devices.kernels.derivative import backpropagate, subexpressions
from nnet.devices.kernels.expression import as_expr
from nnet.devices.kernels.kernel import Kernel, Output, is_fixed


class Reads(NamedTuple):
    """What the derivatives of a function are computed from, besides dy and the function's arguments."""

    x: bool
    y: bool


@cache
def argument_names(function: Kernel) -> list[str]:
    """Those after x. Each is an attribute of the component."""
    return list(inspect.signature(function.function).parameters)[1:]


def _derivatives(function: Kernel, taps: Sequence[Expr], across: bool, y: Any, dy: Expr, arguments: Any) -> list[Expr]:
    """Of x at each offset, then of each argument."""
    output = as_expr(function(tuple(taps) if across else taps[0], *arguments))
    return backpropagate(output, dy, [*taps, *arguments], y)


@cache
def _find_reads(function: Kernel, offsets: int, fixed: tuple[object, ...], trained: tuple[bool, ...]) -> Reads:
    """y is used only where that saves keeping x, as for a sigmoid. In `fixed`, `...` stands for a traced argument."""
    taps = [Expr("load") for _ in range(offsets or 1)]
    arguments = [Expr("load") if value is ... else value for value in fixed]
    y = Expr("load")
    derivatives = _derivatives(function, taps, offsets > 0, y, Expr("load"), arguments)
    wanted = [derivative for derivative, needed in zip(derivatives, (*[True] * len(taps), *trained)) if needed]
    used = set(subexpressions(wanted))
    reads_x = not used.isdisjoint(taps)
    return Reads(x=reads_x, y=y in used and not reads_x)


@kernel
def _backward(
    function: Kernel,
    taps: tuple[Expr | None, ...],
    across: bool,
    y: Expr | None,
    dy: Expr,
    one_column: bool,
    arguments: tuple[Expr, ...],
    summed: tuple[bool, ...],
) -> tuple[tuple[Expr, ...], tuple[Expr, ...]]:
    """The derivative of x at each offset, and the gradient of each argument: by rows, or `summed` over them."""
    if one_column:  # dy is then repeated along the row, and must count once
        dy = dy * (column() < 1)
    inputs = [Expr("load") if tap is None else tap for tap in taps]
    derivatives = _derivatives(function, inputs, across, y, dy, arguments)
    by_rows = derivatives[len(taps) :]
    gradients = tuple(column_sum(rows) if is_summed else rows for rows, is_summed in zip(by_rows, summed))
    return tuple(derivatives[: len(taps)]), gradients


class BoundFunction:
    """y = function(x, *arguments). With a number of `offsets`, x is a tuple of the input at each of them."""

    def __init__(self, function: Kernel, arguments: dict[str, object], trained: set[str], offsets: int) -> None:
        self._function = function
        self._arguments = arguments
        self._trained = trained
        self._offsets = offsets

    @property
    def reads(self) -> Reads:
        fixed = tuple(value if is_fixed(value) else ... for value in self._arguments.values())
        trained = tuple(name in self._trained for name in self._arguments)
        return _find_reads(self._function, self._offsets, fixed, trained)

    def propagate(self, x: Matrix | Sequence[Matrix], y: Matrix) -> None:
        self._function(x if isinstance(x, Matrix) else tuple(x), *self._arguments.values(), out=y)

    def backprop(
        self,
        x: Sequence[Matrix] | None,
        y: Matrix | None,
        dy: Matrix,
        dx: Sequence[Matrix] | None,
        gradients: dict[str, Matrix],
    ) -> None:
        """x and dx have a matrix for each offset. Each of `gradients` gets a row for each frame, or their sum."""
        count, reads = self._offsets or 1, self.reads
        taps = tuple(x) if x and reads.x else (None,) * count
        summed = tuple(name in gradients and gradients[name].rows != dy.rows for name in self._arguments)
        given = taps, self._offsets > 0, y if reads.y else None, dy, dy.cols == 1, tuple(self._arguments.values())

        def run(d_taps: Output, d_arguments: Output) -> None:
            _backward(self._function, *given, summed, out=(d_taps, d_arguments))

        d_arguments = tuple(gradients.get(name) for name in self._arguments)
        if not self._offsets:
            run(tuple(dx) if dx else None, d_arguments)
            return
        run(None, d_arguments)
        for number, view in enumerate(dx or ()):  # the views overlap, so each needs a launch of its own
            run(tuple(added(view) if other == number else None for other in range(count)), None)
