"""The plan of a computation: exactly the rows that Kaldi would compute, as steps on one matrix per node.

A plan is made for one sequence, and serves a batch of any size.
"""

from __future__ import annotations

from collections.abc import Mapping
from functools import cached_property
from typing import Any

import numpy as np

from nnet.errors import ConfigError, suggest
from nnet.graph.computable import NONE, Computable, merged
from nnet.graph.descriptor import Term
from nnet.graph.nodes import ComponentNode, InputNode, OutputNode
from nnet.graph.topology import Stage, Topology
from nnet.indexes import BLANK, Indexes, Keys, Mask, Positions, distinct, find, frames, locate, time_of
from nnet.runtime.links import Block, Link
from nnet.runtime.recurrence import steps_by_depth

DerivTimes = tuple[int, int] | None


class Step:
    """One call of a component. Its output is at positions `start` onwards of its node's matrix."""

    __slots__ = ("blocks", "depth", "inputs", "kept", "layouts", "name", "outputs", "start")

    def __init__(self, name: str, inputs: Keys, outputs: Keys, start: int = 0, depth: int = 0) -> None:
        self.name, self.inputs, self.outputs, self.start, self.depth = name, inputs, outputs, start, depth
        self.blocks: list[Block] = []
        self.kept = range(len(outputs))  # the positions that are within deriv-times
        self.layouts: dict[int, Any] = {}  # by the number of sequences

    def indexes(self, sequences: int) -> tuple[Indexes, Indexes]:
        return Indexes(self.inputs, sequences), Indexes(self.outputs, sequences)


class NodePlan:
    """The steps of a node. `keys` labels its matrix, and `whole` is all its steps as one."""

    def __init__(self, known: Computable, name: str, groups: Mapping[int, Keys]) -> None:
        self.name, self.steps = name, []
        node = known.topology.nodes[name]
        self.component = node.component if isinstance(node, ComponentNode) else ""
        real_inputs, labels, start = [], [], 0
        for depth, keys in sorted(groups.items(), key=lambda group: group[1][0]):
            inputs = outputs = keys
            if component := known.topology.across_frames.get(name):
                table, present = known.needs(name, keys)
                used = distinct(table if present.all() else table[present])
                inputs, outputs = component.arrange(used, keys)
                real_inputs.append(np.ones(len(used), bool) if len(used) == len(inputs) else find(used, inputs) >= 0)
                keys = outputs if len(outputs) == len(keys) else np.where(find(keys, outputs) >= 0, outputs, BLANK)
            self.steps.append(Step(name, inputs, outputs, start, depth))
            labels.append(keys)
            start += len(outputs)
        self.keys, self.whole = labels[0], self.steps[0]
        if len(self.steps) > 1:
            self.keys = np.concatenate(labels)
            self.whole = Step(name, np.concatenate([step.inputs for step in self.steps]), self.keys)
        inputs = self.whole.inputs
        self.terms = [part.resolve(inputs, known)[1] if len(inputs) else [] for part in known.topology.parts(name)]
        if real_inputs and not (real := np.concatenate(real_inputs)).all():
            self.terms = [[_padded(term, real) for term in terms] for terms in self.terms]

    @cached_property
    def _is_sorted(self) -> bool:
        return bool((self.keys[1:] > self.keys[:-1]).all())

    def positions(self, keys: Keys) -> Positions:
        if keys is self.keys:
            return np.arange(len(keys))
        return find(self.keys, keys) if self._is_sorted else locate(self.keys, keys)


def _padded(term: Term, real: Mask) -> Term:
    """A row of padding is zero, plus any constant."""
    return term._replace(used=term.used & real if term.node else term.used | ~real)


