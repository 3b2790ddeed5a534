"""What a plan says of one node: the calls of its component, and which rows each call takes and gives."""

from __future__ import annotations

from collections.abc import Mapping
from functools import cached_property

import numpy as np

from nnet.graph.computable import Computable
from nnet.graph.descriptor import SumTerm
from nnet.graph.nodes import ComponentNode
from nnet.indexes import BLANK, Keys, Mask, Positions, distinct, find, locate
from nnet.runtime.links import ColumnBlock


class PlanStep:
    """One call of a node's component. A node has several only inside a recurrence.

    `inputs` and `outputs` are the keys of x and y. `blocks` say where x comes from, and y is the node's matrix from
    position `start` on. The steps of a recurrence run in order of `depth`.
    """

    __slots__ = ("blocks", "depth", "inputs", "layouts", "name", "outputs", "start", "with_derivative")

    def __init__(self, name: str, inputs: Keys, outputs: Keys, start: int = 0, depth: int = 0) -> None:
        self.name = name
        self.inputs = inputs
        self.outputs = outputs
        self.start = start
        self.depth = depth
        self.blocks: list[ColumnBlock] = []
        self.with_derivative = range(len(outputs))  # the positions of y that are within the deriv-times
        self.layouts: dict[int, object] = {}  # what `Component.layout` gave, by the number of sequences


class NodePlan:
    """The steps of a node, whose outputs make up one matrix.

    `keys` labels that matrix, with BLANK for rows of padding. `whole` is all the steps as if they were one.
    `component` is the component's name, and is empty for an output node.
    """

    def __init__(self, name: str, component: str, steps: list[PlanStep], keys: Keys) -> None:
        self.name = name
        self.component = component
        self.steps = steps
        self.keys = keys
        if len(steps) == 1:
            self.whole = steps[0]
        else:
            self.whole = PlanStep(name, np.concatenate([step.inputs for step in steps]), keys)

    @cached_property
    def _is_sorted(self) -> bool:
        return bool((self.keys[1:] > self.keys[:-1]).all())

    def positions(self, keys: Keys) -> Positions:
        """Where these keys are in the node's matrix."""
        if keys is self.keys:
            return np.arange(len(keys))
        return find(self.keys, keys) if self._is_sorted else locate(self.keys, keys)


def plan_node(
    computable: Computable, name: str, keys_by_depth: Mapping[int, Keys]
) -> tuple[NodePlan, list[list[SumTerm]]]:
    """A step for each depth. Also, for each part of the node's descriptor, the terms that give `whole.inputs`."""
    topology = computable.topology
    component = topology.across_frames.get(name)
    steps, labels, are_real, start = [], [], [], 0
    for depth, wanted in sorted(keys_by_depth.items(), key=lambda item: item[1][0]):  # the matrix is in order of time
        inputs = outputs = wanted
        if component:
            # It chooses the order of its rows, and may pad them: wanted at t = 0, 1, 3, a TDNN also gives t = 2.
            table, present = computable.needs(name, wanted)
            needed = distinct(table if present.all() else table[present])
            inputs, outputs = component.arrange(needed, wanted)
            are_real.append(_are_among(needed, inputs))
            labels.append(
                outputs if len(outputs) == len(wanted) else np.where(find(wanted, outputs) < 0, BLANK, outputs)
            )
        else:
            labels.append(wanted)
        steps.append(PlanStep(name, inputs, outputs, start, depth))
        start += len(outputs)

    node = topology.nodes[name]
    keys = labels[0] if len(labels) == 1 else np.concatenate(labels)
    plan = NodePlan(name, node.component if isinstance(node, ComponentNode) else "", steps, keys)
    inputs = plan.whole.inputs
    terms_by_part = [part.resolve(inputs, computable.has)[1] if len(inputs) else [] for part in topology.parts(name)]
    if are_real and not (is_real := np.concatenate(are_real)).all():
        terms_by_part = [[_without_padding(term, is_real) for term in terms] for terms in terms_by_part]
    return plan, terms_by_part


def _are_among(needed: Keys, arranged: Keys) -> Mask:
    return np.ones(len(needed), bool) if len(needed) == len(arranged) else find(needed, arranged) >= 0


def _without_padding(term: SumTerm, is_real: Mask) -> SumTerm:
    """As in Kaldi, a row of padding reads no node, but does get any constant."""
    return term._replace(used=term.used & is_real if term.node else term.used | ~is_real)
