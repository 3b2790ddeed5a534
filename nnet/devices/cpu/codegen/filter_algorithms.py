"""Fast filtering (Winograd, Toom-Cook): two outputs of a filter with one product more than it has taps.

A filter's output is y[t] = sum over k of x[t + k d] W_k, where its taps are d rows apart. Rows t and t + d make a pair.
Call its outputs y0 and y1, and the rows that it reads x0, x1, ... Then two taps take three products, not four:

    m0 = (x0 - x1) W0          y0 = m0 + m1
    m1 = x1 (W0 + W1)          y1 = m1 + m2
    m2 = (x2 - x1) W1

and three taps take four, not six:

    m0 = (x0 - x2) W0                      y0 = m0 + m1 + m2
    m1 = (x1 + x2) (W0 + W1 + W2) / 2      y1 = m1 - m2 + m3
    m2 = (x2 - x1) (W0 - W1 + W2) / 2
    m3 = (x3 - x1) W2

The gradient of the weights is the transpose. The derivative of each m is a sum of those of y0 and y1; its outer product
with that m's sum of rows is the gradient of that m's sum of weights, which goes to each W in the sum.

In the filter and in its gradient, an output is made only of rows that it reads in the plain sum, so a NaN or a huge
value spreads no further. That is not so of Strassen's algorithm, nor of those that make more outputs at a time.
"""

from __future__ import annotations

from typing import NamedTuple

Combinations = tuple[tuple[float, ...], ...]  # the coefficients of each of several linear combinations


class Algorithm(NamedTuple):
    inputs: Combinations  # for each product, of x0, x1, ...
    weights: Combinations  # for each product, of W0, W1, ...
    outputs: Combinations  # for y0 and y1, of the products

    @property
    def products(self) -> int:
        """The number of products for a pair, which is also the number of rows that the pair reads."""
        return len(self.inputs)


ALGORITHMS = {  # by the number of taps
    2: Algorithm(
        inputs=((1, -1, 0), (0, 1, 0), (0, -1, 1)),
        weights=((1, 0), (1, 1), (0, 1)),
        outputs=((1, 1, 0), (0, 1, 1)),
    ),
    3: Algorithm(
        inputs=((1, 0, -1, 0), (0, 1, 1, 0), (0, -1, 1, 0), (0, -1, 0, 1)),
        weights=((1, 0, 0), (0.5, 0.5, 0.5), (0.5, -0.5, 0.5), (0, 0, 1)),
        outputs=((1, 1, 1, 0), (0, 1, -1, 1)),
    ),
}


def transpose(combinations: Combinations) -> Combinations:
    return tuple(zip(*combinations))


def count_pairs(rows: int, distance: int) -> int:
    """Of each 2 d rows, the first d begin a pair. The last pairs may lack their second row."""
    runs, rest = divmod(rows, 2 * distance)
    return runs * distance + min(rest, distance)
