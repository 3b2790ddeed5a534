"""How far a training run has come."""

from __future__ import annotations

from dataclasses import astuple, dataclass, field
from typing import Any

from nnet.devices import Device
from nnet.graph.graph import Graph
from nnet.graph.model_file import from_bytes, to_bytes
from nnet.network import Network
from nnet.training.folder import Metrics
from nnet.training.step import Score


@dataclass
class Record:
    history: list[Metrics] = field(default_factory=list)
    position: int = 0  # minibatches done in this epoch
    score: Score = field(default_factory=Score)  # of those
    first_loss: float = 0.0
    sum: Graph | None = None  # of the models to average
    summed: int = 0

    def close_epoch(self, metrics: Metrics) -> None:
        self.history.append(metrics)
        self.position, self.score = 0, Score()

    def include(self, network: Network) -> None:
        if self.sum is None:
            self.sum = network.copy()
        else:
            self.sum.add(1.0, network)
        self.summed += 1

    def set_to_mean(self, network: Network) -> None:
        """Of the models that were included, if any."""
        for name, total in self.sum.components.items() if self.sum else ():
            if total.parameters():
                network.components[name].scale(0.0)
                network.components[name].add(1 / self.summed, total)

    def state(self) -> dict[str, Any]:
        history = [astuple(epoch) for epoch in self.history]
        return vars(self) | {"history": history, "score": astuple(self.score), "sum": self.sum and to_bytes(self.sum)}

    @classmethod
    def from_state(cls, state: dict[str, Any], device: Device) -> Record:
        return cls(
            [_metrics(*epoch) for epoch in state["history"]],
            int(state["position"]),
            Score(*map(float, state["score"])),
            float(state["first_loss"]),
            from_bytes(state["sum"], device) if state["sum"] else None,
            int(state["summed"]),
        )


def _metrics(epoch: Any, steps: Any, *measures: Any) -> Metrics:
    numbers: list[Any] = [None if value is None else float(value) for value in measures]
    return Metrics(int(epoch), int(steps), *numbers)
