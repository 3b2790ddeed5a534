"""What follows from a network's nodes alone: that they fit together, their dimensions and their order."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from functools import cached_property
from typing import NamedTuple

from nnet import limits
from nnet.components import Component, Property
from nnet.components.across_time import ReadsOffsets
from nnet.errors import ConfigError, located, suggest
from nnet.graph import descriptor as d
from nnet.graph.nodes import ComponentNode, DimRangeNode, InputNode, Node, OutputNode
from nnet.indexes import frames


class Stage(NamedTuple):
    """One node, or all the nodes of a recurrence."""

    names: list[str]
    recurrent: bool


def stages_of(reads: Mapping[str, Iterable[str]], roots: Iterable[str]) -> list[Stage]:
    """The strongly connected components that `roots` lead to, each after those that it reads (Tarjan)."""
    stages: list[Stage] = []
    number: dict[str, int] = {}
    lowest: dict[str, int] = {}  # only for the nodes on `open_nodes`
    open_nodes: list[str] = []
    path = [("", iter(roots))]
    while path:
        name, following = path[-1]
        if (source := next(following, None)) is None:
            path.pop()
            if path and lowest[name] == number[name]:
                names = [open_nodes.pop()]
                while names[-1] != name:
                    names.append(open_nodes.pop())
                stages.append(Stage(names, len(names) > 1 or name in reads[name]))
                for member in names:
                    del lowest[member]
            elif path:
                lowest[path[-1][0]] = min(lowest[path[-1][0]], lowest[name])
        elif source not in number:
            number[source] = lowest[source] = len(number)
            open_nodes.append(source)
            path.append((source, iter(reads[source])))
        elif source in lowest:
            lowest[name] = min(lowest[name], number[source])
    return stages


def is_rowwise(component: Component) -> bool:
    """Whether each output key needs just the same input key."""
    return not component.picks_frames or Property.SIMPLE in component.properties


class Topology:
    """A dim-range node is no stage: it stands for columns of its `origin`."""

    def __init__(self, nodes: Mapping[str, Node], components: Mapping[str, Component]) -> None:
        self.nodes, self.components = nodes, components
        for kind, word in ((InputNode, "input-node"), (OutputNode, "output-node")):
            if not any(isinstance(node, kind) for node in nodes.values()):
                raise ConfigError(f"the network has no {word}")
        for check in (self._check_names, self._check_dims):
            for node in nodes.values():
                with located(f"{node.place}: node '{node.name}'".removeprefix(": ")):
                    check(node)
        self.origin = {
            name: (node.source, node.offset) if isinstance(node, DimRangeNode) else (name, 0)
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
        node = self.nodes[name]
        return node.input.parts if isinstance(node, ComponentNode | OutputNode) else ()

    def stages(self, outputs: Iterable[str]) -> list[Stage]:
        """What these nodes need, in an order in which it can be computed."""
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
            return []
        return list(dict.fromkeys(self.origin[name][0] for name in node.sources))

    def _refuse_instant_cycles(self) -> None:
        """Those at frame 0. The planner finds any whose delays cancel."""
        now = frames(0, 1)
        instant: dict[str, list[str]] = {name: [] for name in self.reads}
        for name in (name for stage in self.stages(self.reads) if stage.recurrent for name in stage.names):
            keys = self.across_frames[name].needs(now).ravel() if name in self.across_frames else now
            reads = (read for part in self.parts(name) for read in part.reads(keys))
            instant[name] = [self.origin[source][0] for source, keys in reads if (keys == 0).any()]
        for stage in stages_of(instant, instant):
            if stage.recurrent:
                raise self.cycle_error(stage.names, "a cycle with no delay")

    def cycle_error(self, names: list[str], what: str) -> ConfigError:
        listed = ", ".join(f"'{name}'" for name in names[:10]) + ", ..." * (len(names) > 10)
        return ConfigError(f"{self.nodes[names[0]].place}: {what} runs through {listed}".removeprefix(": "))

    @cached_property
    def spread(self) -> dict[str, float]:
        """For each node, a bound on how far from the inputs' frames it can be computed. It may be infinite."""
        spread = dict.fromkeys(self.reads, math.inf)

        def of_part(part: d.Part) -> float:
            if isinstance(part, d.Source):
                return spread[self.origin[part.node][0]]
            if isinstance(part, d.IfDefined | d.Const | d.ReplaceIndex):
                return math.inf
            children = [of_part(child) for child in part.children]
            if isinstance(part, d.IndexMap):
                return children[0] + part.reach() - part.child.reach()
            return min(children) if isinstance(part, d.Sum) else max(children)

        for stage in self.stages(self.reads):
            for _ in stage.names:  # in a recurrence, each sweep settles at least one more node
                before = [spread[name] for name in stage.names]
                for name in stage.names:
                    spread[name] = min(map(of_part, self.parts(name)), default=0) + self.component_reach(name)
                if before == [spread[name] for name in stage.names]:
                    break
        return spread

    def component_reach(self, name: str) -> float:
        if name not in self.across_frames:
            return 0
        component = self.across_frames[name]
        return max(map(abs, component.time_offsets)) if isinstance(component, ReadsOffsets) else math.inf
