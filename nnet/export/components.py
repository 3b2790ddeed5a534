"""Components as ONNX. A component's own propagate is run on symbols, with a layout that fits symbols."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from nnet.components import Call, Component, ExportsItself
from nnet.components.contract.across_time import ReadsOffsets, ReadsWindow
from nnet.devices import Matrix, Spliced
from nnet.errors import ConfigError, NnetError
from nnet.export.builder import DOUBLE, FLOAT, Builder, Tensor
from nnet.export.grids import Grid
from nnet.export.symbolic import ROWS, SymbolicDevice
from nnet.export.timeline import Timeline
from nnet.export.weights import WeightTypes
from nnet.graph.descriptor import Offset, Source, Sum
from nnet.graph.nodes import ComponentNode
from nnet.graph.topology import Topology


class _SymbolicTaps(NamedTuple):
    """Stands in for `across_time.Taps`: each offset has a matrix of its own."""

    matrices: list[Matrix]

    def views(self, x: Matrix) -> list[Matrix]:
        return [matrix.columns(x.offset, x.cols) for matrix in self.matrices]


class _SymbolicWindows(NamedTuple):
    """Stands in for `across_time.Windows`."""

    sum: Callable[[Matrix, Matrix], None]
    selection: bool = True


class ComponentWriter:
    def __init__(self, graph: Builder, topology: Topology, timeline: Timeline, weight_types: WeightTypes) -> None:
        self._graph = graph
        self._topology = topology
        self._timeline = timeline
        self._weight_types = weight_types
        self.device = SymbolicDevice(graph)

    def component_of(self, name: str) -> Component:
        """A node's component, on the symbolic device. The products that are written next get its type of weights."""
        node = self._topology.nodes[name]
        assert isinstance(node, ComponentNode)
        self._graph.weight_type = self._weight_types.get(node.component)
        return self._topology.components[node.component].copy(self.device)

    def to_rows(self, tensor: Tensor, dim: int) -> Matrix:
        """A symbolic matrix of a tensor [frames, batch, dim]."""
        return self.device.holding(self._graph("Reshape", tensor, [-1, dim]), dim)

    def to_frames(self, rows: Tensor, dim: int) -> str:
        return self._graph("Reshape", rows, self._graph("Concat", [-1], self._timeline.batch, [dim], axis=0))

    def count_rows(self, grid: Grid) -> None:
        """Tell the device how many rows its next matrices have."""
        self.device.rows = self._graph("Mul", self._timeline.length(grid), self._timeline.batch)

    def propagate(self, component: Component, x: Matrix | Spliced, layout: object = None) -> str:
        """The tensor [rows, dim] of a component's output."""
        y = self.device.empty(ROWS, component.output_dim)
        given: Any = x  # only a plain LinearMap is given a Spliced
        try:
            component.propagate(given, y, Call(training=False, layout=layout))
        except NnetError:
            raise
        except Exception as cause:
            raise ConfigError(f"its propagate needs more than kernels and products ({cause!r})") from cause
        return self.device.value(y)

    def apply(self, component: Component, inputs: list[Matrix]) -> str:
        """Apply a component to its one input, or to its input at each of its time offsets."""
        if isinstance(component, ExportsItself) and component.export_is_current:
            return component.export(self._graph, [self.device.value(matrix) for matrix in inputs])
        if isinstance(component, ReadsOffsets):
            return self.propagate(component, self.device.empty(ROWS, component.input_dim), _SymbolicTaps(inputs))
        return self.propagate(component, inputs[0])

    def node(self, name: str, grid: Grid) -> str:
        """The tensor [frames, batch, dim] of a node outside any recurrence."""
        component, timeline = self.component_of(name), self._timeline
        times, dim = timeline.times(grid), component.input_dim
        self.count_rows(grid)
        if name not in self._topology.across_frames:
            rows = self.apply(component, [self.to_rows(timeline.read(name, times)[0], dim)])
        elif not self._topology.reads[name]:
            rows = self.propagate(component, self.device.empty(0, dim))
        elif isinstance(component, ReadsOffsets):
            shifted = [timeline.shifted(times, offset) for offset in component.time_offsets]
            taps = [timeline.read(name, each, component.has_optional_input)[0] for each in shifted]
            rows = self.apply(component, [self.to_rows(tap, dim) for tap in taps])
        elif isinstance(component, ReadsWindow):
            rows = self._windowed(name, component, grid)
        else:
            raise ConfigError(f"a {component.type} reads other frames, and not at fixed offsets")
        return self.to_frames(rows, component.output_dim)

    def _windowed(self, name: str, component: ReadsWindow, grid: Grid) -> str:
        source = self._window_source(name, component, grid)
        x, exists = self._timeline.read(name, self._timeline.times(source), optional=True)

        def add_up(out: Matrix, rows: Matrix) -> None:
            terms = self._timeline.masked(self.to_frames(self.device.value(rows), rows.cols), exists)
            self.count_rows(grid)
            sums = self._window_sums(terms, component, source, grid)
            self.device.write(out, self._graph("Reshape", sums, [-1, out.cols]))

        self.count_rows(source)
        return self.propagate(component, self.to_rows(x, component.input_dim), _SymbolicWindows(add_up))

    def _window_sums(self, terms: Tensor, component: ReadsWindow, source: Grid, grid: Grid) -> Tensor:
        """From terms at the frames of `source`, their sum over the window of each frame of `grid`."""
        graph, timeline, window = self._graph, self._timeline, component.window()
        if len(window) == 1 and source == grid:
            return terms
        origins = timeline.times(grid).vector
        if component.output_period > 1:
            origins = graph("Sub", origins, graph("Mod", origins, component.output_period))

        def frames_before(offset: int) -> str:
            count = graph("Div", graph("Add", origins, offset - source.first + source.step - 1), source.step)
            return graph.clipped(count, 0, timeline.length(source))

        start, stop = frames_before(window[0]), frames_before(window[-1] + 1)
        if grid.fixed and grid.first == grid.end:
            return graph("ReduceSum", graph("Slice", terms, start, stop, [0]), [0])
        # A difference of running sums needs double precision.
        running = graph("CumSum", graph("Pad", graph("Cast", terms, to=DOUBLE), [1, 0, 0, 0, 0, 0]), 0)
        return graph("Cast", graph("Sub", graph("Gather", running, stop), graph("Gather", running, start)), to=FLOAT)

    def _window_source(self, name: str, component: ReadsWindow, grid: Grid) -> Grid:
        """Every frame that a window covers, except frames too far from any frame of the nodes that it reads."""
        window, step, period = component.window(), component.input_period, component.output_period
        if len(window) == 1 and period == 1:
            return grid
        wanted = Grid(grid.first - grid.first % period + window[0], step, grid.end + window[-1], grid.fixed)
        parts, sources = self._topology.parts(name), self._topology.reads[name]
        held = [self._timeline.held[source].grid for source in sources if source in self._timeline.held]
        only_offsets = all(isinstance(each, Source | Offset | Sum) for part in parts for each in part.walk())
        if not only_offsets or len(held) < len(sources) or any(each.fixed for each in held):
            return wanted
        reach = max(part.reach() for part in parts)
        earliest = min(each.first for each in held) - reach
        latest = max(each.end for each in held) + reach
        first = max(wanted.first, earliest + (wanted.first - earliest) % step)
        return Grid(first, step, latest if grid.fixed else min(latest, wanted.end))
