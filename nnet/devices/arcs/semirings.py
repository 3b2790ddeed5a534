"""The two arithmetics of sums over arcs, as traced functions that each device writes into its own loops."""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

from nnet.devices.kernels.expression import Expr, as_expr, equal, exp, log, maximum, where
from nnet.devices.kernels.trace import SCALAR, Trace

Formula = Callable[..., tuple[Expr, ...]]

_LOWEST = -1e30  # stands for log(0) where two of them are subtracted


@dataclass(frozen=True)
class Semiring:
    """What "times" and "plus" mean.

    A sum is a few accumulators, which begin at `empty`. `add(*accumulators, weight, left, right)` gives their next
    values, and `finish(*accumulators)` the sum. A recursion finds a frame's total by `measure(total, value, share)`,
    from `zero`, and then replaces each value by `rescale(value, total, leak)`.
    """

    name: str
    zero: float
    one: float
    empty: tuple[float, ...]
    add: Formula
    finish: Formula
    measure: Formula
    rescale: Formula


def _add_logs(largest: Expr, scaled_sum: Expr, weight: Expr, left: Expr, right: Expr) -> tuple[Expr, Expr]:
    """The sum is exp(largest) * scaled_sum, so each term costs one exp, of a number that is at most 0."""
    term = weight + left + right
    ratio = exp(-abs(term - largest))
    return maximum(largest, term), where(term > largest, scaled_sum * ratio + 1, scaled_sum + ratio)


PROBABILITIES = Semiring(
    name="probabilities",
    zero=0.0,
    one=1.0,
    empty=(0.0,),
    add=lambda total, weight, left, right: (total + weight * left * right,),
    finish=lambda total: (total,),
    measure=lambda total, value, share: (total + value * share,),
    rescale=lambda value, total, leak: (value * where(equal(total, 0), 0, 1 / total) + leak,),
)

# Any total keeps logarithms in range, so the largest term stands in for the sum.
LOG_PROBABILITIES = Semiring(
    name="logs",
    zero=-math.inf,
    one=0.0,
    empty=(_LOWEST, 0.0),
    add=_add_logs,
    finish=lambda largest, scaled_sum: (largest + log(scaled_sum),),
    measure=lambda total, value, share: (maximum(total, value + share),),
    rescale=lambda value, total, leak: (maximum(value - maximum(total, _LOWEST), leak),),
)


@cache
def traced(formula: Formula) -> Trace:
    """A formula as straight-line code, in which operand i is its i-th argument."""
    count = len(inspect.signature(formula).parameters)
    values = formula(*(Expr("load", constant=number) for number in range(count)))
    outputs = [(count + number, as_expr(value), False) for number, value in enumerate(values)]
    return Trace("formula", [SCALAR] * (count + len(values)), outputs).lowered()
