"""How the change that backprop gathers reaches a component's parameters."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from nnet.components import UpdatableComponent
from nnet.components.fields import Role
from nnet.components.updatable import trained_leaves
from nnet.devices import Expr, Matrix, added, assign, kernel, total
from nnet.optim import Adam, Preconditioner, Sgd


@kernel
def _squared_norm(change: Expr, value: Expr | None, decay: Expr) -> Expr:
    change = change if value is None else change + decay * value
    return total(change * change)


@kernel
def _move(value: Expr, change: Expr, decay: Expr, factor: Expr, momentum: Expr | None) -> tuple[Expr, Expr | float]:
    change = change + decay * value
    return value + factor * change, 0.0 if momentum is None else momentum * change


@kernel
def _loss_gradient(gradient: Expr, value: Expr, decay: Expr) -> Expr:
    return -(gradient + decay * value)


class Slot(NamedTuple):
    """One trained matrix, under the name by which an optimizer keeps its state."""

    name: str
    value: Matrix
    gradient: Matrix
    learning_rate: float


class Update:
    """A component of the model, and the `delta` of the same shape that backprop adds to.

    The delta owns the natural-gradient state, and keeps the momentum between steps. The parameters are read once
    to measure the change and once to apply it. L2 is worked out in both passes, which saves writing it.
    """

    def __init__(self, component: UpdatableComponent, plain_gradient: bool) -> None:
        self.component = component
        self.delta = component.copy()
        self._plain_gradient = plain_gradient
        self._decay = 0.0  # what L2 adds to the change, for each unit of a parameter
        # With statistics or members, only the component's own scale and add know what to do.
        self._only_parameters = trained_leaves(component) == [component] and all(
            entry.role in (Role.SETTING, Role.PARAMETER, Role.LEGACY) for entry in component.fields
        )
        self.delta.scale(0.0)
        if plain_gradient:
            self.delta.set_as_gradient()

    @property
    def preconditioners(self) -> list[Preconditioner]:
        return [each for member in trained_leaves(self.delta) for each in member.accumulator.preconditioners.values()]

    def prepare(self, is_step_back: bool) -> None:
        """Follow the model's learning rates. The preconditioners do not learn from backstitch's step back."""
        members = [self.component, *trained_leaves(self.component)]
        twins = [self.delta, *trained_leaves(self.delta)]
        for member, twin in zip(members, twins):
            twin.learning_rate = float(member.learning_rate != 0) if self._plain_gradient else member.learning_rate
            twin.accumulator.frozen = is_step_back

    def is_idle(self, momentum: float) -> bool:
        return self._only_parameters and not self.delta.learning_rate and not momentum

    def _pairs(self) -> list[tuple[Matrix, Matrix]]:
        return list(zip(self.component.parameters().values(), self.delta.parameters().values()))

    def measure(self, l2_scale: float, out: Matrix) -> None:
        """Add the squared length of the change, L2 included, to the 1 x 1 `out`."""
        self._decay = -2 * l2_scale * self.delta.learning_rate * self.component.l2_regularize
        if self._decay and not self._only_parameters:
            self.delta.add(self._decay, self.component)
            self._decay = 0.0
        for value, change in self._pairs():
            _squared_norm(change, value if self._decay else None, self._decay, out=added(out))

    def apply(self, factor: float, momentum: float) -> None:
        """Add `factor` times the measured change to the model, and keep `momentum` times it."""
        if self._only_parameters:
            for value, change in self._pairs():
                _move(value, change, self._decay, factor, momentum or None, out=(value, change))
        else:
            self.component.add(factor, self.delta)
            self.delta.scale(momentum)

    def slots(self, name: str) -> Iterator[Slot]:
        """`name` is the component's."""
        for number, (member, twin) in enumerate(zip(trained_leaves(self.component), trained_leaves(self.delta))):
            for (key, value), gradient in zip(member.parameters().items(), twin.parameters().values()):
                yield Slot(f"{name} {number} {key}", value, gradient, member.learning_rate)

    def descend(self, optimizer: Sgd | Adam, step: int, name: str) -> None:
        """Instead of `apply`, for a delta that holds the plain gradient."""
        for slot in self.slots(name):
            _loss_gradient(slot.gradient, slot.value, self._decay, out=slot.gradient)
            optimizer.apply(step, slot.learning_rate, slot.name, slot.gradient, slot.value)
            assign(slot.gradient, 0.0)
        if not self._only_parameters:
            self.apply(1.0, 0.0)  # the statistics


def limit_change(squared_norms: np.ndarray, limits: Sequence[float], overall_limit: float) -> tuple[np.ndarray, float]:
    """Max-change: a factor that holds each change to its limit, and one more for all of them. 0 is no limit."""
    norms = np.sqrt(squared_norms)
    factors = np.array([limit / norm if 0 < limit < norm else 1.0 for norm, limit in zip(norms, limits)])
    whole = math.hypot(*(factors * norms))
    return factors, overall_limit / whole if 0 < overall_limit < whole else 1.0
