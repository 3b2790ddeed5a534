"""Kaldi's max-change: limits on the length of each component's step, and of the whole model's."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from nnet.devices import Expr, Matrix, equal, kernel, row_sum, sqrt, where
from nnet.devices.replay.recording import Number


@kernel
def _limit(
    squared_norm: Expr, limit: Expr, overall_limit: Expr, step: Expr, objective: Expr
) -> tuple[Expr, Expr, Expr, Expr]:
    """The fields of a `MaxChange`."""
    norm = sqrt(squared_norm) * abs(step)
    cut = where((limit > 0) * (limit < norm), limit / norm, 1)
    whole = sqrt(row_sum((cut * norm) ** 2))
    overall_cut = where((overall_limit > 0) * (overall_limit < whole), overall_limit / whole, 1)
    is_finite = equal(row_sum(squared_norm * 0) + objective * 0, 0)  # NaN and infinity give NaN
    return cut, overall_cut, step * cut * overall_cut, is_finite


class MaxChange(NamedTuple):
    """How far each component moves. Each field is a row, with a column for each component."""

    cuts: Matrix  # the factors that hold each change to its own limit
    overall_cut: Matrix  # the further factor that holds them all to the model's limit
    factors: Matrix  # step * cuts * overall_cut
    is_finite: Matrix  # 0 if any change, or the objective, is NaN or infinite

    @classmethod
    def of(
        cls, squared_norms: Matrix, limits: Sequence[float], overall_limit: float, step: float, objective: Number
    ) -> MaxChange:
        """For changes of `step` times these norms. A limit of 0 is none."""
        device = squared_norms.device
        rows = cls(*(device.empty(*squared_norms.shape) for _ in cls._fields))
        _limit(squared_norms, device.matrix(limits), overall_limit, step, objective, out=tuple(rows))
        return rows
