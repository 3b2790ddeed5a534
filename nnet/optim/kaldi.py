"""Kaldi's optimiser: the natural gradient, with momentum and max-change."""

from __future__ import annotations

from collections.abc import Sequence

from nnet.devices import Expr, Matrix, kernel, where
from nnet.devices.replay.recording import Number
from nnet.optim.max_change import MaxChange
from nnet.optim.optimizer import Optimizer, Slot


@kernel
def _move(
    value: Expr, change: Expr, l2_decay: Expr | None, factor: Expr, is_finite: Expr, momentum: Expr | None
) -> tuple[Expr, Expr | float]:
    change = change if l2_decay is None else change + l2_decay * value
    return where(is_finite, value + factor * change, value), 0.0 if momentum is None else momentum * change


class KaldiOptimizer(Optimizer):
    """The step is (1 - momentum) * change, cut by max-change. Then momentum * change is kept, uncut."""

    is_natural = True

    def __init__(self, momentum: float, max_param_change: float) -> None:
        self.change_kept, self.max_param_change = momentum, max_param_change

    def limit(self, squared_norms: Matrix, max_changes: Sequence[float], scale: float, objective: Number) -> MaxChange:
        """Backstitch scales the limits with its steps."""
        limits, overall_limit = [limit * abs(scale) for limit in max_changes], self.max_param_change * abs(scale)
        return MaxChange.of(squared_norms, limits, overall_limit, scale * (1 - self.change_kept), objective)

    def move(self, slot: Slot, l2_decay: Number | None, factor: Matrix, is_finite: Matrix) -> None:
        both = slot.value, slot.change
        _move(*both, l2_decay, factor, is_finite, self.change_kept or None, out=both)
