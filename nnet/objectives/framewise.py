"""Objectives that compare each row of an output with a row of targets: Kaldi's two, and a user's function.

linear: sum(targets * y), weighted by sum(targets). After a log-softmax, that is minus the cross-entropy.
quadratic: -0.5 * sum((targets - y)^2), weighted by the number of rows.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Mapping
from functools import partial
from typing import Protocol, Self, TypeAlias, runtime_checkable

import numpy as np

from nnet.components.contract.protocols import leaves
from nnet.components.families.activation import LogSoftmaxComponent, SoftmaxComponent
from nnet.devices import Device, Expr, Matrix, assign, column, equal, kernel, total, where
from nnet.errors import ConfigError, located, suggest
from nnet.graph.graph import Graph
from nnet.graph.nodes import ComponentNode
from nnet.indexes import Keys
from nnet.objectives.base import ObjectiveResult, Staged, Supervision, Term, array_name
from nnet.objectives.function import FunctionCriterion, ObjectiveFunction
from nnet.objectives.targets import TargetRows, fitted

WEIGHTED_SUM = "weighted sum"  # the name of a term
_MOST_PAIRS = 8  # targets with more labels in a row travel to the device as a dense matrix


class TargetNeeds(Protocol):
    """What a source of minibatches must know of an output's criterion."""

    takes_any_targets: bool  # if not, they have the output's dimension

    def allows_padding(self, are_labels: bool) -> bool:
        """Whether rows with no label, or with dense targets of zeros, count for nothing."""


@runtime_checkable
class Criterion(TargetNeeds, Protocol):
    """What `Framewise` does with one output."""

    name: str

    def __call__(self, output: str, y: Matrix, supervision: Supervision[TargetRows], dy: Matrix | None) -> Term:
        """The output's term. Its derivative goes in `dy`, which starts as zeros."""


CriterionChoice: TypeAlias = str | ObjectiveFunction | Criterion  # a string is one of BUILT_IN
# For all outputs, or by output. An output that has none keeps its node's.
ObjectiveChoice: TypeAlias = CriterionChoice | Mapping[str, CriterionChoice] | None


def _spread(targets: tuple[Expr, ...]) -> Expr:
    """The dense targets, from a matrix of them or from columns of labels and weights."""
    if len(targets) == 1:
        return targets[0]
    first, *rest = (where(equal(column(), label), weight, 0) for label, weight in zip(targets[::2], targets[1::2]))
    return sum(rest, first)


@kernel
def _linear(y: Expr, *targets: Expr) -> tuple[Expr, Expr]:
    wanted = _spread(targets)
    return total(wanted * y), wanted


@kernel
def _quadratic(y: Expr, *targets: Expr) -> tuple[Expr, Expr]:
    error = _spread(targets) - y
    return total(-0.5 * error * error), error


def _for_device(targets: TargetRows) -> tuple[np.ndarray, int]:
    """An array to upload, and the number of parts that `_spread` takes it in: 1 if dense, or else 2 for each label."""
    if isinstance(targets, np.ndarray):
        return targets, 1
    longest = max(1, int(np.diff(targets.starts).max()))
    if longest > _MOST_PAIRS:
        return targets.to_dense(), 1
    width = 1 << (longest - 1).bit_length()  # few widths make few recordings
    rows = targets.row_numbers
    places = np.arange(len(rows)) - targets.starts[rows]
    pairs = np.zeros((len(targets), width, 2), np.float32)
    pairs[rows, places, 0] = targets.columns
    pairs[rows, places, 1] = targets.values
    return pairs.reshape(len(targets), -1), 2 * width


