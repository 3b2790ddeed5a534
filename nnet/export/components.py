"""Components as ONNX. Only those that reach across frames need any help from here."""

from __future__ import annotations

from typing import Any, NamedTuple

from nnet.components import Call, Component, ExportsItself
from nnet.components.across_time import ReadsOffsets, ReadsWindow
from nnet.devices import Matrix
from nnet.errors import ConfigError, NnetError
from nnet.export.builder import DOUBLE, FLOAT, Builder, Tensor
from nnet.export.grids import Grid
from nnet.export.symbolic import ROWS, SymbolicDevice
from nnet.export.timeline import Timeline
from nnet.graph.descriptor import Offset, Source, Sum
from nnet.network import Network


class _Taps(NamedTuple):
    """Stands in for `time_grid.Taps`: each offset has a matrix of its own."""

    matrices: list[Matrix]

    def views(self, x: Matrix) -> list[Matrix]:
        return [matrix.columns(x.offset, x.cols) for matrix in self.matrices]


class _Windows(NamedTuple):
    """Stands in for `statistics.Windows`."""

    sum: Any
    selection: bool = True


class Components:
    def __init__(self, graph: Builder, network: Network, timeline: Timeline) -> None:
        self._graph, self._network, self._timeline = graph, network, timeline
        self.device = SymbolicDevice(graph)

    def of(self, name: str) -> Any:
        """A node's component, on the symbolic device."""
        return self._network.components[self._network.nodes[name].component].copy(self.device)  # type: ignore[union-attr]

    def apply(self, component: Component, x: Matrix, layout: Any = None) -> str:
        """From and to [rows, dim]."""
        if isinstance(component, ExportsItself) and component.export_is_current:
            inputs = layout.views(x) if isinstance(component, ReadsOffsets) else [x]
            return component.export(self._graph, [self.device.value(each) for each in inputs])
        y = self.device.empty(ROWS, component.output_dim)
        try:
            component.propagate(x, y, Call(False, None, layout))
        except NnetError:
            raise
        except Exception as cause:
            raise ConfigError(f"its propagate needs more than kernels and products ({cause!r})") from cause
        return self.device.value(y)

    def rows(self, tensor: Tensor, dim: int) -> Matrix:
        return self.device.holding(self._graph("Reshape", tensor, [-1, dim]), dim)

    def frames(self, rows: Tensor, dim: int) -> str:
        return self._graph("Reshape", rows, self._graph("Concat", [-1], self._timeline.batch, [dim], axis=0))

    def count_rows(self, grid: Grid) -> None:
        self.device.rows = self._graph("Mul", self._timeline.length(grid), self._timeline.batch)

    def node(self, name: str, grid: Grid) -> str:
        component, timeline, topology = self.of(name), self._timeline, self._network.topology
        times, dim = timeline.times(grid), component.input_dim
        self.count_rows(grid)
        if not topology.reads[name] and name in topology.across_frames:
            rows = self.apply(component, self.device.empty(0, dim))
        elif name not in topology.across_frames:
            rows = self.apply(component, self.rows(timeline.read(name, times)[0], dim))
        elif isinstance(component, ReadsOffsets):
            optional = component.has_optional_input
            taps = [timeline.read(name, timeline.shifted(times, t), optional)[0] for t in component.time_offsets]
            rows = self.apply(component, self.device.empty(ROWS, dim), _Taps([self.rows(tap, dim) for tap in taps]))
        elif isinstance(component, ReadsWindow):
            rows = self._windowed(name, component, grid)
        else:
            raise ConfigError(f"a {component.type} reads other frames, and not at fixed offsets")
        return self.frames(rows, component.output_dim)

    def _windowed(self, name: str, component: ReadsWindow, grid: Grid) -> str:
        graph, timeline, window = self._graph, self._timeline, component.window()
        starts, source = timeline.times(grid).vector, self._window_source(name, component, grid)
        if component.output_period > 1:
            starts = graph("Sub", starts, graph("Mod", starts, component.output_period))
        x, ok = timeline.read(name, timeline.times(source), optional=True)

        def place(offset: int) -> str:
            """How many of the source's frames come before this one."""
            before = graph("Div", graph("Add", starts, offset - source.first + source.step - 1), source.step)
            return graph("Min", graph("Max", before, 0), timeline.length(source))

        def add_up(out: Matrix, rows: Matrix) -> None:
            terms = timeline.masked(self.frames(self.device.value(rows), rows.cols), ok)
            low, high = place(window[0]), place(window[-1] + 1)
            if len(window) == 1 and source == grid:
                sums = terms
            elif grid.fixed and grid.first == grid.end:
                sums = graph("ReduceSum", graph("Slice", terms, low, high, [0]), [0])
            else:  # a difference of running sums needs double precision
                running = graph("CumSum", graph("Pad", graph("Cast", terms, to=DOUBLE), [1, 0, 0, 0, 0, 0]), 0)
                sums = graph(
                    "Cast", graph("Sub", graph("Gather", running, high), graph("Gather", running, low)), to=FLOAT
                )
            self.count_rows(grid)
            self.device.write(out, graph("Reshape", sums, [-1, out.cols]))

        self.count_rows(source)
        return self.apply(component, self.rows(x, component.input_dim), _Windows(add_up))

    def _window_source(self, name: str, component: ReadsWindow, grid: Grid) -> Grid:
        """Every frame that a window covers, short of those too far from any frame of the nodes that it reads."""
        window, topology, step = component.window(), self._network.topology, component.input_period
        period = component.output_period
        if len(window) == 1 and period == 1:
            return grid
        wanted = Grid(grid.first - grid.first % period + window[0], step, grid.end + window[-1], grid.fixed)
        parts, grids = topology.parts(name), [self._timeline.defined.get(source) for source in topology.reads[name]]
        plain = all(isinstance(each, Source | Offset | Sum) for part in parts for each in part.walk())
        if not plain or not all(each and not each.fixed for each in grids):
            return wanted
        reach = max(part.reach() for part in parts)
        first, end = min(each.first for each in grids if each) - reach, max(each.end for each in grids if each) + reach
        first = max(wanted.first, first + (wanted.first - first) % step)
        return Grid(first, step, end if grid.fixed else min(end, wanted.end))
