"""The semi-orthogonal constraint of factorised layers (Povey et al., 2018)."""

from __future__ import annotations

from collections import defaultdict
from functools import partial

from nnet.devices import Device, Expr, Matrix, assign, column, equal, kernel, matmul, row, total, where
from nnet.devices.replay.routines import Replays


@kernel
def _traces(p: Expr) -> tuple[Expr, Expr]:
    return total(p * equal(row(), column())), total(p * p)


@kernel
def _pull(p: Expr, squared_scale: Expr, speed: Expr) -> Expr:
    return 4 * speed * (equal(row(), column()) - p / squared_scale)


@kernel
def _floating_pull(p: Expr, trace: Expr, trace_of_square: Expr, rank: Expr) -> Expr:
    """The scale is the one at which the change is orthogonal to M. Far from the goal, a full step could diverge."""
    spread = rank * (trace_of_square / trace) / trace  # 1 when all singular values are equal
    speed = where(spread > 1.1, 1 / 32, where(spread > 1.02, 1 / 16, 1 / 8))
    return where(trace < 1e-15, 0, _pull(p, trace_of_square / trace, speed))


def constrain_orthonormal(weights: Matrix, scale: float) -> None:
    """A gradient step on |P - scale^2 I|^2, where P is M M^T, or M^T M if that is smaller.

    At a speed of 1/8 it converges quadratically. A negative scale stands for whichever one fits M best.
    """
    device, rank = weights.device, min(weights.shape)
    is_wide = weights.rows <= weights.cols
    p, change = device.empty(rank, rank), device.empty(*weights.shape)
    if is_wide:
        matmul(p, weights, weights.T)
    else:
        matmul(p, weights.T, weights)
    if scale > 0:
        _pull(p, scale * scale, 1 / 8, out=p)
    else:
        traces = device.empty(1, 1), device.empty(1, 1)
        _traces(p, out=traces)
        _floating_pull(p, *traces, rank, out=p)
    if is_wide:
        matmul(change, p, weights)
    else:
        matmul(change, weights, p)
    assign(weights, change, add=True)


class Constraints:
    """Each layer's step is recorded by itself, as a different few are due each time."""

    def __init__(self, device: Device) -> None:
        self._replays: dict[str, Replays] = defaultdict(partial(Replays, device, patience=0))

    def apply(self, name: str, weights: Matrix, scale: float) -> None:
        def constrain(inputs: dict[str, Matrix]) -> dict[str, Matrix]:
            constrain_orthonormal(weights, scale)
            return {}

        with self._replays[name].run(scale, watched=lambda: [weights]) as run:
            run.section(constrain, {})
