"""What the executor decides about each component node before a pass, so that its steps have little left to decide."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Mapping
from functools import cache
from typing import NamedTuple

import numpy as np

from nnet.components import Component, Property, UpdatableComponent
from nnet.components.contract.across_time import ReadsOffsets
from nnet.components.contract.protocols import LinearMap, RecomputesOutput, is_replayable
from nnet.devices.kernels.storage import BF16, FLOAT32
from nnet.graph.topology import Stage
from nnet.runtime.planning.links import ColumnBlock
from nnet.runtime.planning.plan import Plan
from nnet.runtime.planning.steps import NodePlan, PlanStep
from nnet.runtime.precision.precisions import Precisions

_MIN_SPLICE_WIDTH = 64  # narrower parts of an Append are copied together, as their products would be too shallow


class Promises(NamedTuple):
    """A component's `Property` flags as attributes, which are far quicker to test."""

    simple: bool
    updatable: bool
    propagate_in_place: bool
    propagate_adds: bool
    backprop_adds: bool
    backprop_needs_input: bool
    backprop_needs_output: bool
    backprop_in_place: bool
    stores_stats: bool
    input_contiguous: bool
    output_contiguous: bool
    uses_memo: bool


@cache
def _promises(flags: Property) -> Promises:
    return Promises(*(Property[name.upper()] in flags for name in Promises._fields))


class ActiveNode:
    """A component node during one forward pass and its backward pass. Five shortcuts may apply to it.

    - `is_spliced`: a linear map of `Append(a, b)` is a W_a^T + b W_b^T, so a and b are not copied side by side.
    - `hoisted_blocks`: in an LSTM's W [x(t), h(t - 1)], the product with x does not depend on the recurrence. It is
      hoisted out of the loop and done for all frames at once. Each step adds only the product with h.
    - `housed_blocks`: the LSTM's nonlinearity alone reads that product, in `Append(product, c(t - 1))`. So its matrix
      is some columns of the nonlinearity's x, and no step has to copy it there. The same goes for their derivatives.
    - `has_repeated_block`: the i-vector at the end of a linear map's Append is the same for many frames. So it is
      multiplied first, and the product is repeated.
    - `defers_update`: a component that has several steps, or several nodes, gets its gradient from one call on all
      their rows, after the last of them. That is quicker, and it is how Kaldi groups rows for the natural gradient.
    """

    def __init__(self, plan: NodePlan, component: Component, stage: Stage) -> None:
        self.plan = plan
        self.component = component
        self.promises = _promises(component.properties)
        self.hoisted_blocks: list[ColumnBlock] = []
        self._looped: list[int] = []  # the numbers of the other blocks, if any is hoisted
        self.housed_blocks: dict[str, ColumnBlock] = {}  # by the node that each holds
        self.is_spliced = self.has_repeated_block = False
        if self.promises.simple and isinstance(component, LinearMap) and component.is_plain:
            self._choose_products(stage)

        self.input_type = FLOAT32  # of any copy of its x, and of its dx
        self.output_type = FLOAT32  # of its matrix, and of its derivative
        self.wants_derivative = False
        self.to_update: Component | None = None
        self.defers_update = False

    def _choose_products(self, stage: Stage) -> None:
        blocks = self.plan.whole.blocks
        if stage.recurrent:
            for number, block in enumerate(blocks):
                if any(link.source in stage.names for link in block.links):
                    self._looped.append(number)
                else:
                    self.hoisted_blocks.append(block)
        is_wide_append = len(blocks) > 1 and min(block.width for block in blocks) >= _MIN_SPLICE_WIDTH
        self.is_spliced = bool(self.hoisted_blocks) or is_wide_append
        self.has_repeated_block = len(blocks) > 1 and not stage.recurrent and blocks[-1].repeats_rows()

    def choose_bf16(self, may_round_output: bool) -> None:
        """Take bf16 for its input and output, as far as its kind of component allows. See `choose_bf16_storage`."""
        component, promises = self.component, self.promises
        if not is_replayable(component):  # it might hand its matrices to another library
            return
        multiplies = isinstance(component, LinearMap) or (isinstance(component, ReadsOffsets) and promises.updatable)
        if may_round_output and (multiplies or promises.simple or promises.propagate_in_place):
            self.input_type = self.output_type = BF16
        elif multiplies:
            self.input_type = BF16

    @property
    def may_overwrite_x(self) -> bool:
        needs_x_later = self.wants_derivative and self.promises.backprop_needs_input
        return self.promises.propagate_in_place and not needs_x_later

    @property
    def can_recompute_y(self) -> bool:
        is_able = isinstance(self.component, RecomputesOutput) and self.component.can_recompute
        return is_able and self.promises.backprop_needs_output

    @property
    def may_read_x_into_y(self) -> bool:
        """Whether, in a recurrence, a step's rows of y can hold its x first."""
        has_one_shape = not self.plan.is_across_frames and self.component.input_dim == self.component.output_dim
        return self.may_overwrite_x and has_one_shape and not (self.is_spliced or self.promises.propagate_adds)

    def looped_blocks(self, step: PlanStep) -> list[ColumnBlock]:
        """The blocks that this step has to read itself."""
        return [step.blocks[number] for number in self._looped] if self.hoisted_blocks else step.blocks


