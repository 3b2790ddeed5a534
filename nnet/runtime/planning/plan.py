"""The plan of a computation: exactly the rows that Kaldi would compute, as steps on one matrix per node.

A plan is made for one sequence, and serves a batch of any size. Planning has three phases:

1. `Computable` finds which rows of each node the supplied inputs can give.
2. From the outputs back, each node gets steps for the rows that are read of it, and says which rows it reads in turn.
3. Now that every matrix has its rows, each read becomes a `Link`: positions in the source's matrix.

A recurrence has many steps. They are kept as arrays, and its `Schedule` finds the loop that they make.

tests/runtime/test_planner.py has worked examples.
"""

from __future__ import annotations

from collections.abc import Mapping
from types import MappingProxyType
from typing import NamedTuple, TypeAlias

import numpy as np

from nnet.errors import ConfigError, suggest
from nnet.graph.computable import NO_KEYS, Computable, union
from nnet.graph.descriptor import SumTerm
from nnet.graph.nodes import InputNode, OutputNode
from nnet.graph.topology import Stage, Topology
from nnet.indexes import Keys, Mask, Positions, all_true, find, frames, run_start, time_of
from nnet.runtime.planning.links import CONSTANT, ColumnBlock, Link, are_halves
from nnet.runtime.planning.recurrence import keys_by_step
from nnet.runtime.planning.schedule import Schedule
from nnet.runtime.planning.steps import KeysByStep, NodePlan, plan_node

DerivTimes: TypeAlias = tuple[int, int] | None  # the first and last frame through which derivatives pass


class CarriedRows(NamedTuple):
    """The state of a stream around one plan, as sorted keys by node.

    The rows `before` are not computed again: they are one more input, named `state_in(node)`. The rows `after` are one
    more output, named `state_out(node)`.
    """

    before: Mapping[str, Keys] = MappingProxyType({})
    after: Mapping[str, Keys] = MappingProxyType({})


_NO_STATE = CarriedRows()


def state_in(node: str) -> str:
    return f"{node} (state in)"


def state_out(node: str) -> str:
    return f"{node} (state out)"


