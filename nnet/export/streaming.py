"""One chunk's step of a stream, with its state as an input and an output.

Time starts at 0 in each step. A step of n frames computes n frames' worth of every node, each lagging the input by
the right context that it needs. The state holds the earlier frames that are still to be read. The first step is made
longer at its start, by repeating the first frame, and the final one at its end, so the caller pads nothing.
"""

from __future__ import annotations

import math
from collections import defaultdict
from typing import NamedTuple

import numpy as np

from nnet.errors import ConfigError
from nnet.export.builder import Builder, Tensor
from nnet.export.grids import Grid, Grids
from nnet.export.recurrence import frames_read, step_grids
from nnet.export.timeline import FrameMask, Held, Timeline, Times
from nnet.graph.topology import Stage, Topology
from nnet.integers import ceil_div, round_up

_NEVER = 1 << 60  # the last frame of an utterance that has not ended


class StreamingSchedule:
    """Which frames of each node a step computes (`grids`), and the earliest that it reads (`earliest`).

    They are worked out for a step of one `period`, and so hold for any multiple of it.
    """

    def __init__(self, topology: Topology, whole: Grids, subsampling: int) -> None:
        self._topology = topology
        self._whole = whole
        self.period = math.lcm(whole.period, *(grid.step for grid in whole.of.values() if not grid.fixed))
        self.delay = 0  # frames by which the output lags the input
        while (missing := self._frames_needed(subsampling) - self.period) > 0:
            self.delay += round_up(missing, subsampling)
        self.grids["input"] = Grid(0, 1, -1)
        starts = [grid.first - whole.of[name].first for name, grid in self.grids.items() if name in whole.of]
        self.lead = round_up(max(0, *starts), self.period)  # frames before the first, to reach every node's start

    def _frames_needed(self, subsampling: int) -> int:
        """`compute` uses an optional frame only if it is in the context of some output, which must be seen first."""
        latest = self._plan()
        _, right = self._whole.context
        return max(latest, round_up(latest - right, subsampling)) + 1

    def _plan(self) -> int:
        """Plan from the output back to the input. Returns the last input frame that the step needs."""
        self.grids = {name: grid for name, grid in self._whole.of.items() if grid.fixed}
        self.earliest: dict[str, int] = defaultdict(lambda: _NEVER)
        self._latest: dict[str, int] = defaultdict(lambda: -_NEVER)
        self._latest["output"] = self.period - 1 - self.delay
        for stage in reversed(self._whole.stages):
            if stage.names[0] in self.grids:
                self._require_constant(stage)
            else:
                self._plan_stage(stage)
        return self._latest["input"]

    def _require_constant(self, stage: Stage) -> None:
        for name in stage.names:
            if any(source in self._whole.of and source not in self.grids for source in self._topology.reads[name]):
                raise ConfigError(f"node '{name}' cannot be streamed: it is computed once, from frames of the input")

    def _plan_stage(self, stage: Stage) -> None:
        whole, leads = step_grids(self._topology, {name: self._whole.of[name] for name in stage.names})
        latest = max(self._latest[name] - leads[name] for name in stage.names)
        latest -= (latest - whole.first) % whole.step
        first = latest + whole.step - self.period
        grid = Grid(first, whole.step, first - whole.step)
        for name in stage.names:
            self.grids[name] = grid.shifted(leads[name])
            for source, times in frames_read(self._topology, name, self.grids[name].keys(self.period)):
                if len(times) and source not in stage.names:
                    self.earliest[source] = min(self.earliest[source], int(times.min()))
                    self._latest[source] = max(self._latest[source], int(times.max()))

    def history(self, name: str) -> int:
        """How many of a node's frames from before the step are read. The input keeps one at least, for padding."""
        grid = self.grids[name]
        count = 0 if grid.fixed else ceil_div(grid.first - self.earliest[name], grid.step)
        return max(count, 1 if name == "input" else 0)


class _Clock(NamedTuple):
    """Scalar tensors that place a step in its utterance."""

    lead: str  # frames of padding before the chunk
    length: str  # of the step, with all its padding
    start: str  # the time, in the utterance, of the step's frame 0
    last_output: str  # the time of the utterance's last output, or _NEVER


