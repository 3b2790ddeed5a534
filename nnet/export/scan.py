"""A recurrence as one ONNX Scan, whose state holds the frames that its nodes look back to."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np

from nnet.components.families.affine import LinearMap
from nnet.devices import Spliced
from nnet.errors import ConfigError
from nnet.export.builder import Builder, Tensor
from nnet.export.components import Components
from nnet.export.grids import Grid
from nnet.export.symbolic import ROWS
from nnet.export.timeline import Timeline
from nnet.graph.topology import Topology, stages_of


class _Inner(NamedTuple):
    """A term that reads a node of the recurrence, `offset` steps away."""

    node: str
    scale: float
    offset: int
    used: str | None


class _Block(NamedTuple):
    start: int
    width: int
    outer: str | None  # the sum of the terms from outside, as the body knows it
    inner: list[_Inner]


class Scan:
    def __init__(
        self, graph: Builder, topology: Topology, timeline: Timeline, components: Components, names: list[str]
    ) -> None:
        self._graph, self._topology, self._timeline = graph, topology, timeline
        self._components, self._names = components, names
        if across := [name for name in names if name in topology.across_frames]:
            raise ConfigError(f"'{across[0]}' works across frames inside a recurrence")
        grids = [timeline.defined[name] for name in names]
        if len({grid.fixed for grid in grids}) > 1:
            raise ConfigError("the nodes of its recurrence do not end together")
        first = min(grid.first for grid in grids)
        step = math.gcd(*(number for grid in grids for number in (grid.step, grid.first - first)))
        self._grid = Grid(first, step, max(grid.end for grid in grids), grids[0].fixed)
        self._scanned: dict[str, Any] = {}  # for each tensor that is scanned, the body's input
        self._blocks = {name: self._blocks_of(name) for name in names}
        self._lifted = {name: self._lift(name) for name in names}

    def _scan(self, tensor: Tensor, width: int) -> str:
        if tensor not in self._scanned:
            self._scanned[tensor] = self._graph.typed(self._graph.name(), [None, width])
        return self._scanned[tensor].name

    def _blocks_of(self, name: str) -> list[_Block]:
        timeline, times, blocks, start = self._timeline, self._timeline.times(self._grid), [], 0
        for part in self._topology.parts(name):
            width, outer, inner = part.dim(self._topology.dim), [], []
            for term in timeline.resolve(part, times, False)[1]:
                if not term.node or self._topology.origin[term.node][0] not in self._names:
                    outer.append(term)
                elif term.times.grid is None or (delay := term.times.grid.first - self._grid.first) % self._grid.step:
                    raise ConfigError(f"'{name}' looks back by a distance that is not fixed")
                else:
                    mask = term.used and self._scan(timeline.masked(np.ones((1, 1, 1)), term.used), 1)
                    inner.append(_Inner(term.node, term.scale, delay // self._grid.step, mask))
            blocks.append(
                _Block(start, width, timeline.total(outer, times, width) if outer or not inner else None, inner)
            )
            start += width
        return blocks

    def _lift(self, name: str) -> str | None:
        """The products that do not depend on the recurrence are done before it."""
        component, components, blocks, lifted = self._components.of(name), self._components, self._blocks[name], None
        if type(component).propagate is LinearMap.propagate and not all(block.inner for block in blocks):
            parts = [(block.start, components.rows(block.outer, block.width)) for block in blocks if not block.inner]
            components.count_rows(self._grid)
            rows = components.apply(component, Spliced(ROWS, component.input_dim, parts))  # type: ignore[arg-type]
            lifted = self._scan(components.frames(rows, component.output_dim), component.output_dim)
            blocks = [block for block in blocks if block.inner]
        self._blocks[name] = [
            block._replace(outer=block.outer and self._scan(block.outer, block.width)) for block in blocks
        ]
        return lifted

    def _terms(self, name: str) -> list[tuple[str, int]]:
        return [
            (self._topology.origin[term.node][0], term.offset) for block in self._blocks[name] for term in block.inner
        ]

    def write(self, wanted: list[str]) -> dict[str, tuple[str, Grid]]:
        graph, dim = self._graph, self._topology.dim
        reads = [read for name in self._names for read in self._terms(name)]
        backwards = any(offset > 0 for _, offset in reads)
        if backwards and any(offset < 0 for _, offset in reads):
            raise ConfigError("its recurrence looks both forwards and backwards")
        depths = {
            name: max((abs(offset) for source, offset in reads if source == name), default=0) for name in self._names
        }
        values = {(name, back): graph.name() for name in self._names for back in range(1, depths[name] + 1)}
        states = list(values)
        inputs = [graph.typed(values[state], [None, dim(state[0])]) for state in states]
        with graph.subgraph() as nodes:
            now = {name: [source for source, offset in self._terms(name) if not offset] for name in self._names}
            for name in (stage.names[0] for stage in stages_of(now, self._names)):
                values[name, 0] = self._step(name, values)
            results = [(name, back - 1) for name, back in states] + [(name, 0) for name in wanted]
            outputs = [
                graph.typed(graph.several("Identity", [values[r]], [graph.name()])[0], [None, dim(r[0])])
                for r in results
            ]
        body = graph.onnx.helper.make_graph(nodes, graph.name(), inputs + list(self._scanned.values()), outputs)
        zeros = [graph("Expand", 0.0, graph("Concat", self._timeline.batch, [dim(name)], axis=0)) for name, _ in states]
        directions = {
            "scan_input_directions": [int(backwards)] * len(self._scanned),
            "scan_output_directions": [int(backwards)] * len(wanted),
        }
        names = [graph.name() for _ in results]
        graph.several(
            "Scan", [*zeros, *self._scanned], names, body=body, num_scan_inputs=len(self._scanned), **directions
        )
        return {name: (tensor, self._grid) for name, tensor in zip(wanted, names[len(states) :])}

    def _step(self, name: str, values: dict[tuple[str, int], str]) -> str:
        graph, device, component, blocks = self._graph, self._components.device, self._components.of(name), []
        for block in self._blocks[name]:
            terms = [block.outer] if block.outer else []
            for node, scale, offset, used in block.inner:
                value = graph.scaled(
                    self._timeline.columns(values[self._topology.origin[node][0], abs(offset)], node), scale
                )
                terms.append(graph("Where", graph("Greater", used, 0.0), value, 0.0) if used else value)
            blocks.append((block.start, device.holding(graph.summed(terms), block.width)))
        device.rows = self._timeline.batch
        if lifted := self._lifted[name]:
            y = device.holding(lifted, component.output_dim)
            Spliced(ROWS, component.input_dim, blocks).project(y, component.linear_params, plus=y)
            return device.value(y)
        x = graph.joined([device.value(block) for _, block in blocks], 1)
        return self._components.apply(component, device.holding(x, component.input_dim))
