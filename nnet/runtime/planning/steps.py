"""What a plan says of one node: the calls of its component, and which rows each call takes and gives."""

from __future__ import annotations

from functools import cached_property
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np

from nnet.graph.computable import Computable
from nnet.graph.descriptor import SumTerm
from nnet.graph.nodes import ComponentNode
from nnet.indexes import BLANK, Keys, Mask, Positions, all_true, find, is_increasing, locate
from nnet.runtime.planning.depths import Integers
from nnet.runtime.planning.links import ColumnBlock, Link

_MAX_KEPT_STEPS = 2048  # for each node; any more are made anew for each run


class KeysByStep(NamedTuple):
    """Step number i of a node is for `keys[bounds[i]:bounds[i + 1]]`, and is at `depths[i]` in its recurrence."""

    keys: Keys
    bounds: Positions
    depths: Integers

    @staticmethod
    def all_at_once(keys: Keys) -> KeysByStep:
        return KeysByStep(keys, np.array([0, len(keys)]), np.zeros(1, np.int64))


class PlanStep:
    """One call of a node's component. A node has several only inside a recurrence.

    `inputs` and `outputs` are the keys of x and y. `blocks` say where x comes from, and y is the node's matrix from
    position `start` on.
    """

    __slots__ = ("blocks", "inputs", "layouts", "name", "outputs", "start", "with_derivative")

    def __init__(self, name: str, inputs: Keys, outputs: Keys, start: int = 0) -> None:
        self.name = name
        self.inputs = inputs
        self.outputs = outputs
        self.start = start
        self.blocks: list[ColumnBlock] = []
        self.with_derivative = range(len(outputs))  # the positions of y that are within the deriv-times
        self.layouts: dict[int, object] = {}  # what `Component.layout` gave, by the number of sequences


class NodePlan:
    """The steps of a node, whose outputs make up one matrix.

    `whole` is all the steps as if they were one, and a single step is cut from it only when it is asked for: step i
    has the inputs from `input_bounds[i]` to `input_bounds[i + 1]`, and likewise the outputs. `keys` labels the matrix,
    with BLANK for rows of padding. `component` is the component's name, and is empty for an output node.
    """

    def __init__(self, name: str, component: str, wanted: KeysByStep) -> None:
        self.name = name
        self.component = component
        self.keys = wanted.keys
        self.whole = PlanStep(name, wanted.keys, wanted.keys)
        self.input_bounds = self.output_bounds = wanted.bounds
        self.depths = wanted.depths
        self.step_count = len(wanted.depths)
        self.is_across_frames = False
        self._has_derivative: Mask | None = None  # for each output, if there are deriv-times
        self._steps: dict[int, PlanStep] = {}

    @property
    def links(self) -> list[Link]:
        """The links of all the node's blocks, for all its steps."""
        return [link for block in self.whole.blocks for link in block.links]

    def limit_derivatives(self, has_derivative: Mask) -> None:
        self._has_derivative = has_derivative
        self.whole.with_derivative = _span(has_derivative)

    def step(self, number: int) -> PlanStep:
        if self.step_count == 1:
            return self.whole
        if number in self._steps:
            return self._steps[number]
        inputs = slice(*self.input_bounds[number : number + 2].tolist())
        outputs = slice(*self.output_bounds[number : number + 2].tolist())
        step = PlanStep(self.name, self.whole.inputs[inputs], self.whole.outputs[outputs], outputs.start)
        step.blocks = [block.cut(inputs) for block in self.whole.blocks]
        if self._has_derivative is not None:
            step.with_derivative = _span(self._has_derivative[outputs])
        if len(self._steps) < _MAX_KEPT_STEPS:
            self._steps[number] = step
        return step

    @cached_property
    def _is_sorted(self) -> bool:
        return is_increasing(self.keys)

    def positions(self, keys: Keys) -> Positions:
        """Where these keys are in the node's matrix."""
        return find(self.keys, keys) if self._is_sorted else locate(self.keys, keys)


def _span(mask: Mask) -> range:
    """The positions from the mask's first true entry to its last."""
    places = np.flatnonzero(mask)
    return range(places[0], places[-1] + 1) if len(places) else range(0)


def plan_node(computable: Computable, name: str, wanted: KeysByStep) -> tuple[NodePlan, list[list[SumTerm]]]:
    """The node's steps. Also, for each part of its descriptor, the terms that give `whole.inputs`."""
    topology = computable.topology
    node = topology.nodes[name]
    plan = NodePlan(name, node.component if isinstance(node, ComponentNode) else "", wanted)
    is_real = _arrange(computable, plan) if name in topology.across_frames else None
    inputs = plan.whole.inputs
    terms_by_part = [part.resolve(inputs, computable.has)[1] if len(inputs) else [] for part in topology.parts(name)]
    if is_real is not None and not all_true(is_real):
        terms_by_part = [[_without_padding(term, is_real) for term in terms] for terms in terms_by_part]
    return plan, terms_by_part


def _arrange(computable: Computable, plan: NodePlan) -> Mask:
    """Let a component that works across frames choose each step's rows. Returns which inputs are not padding.

    The component chooses their order, and may pad them: wanted at t = 0, 1, 3, a TDNN also gives t = 2.
    """
    component = computable.topology.across_frames[plan.name]
    all_inputs, all_outputs, labels, are_real = [], [], [], []
    for start, stop in pairwise(plan.output_bounds.tolist()):
        wanted = plan.keys[start:stop]
        needed = computable.existing_needs(plan.name, wanted)
        inputs, outputs = component.arrange(needed, wanted)
        all_inputs.append(inputs)
        all_outputs.append(outputs)
        labels.append(outputs if len(outputs) == len(wanted) else np.where(find(wanted, outputs) < 0, BLANK, outputs))
        are_real.append(_are_among(needed, inputs))

    plan.is_across_frames = True
    plan.keys = _joined(labels)
    plan.input_bounds = np.array([0, *accumulate(map(len, all_inputs))])
    plan.output_bounds = np.array([0, *accumulate(map(len, all_outputs))])
    plan.whole = PlanStep(plan.name, _joined(all_inputs), _joined(all_outputs))
    return np.concatenate(are_real)


def _joined(pieces: list[Keys]) -> Keys:
    """A single piece comes back as the same array, which lets the planner skip its searches."""
    return pieces[0] if len(pieces) == 1 else np.concatenate(pieces)


def _are_among(needed: Keys, arranged: Keys) -> Mask:
    return np.ones(len(needed), bool) if len(needed) == len(arranged) else find(needed, arranged) >= 0


def _without_padding(term: SumTerm, is_real: Mask) -> SumTerm:
    """As in Kaldi, a row of padding reads no node, but does get any constant."""
    return term._replace(used=term.used & is_real if term.node else term.used | ~is_real)