class _BuiltIn:
    """A criterion that is one kernel, which fills all of the derivative."""

    name: str
    takes_any_targets = False

    def weight(self, targets: TargetRows) -> float:
        raise NotImplementedError

    def run(self, y: Matrix, targets: list[Matrix], value: Matrix, dy: Matrix | None) -> None:
        raise NotImplementedError

    def __call__(self, output: str, y: Matrix, supervision: Supervision[TargetRows], dy: Matrix | None) -> Term:
        targets, value = fitted(output, supervision, y.cols), y.device.empty(1, 1)
        array, parts = _for_device(targets)
        self.run(y, y.device.matrix(array).split(parts), value, dy)
        return Term(value, self.weight(targets))


class Linear(_BuiltIn):
    name = "linear"

    def allows_padding(self, are_labels: bool) -> bool:
        return True

    def weight(self, targets: TargetRows) -> float:
        return float((targets if isinstance(targets, np.ndarray) else targets.values).sum(dtype=np.float64))

    def run(self, y: Matrix, targets: list[Matrix], value: Matrix, dy: Matrix | None) -> None:
        _linear(y, *targets, out=(value, dy))


class Quadratic(_BuiltIn):
    name = "quadratic"

    def allows_padding(self, are_labels: bool) -> bool:
        return False

    def weight(self, targets: TargetRows) -> float:
        return float(len(targets))

    def run(self, y: Matrix, targets: list[Matrix], value: Matrix, dy: Matrix | None) -> None:
        _quadratic(y, *targets, out=(value, dy))


def _built_in(criterion: object) -> _BuiltIn | None:
    """None for a subclass too, which may have changed what a call does."""
    return criterion if isinstance(criterion, _BuiltIn) and type(criterion) in (Linear, Quadratic) else None


BUILT_IN: dict[str, Criterion] = {"linear": Linear(), "quadratic": Quadratic()}


