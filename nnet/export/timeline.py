"""Descriptors as ONNX. A node's tensor is [frames, batch, dim], over the frames of its grid.

A mask is a boolean vector over frames. None stands for one that is true everywhere, and costs no operator.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple, TypeAlias

import numpy as np

from nnet.errors import ConfigError
from nnet.export.builder import Builder, Tensor
from nnet.export.grids import Grid
from nnet.graph import descriptor as d
from nnet.graph.topology import Topology

FrameMask: TypeAlias = str | None


class Times(NamedTuple):
    """The frames to read: a vector, and the same as a grid for as long as only offsets have moved them."""

    vector: str
    grid: Grid | None


class Summand(NamedTuple):
    """`scale` times a node at some times, or just `scale`, where `used` is true."""

    node: str | None
    scale: float
    times: Times
    used: FrameMask


class Resolved(NamedTuple):
    """Where a part of a descriptor exists, and what it is the sum of."""

    exists: FrameMask
    summands: list[Summand]


class Held(NamedTuple):
    """A node's values, and their frames."""

    tensor: str
    grid: Grid


class Timeline:
    """The nodes of a whole utterance. The grids end relative to the scalar tensor `last`, which is at least `least`."""

    def __init__(self, graph: Builder, topology: Topology, grids: Mapping[str, Grid], last: str, least: int) -> None:
        self._graph = graph
        self._topology = topology
        self._last = last
        self._least = least
        self.grids = grids  # where each node is computed
        self.held: dict[str, Held] = {}
        self.batch = graph("Shape", "input", end=1)

    # What a stream does differently

    def hold(self, name: str, tensor: str, grid: Grid) -> None:
        self.held[name] = Held(tensor, grid)

    def exists(self, name: str, times: Times) -> FrameMask:
        grid = self.grids[name]
        return None if self._covers(grid, times.grid) else self.is_on(grid, times.vector, self._end(grid))

    def recurrent_state(self, dim: int) -> str:
        """What a recurrence starts from."""
        return self._graph("Expand", 0.0, self._graph("Concat", self.batch, [dim], axis=0))

    def keep_recurrent_states(self, tensors: list[str], backwards: bool) -> None:
        """Take what a recurrence ends with, in the order in which it asked for its states."""

    # Grids

    def _end(self, grid: Grid) -> Tensor:
        return grid.end if grid.fixed else self._graph("Add", self._last, grid.end)

    def _may_be_empty(self, grid: Grid) -> bool:
        return not grid.fixed and self._least + grid.end < grid.first

    def _covers(self, grid: Grid, wanted: Grid | None) -> bool:
        """Whether the wanted frames are among the grid's, whatever the utterance's length."""
        if wanted is None or wanted.fixed != grid.fixed or self._may_be_empty(wanted):
            return False
        aligned = (wanted.first - grid.first) % grid.step == wanted.step % grid.step == 0
        return aligned and grid.first <= wanted.first and wanted.end <= grid.end

    def is_on(self, grid: Grid, t: str, end: Tensor) -> FrameMask:
        """Which of the times `t` are frames of the grid, if that stops at `end`."""
        graph = self._graph
        inside = graph("And", graph("GreaterOrEqual", t, grid.first), graph("LessOrEqual", t, end))
        if grid.step == 1:
            return inside
        return graph("And", inside, graph("Equal", graph("Mod", t, grid.step), grid.first % grid.step))

    def times(self, grid: Grid) -> Times:
        """A grid always holds its first frame, so that no tensor is empty."""
        end = self._graph("Max", self._end(grid), grid.first) if self._may_be_empty(grid) else self._end(grid)
        return Times(self._graph("Range", grid.first, self._graph("Add", end, 1), grid.step), grid)

    def length(self, grid: Grid) -> str:
        return self._graph("Shape", self.times(grid).vector)

    def shifted(self, times: Times, offset: int) -> Times:
        return Times(self._graph("Add", times.vector, offset), times.grid and times.grid.shifted(offset))

    # Descriptors

    def _both(self, first: FrameMask, second: FrameMask) -> FrameMask:
        if first and second and first != second:
            return self._graph("And", first, second)
        return first or second

    def _only_where(self, mask: FrameMask, summands: list[Summand]) -> list[Summand]:
        return [summand._replace(used=self._both(summand.used, mask)) for summand in summands]

    def resolve(self, part: d.Part, times: Times, optional: bool) -> Resolved:
        """As `Part.resolve`. Only what is `optional` is tested: the rest exists wherever it matters."""
        if isinstance(part, d.Const):
            return Resolved(None, [Summand(None, part.value, times, None)])
        if isinstance(part, d.Source):
            return self._resolve_source(part, times, optional)
        if isinstance(part, d.IndexMap):
            return self.resolve(part.child, self._moved(part, times), optional)
        if isinstance(part, d.IfDefined):
            return Resolved(None, self.resolve(part.children[0], times, optional=True).summands)
        if isinstance(part, d.Switch):
            return self._resolve_switch(part, times, optional)
        if isinstance(part, d.Failover):
            return self._resolve_failover(part, times, optional)
        first, second = (self.resolve(child, times, optional) for child in part.children)
        exists = self._both(first.exists, second.exists)
        return Resolved(exists, self._only_where(exists, first.summands + second.summands))

    def _resolve_source(self, part: d.Source, times: Times, optional: bool) -> Resolved:
        origin, _ = self._topology.origin[part.node]
        if origin not in self.grids:
            nowhere = self._graph("Less", times.vector, times.vector)
            return Resolved(nowhere, [])
        exists = self.exists(origin, times) if optional else None
        return Resolved(exists, [Summand(part.node, part.scale, times, exists)])

    def _resolve_failover(self, part: d.Failover, times: Times, optional: bool) -> Resolved:
        first = self.resolve(part.children[0], times, optional=True)
        if first.exists is None:
            return first
        second = self.resolve(part.children[1], times, optional)
        exists = second.exists and self._graph("Or", first.exists, second.exists)
        return Resolved(exists, first.summands + self._only_where(self._graph("Not", first.exists), second.summands))

    def _resolve_switch(self, part: d.Switch, times: Times, optional: bool) -> Resolved:
        graph = self._graph
        exists: FrameMask = None
        summands = []
        for number, child in enumerate(part.children):
            chosen = graph("Equal", graph("Mod", times.vector, len(part.children)), number)
            resolved = self.resolve(child, times, optional)
            found = self._both(chosen, resolved.exists)
            exists = graph("Or", exists, found) if exists else found
            summands += self._only_where(chosen, resolved.summands)
        return Resolved(exists if optional else None, summands)

    def _moved(self, part: d.IndexMap, times: Times) -> Times:
        """Every x is 0 here, so a map of x that matters has been refused already."""
        graph, t = self._graph, times.vector
        if isinstance(part, d.Offset) and not part.x:
            return self.shifted(times, part.t)
        if isinstance(part, d.Round):
            return times if part.period == 1 else Times(graph("Sub", t, graph("Mod", t, part.period)), None)
        if isinstance(part, d.ReplaceIndex) and part.variable == "t":
            return Times(graph("Add", graph("Mul", t, 0), part.value), None)
        if isinstance(part, d.ReplaceIndex) and not part.value:
            return times
        raise ConfigError("it uses the index x")

    # Values

    def columns(self, tensor: Tensor, node: str) -> Tensor:
        """A node's columns of its origin's tensor. They are all of it, unless the node is a dim-range."""
        origin, start = self._topology.origin[node]
        if origin == node:
            return tensor
        return self._graph("Slice", tensor, [start], [start + self._topology.dim(node)], [-1])

    def _frames(self, node: str, times: Times) -> Tensor:
        """A node's values at these times. The nearest frame stands in for one that the node lacks."""
        graph = self._graph
        origin, _ = self._topology.origin[node]
        tensor, grid = self.columns(self.held[origin].tensor, node), self.held[origin].grid
        if times.grid == grid:
            return tensor
        if times.grid and self._covers(grid, times.grid):
            start, step = (times.grid.first - grid.first) // grid.step, times.grid.step // grid.step
            end = graph("Add", graph("Mul", graph("Shape", times.vector), step), start)
            return graph("Slice", tensor, [start], end, [0], [step])
        places = graph("Div", graph("Sub", times.vector, grid.first), grid.step)
        return graph("Gather", tensor, graph.clipped(places, 0, graph("Sub", self.length(grid), 1)), axis=0)

    def masked(self, tensor: Tensor, used: FrameMask) -> Tensor:
        return self._graph("Where", self._graph("Unsqueeze", used, [1, 2]), tensor, 0.0) if used else tensor

    def total(self, summands: list[Summand], times: Times, width: int) -> Tensor:
        graph, tensors = self._graph, []
        for summand in summands or [Summand(None, 0.0, times, None)]:
            if summand.node:
                tensor = graph.scaled(self._frames(summand.node, summand.times), summand.scale)
            else:
                shape = graph("Concat", graph("Shape", times.vector), self.batch, [width], axis=0)
                tensor = graph("Expand", np.float32(summand.scale), shape)
            tensors.append(self.masked(tensor, summand.used))
        return graph.summed(tensors)

    def summands_of(self, name: str, times: Times, optional: bool) -> tuple[list[list[Summand]], FrameMask]:
        """The summands of each part of a node's input, and where the input exists. Elsewhere only constants count."""
        resolved = [self.resolve(part, times, optional) for part in self._topology.parts(name)]
        exists: FrameMask = None
        if optional:
            for each in resolved:
                exists = self._both(exists, each.exists)
        by_part = []
        for _, summands in resolved:
            nodes = self._only_where(exists, [each for each in summands if each.node])
            constants = [each._replace(used=None) if exists else each for each in summands if not each.node]
            by_part.append(nodes + constants)
        return by_part, exists

    def read(self, name: str, times: Times, optional: bool = False) -> tuple[Tensor, FrameMask]:
        """A node's input, and where it exists."""
        by_part, exists = self.summands_of(name, times, optional)
        widths = [part.dim(self._topology.dim) for part in self._topology.parts(name)]
        blocks = [self.total(summands, times, width) for summands, width in zip(by_part, widths)]
        return self._graph.joined(blocks, 2), exists
