"""How an epoch went."""

from __future__ import annotations

from dataclasses import dataclass, field, replace

from nnet.training.step.evaluation import Evaluation


@dataclass(frozen=True)
class Metrics:
    """One epoch. Objectives are means over `frames` targets, and higher is better.

    If the objective has further terms, as with several outputs, `terms` has the mean of each by name. In validation
    the terms are `valid NAME`, and the accuracies of several outputs are `valid NAME accuracy`.
    """

    epoch: int
    steps: int
    frames: float
    learning_rate: float | None
    objective: float
    valid_objective: float | None = None
    valid_accuracy: float | None = None
    terms: dict[str, float] = field(default_factory=dict, hash=False)

    def with_validation(self, result: Evaluation) -> Metrics:
        """`valid_accuracy` is that of the first output that has one."""
        accuracies = {
            name: accuracy.score.mean for name, accuracy in result.accuracies.items() if len(accuracy.weights) > 1
        }
        terms = self.terms | {f"valid {name}": mean for name, mean in result.parts().items()}
        if len(accuracies) > 1:
            terms |= {f"valid {name} accuracy": value for name, value in accuracies.items()}
        first_accuracy = next(iter(accuracies.values()), None)
        return replace(self, valid_objective=result.headline.mean, valid_accuracy=first_accuracy, terms=terms)

    def columns(self) -> dict[str, float | None]:
        """The epoch's row of metrics.csv."""
        return {name: value for name, value in vars(self).items() if name != "terms"} | self.terms

    def describe(self) -> str:
        line = f"epoch {self.epoch}: objective {self.objective:.4g} over {self.frames:.0f} targets"
        if self.valid_objective is not None:
            line += f"; validation {self.valid_objective:.4g}"
        if self.valid_accuracy is not None:
            line += f", accuracy {self.valid_accuracy:.4f}"
        return line
