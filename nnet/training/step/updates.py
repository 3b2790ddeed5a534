"""How the change that backprop gathers reaches a component's parameters."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from nnet.components import UpdatableComponent
from nnet.components.contract.updatable import trained_leaves
from nnet.components.fields import Role
from nnet.devices import Expr, Matrix, added, assign, equal, kernel, row_sum, sqrt, total, where
from nnet.devices.replay.recording import Number, on_host
from nnet.optim import Adam, Preconditioner, Sgd


@kernel
def _squared_norm(change: Expr, value: Expr, decay: Expr | None) -> Expr:
    change = change if decay is None else change + decay * value
    return total(change * change)


@kernel
def _move(
    value: Expr, change: Expr, decay: Expr | None, factor: Expr, is_finite: Expr, momentum: Expr | None
) -> tuple[Expr, Expr | float]:
    change = change if decay is None else change + decay * value
    return where(is_finite, value + factor * change, value), 0.0 if momentum is None else momentum * change


@kernel
def _limit(
    squared_norm: Expr, limit: Expr, overall_limit: Expr, step: Expr, objective: Expr
) -> tuple[Expr, Expr, Expr, Expr]:
    """Each column is a component. See `MaxChange`."""
    norm = sqrt(squared_norm) * abs(step)
    cut = where((limit > 0) * (limit < norm), limit / norm, 1)
    whole = sqrt(row_sum((cut * norm) ** 2))
    overall_cut = where((overall_limit > 0) * (overall_limit < whole), overall_limit / whole, 1)
    is_finite = equal(row_sum(squared_norm * 0) + objective * 0, 0)  # NaN and infinity give NaN
    return cut, overall_cut, step * cut * overall_cut, is_finite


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
        self._members = list(zip([component, *trained_leaves(component)], [self.delta, *trained_leaves(self.delta)]))
        self._accumulators = [twin.accumulator for twin in trained_leaves(self.delta)]
        # With statistics or members, only the component's own scale and add know what to do.
        self._only_parameters = trained_leaves(component) == [component] and all(
            entry.role in (Role.SETTING, Role.PARAMETER, Role.LEGACY) for entry in component.fields
        )
        self.delta.scale(0.0)
        if plain_gradient:
            self.delta.set_as_gradient()

    @property
    def preconditioners(self) -> list[Preconditioner]:
        return [each for accumulator in self._accumulators for each in accumulator.preconditioners.values()]

    def prepare(self, is_step_back: bool) -> None:
        """Follow the model's learning rates. The preconditioners do not learn from backstitch's step back."""
        for member, twin in self._members:
            twin.learning_rate = float(member.learning_rate != 0) if self._plain_gradient else member.learning_rate
            twin.accumulator.freeze(is_step_back)

    def learning(self) -> tuple[bool, ...]:
        """Which of its members have a learning rate."""
        return tuple(twin.learning_rate != 0 for _, twin in self._members)

    def is_idle(self, momentum: float) -> bool:
        return self._only_parameters and not self.delta.learning_rate and not momentum

    def _pairs(self) -> list[tuple[Matrix, Matrix]]:
        return list(zip(self.component.parameters().values(), self.delta.parameters().values()))

    def _l2_decay(self, l2_scale: float) -> float:
        """What L2 adds to the change, for each unit of a parameter."""
        return -2 * l2_scale * self.delta.learning_rate * self.component.l2_regularize

    def measure(self, l2_scale: float, out: Matrix) -> Number | None:
        """Set the 1 x 1 `out` to the squared length of the change, L2 included. Returns the decay, for `move`."""
        decay = on_host(lambda: [self._l2_decay(l2_scale)])[0] if self._l2_decay(l2_scale) else None
        pairs = self._pairs()
        for number, (value, change) in enumerate(pairs):
            _squared_norm(change, value, decay, out=added(out, add=number > 0))
        if not pairs:
            assign(out, 0.0)
        return decay

    def move(self, decay: Number | None, factor: Matrix, is_finite: Matrix, momentum: float) -> None:
        """Add `factor` times the measured change to the model, and keep `momentum` times it. See also `finish`."""
        if self._only_parameters:
            for value, change in self._pairs():
                _move(value, change, decay, factor, is_finite, momentum or None, out=(value, change))

    def finish(self, l2_scale: float, factor: float, momentum: float) -> None:
        """The same for a component with statistics. Its counts are on the host, so it has waited for the factor."""
        if not self._only_parameters:
            self._add_l2(l2_scale)
            self.component.add(factor, self.delta)
            self.delta.scale(momentum)

    def _add_l2(self, l2_scale: float) -> None:
        if decay := self._l2_decay(l2_scale):
            self.delta.add(decay, self.component)

    def slots(self, name: str) -> Iterator[Slot]:
        """`name` is the component's."""
        for number, (member, twin) in enumerate(zip(trained_leaves(self.component), trained_leaves(self.delta))):
            for (key, value), gradient in zip(member.parameters().items(), twin.parameters().values()):
                yield Slot(f"{name} {number} {key}", value, gradient, member.learning_rate)

    def descend(self, optimizer: Sgd | Adam, l2_scale: float, step: int, name: str) -> None:
        """Instead of `move` and `finish`, for a delta that holds the plain gradient."""
        if not self._only_parameters:
            self._add_l2(l2_scale)
        decay = self._l2_decay(l2_scale) if self._only_parameters else 0.0
        for slot in self.slots(name):
            _loss_gradient(slot.gradient, slot.value, decay, out=slot.gradient)
            optimizer.apply(step, slot.learning_rate, slot.name, slot.gradient, slot.value)
            assign(slot.gradient, 0.0)
        self.finish(0.0, 1.0, 0.0)  # the statistics


class MaxChange(NamedTuple):
    """How far each component moves. All are rows with a column for each."""

    cuts: Matrix  # the factors that hold each change to its own limit
    overall_cut: Matrix  # and one more, for all of them together
    factors: Matrix  # both of those, times the step
    is_finite: Matrix  # 0 if any change or the objective is NaN or infinite

    @classmethod
    def of(
        cls, squared_norms: Matrix, limits: Sequence[float], overall_limit: float, step: float, objective: Number
    ) -> MaxChange:
        """For changes of `step` times these norms. A limit of 0 is none."""
        device = squared_norms.device
        rows = cls(*(device.empty(*squared_norms.shape) for _ in cls._fields))
        _limit(squared_norms, device.matrix(limits), overall_limit, step, objective, out=tuple(rows))
        return rows
