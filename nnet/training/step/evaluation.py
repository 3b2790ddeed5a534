"""Measuring a network on minibatches, without training it."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from nnet.components import Property
from nnet.components.contract.protocols import HasTestMode
from nnet.devices import Matrix
from nnet.errors import TrainingError, located
from nnet.indexes import Keys
from nnet.network import Network
from nnet.objectives.accuracy import Accuracy, accuracy, names_classes, predictions
from nnet.objectives.base import Objective, Score, add_scores, checked_result
from nnet.objectives.framewise import Framewise
from nnet.objectives.targets import TargetRows
from nnet.optim.transfer import fetch
from nnet.runtime.runner import ForwardResult
from nnet.training.data.minibatch import Minibatch


@dataclass(frozen=True)
class Evaluation:
    """The terms of an objective, and the accuracy of each output whose targets name its classes."""

    headline: Score = field(default_factory=Score)  # the sum of each minibatch's first term
    scores: dict[str, Score] = field(default_factory=dict)
    accuracies: dict[str, Accuracy] = field(default_factory=dict)

    def parts(self) -> dict[str, float]:
        """The mean of each term. The first term is left out if it is the headline."""
        names = list(self.scores)
        if names and self.scores[names[0]] == self.headline:
            del names[0]
        return {name: self.scores[name].mean for name in names}

    def __add__(self, other: Evaluation) -> Evaluation:
        accuracies = dict(self.accuracies)
        for name, more in other.accuracies.items():
            accuracies[name] = accuracies[name] + more if name in accuracies else more
        return Evaluation(self.headline + other.headline, add_scores(self.scores, other.scores), accuracies)


def forward(
    network: Network, minibatch: Minibatch, outputs: Mapping[str, Keys], rng: np.random.Generator | None = None
) -> ForwardResult:
    """Run a checked minibatch through the network: as in training if there is an `rng`."""
    input_keys = {name: rows.keys for name, rows in minibatch.inputs.items()}
    computation = network.runner().computation(input_keys, outputs, minibatch.sequences)
    inputs = {name: network.device.matrix(np.asarray(rows.values)) for name, rows in minibatch.inputs.items()}
    return computation.forward(inputs, training=rng is not None, rng=rng)


def evaluate(
    network: Network,
    minibatches: Iterable[Minibatch],
    objective: Objective[Any] | None = None,
    rng: np.random.Generator | None = None,
) -> Evaluation:
    """Score the minibatches by the output nodes' own objectives, unless one is given.

    With an `rng`, dropout and batch-norm work as in training, unless they are in test mode.
    """
    objective = objective or Framewise.of(network)
    whole = Evaluation()
    for number, minibatch in enumerate(minibatches):
        with located(minibatch.place or f"minibatch {number}"):
            minibatch = minibatch.checked(network.input_dims, network.output_dims)
            run = forward(network, minibatch, objective.frames(minibatch.supervision), rng)
            whole += _score(objective, run.outputs, minibatch)
    return whole


def _score(objective: Objective[Any], outputs: Mapping[str, Matrix], minibatch: Minibatch) -> Evaluation:
    terms = checked_result(objective(outputs, minibatch.supervision, differentiate=False), outputs).terms
    classified = {
        name: target
        for name, (_, _, target) in minibatch.supervision.items()
        if name in outputs and isinstance(target, TargetRows) and names_classes(target, outputs[name].cols)
    }
    fetched = fetch([*(term.value for term in terms.values()), *(predictions(outputs[name]) for name in classified)])
    scores = {}
    for (name, term), value in zip(terms.items(), fetched):
        if not math.isfinite(value.item()):
            raise TrainingError(f"NaN or infinity in the objective of '{name}'")
        scores[name] = Score(value.item(), term.weight)
    accuracies = {
        name: accuracy(predicted, target, outputs[name].cols)
        for (name, target), predicted in zip(classified.items(), fetched[len(terms) :])
    }
    return Evaluation(next(iter(scores.values())), scores, accuracies)


def set_test_modes(network: Network, batchnorm: bool, dropout: bool) -> None:
    """Put the batch-norms, the random components, or both in test mode. None is taken out of it."""
    for component in network.components.values():
        is_chosen = dropout if Property.RANDOM in component.properties else batchnorm
        if is_chosen and isinstance(component, HasTestMode):
            component.test_mode = True