class Plan:
    """How to get these keys of the output nodes from these keys of the input nodes.

    `stages` are in the order in which they run, and `nodes` has the steps of every node in them. `sources[node]` are
    the matrices that a node reads, and `last_read[source]` is the number of the last stage that reads one.
    """

    def __init__(
        self,
        topology: Topology,
        inputs: Mapping[str, Keys],
        outputs: Mapping[str, Keys],
        deriv_times: DerivTimes = None,
        state: CarriedRows = _NO_STATE,
    ) -> None:
        _check_names(topology, inputs, InputNode, "input")
        _check_names(topology, outputs, OutputNode, "output")
        self.topology = topology
        self.state = state
        self.inputs = {**inputs, **{state_in(name): keys for name, keys in state.before.items()}}
        self.outputs = {**outputs, **{state_out(name): keys for name, keys in state.after.items()}}
        self._deriv_times = deriv_times
        self._schedules: dict[str, Schedule] = {}  # by the first node of the stage
        self.node_of_state = {state_in(name): name for name in state.before}
        self.node_of_state |= {state_out(name): name for name in state.after}

        computable = Computable(topology, inputs, outputs, state.before)
        for name, keys in outputs.items():
            if len(computable.keys[name]) < len(keys):
                raise self._not_computable(computable, name)

        self.nodes: dict[str, NodePlan] = {}
        self._reads: dict[str, list[Keys]] = {name: [] for stage in computable.stages for name in stage.names}
        self._reads |= {name: [keys] for name, keys in outputs.items()}
        terms: dict[str, list[list[SumTerm]]] = {}
        for stage in reversed(computable.stages):
            if topology.parts(stage.names[0]):  # an input node has none
                terms |= self._plan_stage(computable, stage)

        self.sources: dict[str, set[str]] = {}
        for name, node in self.nodes.items():
            self._link(node, [part.dim(topology.dim) for part in topology.parts(name)], terms[name])
        self.stages = []
        for stage in computable.stages:
            if names := [name for name in stage.names if name in self.nodes]:
                self.stages.append(Stage(names, stage.recurrent))
        for name, keys in state.after.items():
            self._plan_state_output(name, keys)
        self.last_read = {
            source: number
            for number, stage in enumerate(self.stages)
            for name in stage.names
            for source in self.sources[name]
        }

    def used_keys(self, name: str) -> Keys:
        """The keys of a node that the outputs depend on."""
        return union(self._reads.get(name, []))

    def keys(self, name: str) -> Keys:
        """The keys that label the rows of a node's matrix."""
        return self.inputs[name] if name in self.inputs else self.nodes[name].keys

    def dim(self, name: str) -> int:
        """The width of a node's matrix."""
        return self.topology.dim(self.node_of_state.get(name, name))

    def schedule(self, stage: Stage) -> Schedule:
        """The steps of a stage, in the order in which they run."""
        first = stage.names[0]
        if first not in self._schedules:
            self._schedules[first] = Schedule([self.nodes[name] for name in stage.names])
        return self._schedules[first]

    def _not_computable(self, computable: Computable, name: str) -> ConfigError:
        wanted = self.outputs[name]
        first_missing = time_of(wanted[find(computable.keys[name], wanted) < 0][0])
        supplied = []
        for node in computable.keys:
            if isinstance(self.topology.nodes[node], InputNode):
                times = time_of(self.inputs.get(node, NO_KEYS))
                supplied.append(
                    f"'{node}' has frames {times[0]} to {times[-1]}" if len(times) else f"'{node}' is not supplied"
                )
        cause = ", and ".join(supplied) or "it has no input"
        return ConfigError(f"'{name}' cannot be computed at frame {first_missing}: {cause}")

    # Phase 2: steps

    def _plan_stage(self, computable: Computable, stage: Stage) -> dict[str, list[list[SumTerm]]]:
        """Give steps to the stage's nodes, and note what they read. Returns each node's terms, for `_link`."""
        wanted = {name: union(self._reads[name]) for name in stage.names}
        for name in wanted.keys() & self.state.before.keys():
            wanted[name] = wanted[name][find(self.state.before[name], wanted[name]) < 0]
        if not any(map(len, wanted.values())):
            return {}
        if stage.recurrent:
            groups = keys_by_step(computable, stage, wanted)
        else:
            groups = {name: KeysByStep.all_at_once(keys) for name, keys in wanted.items()}

        terms = {}
        for name, group in groups.items():
            self.nodes[name], terms[name] = plan_node(computable, name, group)
            self._note_reads(terms[name])
        return terms

    def _note_reads(self, terms_by_part: list[list[SumTerm]]) -> None:
        for terms in terms_by_part:
            for term in terms:
                if term.node and len(term.keys):
                    source = self.topology.origin[term.node].node
                    self._reads[source].append(term.keys if all_true(term.used) else term.keys[term.used])

    def _plan_state_output(self, name: str, keys: Keys) -> None:
        """Output the rows of `name` that a stream keeps. It comes right after the node, so the matrix can go."""
        output = state_out(name)
        node = self.nodes[output] = NodePlan(output, "", KeysByStep.all_at_once(keys))
        self._link(node, [self.dim(name)], [[SumTerm(name, 1.0, keys, np.ones(len(keys), bool))]])
        assert sum(link.count for link in node.whole.blocks[0].links) == len(keys), f"rows of {name} are missing"
        place = next((number + 1 for number, stage in enumerate(self.stages) if name in stage.names), 0)
        self.stages.insert(place, Stage([output], recurrent=False))

    # Phase 3: links

    def _link(self, node: NodePlan, widths: list[int], terms_by_part: list[list[SumTerm]]) -> None:
        """Give the node its blocks, for all its steps at once."""
        whole, column = node.whole, 0
        sources = self.sources[node.name] = set()
        for width, terms in zip(widths, terms_by_part):
            links = [link for term in terms if np.count_nonzero(term.used) for link in self._links_of(term)]
            backward_links = [link for link in links if link.source != CONSTANT]
            sources.update([link.source for link in backward_links])
            if self._deriv_times:
                limited = (self._within_deriv_times(link, whole.inputs) for link in backward_links)
                backward_links = [link for link in limited if link.count]
            halves = bool(self.state.before) and len(links) > 1 and are_halves(links[0], links[1])
            whole.blocks.append(ColumnBlock(column, width, links, backward_links, halves))
            column += width
        if self._deriv_times:
            node.limit_derivatives(self._are_in_deriv_times(whole.outputs))

    def _links_of(self, term: SumTerm) -> list[Link]:
        """A term's link; or in a stream two links, if the term reads both carried rows and new ones."""
        if term.node is None:
            return [Link(CONSTANT, 0, term.scale, np.where(term.used, 0, -1))]
        node, column = self.topology.origin[term.node]
        links = []
        for source in (state_in(node), node) if node in self.state.before else (node,):
            if source in self.inputs or source in self.nodes:  # else all that is read of the node is carried
                links.append(Link(source, column, term.scale, self._positions(source, term)))
        return [link for link in links if link.count]

    def _positions(self, source: str, term: SumTerm) -> Positions | range:
        """Where the term's keys are in the source's matrix."""
        if all_true(term.used) and (start := run_start(self.keys(source), term.keys)) is not None:
            return range(start, start + len(term.keys))
        found = (
            find(self.inputs[source], term.keys) if source in self.inputs else self.nodes[source].positions(term.keys)
        )
        return np.where(term.used, found, -1)

    def _are_in_deriv_times(self, keys: Keys) -> Mask:
        assert self._deriv_times
        first, last = self._deriv_times
        times = time_of(keys)
        return (first <= times) & (times <= last)

    def _within_deriv_times(self, link: Link, target_keys: Keys) -> Link:
        """A derivative passes only between two rows that are both within the limits."""
        source_keys = self.keys(link.source)[link.positions]
        inside = self._are_in_deriv_times(target_keys) & self._are_in_deriv_times(source_keys)
        return Link(link.source, link.column, link.scale, np.where(inside, link.positions, -1))


def _check_names(topology: Topology, given: Mapping[str, Keys], kind: type, word: str) -> None:
    names = [name for name, node in topology.nodes.items() if isinstance(node, kind)]
    for name, keys in given.items():
        if name not in names:
            raise ConfigError(f"the network has no {word} node '{name}'{suggest(name, names)}")
        if not len(keys) or (keys[1:] <= keys[:-1]).any():
            raise ConfigError(f"the frames of '{name}' must be one or more, in increasing order")


def check_recurrences(topology: Topology) -> None:
    """Plan a frame of each output, so that a recurrence that cannot run is refused when it is written."""
    outputs = [name for name, node in topology.nodes.items() if isinstance(node, OutputNode)]
    if any(stage.recurrent for stage in topology.stages(outputs)):
        inputs = {name: frames(-40, 41) for name, node in topology.nodes.items() if isinstance(node, InputNode)}
        computable = Computable(topology, inputs, dict.fromkeys(outputs, frames(0, 1)))
        Plan(topology, inputs, {name: frames(0, 1) for name in outputs if len(computable.keys[name])})
