"""The four kinds of node, and their config lines."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Self, TypeAlias

from nnet import limits
from nnet.errors import located, suggest
from nnet.formats.text.config import ConfigLine, within
from nnet.graph.descriptor import Descriptor, Rename
from nnet.graph.descriptor_parser import NAME, parse_descriptor
from nnet.scalars import to_int

_to_dim, _to_column = within(to_int, 1, limits.MAX_DIM), within(to_int, 0, limits.MAX_DIM)


@dataclass(frozen=True)
class _NamedNode:
    name: str
    place: str = field(default="", compare=False, kw_only=True)  # where it was defined, for messages

    @property
    def sources(self) -> list[str]:
        return []

    def renamed(self, rename: Rename) -> Self:
        return replace(self, name=rename(self.name))


@dataclass(frozen=True)
class _NodeWithDescriptor(_NamedNode):
    input: Descriptor

    @property
    def sources(self) -> list[str]:
        return self.input.nodes

    def renamed(self, rename: Rename) -> Self:
        return replace(self, name=rename(self.name), input=self.input.renamed(rename))


@dataclass(frozen=True)
class InputNode(_NamedNode):
    dim: int

    def line(self) -> str:
        return f"input-node name={self.name} dim={self.dim}"


@dataclass(frozen=True)
class ComponentNode(_NodeWithDescriptor):
    component: str

    def line(self) -> str:
        return f"component-node name={self.name} component={self.component} input={self.input}"


@dataclass(frozen=True)
class OutputNode(_NodeWithDescriptor):
    objective: str = "linear"

    def line(self, dim: str = "") -> str:
        """The node's config line. `dim` is the text that nnet3-info adds, such as " dim=10"."""
        return f"output-node name={self.name} input={self.input}{dim} objective={self.objective}"


@dataclass(frozen=True)
class DimRangeNode(_NamedNode):
    """Some of another node's columns."""

    source: str
    offset: int
    dim: int

    @property
    def sources(self) -> list[str]:
        return [self.source]

    def renamed(self, rename: Rename) -> Self:
        return replace(self, name=rename(self.name), source=rename(self.source))

    def line(self) -> str:
        return f"dim-range-node name={self.name} input-node={self.source} dim-offset={self.offset} dim={self.dim}"


Node: TypeAlias = InputNode | ComponentNode | OutputNode | DimRangeNode


def to_name(text: str) -> str:
    if not NAME.fullmatch(text):
        raise ValueError("a name starts with a letter or _, and goes on with letters, digits, _, - and .")
    return text


def _to_objective(text: str) -> str:
    if text not in ("linear", "quadratic"):
        raise ValueError("expected linear or quadratic")
    return text


def _parse_node(line: ConfigLine) -> Node:
    kinds = "input-node", "component-node", "output-node", "dim-range-node"
    if line.first not in kinds:
        raise line.error(f"unknown kind of line '{line.first[:80]}'{suggest(line.first, [*kinds, 'component'])}")
    name, place = line.take("name", to_name), line.place
    node: Node
    with located(place):
        if line.first == "input-node":
            node = InputNode(name, line.take("dim", _to_dim), place=place)
        elif line.first == "component-node":
            node = ComponentNode(name, line.take("input", parse_descriptor), line.take("component", str), place=place)
        elif line.first == "output-node":
            objective = line.take("objective", _to_objective, "linear")
            node = OutputNode(name, line.take("input", parse_descriptor), objective, place=place)
        else:
            columns = line.take("dim-offset", _to_column), line.take("dim", _to_dim)
            node = DimRangeNode(name, line.take("input-node", str), *columns, place=place)
    line.finish()
    return node


def parse_nodes(lines: Iterable[ConfigLine]) -> dict[str, Node]:
    nodes: dict[str, Node] = {}
    for line in lines:
        node = _parse_node(line)
        if node.name in nodes:
            raise line.error(f"there are two nodes named '{node.name}'")
        nodes[node.name] = node
    return nodes
