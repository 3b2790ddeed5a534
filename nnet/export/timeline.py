"""Descriptors as ONNX. A node's tensor is [frames, batch, dim], over the frames of its grid."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from nnet.errors import ConfigError
from nnet.export.builder import Builder, Tensor
from nnet.export.grids import Grid
from nnet.graph import descriptor as d
from nnet.graph.topology import Topology


class Times(NamedTuple):
    """The frames to read: a vector, and the same as a grid for as long as only offsets have moved them."""

    vector: str
    grid: Grid | None


class Term(NamedTuple):
    """`scale` times a node at some times, or just `scale`, where `used` is true. A mask of None is always true."""

    node: str | None
    scale: float
    times: Times
    used: str | None


class Timeline:
    def __init__(self, graph: Builder, topology: Topology, grids: Mapping[str, Grid], last: str, least: int) -> None:
        self._graph, self._topology, self._last, self._least = graph, topology, last, least
        self.defined = grids  # where each node exists
        self.held: dict[str, tuple[str, Grid]] = {}  # each node's tensor, and its frames, which may be more
        self.batch = graph("Shape", "input", end=1)

    def _end(self, grid: Grid) -> Tensor:
        return grid.end if grid.fixed else self._graph("Add", self._last, grid.end)

    def _may_be_empty(self, grid: Grid) -> bool:
        return not grid.fixed and self._least + grid.end < grid.first

    def times(self, grid: Grid) -> Times:
        """A grid always holds its first frame, so that no tensor is empty."""
        end = self._graph("Max", self._end(grid), grid.first) if self._may_be_empty(grid) else self._end(grid)
        return Times(self._graph("Range", grid.first, self._graph("Add", end, 1), grid.step), grid)

    def length(self, grid: Grid) -> str:
        return self._graph("Shape", self.times(grid).vector)

    def shifted(self, times: Times, offset: int) -> Times:
        return Times(self._graph("Add", times.vector, offset), times.grid and times.grid.shifted(offset))

    def both(self, first: str | None, second: str | None) -> str | None:
        return self._graph("And", first, second) if first and second else first or second

    def resolve(self, part: d.Part, times: Times, optional: bool) -> tuple[str | None, list[Term]]:
        """As `Part.resolve`. Only what is `optional` is tested: the rest exists wherever it matters."""
        graph = self._graph
        if isinstance(part, d.Const):
            return None, [Term(None, part.value, times, None)]
        if isinstance(part, d.Source):
            if (grid := self.defined.get(self._topology.origin[part.node][0])) is None:
                return graph("Less", times.vector, times.vector), []
            ok = self._is_on(grid, times) if optional else None
            return ok, [Term(part.node, part.scale, times, ok)]
        if isinstance(part, d.IndexMap):
            return self.resolve(part.child, self._moved(part, times), optional)
        if isinstance(part, d.IfDefined):
            return None, self.resolve(part.children[0], times, True)[1]
        if isinstance(part, d.Switch):
            return self._switched(part, times, optional)
        first_ok, first = self.resolve(part.children[0], times, optional or isinstance(part, d.Failover))
        second_ok, second = self.resolve(part.children[1], times, optional)
        if isinstance(part, d.Sum):
            return (ok := self.both(first_ok, second_ok)), self.only(first + second, ok)
        if first_ok is None:
            return None, first
        return second_ok and graph("Or", first_ok, second_ok), first + self.only(second, graph("Not", first_ok))

    def only(self, terms: list[Term], mask: str | None) -> list[Term]:
        return [term._replace(used=self.both(term.used, mask) if term.used != mask else mask) for term in terms]

    def _switched(self, part: d.Switch, times: Times, optional: bool) -> tuple[str | None, list[Term]]:
        graph, ok, terms = self._graph, "", list[Term]()
        for number, child in enumerate(part.children):
            chosen = graph("Equal", graph("Mod", times.vector, len(part.children)), number)
            child_ok, child_terms = self.resolve(child, times, optional)
            found = self.both(chosen, child_ok) or chosen
            ok, terms = graph("Or", ok, found) if ok else found, terms + self.only(child_terms, chosen)
        return ok if optional else None, terms

    def _moved(self, part: d.IndexMap, times: Times) -> Times:
        """Every x is 0 here, so a map of x that matters has been refused already."""
        graph = self._graph
        if isinstance(part, d.Offset) and not part.x:
            return self.shifted(times, part.t)
        if isinstance(part, d.Round):
            return (
                times
                if part.period == 1
                else Times(graph("Sub", times.vector, graph("Mod", times.vector, part.period)), None)
            )
        if isinstance(part, d.ReplaceIndex) and part.variable == "t":
            return Times(graph("Add", graph("Mul", times.vector, 0), part.value), None)
        if isinstance(part, d.ReplaceIndex) and not part.value:
            return times
        raise ConfigError("it uses the index x")

    def _covers(self, grid: Grid, wanted: Grid | None) -> bool:
        if wanted is None or wanted.fixed != grid.fixed or self._may_be_empty(wanted):
            return False
        aligned = (wanted.first - grid.first) % grid.step == wanted.step % grid.step == 0
        return aligned and grid.first <= wanted.first and wanted.end <= grid.end

    def _is_on(self, grid: Grid, times: Times) -> str | None:
        if self._covers(grid, times.grid):
            return None
        graph, t = self._graph, times.vector
        inside = graph("And", graph("GreaterOrEqual", t, grid.first), graph("LessOrEqual", t, self._end(grid)))
        return self.both(
            inside, graph("Equal", graph("Mod", t, grid.step), grid.first % grid.step) if grid.step > 1 else None
        )

    def columns(self, tensor: Tensor, node: str) -> Tensor:
        """From the tensor of a node's origin, those of the node."""
        origin, start = self._topology.origin[node]
        return (
            tensor
            if origin == node
            else self._graph("Slice", tensor, [start], [start + self._topology.dim(node)], [-1])
        )

    def _frames(self, node: str, times: Times) -> Tensor:
        """A frame that the node lacks is given as the nearest that it has."""
        graph, (tensor, grid) = self._graph, self.held[self._topology.origin[node][0]]
        tensor = self.columns(tensor, node)
        if times.grid == grid:
            return tensor
        if times.grid and self._covers(grid, times.grid):
            start, step = (times.grid.first - grid.first) // grid.step, times.grid.step // grid.step
            end = graph("Add", graph("Mul", graph("Shape", times.vector), step), start)
            return graph("Slice", tensor, [start], end, [0], [step])
        places = graph("Div", graph("Sub", times.vector, grid.first), grid.step)
        return graph(
            "Gather", tensor, graph("Min", graph("Max", places, 0), graph("Sub", self.length(grid), 1)), axis=0
        )

    def masked(self, tensor: Tensor, used: str | None) -> Tensor:
        return self._graph("Where", self._graph("Unsqueeze", used, [1, 2]), tensor, 0.0) if used else tensor

    def total(self, terms: list[Term], times: Times, width: int) -> Tensor:
        graph, tensors = self._graph, []
        for term in terms or [Term(None, 0.0, times, None)]:
            if term.node:
                tensor = graph.scaled(self._frames(term.node, term.times), term.scale)
            else:
                shape = graph("Concat", graph("Shape", times.vector), self.batch, [width], axis=0)
                tensor = graph("Expand", np.float32(term.scale), shape)
            tensors.append(self.masked(tensor, term.used))
        return graph.summed(tensors)

    def read(self, name: str, times: Times, optional: bool = False) -> tuple[Tensor, str | None]:
        """A node's input, and where it exists. Elsewhere it is zero, plus any constant, as the planner pads it."""
        parts = self._topology.parts(name)
        resolved, ok = [self.resolve(part, times, optional) for part in parts], None
        for part_ok, _ in resolved:
            ok = self.both(ok, part_ok) if optional else None
        blocks = []
        for part, (_, terms) in zip(parts, resolved):
            constants = [term._replace(used=None) if ok else term for term in terms if not term.node]
            terms = self.only([term for term in terms if term.node], ok) + constants
            blocks.append(self.total(terms, times, part.dim(self._topology.dim)))
        return self._graph.joined(blocks, 2), ok
