"""Products with matrices that stand side by side, without copying them together."""

from __future__ import annotations

from typing import NamedTuple

from nnet.devices.device import Matrix
from nnet.devices.operations import assign
from nnet.devices.taps import Taps


def _as_taps(parts: list[tuple[int, Matrix]]) -> list[Taps]:
    """The blocks, in as few evenly spaced runs as their order allows."""
    found: list[Taps] = []
    for start, block in parts:
        if found and (longer := found[-1].joined(start, block)):
            found[-1] = longer
        else:
            found.append(Taps(start, block))
    return found


class Spliced(NamedTuple):
    """A matrix X given as (first column, block) pairs. Columns that no block covers are zero."""

    rows: int
    cols: int
    parts: list[tuple[int, Matrix]]

    @classmethod
    def of(cls, x: Matrix | Spliced) -> Spliced:
        return x if isinstance(x, Spliced) else cls(x.rows, x.cols, [(0, x)])

    def project(self, out: Matrix, weights: Matrix, plus: Matrix | None = None) -> None:
        """out = X weights^T + plus, where `plus` is out itself, one row or None."""
        for taps in _as_taps(self.parts):
            taps.project(out, weights, plus)
            plus = out
        if not self.parts:
            assign(out, plus or 0.0)

    def add_product(self, left: Matrix, weights: Matrix) -> None:
        """X += left weights, in the columns that the blocks cover."""
        for taps in _as_taps(self.parts):
            taps.add_product(left, weights)

    def weight_gradient(self, out: Matrix, left: Matrix, scale: float = 1.0, add: bool = False) -> None:
        """out = scale * left^T X, plus out if `add`."""
        if not add and sum(block.cols for _, block in self.parts) < self.cols:
            assign(out, 0.0)
        for taps in _as_taps(self.parts):
            taps.weight_gradient(out, left, scale, add)

    def squared_norms(self, out: Matrix) -> None:
        """Fill a row that has a number for each block, such that their sum is |X|^2."""
        done = 0
        for taps in _as_taps(self.parts):
            taps.squared_norms(out.columns(done, taps.length))
            done += taps.length