class StreamTimeline(Timeline):
    """The nodes of one step. It reads the graph's inputs `input`, `final`, `state` and `time`."""

    def __init__(self, graph: Builder, topology: Topology, whole: Grids, subsampling: int) -> None:
        self.schedule = StreamingSchedule(topology, whole, subsampling)
        self._whole = whole
        self._graph = graph
        self._given = graph("Gather", graph("Shape", "input"), 1)  # frames in the chunk
        self._clock = self._read_clock(subsampling)
        super().__init__(graph, topology, self.schedule.grids, self._clock.length, self.schedule.period)
        self.state_dim = 0
        self._next_state: list[str] = []
        self._hold_input()

    def _read_clock(self, subsampling: int) -> _Clock:
        graph, period = self._graph, self.schedule.period
        lead = graph("Where", graph("Equal", "time", 0), self.schedule.lead, 0)
        flushed = graph("Add", self._given, max(self.schedule.delay, 1) + period - 1)
        length = graph("Where", "final", graph("Sub", flushed, graph("Mod", flushed, period)), self._given)
        # ONNX has no assertions, but a Gather out of range fails, and the error gives its name.
        misfit = graph("Where", graph("Equal", length, 0), 1, graph("Mod", length, period))
        complaint = f"a chunk that is not final must have a positive multiple of {period} frames"
        (zero,) = graph.several("Gather", [[0], misfit], [graph.name()], name=complaint)
        last_frame = graph("Sub", graph("Add", "time", self._given), 1)
        last_output = graph("Where", "final", graph("Sub", last_frame, graph("Mod", last_frame, subsampling)), _NEVER)
        return _Clock(lead, graph.summed([lead, length, zero]), graph("Sub", "time", lead), last_output)

    def _hold_input(self) -> None:
        """Padding repeats the first frame of the utterance, or the last so far."""
        graph, grid, history = self._graph, self.grids["input"], self.schedule.history("input")
        frames = self._after_history("input", graph("Transpose", "input", perm=[1, 0, 2]))
        places = graph("Add", graph("Sub", self.times(grid).vector, self._clock.lead), history)
        padded = graph.clipped(places, history, graph("Add", self._given, history - 1))
        places = graph("Concat", np.arange(history), padded, axis=0)
        self._hold_with_history("input", graph("Gather", frames, places, axis=0), grid)

    def _take_state(self, width: int) -> str:
        self.state_dim += width
        return self._graph("Slice", "state", [self.state_dim - width], [self.state_dim], [1])

    def _after_history(self, name: str, tensor: Tensor) -> str:
        graph, history, dim = self._graph, self.schedule.history(name), self._topology.dim(name)
        by_sequence = graph("Reshape", self._take_state(history * dim), [-1, history, dim])
        return graph("Concat", graph("Transpose", by_sequence, perm=[1, 0, 2]), tensor, axis=0)

    def _hold_with_history(self, name: str, tensor: str, grid: Grid) -> None:
        graph, history = self._graph, self.schedule.history(name)
        newest = graph("Slice", tensor, [-history], [_NEVER], [0])
        self._next_state.append(graph("Flatten", graph("Transpose", newest, perm=[1, 0, 2])))
        self.held[name] = Held(tensor, grid._replace(first=grid.first - history * grid.step))

    def hold(self, name: str, tensor: str, grid: Grid) -> None:
        if self.schedule.history(name):
            self._hold_with_history(name, self._after_history(name, tensor), grid)
        else:
            super().hold(name, tensor, grid)

    def exists(self, name: str, times: Times) -> FrameMask:
        """Where a node would exist in the whole utterance."""
        grid = self._whole.of[name]
        if grid.fixed:
            return super().exists(name, times)
        end = self._graph("Add", self._clock.last_output, grid.end)
        return self.is_on(grid, self._graph("Add", times.vector, self._clock.start), end)

    def recurrent_state(self, dim: int) -> str:
        return self._take_state(dim)

    def keep_recurrent_states(self, tensors: list[str], backwards: bool) -> None:
        if backwards:
            raise ConfigError("its recurrence starts from the end of the utterance")
        self._next_state += tensors

    def output(self, frames: Tensor) -> str:
        """The step's output frames that are inside the utterance."""
        graph = self._graph
        t = graph("Add", self.times(self.grids["output"]).vector, self._clock.start)
        inside = graph("And", graph("GreaterOrEqual", t, 0), graph("LessOrEqual", t, self._clock.last_output))
        return graph("Compress", frames, inside, axis=0)

    def write_next_state(self) -> None:
        self._graph.several("Concat", self._next_state, ["next_state"], axis=1)
        self._graph.several("Add", ["time", self._given], ["next_time"])
