"""The frames at which each node is computed, for an utterance of any length.

The planner is asked about many lengths. Its answers must fit evenly spaced frames that start at a fixed time and end
at a fixed distance from `last`: the last output frame or, for an embedding, the last input frame.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from nnet.components.contract.across_time import ReadsOffsets, ReadsWindow
from nnet.errors import ConfigError
from nnet.graph import descriptor as d
from nnet.graph.computable import Computable
from nnet.graph.topology import Topology, stages_of
from nnet.indexes import Keys, find, frames, time_of, x_of
from nnet.network import Network
from nnet.runtime.inputs import input_keys
from nnet.runtime.planning.plan import Plan
from nnet.runtime.streaming.lookahead import time_period

_UTTERANCE = 100  # frames; a pooling that reaches this far ahead is taken to cover the utterance


class Grid(NamedTuple):
    """first, first + step, ... up to last + end; or up to `end` itself, if the grid is `fixed`."""

    first: int
    step: int
    end: int
    fixed: bool = False

    def shifted(self, offset: int) -> Grid:
        return self._replace(first=self.first + offset, end=self.end + offset)

    def keys(self, last: int) -> Keys:
        return frames(self.first, (self.end if self.fixed else last + self.end) + 1, self.step)


def gives_embedding(topology: Topology) -> bool:
    """Whether `output` depends on `input` only through statistics of the utterance."""
    pools = {
        name
        for name, component in topology.across_frames.items()
        if isinstance(component, ReadsWindow) and component.output_period == 1 and component.window()[-1] >= _UTTERANCE
    }
    reads = {name: [] if name in pools else sources for name, sources in topology.reads.items()}
    reached = {name for stage in stages_of(reads, ["output"]) for name in stage.names}
    return bool(reached & pools) and "input" not in reached


class Grids:
    """`of[node]` is a node's grid, `least` is the smallest `last`, and the plans repeat every `period` frames."""

    def __init__(self, network: Network, subsampling: int, embedding: bool) -> None:
        self._network = network
        self._subsampling = subsampling
        self._embedding = embedding
        self.context = network.context()
        topology = network.topology
        self.least = self._shortest_input() - 1 if embedding else 0
        self.period = time_period(topology, topology.nodes, subsampling)
        lasts = self._sample_lasts()
        plans = {last: Plan(topology, *self._request(last)) for last in lasts}
        self.stages = plans[lasts[-1]].stages
        self.of: dict[str, Grid] = {}
        for stage in topology.stages(["output"]):
            for name in stage.names:
                needed = {last: plan.used_keys(name) for last, plan in plans.items()}
                if any(len(keys) for keys in needed.values()):
                    self.of[name] = _fitted(name, needed)
        always_used = {name for stage in self.stages for name in stage.names} | set(network.input_dims)
        if missing := set(self.of) - always_used:
            raise ConfigError(f"node '{min(missing)}' cannot be exported: it is used only in short utterances")
        if "ivector" in self.of:
            self.of["ivector"] = Grid(0, 1, 0, fixed=True)
        for last in lasts:
            self._check(Computable(topology, *self._request(last)), last)

    def _sample_lasts(self) -> list[int]:
        """Values of `last` to plan for: a period of the smallest, and one so large that the ends do not interact."""
        step = 1 if self._embedding else self._subsampling
        far = step * (_UTTERANCE + sum(self.context))
        return [self.least + start + extra for start in (0, far) for extra in range(0, self.period + 3 * step, step)]

    def _request(self, last: int) -> tuple[dict[str, Keys], dict[str, Keys]]:
        left, right = (0, 0) if self._embedding else self.context
        inputs = input_keys(self._network.topology, -left, last + right + 1)
        return inputs, {"output": frames(0, 1 if self._embedding else last + 1, self._subsampling)}

    def _shortest_input(self) -> int:
        for last in range(2000):
            if len(Computable(self._network.topology, *self._request(last)).keys["output"]):
                return last + 1
        raise ConfigError("no utterance gives an embedding: 'output' cannot be computed at frame 0")

    def _check(self, known: Computable, last: int) -> None:
        """The ONNX graph assumes that an optional input exists at every frame of its grid. Check that it does."""
        for name in _optional_sources(known.topology) & set(self.of):
            keys = self.of[name].keys(last)
            if (find(known.keys[name], keys[find(known.candidates[name], keys) >= 0]) < 0).any():
                raise ConfigError(
                    f"node '{name}' cannot be exported: the frames where it is defined are not evenly spaced"
                )


def _fitted(name: str, needed: dict[int, Keys]) -> Grid:
    """The smallest grid that holds the keys needed for each value of `last`."""
    every = np.concatenate(list(needed.values()))
    if x_of(every).any():
        raise ConfigError(f"node '{name}' cannot be exported: it uses the index x")
    times = time_of(every)
    first, step = int(times.min()), int(np.gcd.reduce(times - times.min())) or 1
    if len({keys.tobytes() for keys in needed.values()}) == 1:
        return Grid(first, step, int(times.max()), fixed=True)
    return Grid(first, step, max(int(time_of(keys[-1])) - last for last, keys in needed.items() if len(keys)))


def _optional_sources(topology: Topology) -> set[str]:
    found = set()
    for name, sources in topology.reads.items():
        component = topology.across_frames.get(name)
        if component and (not isinstance(component, ReadsOffsets) or component.has_optional_input):
            found.update(sources)
        for part in (part for root in topology.parts(name) for part in root.walk()):
            if isinstance(part, d.IfDefined | d.Failover):
                found.update(topology.origin[source][0] for source in d.Descriptor(part).nodes)
    return found
