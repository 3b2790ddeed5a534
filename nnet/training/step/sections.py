"""The device's part of one update: two sections of commands, with the objective between them. Both can be replayed."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from nnet.components import Component
from nnet.devices import Matrix
from nnet.devices.replay.recording import Number
from nnet.optim import Preconditioner
from nnet.optim.transfer import bundled, unbundled
from nnet.runtime.execution.runnable import Computation, Pass
from nnet.training.step.options import StepOptions
from nnet.training.step.updates import MaxChange, Update

OBJECTIVE = "(objective)"  # among the derivatives: a 1 x 1 matrix that is finite if the objective is
REPORT = "report"


class Move(NamedTuple):
    """What one update multiplies by."""

    change: float
    max_change: float
    l2: float


class Report(NamedTuple):
    """All that the host learns of an update, in one transfer. The arrays have an entry for each active component."""

    squared_norms: np.ndarray
    cuts: np.ndarray
    overall_cut: float
    factors: np.ndarray
    of_preconditioners: dict[Preconditioner, np.ndarray]


class Passes:
    """`to_update` is where each component's backprop adds: a delta, or for mere counts the component itself."""

    def __init__(
        self,
        computation: Computation,
        to_update: Mapping[str, Component],
        active: Sequence[Update],
        options: StepOptions,
        move: Move,
        rng: np.random.Generator,
    ) -> None:
        self._computation = computation
        self._to_update = to_update
        self._active = active
        self._options = options
        self._move = move
        self._rng = rng
        self._passes: list[Pass] = []  # the forward pass, until its backward pass takes it

    def forward(self, inputs: dict[str, Matrix]) -> dict[str, Matrix]:
        stores = self._options.store_component_stats
        precisions = self._computation.graph.training_precisions(self._options.precision)
        self._passes.append(
            self._computation.forward(
                inputs, True, self._rng, self._to_update, store_stats=stores, precisions=precisions
            )
        )
        return dict(self._passes[0].outputs)

    def backward(self, derivatives: dict[str, Matrix]) -> dict[str, Matrix]:
        """Then L2 and max-change, and the parameters move. If anything is not finite, they stay as they are."""
        objective = derivatives.pop(OBJECTIVE)
        self._passes.pop().backward(derivatives)
        squared_norms = objective.device.zeros(1, max(1, len(self._active)))
        columns = squared_norms.split(squared_norms.cols)
        decays = [update.measure(self._move.l2, out) for update, out in zip(self._active, columns)]
        limits = [update.component.max_change * self._move.max_change for update in self._active]
        overall_limit = self._options.max_param_change * self._move.max_change
        limited = MaxChange.of(squared_norms, limits or [0.0], overall_limit, self._move.change, objective)
        if self._options.optimizer not in ("sgd", "adam"):
            self._move_parameters(decays, limited)
        rows = squared_norms, limited.cuts, limited.overall_cut, limited.factors
        return {REPORT: bundled([*rows, *self._waiting().values()])}

    def _move_parameters(self, decays: list[Number | None], limited: MaxChange) -> None:
        for number, (update, decay) in enumerate(zip(self._active, decays)):
            factor, is_finite = limited.factors.columns(number, 1), limited.is_finite.columns(number, 1)
            update.move(decay, factor, is_finite, self._options.momentum)

    def _waiting(self) -> dict[Preconditioner, Matrix]:
        return {each: report for update in self._active for each in update.preconditioners if (report := each.report)}

    def read(self, bundle: np.ndarray) -> Report:
        """From the host's copy of the output of `backward`."""
        count, waiting = len(self._active), self._waiting()
        rows, rest = np.split(bundle.ravel().astype(np.float64), [4 * max(1, count)])
        squared_norms, cuts, overall_cut, factors = rows.reshape(4, -1)
        reports = dict(zip(waiting, unbundled(rest, list(waiting.values()))))
        return Report(squared_norms[:count], cuts[:count], overall_cut[0], factors[:count], reports)
