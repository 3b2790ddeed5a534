"""The protocol of an objective: from named outputs and their supervision to values and derivatives."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, Protocol, TypeVar, runtime_checkable

import numpy as np

from nnet.devices import Device, Matrix
from nnet.errors import ConfigError, suggest
from nnet.indexes import Keys

Target = TypeVar("Target")  # labels or rows for a framewise objective; a graph for each sequence for a chain one

# A term whose name ends so has a weight of 1, and is 1 if the objective gave up on the minibatch. The trainer warns.
FAILURES = " failures"


class Supervision(NamedTuple, Generic[Target]):
    """What one output is to be, at these frames of each sequence. Rows go by frame, and then by sequence."""

    keys: Keys
    sequences: int
    target: Target


class Term(NamedTuple):
    """A sum to maximise, as a 1 x 1 matrix so that nothing waits for the device, and what to divide it by in a log."""

    value: Matrix
    weight: float


@dataclass(frozen=True)
class Score:
    """A term on the host: a sum over frames, and their weight."""

    total: float = 0.0
    weight: float = 0.0

    @property
    def mean(self) -> float:
        return self.total / self.weight if self.weight else float("nan")

    def __add__(self, other: Score) -> Score:
        return Score(self.total + other.total, self.weight + other.weight)


def add_scores(first: Mapping[str, Score], second: Mapping[str, Score]) -> dict[str, Score]:
    """Term by term, in the order in which the terms first occur."""
    return {name: first.get(name, Score()) + second.get(name, Score()) for name in {**first, **second}}


class ObjectiveResult(NamedTuple):
    """`terms` are reported by name: an output's own has the output's name, and the first is the headline.

    `derivatives` are those of the whole objective, by output. The caller may overwrite them.
    """

    terms: dict[str, Term]
    derivatives: dict[str, Matrix]


@runtime_checkable
class Objective(Protocol[Target]):
    def frames(self, supervision: Mapping[str, Supervision[Target]]) -> dict[str, Keys]:
        """The outputs that the objective needs, and at which frames. They may be more than are supervised."""

    def __call__(
        self, outputs: Mapping[str, Matrix], supervision: Mapping[str, Supervision[Target]], differentiate: bool = True
    ) -> ObjectiveResult:
        """The terms, and with `differentiate` the derivatives too.

        Do not change the outputs, as backprop may need them. Their memory is used again, so copy any that is kept.
        """


class Staged(NamedTuple):
    """An objective's work on one minibatch, in a form that can be recorded once and replayed for other minibatches.

    `run(outputs, matrices)` gets the `arrays` on the device, and gives a derivative for every output. Its commands
    depend on nothing but `key` and the outputs' shapes. A replay gives only the terms' values, so `weights` has the
    terms' names, in order, and this minibatch's weights.
    """

    key: Hashable
    arrays: Mapping[str, np.ndarray | Matrix]
    weights: dict[str, float]
    run: Callable[[Mapping[str, Matrix], Mapping[str, Matrix]], ObjectiveResult]


def array_name(output: str, part: str) -> str:
    """For a staged objective's array. No node of a network has such a name."""
    return f"(objective) {output}: {part}"


def staged(
    objective: Objective[Any], supervision: Mapping[str, Supervision[Any]], dims: Mapping[str, int], device: Device
) -> Staged | None:
    """None if the objective must simply be called. `dims` are those of the network's outputs.

    The result must be run before the objective is staged again. A subclass does not inherit `stage`, as it may have
    changed what a call does.
    """
    stage = vars(type(objective)).get("stage")
    return stage(objective, supervision, dims, device) if stage else None


def checked_result(result: ObjectiveResult, outputs: Mapping[str, Matrix]) -> ObjectiveResult:
    """An objective may leave out a derivative, which is then zero."""
    terms, derivatives = result
    if not terms:
        raise ConfigError("the objective gave no terms")
    for name, term in terms.items():
        if not (isinstance(term, Term) and isinstance(term.value, Matrix) and term.value.shape == (1, 1)):
            raise ConfigError(f"the objective's term '{name}' must be a Term whose value is a 1 x 1 matrix")
    for name, dy in derivatives.items():
        if name not in outputs:
            hint = suggest(name, outputs)
            raise ConfigError(f"the objective gave a derivative for '{name}', which is none of its outputs{hint}")
        if not isinstance(dy, Matrix) or dy.shape != outputs[name].shape:
            raise ConfigError(f"the objective's derivative for '{name}' must be like {outputs[name]}, not {dy!r:.60}")
    return ObjectiveResult(terms, derivatives)
