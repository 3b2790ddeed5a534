"""Which keys of each node can be computed from the inputs that are supplied. A key is an index (t, x), packed.

The answer decides results, not only errors: `IfDefined(Offset(a, -1))` is zero exactly where `a` cannot be computed.

A walk from the outputs back collects the *candidates*, which are all the keys that might be read. A walk from the
inputs forward then keeps those that exist. With `input` at frames 0 to 3, `a = f(Offset(input, -1))`, and the output
`IfDefined(Offset(a, -1))` at frames 1 and 2, the candidates of `a` are 0 and 1, of which only 1 can be computed.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from types import MappingProxyType
from typing import NamedTuple

import numpy as np

from nnet import limits
from nnet.errors import ConfigError
from nnet.graph.topology import Stage, Topology
from nnet.indexes import X_BITS, Keys, Mask, all_true, distinct, find, is_increasing, pack, run_start, time_of, x_of

NO_KEYS: Keys = np.zeros(0, np.int64)


def union(lists: list[Keys]) -> Keys:
    """The keys of all the lists, sorted and without repeats. A list that already is the union is returned itself."""
    longest = max(lists, key=len, default=NO_KEYS)
    if is_increasing(longest) and all(run_start(longest, keys) is not None for keys in lists):
        return longest
    return distinct(np.concatenate(lists))


class _Needs(NamedTuple):
    """What a component reads: `table[i]` has the input keys for `keys[i]`, and `inputs` the table's distinct keys."""

    keys: Keys
    table: Keys
    inputs: Keys


