"""What follows from a network's nodes alone: that they fit together, their dimensions and their order."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from functools import cached_property
from typing import NamedTuple

import numpy as np

from nnet import limits
from nnet.components import Component, Property
from nnet.components.contract.across_time import ReadsOffsets
from nnet.components.contract.base import picks_frames
from nnet.errors import ConfigError, located, suggest
from nnet.graph import descriptor as d
from nnet.graph.nodes import ComponentNode, DimRangeNode, InputNode, Node, OutputNode
from nnet.indexes import frames, time_of


class Stage(NamedTuple):
    """One node, or all the nodes of a recurrence."""

    names: list[str]
    recurrent: bool


class Origin(NamedTuple):
    """Where a node's values are: in the matrix of `node`, from `column` on. Only a dim-range is not its own origin."""

    node: str
    column: int


def stages_of(reads: Mapping[str, Iterable[str]], roots: Iterable[str]) -> list[Stage]:
    """The strongly connected components that `roots` lead to, each after those that it reads.

    This is Tarjan's algorithm, with `path` in place of recursion, as a network may be thousands of nodes deep.
    """
    stages: list[Stage] = []
    visit_number: dict[str, int] = {}
    unassigned: list[str] = []  # visited, but not yet in a stage
    low_link: dict[str, int] = {}  # for each unassigned node, the earliest visit that it leads back to
    path = [("", iter(roots))]  # each node with its unvisited sources; the node "" reads the roots
    while True:
        name, sources = path[-1]
        source = next(sources, None)
        if source is not None:
            if source not in visit_number:
                visit_number[source] = low_link[source] = len(visit_number)
                unassigned.append(source)
                path.append((source, iter(reads[source])))
            elif source in low_link:
                low_link[name] = min(low_link[name], visit_number[source])
            continue

        path.pop()
        if not path:
            return stages
        if low_link[name] < visit_number[name]:  # it is on a cycle with a node that is still on the path
            reader = path[-1][0]
            low_link[reader] = min(low_link[reader], low_link[name])
        else:
            members = [unassigned.pop()]
            while members[-1] != name:
                members.append(unassigned.pop())
            for member in members:
                del low_link[member]
            stages.append(Stage(members, recurrent=len(members) > 1 or name in reads[name]))


def is_rowwise(component: Component) -> bool:
    """Whether each output key needs just the same input key."""
    return not picks_frames(type(component)) or Property.SIMPLE in component.properties


