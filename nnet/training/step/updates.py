"""How the change that backprop gathers reaches a component's parameters and statistics."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial

from nnet.components import Property, UpdatableComponent
from nnet.components.arithmetic import add_fields, scale_fields
from nnet.components.contract.protocols import is_replayable, leaves
from nnet.components.contract.updatable import trained_leaves, zeroed_copy
from nnet.components.fields import STATISTICS, Role
from nnet.devices import Expr, Matrix, added, assign, kernel, total
from nnet.devices.replay.recording import Number, on_host
from nnet.optim import Preconditioner
from nnet.optim.optimizer import Optimizer, Slot


@kernel
def _squared_norm(change: Expr, value: Expr, l2_decay: Expr | None) -> Expr:
    change = change if l2_decay is None else change + l2_decay * value
    return total(change * change)


class Update:
    """A component of the model, and the `delta` of the same shape that backprop adds to.

    The delta owns the natural-gradient state, and keeps Kaldi's momentum between steps. The parameters are read once
    to measure the change and once to apply it. L2 is worked out both times, which saves writing it.
    """

    def __init__(self, name: str, component: UpdatableComponent, optimizer: Optimizer) -> None:
        self.name, self.component, self._optimizer = name, component, optimizer
        self.delta = zeroed_copy(component)
        if not optimizer.is_natural:
            self.delta.set_as_gradient()
        self._trained = list(zip(trained_leaves(component), trained_leaves(self.delta)))
        self._accumulators = [twin.accumulator for _, twin in self._trained]
        self._with_rates = list(dict([(component, self.delta), *self._trained]).items())
        self._with_statistics = [
            (member, twin, fields)
            for member, twin in zip(leaves(component), leaves(self.delta))
            if (fields := [entry for entry in member.fields if entry.role in STATISTICS])
        ]
        # An LSTM's or a GRU's statistics matter only to backprop, so `add_statistics` may follow the next forward pass.
        self.forward_reads_statistics = any(
            Property.STORES_STATS in member.properties or not is_replayable(member)
            for member, _, _ in self._with_statistics
        )

    @property
    def preconditioners(self) -> list[Preconditioner]:
        return [each for accumulator in self._accumulators for each in accumulator.preconditioners.values()]

    def prepare(self, is_step_back: bool) -> None:
        """Follow the model's learning rates. The preconditioners do not learn from backstitch's step back."""
        is_natural = self._optimizer.is_natural
        for member, twin in self._with_rates:
            twin.learning_rate = member.learning_rate if is_natural else float(member.learning_rate != 0)
            twin.accumulator.freeze(is_step_back)

    def learning(self) -> tuple[bool, ...]:
        """For the component and each trained child, whether it has a learning rate."""
        return tuple(twin.learning_rate != 0 for _, twin in self._with_rates)

    def is_idle(self, momentum: float) -> bool:
        return not (self.delta.learning_rate or momentum or self._with_statistics or any(self.learning()))

    def slots(self) -> Iterator[Slot]:
        for number, (member, twin) in enumerate(self._trained):
            for (key, value), change in zip(member.parameters().items(), twin.parameters().values()):
                yield Slot(f"{self.name} {number} {key}", value, change, partial(getattr, member, "learning_rate"))

    def l2_decay(self, l2_scale: float) -> float:
        """What L2 adds to the change, for each unit of a parameter."""
        return -2 * l2_scale * self.delta.learning_rate * self.component.l2_regularize

    def measure(self, l2_scale: float, out: Matrix) -> Number | None:
        """Set the 1 x 1 `out` to the squared length of the change, L2 included. Returns the decay, for `move`."""
        l2_decay = on_host(lambda: [self.l2_decay(l2_scale)])[0] if self.l2_decay(l2_scale) else None
        slots = list(self.slots())
        for number, slot in enumerate(slots):
            _squared_norm(slot.change, slot.value, l2_decay, out=added(out, add=number > 0))
        if not slots:
            assign(out, 0.0)
        return l2_decay

    def move(self, l2_decay: Number | None, factor: Matrix, is_finite: Matrix) -> None:
        for slot in self.slots():
            self._optimizer.move(slot, l2_decay, factor, is_finite)

    def add_statistics(self, l2_decay: float, factor: float) -> None:
        """As in Kaldi, the statistics in a delta move as its parameters do. Their counts are on the host."""
        for member, twin, fields in self._with_statistics:
            if l2_decay:
                add_fields(twin, fields, l2_decay, member)
            add_fields(member, fields, factor, twin)
            scale_fields(twin, fields, self._optimizer.change_kept, (Role.SUM,))
