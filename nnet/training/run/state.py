"""How far a training run has come."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from dataclasses import astuple, dataclass, field
from typing import Any

from nnet.components import Component
from nnet.components.fields import STATISTICS
from nnet.devices import Device
from nnet.graph.graph import Graph
from nnet.graph.model_file import from_bytes, to_bytes
from nnet.objectives.base import Score
from nnet.training.run import snapshots
from nnet.training.run.checkpoint import State, in_pieces
from nnet.training.run.metrics import Metrics
from nnet.training.run.snapshots import PARAMETERS, Numbers


@dataclass
class RunState:
    history: list[Metrics] = field(default_factory=list)
    position: int = 0  # minibatches done in this epoch
    score: Score = field(default_factory=Score)  # the objective over those minibatches
    terms: dict[str, Score] = field(default_factory=dict)  # and each of its terms
    first_loss: float = 0.0  # per frame, at the first step; divergence is judged against it
    sum: Graph | None = None  # of the models to average
    summed: int = 0
    baseline: float | None = None  # the starting model's validation objective, if it was measured
    best: dict[str, Numbers] | None = None  # the numbers of each component after the best epoch

    def close_epoch(self, metrics: Metrics) -> None:
        self.history.append(metrics)
        self.position, self.score, self.terms = 0, Score(), {}

    def best_epoch(self, tolerance: float = 0.0) -> int | None:
        """The first epoch with the highest validation objective. 0 is the starting model.

        A later epoch is taken instead if it beats the starting model, and is less than `tolerance` times the highest
        objective behind that. In a small validation set, such a difference is noise.
        """
        measured = {0: self.baseline} | {each.epoch: each.valid_objective for each in self.history}
        objectives = {epoch: value for epoch, value in measured.items() if value is not None}
        if not objectives:
            return None
        best = max(objectives, key=objectives.__getitem__)
        least = max(objectives[best] - tolerance * abs(objectives[best]), objectives.get(0, -math.inf))
        return max([best, *(epoch for epoch, value in objectives.items() if value > least)])

    def keep_as_best(self, components: Mapping[str, Component]) -> None:
        self.best = {name: snapshots.numbers(each, (*PARAMETERS, *STATISTICS)) for name, each in components.items()}

    def set_to_best(self, components: Mapping[str, Component]) -> None:
        if self.best is not None:
            for name, component in components.items():
                snapshots.set_numbers(component, (*PARAMETERS, *STATISTICS), self.best[name])

    def include_in_mean(self, network: Graph) -> None:
        if self.sum is None:
            self.sum = network.copy()
        else:
            self.sum.add(1.0, network)
        self.summed += 1

    def set_to_mean(self, network: Graph, names: Iterable[str]) -> None:
        """Give these components the mean of the models that were included, if any were."""
        if self.sum is not None:
            for name in names:
                snapshots.set_to_multiple(network.components[name], 1 / self.summed, self.sum.components[name])

    def state(self) -> State:
        return vars(self) | {
            "history": [astuple(epoch) for epoch in self.history],
            "score": astuple(self.score),
            "terms": {name: astuple(score) for name, score in self.terms.items()},
            "sum": in_pieces(to_bytes(self.sum)) if self.sum else [],
        }

    @classmethod
    def from_state(cls, state: State, device: Device) -> RunState:
        """A damaged state raises a built-in error, such as KeyError or ValueError."""
        result = cls(
            history=[_metrics(epoch) for epoch in state["history"]],
            position=int(state["position"]),
            score=Score(*map(float, state["score"])),
            terms={str(name): Score(*map(float, score)) for name, score in state["terms"].items()},
            first_loss=float(state["first_loss"]),
            sum=from_bytes(b"".join(state["sum"]), device) if state["sum"] else None,
            summed=int(state["summed"]),
            baseline=_number_or_none(state["baseline"]),
            best=state["best"],
        )
        if result.position < 0 or (result.summed > 0) != (result.sum is not None):
            raise ValueError("its counts are impossible")
        return result


def _number_or_none(value: float | None) -> float | None:
    return None if value is None else float(value)


def _metrics(saved: list[Any]) -> Metrics:
    epoch, steps, frames, rate, objective, valid_objective, valid_accuracy, terms = saved
    return Metrics(
        int(epoch),
        int(steps),
        float(frames),
        _number_or_none(rate),
        float(objective),
        _number_or_none(valid_objective),
        _number_or_none(valid_accuracy),
        {str(name): float(value) for name, value in terms.items()},
    )