class Framewise:
    """The sum of a criterion for each output that a minibatch supervises, times its weight. Others are not computed.

    Each output's term is unweighted. With `weights` for several outputs, the term `weighted sum` comes first.
    """

    def __init__(self, criteria: Mapping[str, Criterion], weights: Mapping[str, float] | None = None) -> None:
        self.criteria, self.weights = dict(criteria), dict(weights or {})
        self._by_default: set[str] = set()  # the outputs whose criterion is their node's, as nobody chose one

    @classmethod
    def of(cls, network: Graph, choice: ObjectiveChoice = None, weights: Mapping[str, float] | None = None) -> Self:
        """The objective of the outputs that have `weights`, or else for all."""
        own = network.objectives
        outputs = list(weights or own)
        chosen = choice if isinstance(choice, Mapping) else dict.fromkeys(outputs, choice)
        for name in (*outputs, *chosen):
            if name not in own:
                raise ConfigError(f"the network has no output '{name}'{suggest(name, own) or f'; it has {list(own)}'}")
            if name not in outputs:
                raise ConfigError(f"'{name}' is given an objective, but is not among the outputs to train: {outputs}")
        objective = cls({name: _criterion(chosen.get(name) or own[name]) for name in outputs}, weights)
        objective._by_default = {name for name in outputs if not chosen.get(name)}
        return objective

    def frames(self, supervision: Mapping[str, Supervision[TargetRows]]) -> dict[str, Keys]:
        wanted = {name: each.keys for name, each in supervision.items() if name in self.criteria}
        if not wanted:
            raise ConfigError(f"the data has targets for {list(supervision)}, and none for {list(self.criteria)}")
        return wanted

    def __call__(
        self,
        outputs: Mapping[str, Matrix],
        supervision: Mapping[str, Supervision[TargetRows]],
        differentiate: bool = True,
    ) -> ObjectiveResult:
        terms, derivatives = {}, {}
        for name in self.frames(supervision):
            y, criterion = outputs[name], self.criteria[name]
            if differentiate:
                derivatives[name] = y.device.empty(*y.shape) if _built_in(criterion) else y.device.zeros(*y.shape)
            terms[name] = criterion(name, y, supervision[name], derivatives.get(name))
        return self._weighted(terms, derivatives)

    def stage(
        self, supervision: Mapping[str, Supervision[TargetRows]], dims: Mapping[str, int], device: Device
    ) -> Staged | None:
        """See `staged`. A user's criterion is not replayed."""
        criteria, arrays, weights = {}, {}, {}
        keys: list[Hashable] = [*self.weights.items()]
        for name in self.frames(supervision):
            if not (criterion := _built_in(self.criteria[name])):
                return None
            targets = fitted(name, supervision[name], dims[name])
            arrays[array_name(name, "targets")], parts = _for_device(targets)
            criteria[name], weights[name] = (criterion, parts), criterion.weight(targets)
            keys += name, criterion.name, parts
        if len(self.weights) > 1:
            weights = {WEIGHTED_SUM: next(iter(weights.values())), **weights}
        return Staged(tuple(keys), arrays, weights, partial(self._run_staged, criteria, weights))

    def _run_staged(
        self,
        criteria: Mapping[str, tuple[_BuiltIn, int]],
        weights: Mapping[str, float],
        outputs: Mapping[str, Matrix],
        matrices: Mapping[str, Matrix],
    ) -> ObjectiveResult:
        terms, derivatives = {}, {}
        for name, (criterion, parts) in criteria.items():
            y = outputs[name]
            terms[name], derivatives[name] = Term(y.device.empty(1, 1), weights[name]), y.device.empty(*y.shape)
            criterion.run(y, matrices[array_name(name, "targets")].split(parts), terms[name].value, derivatives[name])
        return self._weighted(terms, derivatives)

    def _weighted(self, terms: dict[str, Term], derivatives: dict[str, Matrix]) -> ObjectiveResult:
        for name, dy in derivatives.items():
            if self.weights.get(name, 1.0) != 1:
                assign(dy, dy, self.weights[name])
        if len(self.weights) > 1:
            terms = {WEIGHTED_SUM: self._weighted_sum(terms), **terms}
        return ObjectiveResult(terms, derivatives)

    def _weighted_sum(self, terms: Mapping[str, Term]) -> Term:
        """The outputs' terms times their weights. A log divides it by the first output's weight."""
        first = next(iter(terms.values()))
        value = first.value.device.zeros(1, 1)
        for name, term in terms.items():
            assign(value, term.value, self.weights[name], add=True)
        return Term(value, first.weight)

    def refuse_unbounded(self, network: Graph, outputs: Iterable[str]) -> None:
        """A linear objective on raw scores has no maximum, so it is trained only where the caller chose it by name."""
        for name in outputs:
            is_linear = name in self._by_default and isinstance(self.criteria[name], Linear)
            if is_linear and not _ends_in(network, name, (LogSoftmaxComponent, SoftmaxComponent)):
                raise ConfigError(
                    f"'{name}' does not end in a log-softmax, so its objective is no log-likelihood, and may grow for "
                    "ever. Add a LogSoftmaxComponent (an output-layer has one), or choose --objective=quadratic, or "
                    "--objective=linear if that is meant. A chain model trains with --den-fst, or by nnet-finetune"
                )


def _criterion(choice: CriterionChoice) -> Criterion:
    if isinstance(choice, Criterion):
        return choice
    if callable(choice):
        return FunctionCriterion(choice)
    with located("objective"):
        if not isinstance(choice, str) or choice not in BUILT_IN:
            raise ConfigError(f"expected {', '.join(map(repr, BUILT_IN))} or a function f(y, target), not {choice!r}")
    return BUILT_IN[choice]


def ends_in_log_softmax(network: Graph, name: str) -> bool:
    """Whether all that this node passes on comes straight from log-softmax components."""
    return _ends_in(network, name, (LogSoftmaxComponent,))


def _ends_in(network: Graph, name: str, kinds: tuple[type, ...]) -> bool:
    node = network.nodes[name]
    if isinstance(node, ComponentNode):
        return isinstance(leaves(network.components[node.component])[-1], kinds)
    return bool(node.sources) and all(_ends_in(network, source, kinds) for source in node.sources)
