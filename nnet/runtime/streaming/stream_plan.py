"""The plans of a stream: what each push computes, and which rows it leaves for the next.

A row is computed by the first output that needs it. A stream's *state* is the rows that have been computed and that
later outputs will read. For a(t) = f(input(t - 1), input(t + 1)) and output(t) = g(a(t - 1), a(t)):

    outputs given    frames fed    state
    0                none          nothing
    1                -2 to 1       input at 0 and 1, a at 0
    2                -2 to 2       input at 1 and 2, a at 1

From output 1 on, the state only shifts in time. So the plans that start there serve for ever, and serve all streams
that have come so far, whenever they started. A stream's *position* is the first count of outputs with its state.
"""

from __future__ import annotations

from functools import lru_cache

import numpy as np

from nnet.graph.graph import Graph
from nnet.indexes import Keys, find, frames, pack
from nnet.integers import ceil_div
from nnet.runtime.inputs import input_keys
from nnet.runtime.planning.plan import CarriedRows, Plan
from nnet.runtime.streaming.lookahead import Lookahead, refusal

_PLANS_KEPT = 256


class StreamPlanner:
    """All streams of a runner share one planner. Outputs are counted after subsampling.

    From `warm_up` outputs on, the state repeats every `period` outputs.
    """

    def __init__(self, graph: Graph, subsampling: int) -> None:
        self.topology = graph.topology
        self.subsampling = subsampling
        self._lookahead = Lookahead(graph, subsampling)
        self.left_context, self.right_context = graph.context()
        self.period = self._lookahead.period // subsampling
        self._horizon = self._find_horizon()
        self.state = lru_cache(_PLANS_KEPT)(self._find_state)
        self.plan = lru_cache(_PLANS_KEPT)(self._make_plan)
        self.warm_up = self._find_warm_up()

    # Counting frames

    def position(self, outputs: int) -> int:
        """The position of a stream that has given this many outputs."""
        return min(outputs, self.warm_up + (outputs - self.warm_up) % self.period)

    def input_end(self, outputs: int, is_last: bool = False) -> int:
        """The frame after the last that is fed for this many outputs. The first to be fed is -left_context.

        If the outputs end the utterance, that is where `compute` ends its input.
        """
        if is_last:
            return (outputs - 1) * self.subsampling + self.right_context + 1
        if not outputs:
            return -self.left_context
        # An output may read further than the one after it, so look at all that could read past the last one's frame.
        first = max(outputs - 1 - self._lookahead.most_ahead // self.subsampling, 0)
        return max(map(self._lookahead.last_frame_read, range(first, outputs))) + 1

    def complete_outputs(self, num_frames: int) -> int:
        """How many outputs no later frame can change, whether the utterance goes on or ends here."""
        outputs = ceil_div(num_frames, self.subsampling)
        end = min(num_frames, self.input_end(outputs, is_last=True))
        complete = max((end - self._lookahead.most_ahead) // self.subsampling, 0)  # a lower bound
        while complete < outputs and self._lookahead.last_frame_read(complete) < end:
            complete += 1
        return complete

    # Planning

    def _outputs(self, first: int, count: int) -> dict[str, Keys]:
        return {"output": frames(first * self.subsampling, (first + count) * self.subsampling, self.subsampling)}

    def _make_plan(self, position: int, count: int, is_last: bool = False) -> Plan:
        """The plan of the next `count` outputs. It takes and gives the carried rows in the order of `state`."""
        inputs = input_keys(self.topology, self.input_end(position), self.input_end(position + count, is_last))
        after = {}
        if not is_last:
            next_position = self.position(position + count)
            after = self._shifted(self.state(next_position), position + count - next_position)
        carried = CarriedRows(self.state(position), after)
        return Plan(self.topology, inputs, self._outputs(position, count), state=carried)

    def _shifted(self, state: dict[str, Keys], outputs: int) -> dict[str, Keys]:
        shift = pack(outputs * self.subsampling)
        return {name: keys + shift for name, keys in state.items()}

    def _find_state(self, position: int) -> dict[str, Keys]:
        """Plan all the outputs so far, then many later ones, and see which rows of the first plan the second reads."""
        if not position:
            return {}
        topology, end = self.topology, self.input_end(position)
        past = Plan(topology, input_keys(topology, -self.left_context, end), self._outputs(0, position))
        done = {name: past.used_keys(name) for name in past.nodes if name != "output"}
        done["input"] = past.inputs["input"]
        done = {name: keys for name, keys in done.items() if name not in self._lookahead.timeless}

        ample_end = (position + self._horizon) * self.subsampling + self._lookahead.reach
        inputs, outputs = input_keys(topology, end, ample_end), self._outputs(position, self._horizon)
        # The utterance may end at any time and make a Failover use its second branch, so keep rows for that too.
        future = Plan(self._lookahead.cautious_topology, inputs, outputs, state=CarriedRows(before=done))
        state = {name: done[name][find(future.used_keys(name), done[name]) >= 0] for name in sorted(done)}
        return {name: keys for name, keys in state.items() if len(keys)}

    def _find_horizon(self) -> int:
        """A number of outputs within which any row that will ever be read again is read.

        A recurrence adds to it: with a delay of 7 and an output every 3 frames, h(0) waits for the output at 21.
        """
        stages = self.topology.stages(["output"])
        delays = sum(self.topology.reach(name) for stage in stages if stage.recurrent for name in stage.names)
        return ceil_div(2 * self._lookahead.reach + delays * self._lookahead.period, self.subsampling)

    def _find_warm_up(self) -> int:
        """A position whose state comes again a period later. Up to there, the start of the utterance still shows."""
        position = self._lookahead.start_outputs + self.period
        while True:
            expected = self._shifted(self.state(position), self.period)
            found = self.state(position + self.period)
            changing = [
                name for name in expected | found if not np.array_equal(expected.get(name, []), found.get(name, []))
            ]
            if not changing:
                return position
            if position > 2 * self._horizon:
                raise refusal(changing[0], "would have to be kept from the start of the utterance")
            position *= 2
