"""The device's part of one update, as two sections of commands that can be replayed.

`forward` ends with the objective, and `backward` with the move of the parameters. Between the two, while the device
is busy, the host finishes the update before. An objective that cannot be replayed is called there too.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from nnet.components import Component
from nnet.devices import Expr, Matrix, kernel, total
from nnet.objectives.base import ObjectiveResult, Staged
from nnet.optim import Preconditioner
from nnet.optim.optimizer import Optimizer
from nnet.optim.transfer import bundled, unbundled
from nnet.runtime.runner import Computation, ForwardResult
from nnet.training.step.options import StepOptions
from nnet.training.step.updates import Update

VALUES = "(values)"  # a row with the value of each of the objective's terms
REPORT = "(report)"
_FINITE = "(finite)"  # a 1 x 1 matrix that is finite if all those values are


class Move(NamedTuple):
    """What one update multiplies the change by, and each component's L2."""

    scale: float
    l2: float


class Report(NamedTuple):
    """What the host learns of an update. The arrays have an entry for each active component."""

    squared_norms: np.ndarray
    cuts: np.ndarray
    overall_cut: float
    factors: np.ndarray
    of_preconditioners: dict[Preconditioner, np.ndarray]

    @classmethod
    def read(cls, bundle: np.ndarray, components: int, reports: Mapping[Preconditioner, Matrix]) -> Report:
        """From the host's copy of the output of `Sections.backward`."""
        rows, rest = np.split(bundle.ravel(), [4 * max(1, components)])
        squared_norms, cuts, overall_cut, factors = rows.reshape(4, -1)
        by_owner = dict(zip(reports, unbundled(rest, list(reports.values()))))
        return cls(squared_norms[:components], cuts[:components], overall_cut[0], factors[:components], by_owner)


@dataclass
class Sections:
    computation: Computation
    to_update: Mapping[str, Component]  # where each backprop adds: a delta, or for mere counts the component itself
    active: Sequence[Update]
    objective: Staged | None
    optimizer: Optimizer
    options: StepOptions
    move: Move
    rng: np.random.Generator
    _forward: ForwardResult | None = None  # until the backward pass takes it
    _derivatives: dict[str, Matrix] = field(default_factory=dict)  # a staged objective's, until the backward pass

    def forward(self, inputs: dict[str, Matrix]) -> dict[str, Matrix]:
        """Gives the VALUES of a staged objective, or else the network's outputs."""
        computation, stores = self.computation, self.options.store_component_stats
        precisions = computation.runner.training_precisions(self.options.precision)
        features = {name: inputs[name] for name in computation.plan.inputs}
        self._forward = computation.forward(
            features, True, self.rng, self.to_update, store_stats=stores, precisions=precisions
        )
        outputs = dict(self._forward.outputs)
        if self.objective is None:
            return outputs
        values, self._derivatives = for_backward(self.objective.run(outputs, inputs), outputs)
        return {VALUES: values}

    def backward(self, derivatives: dict[str, Matrix]) -> dict[str, Matrix]:
        """Backprop, L2 and max-change, and then the parameters move. If anything is not finite, they stay."""
        assert self._forward
        derivatives, self._derivatives = derivatives or self._derivatives, {}
        objective = derivatives.pop(_FINITE)
        self._forward.backward(derivatives)
        self._forward = None

        squared_norms = objective.device.zeros(1, max(1, len(self.active)))
        columns = squared_norms.split(squared_norms.cols)
        decays = [update.measure(self.move.l2, out) for update, out in zip(self.active, columns)]
        max_changes = [update.component.max_change for update in self.active] or [0.0]
        limited = self.optimizer.limit(squared_norms, max_changes, self.move.scale, objective)
        for number, (update, decay) in enumerate(zip(self.active, decays)):
            update.move(decay, limited.factors.columns(number, 1), limited.is_finite.columns(number, 1))
        rows = squared_norms, limited.cuts, limited.overall_cut, limited.factors
        return {REPORT: bundled([*rows, *self.reports().values()])}

    def reports(self) -> dict[Preconditioner, Matrix]:
        """After `backward`, the report of each preconditioner whose estimate it has begun to update."""
        return {each: report for update in self.active for each in update.preconditioners if (report := each.report)}


@kernel
def _nan_unless_finite(values: Expr) -> Expr:
    return total(values * 0)


def for_backward(result: ObjectiveResult, outputs: Mapping[str, Matrix]) -> tuple[Matrix, dict[str, Matrix]]:
    """The VALUES, and the inputs of `Sections.backward`. Those have the same names whatever the objective gave."""
    values = bundled([term.value for term in result.terms.values()])
    device = values.device
    derivatives = {name: result.derivatives.get(name) or device.zeros(*y.shape) for name, y in outputs.items()}
    derivatives[_FINITE] = device.empty(1, 1)
    _nan_unless_finite(values, out=derivatives[_FINITE])
    return values, derivatives
