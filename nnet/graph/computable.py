"""Which keys of each node can be computed from the inputs that are supplied.

One pass from the outputs collects the keys that might be read, and one from the inputs keeps those that exist.
"""

from __future__ import annotations

import math
from collections.abc import Mapping

import numpy as np

from nnet import limits
from nnet.errors import ConfigError
from nnet.graph.topology import Stage, Topology
from nnet.indexes import Keys, Mask, distinct, find, pack, time_of, x_of

NONE: Keys = np.zeros(0, np.int64)


def merged(lists: list[Keys]) -> Keys:
    """The sorted union. Each list is an index map of sorted keys, which may have left repeats or disorder."""
    if len(lists) == 1 and (lists[0][1:] > lists[0][:-1]).all():
        return lists[0]
    return distinct(np.concatenate([NONE, *lists]))


class Computable:
    """`keys[node]` has those that can be computed, of all that the wanted outputs might read."""

    def __init__(self, topology: Topology, inputs: Mapping[str, Keys], outputs: Mapping[str, Keys]) -> None:
        self.topology, self.stages = topology, topology.stages(outputs)
        self._inputs = inputs
        self._all_supplied = np.concatenate([NONE, *inputs.values()])
        times = time_of(self._all_supplied)
        self._span = (int(times.min()), int(times.max())) if len(times) else (0, 0)
        self.bounds: dict[str, tuple[int, int]] = {}  # the frames outside which a recurrent node has not ended
        candidates = self.candidates = self._candidates(outputs)
        self.keys = dict.fromkeys(candidates, NONE) | dict(inputs)
        for stage in self.stages:
            self._settle(stage, candidates)

    def __call__(self, node: str, keys: Keys) -> Mask:
        known = self.keys[self.topology.origin[node][0]]
        return np.ones(len(keys), bool) if keys is known else find(known, keys) >= 0

    def described(self, name: str, keys: Keys) -> Mask:
        """Which of these keys the node's descriptor can give."""
        first, *others = (part.resolve(keys, self)[0] for part in self.topology.parts(name))
        return np.logical_and.reduce([first, *others]) if others else first

    def needs(self, name: str, keys: Keys) -> tuple[Keys, Mask]:
        """For a node that works across frames: the table of its input keys, and which of them exist."""
        table = self.topology.across_frames[name].needs(keys)
        if not table.size:
            return table, np.zeros(table.shape, bool)
        keys = distinct(table)
        ok = self.described(name, keys)
        return table, np.ones(table.shape, bool) if ok.all() else ok[find(keys, table)]

    def _candidates(self, outputs: Mapping[str, Keys]) -> dict[str, Keys]:
        topology = self.topology
        asked: dict[str, list[Keys]] = {name: [] for stage in self.stages for name in stage.names}
        for name, keys in outputs.items():
            asked[name].append(keys)
        candidates = {}
        for stage in reversed(self.stages):
            wanted = merged([keys for name in stage.names for keys in asked[name]])
            wanted = self._window(stage, wanted) if stage.recurrent and len(wanted) else wanted
            for name in stage.names:
                keys = candidates[name] = self._near_inputs(wanted, topology.spread[name])
                if topology.reads[name]:
                    keys = (
                        distinct(topology.across_frames[name].needs(keys)) if name in topology.across_frames else keys
                    )
                    for source, read in (read for part in topology.parts(name) for read in part.reads(keys)):
                        asked[topology.origin[source][0]].append(read)
                _check_size(name, len(keys))
        return candidates

    def _near_inputs(self, keys: Keys, spread: float) -> Keys:
        if spread == math.inf or not len(keys):
            return keys
        low, high = pack([self._span[0] - spread - 1, self._span[1] + spread + 1]).tolist()
        return keys if low <= keys[0] and keys[-1] < high else keys[keys.searchsorted(low) : keys.searchsorted(high)]

    def _window(self, stage: Stage, wanted: Keys) -> Keys:
        """Every key that a recurrence could visit before it runs out of input, and a margin."""
        topology, probe = self.topology, wanted[:1]
        steps, moves_x = 1, False
        for name in stage.names:
            keys = topology.across_frames[name].needs(probe).ravel() if name in topology.across_frames else probe
            steps += int(np.abs(time_of(keys - probe)).max()) + max(part.reach() for part in topology.parts(name))
            reads = (read for part in topology.parts(name) for _, read in part.reads(keys))
            moves_x |= any((x_of(read) != x_of(probe)).any() for read in reads)
        spread = max((topology.spread[name] for name in stage.names if topology.spread[name] < math.inf), default=None)
        margin = 3 * steps + int(self._upstream_reach(stage) if spread is None else spread)
        both = np.concatenate([wanted, self._all_supplied])
        times = range(time_of(both).min() - margin, time_of(both).max() + margin + 1)
        xs = np.arange(x_of(both).min() - margin, x_of(both).max() + margin + 1) if moves_x else distinct(x_of(wanted))
        _check_size(stage.names[0], len(times) * len(xs) * len(stage.names))
        self.bounds |= dict.fromkeys(stage.names, (times.start + steps, times.stop - steps))
        return pack(np.arange(times.start, times.stop)[:, None], xs).ravel()

    def _upstream_reach(self, stage: Stage) -> int:
        """A bound that holds where `Topology.spread` knows none, as after pooling."""
        topology, total = self.topology, 0
        for name in (name for earlier in topology.stages(stage.names) for name in earlier.names):
            total += max((part.reach() for part in topology.parts(name)), default=0)
            if name in topology.across_frames:
                total += int(np.abs(time_of(topology.across_frames[name].needs(pack([0])))).max(initial=0))
        return total

    def _settle(self, stage: Stage, candidates: Mapping[str, Keys]) -> None:
        """A recurrence starts from nothing, and grows until a sweep adds no key."""
        growing = bool(self.topology.parts(stage.names[0]))
        while growing:
            growing = False
            for name in stage.names:
                keys = candidates[name]
                if name in self.topology.across_frames:
                    ok = self.topology.across_frames[name].computable(keys, self.needs(name, keys)[1])
                else:
                    ok = self.described(name, keys)
                count = int(np.count_nonzero(ok))
                growing |= stage.recurrent and count > len(self.keys[name])
                self.keys[name] = keys if count == len(keys) else keys[ok]


def _check_size(name: str, count: int) -> None:
    if count > limits.MAX_PLAN_INDEXES:
        raise ConfigError(f"node '{name}' would need more than the limit of {limits.MAX_PLAN_INDEXES} rows")