def activate(plan: Plan) -> dict[str, ActiveNode]:
    """The component nodes of a plan, by name."""
    components = plan.topology.components
    nodes = {
        name: ActiveNode(node, components[node.component], stage)
        for stage in plan.stages
        for name in stage.names
        if (node := plan.nodes[name]).component
    }
    for stage in plan.stages:
        if stage.recurrent:
            _house_products(plan, {name: nodes[name] for name in stage.names})
    return nodes


def _house_products(plan: Plan, recurrence: Mapping[str, ActiveNode]) -> None:
    link_counts = Counter(link.source for node in plan.nodes.values() for link in node.links)
    products = {name for name, node in recurrence.items() if node.hoisted_blocks and link_counts[name] == 1}
    for node in recurrence.values():
        blocks, promises = node.plan.whole.blocks, node.promises
        if len(blocks) < 2 or node.is_spliced or promises.uses_memo or not promises.simple:
            continue
        for block in blocks:
            if len(block.links) == 1 and block.links[0].source in products and _is_whole_source(plan, node, block):
                node.housed_blocks[block.links[0].source] = block


def _is_whole_source(plan: Plan, node: ActiveNode, block: ColumnBlock) -> bool:
    """Whether the block is its one source's matrix as that stands, frame for frame."""
    link = block.links[0]
    is_unchanged = link.is_full and link.spacing == 1 and link.scale == 1 and block.width == plan.dim(link.source)
    return is_unchanged and np.array_equal(plan.keys(link.source), node.plan.keys)


def choose_bf16_storage(plan: Plan, nodes: Mapping[str, ActiveNode], precisions: Precisions) -> None:
    """Store a node as bf16 if every way from it to an output goes through a product that would round it anyway.

    On the way there may be only components that work on each row by itself, or in place. So the scores at the end,
    pooled statistics, the raw features and a recurrence's state all stay float32.
    """
    read_as_float32: set[str] = set()
    for stage in reversed(plan.stages):
        for name in stage.names:
            node = nodes.get(name)
            if node and not stage.recurrent and precisions.name_for(node.plan.component) == "bf16":
                node.choose_bf16(may_round_output=name not in read_as_float32)
            if node is None or node.input_type is FLOAT32:
                read_as_float32.update(plan.sources[name])


def prepare_backward(
    plan: Plan, nodes: Mapping[str, ActiveNode], to_update: Mapping[str, Component], inputs: Collection[str]
) -> set[str]:
    """Tell the nodes what the backward pass will do, and return the names of all whose derivatives it needs.

    Those are downstream of a component that learns, or of one of the `inputs`. Backprop skips the rest.
    """
    wanted = set(inputs)
    for name, node in nodes.items():
        node.to_update = to_update.get(node.plan.component)
        if node.promises.updatable and isinstance(node.to_update, UpdatableComponent) and node.to_update.learning_rate:
            wanted.add(name)
    for stage in plan.stages:
        if any(name in wanted or plan.sources[name] & wanted for name in stage.names):
            wanted.update(stage.names)

    in_backprop = [node for name, node in nodes.items() if name in wanted]
    nodes_per_component = Counter(node.plan.component for node in in_backprop)
    for node in in_backprop:
        node.wants_derivative = True
        has_several_calls = nodes_per_component[node.plan.component] > 1 or node.plan.step_count > 1
        takes_any_rows = node.promises.simple and not node.promises.uses_memo
        learns = node.promises.updatable and node.to_update is not None
        node.defers_update = has_several_calls and takes_any_rows and learns
    return wanted