class Plan:
    """`stages` are in order, and `last_read[node]` is the number of the last one that reads the node."""

    def __init__(
        self,
        topology: Topology,
        inputs: Mapping[str, Keys],
        outputs: Mapping[str, Keys],
        deriv_times: DerivTimes = None,
    ) -> None:
        self.topology, self.inputs, self.outputs, self._deriv_times = topology, inputs, outputs, deriv_times
        _check_names(topology, inputs, InputNode, "input")
        _check_names(topology, outputs, OutputNode, "output")
        known = Computable(topology, inputs, outputs)
        for name, keys in outputs.items():
            if len(known.keys[name]) < len(keys):
                raise self._not_computable(known, name)
        self.nodes: dict[str, NodePlan] = {}
        self._asked: dict[str, list[Keys]] = {name: [] for stage in known.stages for name in stage.names}
        self._asked |= {name: [keys] for name, keys in outputs.items()}
        for stage in reversed(known.stages):
            if topology.parts(stage.names[0]):
                self._plan_stage(known, stage)
        stages = (stage._replace(names=[name for name in stage.names if name in self.nodes]) for stage in known.stages)
        self.stages = [stage for stage in stages if stage.names]
        self.sources: dict[str, set[str]] = {name: set() for name in self.nodes}
        for node in self.nodes.values():
            self._link(node)
        self.last_read = {
            source: number
            for number, stage in enumerate(self.stages)
            for name in stage.names
            for source in self.sources[name]
        }

    def used_keys(self, name: str) -> Keys:
        """Those of a node that the outputs depend on."""
        return merged(self._asked.get(name, []))

    def length(self, name: str) -> int:
        """The number of positions in a node's matrix."""
        return len(self.inputs[name] if name in self.inputs else self.nodes[name].keys)

    def schedule(self, stage: Stage) -> list[Step]:
        return sorted((step for name in stage.names for step in self.nodes[name].steps), key=lambda step: step.depth)

    def _not_computable(self, known: Computable, name: str) -> ConfigError:
        keys = self.outputs[name]
        first = time_of(keys[find(known.keys[name], keys) < 0][0])
        given = [
            f"'{node}' has frames {time_of(self.inputs[node][0])} to {time_of(self.inputs[node][-1])}"
            if len(self.inputs.get(node, NONE))
            else f"'{node}' is not supplied"
            for node in known.keys
            if not self.topology.parts(node)
        ]
        return ConfigError(f"'{name}' cannot be computed at frame {first}: {', and '.join(given) or 'it has no input'}")

    def _plan_stage(self, known: Computable, stage: Stage) -> None:
        wanted = {name: merged(self._asked[name]) for name in stage.names}
        if not any(map(len, wanted.values())):
            return
        steps = steps_by_depth(known, stage, wanted) if stage.recurrent else {n: {0: k} for n, k in wanted.items()}
        for name, groups in steps.items():
            if groups:
                node = self.nodes[name] = NodePlan(known, name, groups)
                for term in (term for terms in node.terms for term in terms if term.node and len(term.keys)):
                    keys = term.keys if term.used.all() else term.keys[term.used]
                    self._asked[self.topology.origin[str(term.node)][0]].append(keys)

    def _link(self, node: NodePlan) -> None:
        start = 0
        for part, terms in zip(self.topology.parts(node.name), node.terms):
            width = part.dim(self.topology.dim)
            links = [self._whole_link(term) for term in terms if term.used.any()]
            self.sources[node.name].update(link.source for link in links if link.source)
            back = [self._within_times(link, node.whole.inputs) for link in links if link.source]
            same = back == links
            node.whole.blocks.append(Block(start, width, links, [link for link in back if link.count]))
            first = 0
            for step in node.steps if len(node.steps) > 1 else ():
                forward = _cut(links, first, len(step.inputs))
                step.blocks.append(
                    Block(start, width, forward, forward if same else _cut(back, first, len(step.inputs)))
                )
                first += len(step.inputs)
            start += width
        node.terms = []
        for step in {node.whole, *node.steps} if self._deriv_times else ():
            inside = np.flatnonzero(self._is_within_times(step.outputs))
            step.kept = range(inside[0], inside[-1] + 1) if len(inside) else range(0)

    def _whole_link(self, term: Term) -> Link:
        if term.node is None:
            return Link(None, 0, term.scale, np.where(term.used, 0, -1))
        source, column = self.topology.origin[term.node]
        found = (
            find(self.inputs[source], term.keys) if source in self.inputs else self.nodes[source].positions(term.keys)
        )
        return Link(source, column, term.scale, np.where(term.used, found, -1))

    def _is_within_times(self, keys: Keys) -> Mask:
        first, last = self._deriv_times or (0, 0)
        return (first <= time_of(keys)) & (time_of(keys) <= last)

    def _within_times(self, link: Link, keys: Keys) -> Link:
        """A derivative passes only between two rows that are both within the limits."""
        if not self._deriv_times or not link.source:
            return link
        labels = self.inputs[link.source] if link.source in self.inputs else self.nodes[link.source].keys
        inside = self._is_within_times(keys) & self._is_within_times(labels[link.positions])
        return Link(link.source, link.column, link.scale, np.where(inside, link.positions, -1))


def _cut(links: list[Link], first: int, count: int) -> list[Link]:
    pieces = (Link(link.source, link.column, link.scale, link.positions[first : first + count]) for link in links)
    return [link for link in pieces if link.count]


def _check_names(topology: Topology, given: Mapping[str, Keys], kind: type, word: str) -> None:
    names = [name for name, node in topology.nodes.items() if isinstance(node, kind)]
    for name, keys in given.items():
        if name not in names:
            raise ConfigError(f"the network has no {word} node '{name}'{suggest(name, names)}")
        if not len(keys) or (keys[1:] <= keys[:-1]).any():
            raise ConfigError(f"the frames of '{name}' must be one or more, in increasing order")


def check_recurrences(topology: Topology) -> None:
    """Plan a frame of each output, so that a recurrence that cannot run is refused when it is written."""
    outputs = [name for name, node in topology.nodes.items() if isinstance(node, OutputNode)]
    if any(stage.recurrent for stage in topology.stages(outputs)):
        inputs = {name: frames(-40, 41) for name, node in topology.nodes.items() if isinstance(node, InputNode)}
        known = Computable(topology, inputs, dict.fromkeys(outputs, frames(0, 1)))
        Plan(topology, inputs, {name: frames(0, 1) for name in outputs if len(known.keys[name])})
