"""How far ahead of an output frame a network reads, and the refusal of one that cannot run as a stream."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from dataclasses import replace

from nnet import limits
from nnet.components.contract.across_time import ReadsWindow
from nnet.errors import ConfigError
from nnet.graph import descriptor as d
from nnet.graph.graph import Graph
from nnet.graph.nodes import ComponentNode, Node, OutputNode
from nnet.graph.topology import Topology, stages_of
from nnet.indexes import Keys, Mask, frames, time_of
from nnet.runtime.inputs import input_keys, takes_ivector
from nnet.runtime.planning.plan import Plan

_UTTERANCE_FRAMES = 1000  # a pooling that reaches this far is meant to cover the utterance, as an x-vector's is


def refusal(node: str, cause: str) -> ConfigError:
    return ConfigError(f"the network cannot run as a stream: node '{node}' {cause}")


def time_period(topology: Topology, names: Iterable[str], subsampling: int) -> int:
    """The frames after which these nodes are computed in the same way again: a multiple of the subsampling."""
    periods = []
    for name in names:
        parts = (part for root in topology.parts(name) for part in root.walk())
        periods += [part.modulus() for part in parts if isinstance(part, d.Round | d.Switch)]
        if isinstance(component := topology.across_frames.get(name), ReadsWindow):
            periods += component.input_period, component.output_period
    period = math.lcm(subsampling, *periods)
    if period // subsampling > limits.MAX_MODULUS:
        raise ConfigError(f"the network repeats every {period} frames, which is past the limit of {limits.MAX_MODULUS}")
    return period


class Lookahead:
    """What a network's shape says about time.

    - `period`: after this many frames, a multiple of the subsampling, the same steps come round again.
    - `reach`: a bound on how far from an output frame anything is read, apart from going round a recurrence.
    - `most_ahead`: the most frames after its own that any output waits for.
    - `start_outputs`: from this output on, how far it waits depends only on its place in the period.
    - `cautious_topology`: a variant that reads both branches of every Failover.
    - `timeless`: nodes that are read at a fixed frame, as an i-vector is, and the nodes that they read.
    """

    def __init__(self, graph: Graph, subsampling: int) -> None:
        graph.require_simple()
        self._topology = topology = graph.topology
        self._subsampling = subsampling
        self._stages = topology.stages(["output"])
        self._names = [name for stage in self._stages for name in stage.names]
        self._check_windows()
        self.timeless = self._find_timeless()
        self.period = time_period(topology, self._names, subsampling)
        self.reach = sum(topology.reach(name) for name in self._names) + self.period
        self._check_recurrences()

        self.cautious_topology = _with_both_branches(topology)
        times = range(0, self.period, subsampling)
        self._ahead_in_period = [self._frames_ahead(topology, time, -self.reach) for time in times]
        self._ahead_at_start = []
        if self._ahead_in_period != [self._frames_ahead(self.cautious_topology, time, -self.reach) for time in times]:
            # Such as Failover(Offset(a, -1), Offset(a, 1)), which looks ahead only at the start.
            left_context, _ = graph.context()
            times = range(0, 2 * self.reach, subsampling)
            self._ahead_at_start = [self._frames_ahead(topology, time, -left_context) for time in times]
        self.most_ahead = max(self._ahead_in_period + self._ahead_at_start)
        self.start_outputs = len(self._ahead_at_start)

    def last_frame_read(self, output: int) -> int:
        """The last frame that an output reads, or else its own frame. Outputs are counted after subsampling."""
        if output < self.start_outputs:
            return output * self._subsampling + self._ahead_at_start[output]
        return output * self._subsampling + self._ahead_in_period[output % len(self._ahead_in_period)]

    def _check_windows(self) -> None:
        for name in self._names:
            if isinstance(component := self._topology.across_frames.get(name), ReadsWindow):
                window = component.window()
                for side, length in (("future", window[-1]), ("past", -window[0])):
                    if length >= _UTTERANCE_FRAMES:
                        bound = f"{length} frames, where a stream takes under {_UTTERANCE_FRAMES}"
                        raise refusal(name, f"pools over the whole {side} ({bound})")

    def _find_timeless(self) -> set[str]:
        topology = self._topology
        timeless: set[str] = set()
        moving_reads: dict[str, list[str]] = {name: [] for name in self._names}
        for name in self._names:
            for part in topology.parts(name) if topology.reads[name] else ():
                for node, is_fixed in _sources(part):
                    source = topology.origin[node].node
                    if not is_fixed:
                        moving_reads[name].append(source)
                        continue
                    timeless.update(each for stage in topology.stages([source]) for each in stage.names)
                    if "input" in timeless:
                        raise refusal(name, f"reads '{node}' at a fixed frame of the utterance")
        for stage in stages_of(moving_reads, ["output"]):
            for name in stage.names:
                if "ivector" in moving_reads[name] and takes_ivector(topology):
                    raise refusal(name, "reads the i-vector at other frames than ReplaceIndex(ivector, t, 0)")
        return timeless

    def _check_recurrences(self) -> None:
        """A recurrence that runs backwards computes more for the same outputs when the input goes on for longer."""
        recurrences = [stage for stage in self._stages if stage.recurrent]
        if not recurrences:
            return
        topology, outputs = self._topology, {"output": frames(0, self.period)}
        shorter = Plan(topology, input_keys(topology, -self.reach, 2 * self.reach), outputs)
        longer = Plan(topology, input_keys(topology, -self.reach, 4 * self.reach), outputs)
        for stage in reversed(recurrences):  # from the output back, as the stages before the culprit compute more too
            for name in reversed(stage.names):
                if len(longer.used_keys(name)) != len(shorter.used_keys(name)):
                    raise refusal(name, "is in a recurrence that runs backwards, and so needs the whole future")

    def _frames_ahead(self, topology: Topology, time: int, first_input: int) -> int:
        inputs = input_keys(topology, first_input, time + 2 * self.reach)
        used = Plan(topology, inputs, {"output": frames(time, time + 1)}).used_keys("input")
        return int(time_of(used).max(initial=time)) - time


def _sources(part: d.Part, is_fixed: bool = False) -> Iterator[tuple[str, bool]]:
    """Each node in the expression, and whether it stands inside a ReplaceIndex of t."""
    if isinstance(part, d.Source):
        yield part.node, is_fixed
    for child in part.children:
        yield from _sources(child, is_fixed or (isinstance(part, d.ReplaceIndex) and part.variable == "t"))


class _BothBranches(d.Failover):
    def resolve(self, keys: Keys, has: d.HasKeys) -> tuple[Mask, list[d.SumTerm]]:
        (first_ok, first), (second_ok, second) = (child.resolve(keys, has) for child in self.children)
        return first_ok | second_ok, first + second


def _with_both_branches(topology: Topology) -> Topology:
    """A topology in which Failover(a, b) reads both, as `a` may fail at either end of the utterance."""

    def changed_part(part: d.Part) -> d.Part:
        if isinstance(part, d.Forward):
            return part
        children = [changed_part(child) for child in part.children]
        return _BothBranches(*children) if isinstance(part, d.Failover) else part.with_children(children)

    def changed_node(node: Node) -> Node:
        if isinstance(node, ComponentNode | OutputNode):
            return replace(node, input=d.Descriptor(*map(changed_part, node.input.parts)))
        return node

    return Topology({name: changed_node(node) for name, node in topology.nodes.items()}, topology.components)
