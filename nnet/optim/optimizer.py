"""What an optimiser is: an object with its state, and the move that it makes with a step's gradient.

Most optimisers are a formula for each element. Those subclass `ElementwiseOptimizer`, as `adam.py` shows.
A move is recorded and replayed, so whatever varies between steps reaches its kernels through `on_host`.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import numpy as np

from nnet.devices import Expr, Matrix, kernel, where
from nnet.devices.replay.recording import Number, on_host
from nnet.optim.max_change import MaxChange


class Slot(NamedTuple):
    """One trained matrix."""

    name: str  # under which the optimiser keeps its state
    value: Matrix
    change: Matrix  # what backprop has gathered for it; it points uphill
    learning_rate: Callable[[], float]


class Optimizer:
    # If natural, a change is the learning rate times the natural gradient. Otherwise it is the plain gradient.
    is_natural: ClassVar[bool] = False
    change_kept = 0.0  # the share of each change that `move` leaves for the next step to add to

    def limit(self, squared_norms: Matrix, max_changes: Sequence[float], scale: float, objective: Number) -> MaxChange:
        """How far each component moves, given the length of its change. By default there is no limit."""
        return MaxChange.of(squared_norms, [0.0] * len(max_changes), 0.0, scale, objective)

    def move(self, slot: Slot, l2_decay: Number | None, factor: Matrix, is_finite: Matrix) -> None:
        """Move the value, unless `is_finite` is 0. The whole change is `slot.change + l2_decay * slot.value`."""
        raise NotImplementedError

    def state(self) -> dict[str, Any]:
        """Plain values and arrays, from which `restore` goes on exactly."""
        return {}

    def restore(self, state: Mapping[str, Any], slots: Iterable[Slot]) -> None:
        """Raises KeyError, TypeError or ValueError if the state does not fit the slots."""


@dataclass
class _History:
    """What an elementwise optimiser remembers of one matrix."""

    moves: int
    moments: tuple[Matrix, ...]


@kernel
def _move(
    rule: Callable[..., tuple[Expr, ...]],
    value: Expr,
    change: Expr,
    l2_decay: Expr | None,
    is_finite: Expr,
    moments: tuple[Expr, ...],
    coefficients: tuple[Expr, ...],
) -> tuple[Expr | float, ...]:
    """The cleared change, the new value and the new moments."""
    gradient = -change if l2_decay is None else -(change + l2_decay * value)
    results = rule(value, gradient, moments, *coefficients)
    return 0.0, *(where(is_finite, new, old) for new, old in zip(results, (value, *moments), strict=True))


class ElementwiseOptimizer(Optimizer):
    """A subclass gives `num_moments`, `coefficients` and `rule`. L2, checkpoints and replay follow from those."""

    num_moments: int  # how many matrices of state go with each trained one; they start as zeros

    # A static method, in the operations of a kernel: rule(value, gradient, moments, *coefficients). The gradient is
    # that of the loss. It returns the new value, and then each new moment.
    rule: Callable[..., tuple[Expr, ...]]

    def __init__(self) -> None:
        self._histories: dict[str, _History] = {}

    def coefficients(self, learning_rate: float, moves: int) -> Sequence[float]:
        """The numbers for `rule`, at a matrix's first move (`moves` is 1) or a later one."""
        raise NotImplementedError

    def move(self, slot: Slot, l2_decay: Number | None, factor: Matrix, is_finite: Matrix) -> None:
        value, learning_rate = slot.value, slot.learning_rate
        if slot.name not in self._histories:
            zeros = tuple(value.device.zeros(*value.shape) for _ in range(self.num_moments))
            self._histories[slot.name] = _History(0, zeros)
        history = self._histories[slot.name]

        def next_coefficients() -> Sequence[float]:
            history.moves += 1
            return self.coefficients(learning_rate(), history.moves)

        given = value, slot.change, l2_decay, is_finite, history.moments, tuple(on_host(next_coefficients))
        _move(self.rule, *given, out=(slot.change, value, *history.moments))

    def state(self) -> dict[str, Any]:
        histories = self._histories.items()
        return {name: [history.moves, *(each.numpy() for each in history.moments)] for name, history in histories}

    def restore(self, state: Mapping[str, Any], slots: Iterable[Slot]) -> None:
        values = {slot.name: slot.value for slot in slots}
        self._histories = {}
        for name, (moves, *moments) in state.items():
            value = values[name]
            shapes = [np.shape(moment) for moment in moments]
            if moves < 1 or shapes != [value.shape] * self.num_moments or not np.isfinite(moments).all():
                raise ValueError(name)
            self._histories[name] = _History(int(moves), tuple(map(value.device.matrix, moments)))
