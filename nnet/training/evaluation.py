"""Passes over minibatches that leave the parameters alone."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from nnet.devices import Matrix
from nnet.errors import TrainingError, located
from nnet.formats.sparse import SparseMatrix
from nnet.objectives.framewise import Score, class_weights, objective, predictions
from nnet.optim.transfer import fetch
from nnet.training.minibatch import Minibatch

if TYPE_CHECKING:
    from nnet.network import Network
    from nnet.runtime.runnable import Pass


@dataclass(frozen=True)
class Evaluation:
    """How one output did. For each class, `correct` and `weights` hold the weight predicted, and all the weight."""

    objective: Score
    correct: np.ndarray
    weights: np.ndarray

    @property
    def accuracy(self) -> Score:
        return Score(float(self.correct.sum()), float(self.weights.sum()))

    def __add__(self, other: Evaluation) -> Evaluation:
        return Evaluation(self.objective + other.objective, self.correct + other.correct, self.weights + other.weights)


def forward(network: Network, minibatch: Minibatch, deriv_times: tuple[int, int] | None = None, **how: Any) -> Pass:
    """Run a checked minibatch through the network; `how` goes to `Computation.forward`."""
    computation = network.computation(
        inputs={name: rows.keys for name, rows in minibatch.inputs.items()},
        outputs={name: rows.keys for name, rows in minibatch.targets.items()},
        sequences=minibatch.sequences,
        deriv_times=deriv_times,
    )
    inputs = {name: network.device.matrix(np.asarray(rows.values)) for name, rows in minibatch.inputs.items()}
    return computation.forward(inputs, **how)


def evaluate(
    network: Network, minibatches: Iterable[Minibatch], rng: np.random.Generator | None = None
) -> dict[str, Evaluation]:
    """The objective and accuracy of each output that has targets.

    With an `rng`, dropout and batch-norm work as in training, unless they are in test mode.
    """
    results: dict[str, Evaluation] = {}
    for number, minibatch in enumerate(minibatches):
        with located(minibatch.place or f"minibatch {number}"):
            minibatch = minibatch.checked(network.input_dims, network.output_dims)
            run = forward(network, minibatch, training=rng is not None, rng=rng)
            for name, (_, targets) in minibatch.targets.items():
                result = _judge(name, network.objectives[name], run.outputs[name], targets)
                results[name] = results[name] + result if name in results else result
    return results


def _judge(name: str, kind: str, y: Matrix, targets: np.ndarray | SparseMatrix) -> Evaluation:
    value = y.device.empty(1, 1)
    weight = objective(kind, y, targets, value, None)
    total, predicted = fetch([value, predictions(y)])
    if not math.isfinite(total.item()):
        raise TrainingError(f"NaN or infinity in the objective of '{name}'")
    return Evaluation(Score(total.item(), weight), *class_weights(predicted, targets))


def recompute_stats(network: Network, minibatches: Iterable[Minibatch], rng: np.random.Generator | int = 0) -> None:
    """Replace the stored statistics, which batch-norm uses at inference, by those of these minibatches."""
    rng = np.random.default_rng(rng)
    for number, minibatch in enumerate(minibatches):
        minibatch = minibatch.checked(network.input_dims, network.output_dims)
        if number == 0:
            for component in network.components.values():
                component.zero_stats()
        forward(network, minibatch, training=True, rng=rng)
