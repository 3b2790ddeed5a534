"""A component that is its `function` alone: running it, deriving its backprop, and finding what that reads."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from functools import cache
from numbers import Real
from typing import NamedTuple

from nnet.devices import Expr, Matrix, added, column, column_sum, kernel, total
from nnet.devices.kernels.derivative import backpropagate, subexpressions
from nnet.devices.kernels.expression import as_expr
from nnet.devices.kernels.kernel import Kernel, is_fixed
from nnet.devices.kernels.trace import MATRIX, SCALAR, Trace
from nnet.errors import ConfigError, suggest


class Analysis(NamedTuple):
    """What tracing a function shows."""

    backprop_reads_x: bool
    backprop_reads_y: bool
    gives_one_column: bool


class _Traced(NamedTuple):
    """Stands for an argument whose value makes no difference to the trace."""

    kind: str  # MATRIX if it varies along a row, or else SCALAR
    is_trained: bool


class TracedFunction:
    """y = function(x, *arguments), where each argument is the attribute of the same name of some `owner`.

    With a `num_offsets`, x is a tuple that holds the input at each time offset.
    """

    def __init__(self, owner: object, function: object, num_offsets: int) -> None:
        if not isinstance(function, Kernel):
            raise ConfigError("its `function` needs the decorator @kernel, from nnet.devices")
        names = list(inspect.signature(function.function).parameters)
        if names[:1] in ([], ["self"]):
            raise ConfigError("its function must take the input first, and no `self`")
        self.argument_names = names[1:]
        self._forward = function
        self._backward = _backward_kernel(function, num_offsets, dy_is_one_column=False)
        self._backward_from_column = _backward_kernel(function, num_offsets, dy_is_one_column=True)
        self._num_offsets = num_offsets
        try:
            list(self._arguments(owner))
        except AttributeError as error:
            hint = suggest(str(error.name), vars(owner))
            raise ConfigError(f"its function takes '{error.name}', which is not a field{hint}") from None

    def _arguments(self, owner: object) -> Iterator[object]:
        return map(owner.__getattribute__, self.argument_names)

    def check_arguments(self, owner: object, dim: int) -> None:
        for name, value in zip(self.argument_names, self._arguments(owner)):
            if isinstance(value, Matrix):
                if value.shape not in ((1, dim), (1, 1)):
                    raise ConfigError(
                        f"its function takes '{name}', which is {value.rows} x {value.cols}: it must be a VECTOR of "
                        f"{dim} numbers, or of one. For a product with a matrix, write `propagate` and `backprop`"
                    )
            elif not (isinstance(value, Real) or is_fixed(value)):
                raise ConfigError(f"its function takes '{name}', which must be a number, a bool or a VECTOR")

    def analyse(self, owner: object, trained: Collection[str]) -> Analysis:
        stand_ins = [
            value if is_fixed(value) else _Traced(_kind_of(value), name in trained)
            for name, value in zip(self.argument_names, self._arguments(owner))
        ]
        try:
            return _analyse(self._forward, self._num_offsets, tuple(stand_ins))
        except (TypeError, ValueError, AttributeError) as error:
            raise ConfigError(
                f"its function must give one value, by the operations of nnet.devices: {error}"
            ) from error

    def propagate(self, owner: object, x: Matrix | tuple[Matrix, ...], y: Matrix) -> None:
        self._forward(x, *self._arguments(owner), out=y)

    def backprop(
        self,
        owner: object,
        x: Matrix | tuple[Matrix, ...] | None,
        y: Matrix | None,
        dy: Matrix,
        dx: Matrix | tuple[Matrix, ...] | None,
        gradients: Mapping[str, Matrix],
    ) -> None:
        """Each of `gradients` gets a row for each frame or, if it has just one row, their sum."""
        backward = self._backward_from_column if dy.cols == 1 else self._backward
        given = x, y, dy, *self._arguments(owner)
        if self._num_offsets and isinstance(dx, tuple):
            for view in dx:  # the views overlap, so each needs a launch of its own
                only_this = tuple(added(view) if other is view else None for other in dx)
                backward(None, *given, out=(only_this, None))
            dx = None
        if gradients:
            wanted = tuple(gradients.get(name) for name in self.argument_names)
            backward(tuple(map(_sum_that_fills, wanted)), *given, out=(dx, wanted))
        else:
            backward(None, *given, out=(dx, None))


def _kind_of(value: object) -> str:
    is_one_number = isinstance(value, Real) or (isinstance(value, Matrix) and value.cols == 1)
    return SCALAR if is_one_number else MATRIX


def _sum_that_fills(gradient: Matrix | None) -> Callable[[Expr], Expr] | None:
    """The reduction, if any, that brings a value for each element to the shape of this matrix."""
    if gradient is None or gradient.rows > 1:
        return None
    return total if gradient.cols == 1 else column_sum


def _output(function: Kernel, num_offsets: int, inputs: Sequence[Expr], arguments: Sequence[object]) -> Expr:
    return as_expr(function(tuple(inputs) if num_offsets else inputs[0], *arguments))


@cache
def _analyse(function: Kernel, num_offsets: int, stand_ins: tuple[object, ...]) -> Analysis:
    kinds: list[str] = []

    def load(kind: str) -> Expr:
        kinds.append(kind)
        return Expr("load", constant=len(kinds) - 1)

    inputs = [load(MATRIX) for _ in range(num_offsets or 1)]
    arguments: list[object] = []
    trained: list[Expr] = []
    for stand_in in stand_ins:
        if isinstance(stand_in, _Traced):
            arguments.append(symbol := load(stand_in.kind))
            if stand_in.is_trained:
                trained.append(symbol)
        else:
            arguments.append(stand_in)

    output = _output(function, num_offsets, inputs, arguments)
    y, dy = load(MATRIX), load(MATRIX)
    trace = Trace(function.name, kinds, [(y.constant, output, False)])
    gives_one_column = not trace.code[trace.results[0].value].varies

    # y is worth keeping only where that saves keeping x, as for a sigmoid. If y is one column, x gives the width.
    used = set(subexpressions(backpropagate(output, dy, [*inputs, *trained], stored=y)))
    reads_x = gives_one_column or not used.isdisjoint(inputs)
    return Analysis(reads_x, y in used and not reads_x, gives_one_column)


@cache
def _backward_kernel(function: Kernel, num_offsets: int, dy_is_one_column: bool) -> Kernel:
    @kernel
    def backward(
        sums: tuple[Callable[[Expr], Expr] | None, ...] | None,
        x: Expr | tuple[Expr, ...] | None,
        y: Expr | None,
        dy: Expr,
        *arguments: Expr,
    ) -> tuple[Expr | tuple[Expr, ...], tuple[Expr, ...]]:
        """dx, and the gradient of each argument after its reduction in `sums`. x and y may be None if unread."""
        if dy_is_one_column:  # it is then repeated along the row, and must count once
            dy = dy * (column() < 1)
        if x is None:
            inputs = [Expr("load") for _ in range(num_offsets or 1)]
        else:
            inputs = list(x) if isinstance(x, tuple) else [x]
        output = _output(function, num_offsets, inputs, arguments)
        derivatives = backpropagate(output, dy, [*inputs, *arguments], stored=y)
        d_inputs, gradients = derivatives[: len(inputs)], derivatives[len(inputs) :]
        if sums:
            gradients = [reduce(rows) if reduce else rows for reduce, rows in zip(sums, gradients)]
        return tuple(d_inputs) if num_offsets else d_inputs[0], tuple(gradients)

    return backward
