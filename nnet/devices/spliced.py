"""Products with matrices that stand side by side, without copying them together."""

from __future__ import annotations

from typing import NamedTuple

from nnet.devices.device import Matrix, Repeat
from nnet.devices.operations import assign, matmul


class _Series(NamedTuple):
    """Views of one buffer that are evenly spaced both there and in X, as the taps of a TDNN are."""

    start: int  # the first column in X
    first: Matrix
    length: int = 1
    step: int = 0  # from one view to the next, in the buffer
    spacing: int = 0  # and in the columns of X

    def joined(self, start: int, block: Matrix) -> _Series | None:
        """With one more block, if that is the next of the series."""
        step, spacing = self.step, self.spacing
        if self.length == 1:
            step, spacing = block.offset - self.first.offset, start - self.start
        if start == self.start + self.length * spacing and block.same_view(self.first.moved(self.length * step)):
            return _Series(self.start, self.first, self.length + 1, step, spacing)
        return None


def _in_series(parts: list[tuple[int, Matrix]]) -> list[_Series]:
    found: list[_Series] = []
    for start, block in parts:
        if found and (longer := found[-1].joined(start, block)):
            found[-1] = longer
        else:
            found.append(_Series(start, block))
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
        for start, block, length, step, spacing in _in_series(self.parts):
            repeat = Repeat(length, a=step, b=spacing)
            matmul(out, block, weights.columns(start, block.cols).T, plus=plus, repeat=repeat)
            plus = out
        if not self.parts:
            assign(out, plus or 0.0)

    def add_product(self, left: Matrix, weights: Matrix) -> None:
        """X += left weights, in the columns that the blocks cover."""
        for start, block, length, step, spacing in _in_series(self.parts):
            repeat = Repeat(length, b=spacing, c=step)
            matmul(block, left, weights.columns(start, block.cols), plus=block, repeat=repeat)

    def weight_gradient(self, out: Matrix, left: Matrix, scale: float = 1.0, add: bool = False) -> None:
        """out = scale * left^T X, plus out if `add`."""
        if not add and sum(block.cols for _, block in self.parts) < self.cols:
            assign(out, 0.0)
        for start, block, length, step, spacing in _in_series(self.parts):
            target, repeat = out.columns(start, block.cols), Repeat(length, b=step, c=spacing)
            matmul(target, left.T, block, scale, plus=target if add else None, repeat=repeat)