class Computable:
    """`keys[node]` are the keys in `candidates[node]` that can be computed; for an input, all its supplied keys.

    `carried` are rows of any node that a stream has kept from earlier. They exist, whatever the inputs are.
    """

    def __init__(
        self,
        topology: Topology,
        inputs: Mapping[str, Keys],
        outputs: Mapping[str, Keys],
        carried: Mapping[str, Keys] = MappingProxyType({}),
    ) -> None:
        self.topology = topology
        self.carried = carried
        self.stages = topology.stages(outputs)
        self._supplied = np.concatenate([NO_KEYS, *inputs.values(), *carried.values()])
        times = time_of(self._supplied)
        self._first_time, self._last_time = (int(times.min()), int(times.max())) if len(times) else (0, 0)
        self.recurrence_bounds: dict[str, tuple[int, int]] = {}  # frames; to need a node outside them is an error
        self._last_needs: dict[str, _Needs] = {}

        self.candidates = self._find_candidates(outputs)
        self.keys = dict.fromkeys(self.candidates, NO_KEYS) | dict(inputs)
        for name, keys in carried.items():
            self.keys[name] = union([keys, inputs.get(name, NO_KEYS)])
        for stage in self.stages:
            if topology.parts(stage.names[0]):  # an input node has none
                self._keep_computable(stage)

    def has(self, node: str, keys: Keys) -> Mask:
        """Which of these keys of a node can be computed."""
        known = self.keys[self.topology.origin[node].node]
        return np.ones(len(keys), bool) if run_start(known, keys) is not None else find(known, keys) >= 0

    def needs(self, name: str, keys: Keys) -> tuple[Keys, Mask]:
        """For a node that works across frames: a row of input keys for each of these keys, and which of them exist."""
        _, table, inputs = self._needs(name, keys)
        if not table.size:
            return table, np.zeros(table.shape, bool)
        exists = self._descriptor_has(name, inputs)
        return table, np.ones_like(table, bool) if all_true(exists) else exists[find(inputs, table)]

    def existing_needs(self, name: str, keys: Keys) -> Keys:
        """The distinct input keys that a node reads for these keys, of those that can be computed."""
        inputs = self._needs(name, keys).inputs
        return inputs[self._descriptor_has(name, inputs)] if len(inputs) else inputs

    def _needs(self, name: str, keys: Keys) -> _Needs:
        """The latest answer for each node is cached, as the planner asks several times about the same keys."""
        last = self._last_needs.get(name)
        if last is None or len(last.keys) != len(keys) or run_start(last.keys, keys) is None:
            table = self.topology.across_frames[name].needs(keys)
            last = self._last_needs[name] = _Needs(keys, table, distinct(table))
        return last

    def _descriptor_has(self, name: str, keys: Keys) -> Mask:
        """At which of these keys every part of the node's descriptor can be computed."""
        first, *others = [part.resolve(keys, self.has)[0] for part in self.topology.parts(name)]
        return np.logical_and.reduce([first, *others]) if others else first

    # From the outputs back

    def _find_candidates(self, outputs: Mapping[str, Keys]) -> dict[str, Keys]:
        topology = self.topology
        reads: dict[str, list[Keys]] = {name: [] for stage in self.stages for name in stage.names}
        for name, keys in outputs.items():
            reads[name].append(keys)
        candidates = {}
        for stage in reversed(self.stages):
            wanted = union([keys for name in stage.names for keys in reads[name]])
            if stage.recurrent and len(wanted):
                wanted = self._recurrence_window(stage, wanted)
            for name in stage.names:
                keys = candidates[name] = self._near_inputs(wanted, topology.overhang[name])
                if topology.reads[name]:
                    if name in topology.across_frames:
                        keys = self._needs(name, keys).inputs
                    for part in topology.parts(name):
                        for source, source_keys in part.reads(keys):
                            reads[topology.origin[source].node].append(source_keys)
                _check_size(name, len(keys))
        return candidates

    def _near_inputs(self, keys: Keys, overhang: float) -> Keys:
        """Drop keys that are too far out to exist, such as most of a window of 10,000 frames on a short utterance."""
        if overhang == math.inf or not len(keys):
            return keys
        low = (self._first_time - int(overhang) - 1) << X_BITS
        high = (self._last_time + int(overhang) + 1) << X_BITS
        if low <= keys[0] and keys[-1] < high:
            return keys
        return keys[keys.searchsorted(low) : keys.searchsorted(high)]

    def _recurrence_window(self, stage: Stage, wanted: Keys) -> Keys:
        """The candidates of a recurrence. Its reads form a cycle, so they cannot be followed to an end.

        The candidates are every key from the first that is supplied or wanted to the last, with a margin on each side.
        A recurrence that still needs rows in the outer part of the margin would never stop, and the planner refuses it.
        """
        cycle, moves_x = self._reach_of_one_cycle(stage, wanted[:1])
        overhangs = [self.topology.overhang[name] for name in stage.names]
        finite = [overhang for overhang in overhangs if overhang < math.inf]
        margin = 3 * cycle + int(max(finite) if finite else self._upstream_reach(stage))

        keys = np.concatenate([wanted, self._supplied])
        times = np.arange(time_of(keys).min() - margin, time_of(keys).max() + margin + 1)
        xs = np.arange(x_of(keys).min() - margin, x_of(keys).max() + margin + 1) if moves_x else distinct(x_of(wanted))
        _check_size(stage.names[0], len(times) * len(xs) * len(stage.names))
        self.recurrence_bounds |= dict.fromkeys(stage.names, (int(times[0]) + cycle, int(times[-1]) + 1 - cycle))
        return pack(times[:, None], xs).ravel()

    def _reach_of_one_cycle(self, stage: Stage, key: Keys) -> tuple[int, bool]:
        """A bound on how far one trip round the recurrence moves this key, and whether it can change x."""
        topology = self.topology
        reach, moves_x = 1, False
        for name in stage.names:
            inputs = topology.across_frames[name].needs(key).ravel() if name in topology.across_frames else key
            reach += int(np.abs(time_of(inputs - key)).max()) + max([part.reach() for part in topology.parts(name)])
            for part in topology.parts(name):
                moves_x |= any((x_of(read) != x_of(key)).any() for _, read in part.reads(inputs))
        return reach, moves_x

    def _upstream_reach(self, stage: Stage) -> int:
        """The summed reach of the stage and all that it reads: a crude bound, for where `overhang` is infinite."""
        topology = self.topology
        return sum(topology.reach(name) for earlier in topology.stages(stage.names) for name in earlier.names)

    # From the inputs forward

    def _keep_computable(self, stage: Stage) -> None:
        """Set `keys` for a stage's nodes. A recurrence starts with no keys, and is swept until a sweep adds none."""
        is_growing = True
        while is_growing:
            is_growing = False
            for name in stage.names:
                keys = self.candidates[name]
                if name in self.topology.across_frames:
                    exists = self.topology.across_frames[name].computable(keys, self.needs(name, keys)[1])
                else:
                    exists = self._descriptor_has(name, keys)
                if not all_true(exists):
                    keys = keys[exists]
                if name in self.carried:
                    keys = union([keys, self.carried[name]])
                is_growing |= stage.recurrent and len(keys) > len(self.keys[name])
                self.keys[name] = keys


def _check_size(name: str, count: int) -> None:
    if count > limits.MAX_PLAN_INDEXES:
        raise ConfigError(f"node '{name}' would need more than the limit of {limits.MAX_PLAN_INDEXES} rows")
