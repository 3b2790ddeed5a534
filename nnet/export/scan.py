"""A recurrence as one ONNX Scan, whose state holds the frames that its nodes look back to."""

from __future__ import annotations

from typing import NamedTuple, TypeAlias

import numpy as np

from nnet.components.contract.across_time import ReadsOffsets
from nnet.components.contract.protocols import LinearMap
from nnet.devices import Spliced
from nnet.errors import ConfigError
from nnet.export.builder import Builder, Proto, Tensor
from nnet.export.components import ComponentWriter
from nnet.export.grids import Grid
from nnet.export.recurrence import step_grids
from nnet.export.symbolic import ROWS
from nnet.export.timeline import Summand, Timeline
from nnet.graph.topology import Topology, stages_of

_Past: TypeAlias = tuple[str, int]  # a node, and how many steps ago


class _Feedback(NamedTuple):
    """A summand that reads a node of the recurrence, `offset` steps away."""

    node: str
    scale: float
    offset: int
    used: str | None


class _Columns(NamedTuple):
    """One part of a node's input, at one of the time offsets that its component reads."""

    time_offset: int
    start: int
    width: int
    outside: str | None  # the sum of what comes from outside the recurrence
    feedback: list[_Feedback]


class Scan:
    def __init__(
        self, graph: Builder, topology: Topology, timeline: Timeline, writer: ComponentWriter, names: list[str]
    ) -> None:
        self._graph = graph
        self._topology = topology
        self._timeline = timeline
        self._writer = writer
        self._names = names
        for name in names:
            if name in topology.across_frames and not isinstance(topology.across_frames[name], ReadsOffsets):
                raise ConfigError(f"'{name}' reads other frames inside a recurrence, and not at fixed offsets")
        self._grid, self._leads = step_grids(topology, {name: timeline.grids[name] for name in names})
        self._scanned: dict[str, Proto] = {}  # for each tensor that is scanned, the body's input
        self._inputs = {name: self._input_of(name) for name in names}
        self._precomputed = {name: self._precompute(name) for name in names}

    def _scan(self, tensor: Tensor, width: int) -> str:
        """The name by which the body knows one frame of this tensor."""
        if tensor not in self._scanned:
            self._scanned[tensor] = self._graph.typed(self._graph.name(), [None, width])
        return self._scanned[tensor].name

    def _origin(self, node: str) -> str:
        return self._topology.origin[node][0]

    def _grid_of(self, name: str) -> Grid:
        """The frames at which the steps compute a node."""
        return self._grid.shifted(self._leads[name])

    def _input_of(self, name: str) -> list[_Columns]:
        component = self._topology.across_frames.get(name)
        if not isinstance(component, ReadsOffsets):
            return self._input_at(name, 0, optional=False)
        optional = component.has_optional_input
        return [part for offset in component.time_offsets for part in self._input_at(name, offset, optional)]

    def _input_at(self, name: str, time_offset: int, optional: bool) -> list[_Columns]:
        times = self._timeline.times(self._grid)
        if shift := self._leads[name] + time_offset:
            times = self._timeline.shifted(times, shift)
        by_part, _ = self._timeline.summands_of(name, times, optional)
        parts, start = [], 0
        for part, summands in zip(self._topology.parts(name), by_part):
            width, outside, feedback = part.dim(self._topology.dim), [], []
            for summand in summands:
                if summand.node and self._origin(summand.node) in self._names:
                    feedback.append(self._feedback(name, summand.node, summand))
                else:
                    outside.append(summand)
            total = self._timeline.total(outside, times, width) if outside or not feedback else None
            parts.append(_Columns(time_offset, start, width, total, feedback))
            start += width
        return parts

    def _feedback(self, reader: str, node: str, summand: Summand) -> _Feedback:
        read, computed = summand.times.grid, self._grid_of(self._origin(node))
        if read is None or (read.first - computed.first) % computed.step:
            raise ConfigError(f"'{reader}' looks back by a distance that is not fixed")
        mask = summand.used and self._scan(self._timeline.masked(np.ones((1, 1, 1)), summand.used), 1)
        return _Feedback(node, summand.scale, (read.first - computed.first) // computed.step, mask)

    def _precompute(self, name: str) -> str | None:
        """The products that do not depend on the recurrence are done before it, for all frames at once."""
        writer, component, parts = self._writer, self._writer.component_of(name), self._inputs[name]
        precomputed = None
        is_product = isinstance(component, LinearMap) and component.is_plain and not isinstance(component, ReadsOffsets)
        if is_product and not all(part.feedback for part in parts):
            blocks = [(part.start, writer.to_rows(part.outside, part.width)) for part in parts if not part.feedback]
            writer.count_rows(self._grid)
            rows = writer.propagate(component, Spliced(ROWS, component.input_dim, blocks))
            precomputed = self._scan(writer.to_frames(rows, component.output_dim), component.output_dim)
            parts = [part for part in parts if part.feedback]
        self._inputs[name] = [
            part._replace(outside=part.outside and self._scan(part.outside, part.width)) for part in parts
        ]
        return precomputed

    def _reads(self, name: str) -> list[tuple[str, int]]:
        """(node, offset) for all that a node reads inside the recurrence."""
        return [(self._origin(each.node), each.offset) for part in self._inputs[name] for each in part.feedback]

    def write(self, wanted: list[str]) -> None:
        """Write the Scan, and give the `wanted` nodes to the timeline."""
        graph = self._graph
        reads = [read for name in self._names for read in self._reads(name)]
        backwards = any(offset > 0 for _, offset in reads)
        if backwards and any(offset < 0 for _, offset in reads):
            raise ConfigError("its recurrence looks both forwards and backwards")
        states = sorted({(name, ago) for name, offset in reads for ago in range(1, abs(offset) + 1)})
        body = self._body(states, wanted)
        initial = [self._timeline.recurrent_state(self._topology.dim(name)) for name, _ in states]
        outputs = graph.several(
            "Scan",
            [*initial, *self._scanned],
            [graph.name() for _ in [*states, *wanted]],
            body=body,
            num_scan_inputs=len(self._scanned),
            scan_input_directions=[int(backwards)] * len(self._scanned),
            scan_output_directions=[int(backwards)] * len(wanted),
        )
        self._timeline.keep_recurrent_states(outputs[: len(states)], backwards)
        for name, tensor in zip(wanted, outputs[len(states) :]):
            self._timeline.hold(name, tensor, self._grid_of(name))

    def _body(self, states: list[_Past], wanted: list[str]) -> Proto:
        """One step: from the states and a frame of each scanned tensor, to the next states and the wanted nodes."""
        graph, dim = self._graph, self._topology.dim
        values = {state: graph.name() for state in states}
        inputs = [graph.typed(values[name, ago], [None, dim(name)]) for name, ago in states]
        same_step = {name: [source for source, offset in self._reads(name) if not offset] for name in self._names}
        outputs = []
        with graph.subgraph() as nodes:
            for stage in stages_of(same_step, self._names):
                values[stage.names[0], 0] = self._step(stage.names[0], values)
            for name, ago in [(name, ago - 1) for name, ago in states] + [(name, 0) for name in wanted]:
                (copy,) = graph.several("Identity", [values[name, ago]], [graph.name()])
                outputs.append(graph.typed(copy, [None, dim(name)]))
        return graph.onnx.helper.make_graph(nodes, graph.name(), inputs + list(self._scanned.values()), outputs)

    def _step(self, name: str, values: dict[_Past, str]) -> str:
        device, component = self._writer.device, self._writer.component_of(name)
        parts = self._inputs[name]
        device.rows = self._timeline.batch
        precomputed = self._precomputed[name]
        if precomputed and isinstance(component, LinearMap):
            blocks = [(part.start, device.holding(self._sum(part, values), part.width)) for part in parts]
            y = device.holding(precomputed, component.output_dim)
            Spliced(ROWS, component.input_dim, blocks).project(y, component.linear_params, plus=y)
            return device.value(y)
        inputs = []
        for offset in component.time_offsets if isinstance(component, ReadsOffsets) else [0]:
            x = self._graph.joined([self._sum(part, values) for part in parts if part.time_offset == offset], 1)
            inputs.append(device.holding(x, component.input_dim))
        return self._writer.apply(component, inputs)

    def _sum(self, part: _Columns, values: dict[_Past, str]) -> Tensor:
        graph = self._graph
        terms = [part.outside] if part.outside else []
        for node, scale, offset, used in part.feedback:
            value = graph.scaled(self._timeline.columns(values[self._origin(node), abs(offset)], node), scale)
            terms.append(graph("Where", graph("Greater", used, 0.0), value, 0.0) if used else value)
        return graph.summed(terms)