class Topology:
    """The checked nodes of a network.

    `reads[node]` are the nodes whose matrices it reads. A dim-range node has no matrix and is in no stage: it stands
    for columns of its `origin`. `across_frames` has the component of each node that is not `is_rowwise`.
    """

    def __init__(self, nodes: Mapping[str, Node], components: Mapping[str, Component]) -> None:
        self.nodes, self.components = nodes, components
        for kind, word in ((InputNode, "input-node"), (OutputNode, "output-node")):
            if not any(isinstance(node, kind) for node in nodes.values()):
                raise ConfigError(f"the network has no {word}")
        for check in (self._check_names, self._check_dims):
            for node in nodes.values():
                with located(_at(node.place, f"node '{node.name}'")):
                    check(node)
        self.origin = {
            name: Origin(node.source, node.offset) if isinstance(node, DimRangeNode) else Origin(name, 0)
            for name, node in nodes.items()
        }
        self.across_frames = {
            name: components[node.component]
            for name, node in nodes.items()
            if isinstance(node, ComponentNode) and not is_rowwise(components[node.component])
        }
        self.reads = {name: self._reads(node) for name, node in nodes.items() if not isinstance(node, DimRangeNode)}
        self._refuse_instant_cycles()

    def dim(self, name: str) -> int:
        node = self.nodes[name]
        if isinstance(node, ComponentNode):
            return self.components[node.component].output_dim
        return node.input.dim(self.dim) if isinstance(node, OutputNode) else node.dim

    def parts(self, name: str) -> tuple[d.Part, ...]:
        """The parts of the node's descriptor. An input or a dim-range has none."""
        node = self.nodes[name]
        return node.input.parts if isinstance(node, ComponentNode | OutputNode) else ()

    def stages(self, outputs: Iterable[str]) -> list[Stage]:
        """The stages that these nodes need, in an order in which they can be computed."""
        return stages_of(self.reads, outputs)

    def _check_names(self, node: Node) -> None:
        if isinstance(node, ComponentNode) and node.component not in self.components:
            raise ConfigError(f"unknown component '{node.component[:80]}'{suggest(node.component, self.components)}")
        for name in node.sources:
            if name not in self.nodes:
                raise ConfigError(f"unknown node '{name[:80]}'{suggest(name, self.nodes)}")
            if isinstance(self.nodes[name], OutputNode):
                raise ConfigError(f"it cannot read the output node '{name}'")
            if isinstance(node, DimRangeNode) and isinstance(self.nodes[name], DimRangeNode):
                raise ConfigError(f"it cannot take a range of '{name}', which is a range itself")

    def _check_dims(self, node: Node) -> None:
        if isinstance(node, DimRangeNode) and node.offset + node.dim > self.dim(node.source):
            end = node.offset + node.dim
            raise ConfigError(f"its columns end at {end}, but '{node.source}' has dimension {self.dim(node.source)}")
        if isinstance(node, ComponentNode):
            given, wanted = node.input.dim(self.dim), self.components[node.component].input_dim
            if given != wanted:
                raise ConfigError(f"its input has dimension {given}, but component '{node.component}' takes {wanted}")
        if self.dim(node.name) > limits.MAX_DIM:
            raise ConfigError(f"its dimension is past the limit of {limits.MAX_DIM}")

    def _reads(self, node: Node) -> list[str]:
        if node.name in self.across_frames and not self.across_frames[node.name].needs(frames(0, 1)).size:
            return []  # a constant or a random mask, which never reads its descriptor
        return list(dict.fromkeys(self.origin[name].node for name in node.sources))

    def _refuse_instant_cycles(self) -> None:
        """Refuse a cycle in which each node reads the next at the same frame. The planner finds delays that cancel."""
        on_cycles = [name for stage in self.stages(self.reads) if stage.recurrent for name in stage.names]
        instant_reads: dict[str, list[str]] = {name: [] for name in self.reads}
        instant_reads |= {name: self._read_without_delay(name) for name in on_cycles}
        for stage in stages_of(instant_reads, instant_reads if on_cycles else ()):
            if stage.recurrent:
                raise self.cycle_error(stage.names, "a cycle with no delay")

    def _read_without_delay(self, name: str) -> list[str]:
        now = frames(0, 1)
        inputs = self.across_frames[name].needs(now).ravel() if name in self.across_frames else now
        reads = (read for part in self.parts(name) for read in part.reads(inputs))
        return [self.origin[source].node for source, keys in reads if (keys == now).any()]

    def cycle_error(self, names: list[str], what: str) -> ConfigError:
        listed = ", ".join(f"'{name}'" for name in names[:10])
        if len(names) > 10:
            listed += ", ..."
        return ConfigError(_at(self.nodes[names[0]].place, f"{what} runs through {listed}"))

    def reach(self, name: str) -> int:
        """A bound on how far from its own frame a node reads, through its component and its descriptor."""
        reach = max((part.reach() for part in self.parts(name)), default=0)
        if name in self.across_frames:
            reach += int(np.abs(time_of(self.across_frames[name].needs(frames(0, 1)))).max(initial=0))
        return reach

    @cached_property
    def overhang(self) -> dict[str, float]:
        """For each node, a bound on how many frames past the ends of the inputs it can be computed.

        It is 2 for `Offset(input, -2)`, and infinite for `IfDefined(input)`, which is zero at all other frames.
        """
        overhang = dict.fromkeys(self.reads, math.inf)
        for stage in self.stages(self.reads):
            for _ in stage.names:  # in a recurrence, each sweep settles at least one more node
                before = [overhang[name] for name in stage.names]
                for name in stage.names:
                    of_descriptor = min((self._part_overhang(part, overhang) for part in self.parts(name)), default=0)
                    overhang[name] = of_descriptor + self._component_overhang(name)
                if before == [overhang[name] for name in stage.names]:
                    break
        return overhang

    def _part_overhang(self, part: d.Part, of_nodes: Mapping[str, float]) -> float:
        if isinstance(part, d.Source):
            return of_nodes[self.origin[part.node].node]
        if isinstance(part, d.IfDefined | d.Const | d.ReplaceIndex):
            return math.inf
        children = [self._part_overhang(child, of_nodes) for child in part.children]
        if isinstance(part, d.IndexMap):
            own_reach = part.reach() - part.child.reach()
            return children[0] + own_reach
        return min(children) if isinstance(part, d.Sum) else max(children)  # a Sum needs both; the others, either

    def _component_overhang(self, name: str) -> float:
        if name not in self.across_frames:
            return 0
        component = self.across_frames[name]
        return max(map(abs, component.time_offsets)) if isinstance(component, ReadsOffsets) else math.inf


def _at(place: str, text: str) -> str:
    """The text after its place. A node that was not read from a file has no place."""
    return f"{place}: {text}" if place else text
