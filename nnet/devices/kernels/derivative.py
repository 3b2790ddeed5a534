"""Derivatives of expressions, by the chain rule from the output back to the inputs.

Every value in a kernel stands for a whole matrix: one that is the same along a row, such as a row's sum, is
repeated. So each rule works on elements, and the caller sums the derivative of an input that was broadcast.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence

from nnet.devices.kernels.expression import Expr, as_expr, equal, log, power, row_sum, where

# From the derivative d of a result y, y itself, and the operands: each operand's derivative, or None for zero.
Rule = Callable[..., tuple[Expr | None, ...]]


def _times(d: Expr, slope: Expr) -> Expr:
    """d * slope, where 0 * infinity is 0: an overflow in a value that has no effect must not give NaN."""
    return where(equal(d, 0), 0, d * slope)


def _product(d: Expr, factor: Expr) -> Expr:
    is_finite = factor.op in ("load", "constant", "sigmoid", "tanh")
    return d * factor if is_finite else _times(d, factor)


def _row_max(d: Expr, y: Expr, x: Expr) -> tuple[Expr]:
    """Equal maxima share the derivative."""
    is_largest = equal(x, y)
    return (is_largest * (row_sum(d) / row_sum(is_largest)),)


def _power(d: Expr, y: Expr, base: Expr, exponent: Expr) -> tuple[Expr, Expr]:
    base_slope = _times(exponent, power(base, exponent - 1))
    return _times(d, base_slope), _times(d, _times(y, log(abs(base))))


_RULES: dict[str, Rule] = {
    "add": lambda d, y, a, b: (d, d),
    "subtract": lambda d, y, a, b: (d, -d),
    "multiply": lambda d, y, a, b: (_product(d, b), _product(d, a)),
    "divide": lambda d, y, a, b: (_times(d, 1 / b), _times(d, -y / b)),
    "negative": lambda d, y, x: (-d,),
    "abs": lambda d, y, x: (d * ((x > 0) - (x < 0)),),
    "sqrt": lambda d, y, x: (_times(d, 0.5 / y),),
    "exp": lambda d, y, x: (_times(d, y),),
    "log": lambda d, y, x: (_times(d, 1 / x),),
    "tanh": lambda d, y, x: (d * (1 - y * y),),
    "sigmoid": lambda d, y, x: (d * y * (1 - y),),
    "power": _power,
    "maximum": lambda d, y, a, b: ((y > b) * d, (y <= b) * d),
    "minimum": lambda d, y, a, b: ((y < b) * d, (y >= b) * d),
    "where": lambda d, y, condition, a, b: (None, where(condition, d, 0), where(condition, 0, d)),
    "row_sum": lambda d, y, x: (row_sum(d),),
    "row_max": _row_max,
}


def subexpressions(results: Iterable[Expr]) -> list[Expr]:
    """Everything that the results are made of, each after its operands."""
    ordered: dict[Expr, None] = {}
    waiting = list(results)
    while waiting:
        missing = [operand for operand in waiting[-1].args if operand not in ordered]
        if missing:
            waiting += missing
        else:
            ordered[waiting.pop()] = None
    return list(ordered)


def backpropagate(output: Expr, d_output: Expr, inputs: Sequence[Expr], stored: Expr | None = None) -> list[Expr]:
    """The derivative of each input, given that of the output. `stored` may hold the output, to save computing it."""
    derivatives = {output: d_output}
    for value in reversed(subexpressions([output])):
        if value.op == "column_sum":
            raise ValueError("a sum over rows has no derivative in a kernel")
        if value not in derivatives or value.op not in _RULES:  # comparisons, floor and random numbers are flat
            continue
        result = stored if value is output and stored is not None else value
        shares = _RULES[value.op](derivatives[value], result, *value.args)
        for operand, share in zip(value.args, shares):
            if share is not None:
                derivatives[operand] = derivatives[operand] + share if operand in derivatives else share
    return [derivatives.get(each, as_expr(0.0)) for each in inputs]
