"""A graph that can be run: it plans each shape of computation once."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import lru_cache, partial
from typing import TYPE_CHECKING, NamedTuple, Self, TypeAlias

import numpy as np

from nnet.components import Component
from nnet.devices import Matrix
from nnet.devices.replay.routines import Replays
from nnet.graph.graph import Graph
from nnet.graph.nodes import Node
from nnet.graph.topology import Topology
from nnet.indexes import Keys
from nnet.runtime.execution.backward import BackwardPass
from nnet.runtime.execution.forward import ForwardPass, PassOptions
from nnet.runtime.execution.profile import Profile
from nnet.runtime.execution.watch import Watch
from nnet.runtime.planning.plan import DerivTimes, Plan
from nnet.runtime.precision.precisions import FLOAT32, Precisions, available, fixed_precisions
from nnet.runtime.streaming.stream_plan import StreamPlanner

if TYPE_CHECKING:
    from numpy.random import Generator

_PLANS_KEPT = 128
_PATIENCE = 2  # plain runs of a computation, before it is likely to come often enough to repay its recording

_HashableKeys: TypeAlias = tuple[tuple[str, bytes], ...]


class Pass:
    """A forward pass. `outputs` has a matrix for each output node, which must not be changed before `backward`."""

    def __init__(self, forward: ForwardPass) -> None:
        self._forward = forward

    @property
    def outputs(self) -> dict[str, Matrix]:
        return self._forward.outputs

    def backward(self, derivatives: Mapping[str, Matrix]) -> dict[str, Matrix]:
        """From the derivatives of the outputs, which it may overwrite, to those of the inputs. It can run once."""
        with self._forward.device.sole_writer():
            return BackwardPass(self._forward).run(derivatives)


class Computation(NamedTuple):
    """A plan for a batch. A matrix has a row for each (key, sequence), in that order."""

    graph: RunnableGraph
    plan: Plan
    sequences: int

    @property
    def size(self) -> int:
        """The rows of its inputs."""
        return self.sequences * sum(map(len, self.plan.inputs.values()))

    def forward(
        self,
        inputs: Mapping[str, Matrix],
        training: bool = False,
        rng: Generator | None = None,
        to_update: Mapping[str, Component] | None = None,
        input_derivatives: Collection[str] = (),
        store_stats: bool = True,
        exact: bool = False,
        at_inference: Collection[str] = (),
        precisions: Precisions | None = None,
    ) -> Pass:
        """The inputs are only read. The precisions are the graph's, unless given. `PassOptions` explains the rest."""
        precisions = precisions or self.graph.precisions
        options = PassOptions(
            training, rng, to_update or {}, input_derivatives, store_stats, exact, at_inference, precisions
        )
        device = self.graph.device
        if self.graph.profile:
            self.graph.profile.shapes[self.plan, self.sequences] += 1
        with device.sole_writer():
            return Pass(ForwardPass(self.plan, self.sequences, device, inputs, options, self.graph.profile))

    @contextmanager
    def inferred(self, inputs: Mapping[str, np.ndarray]) -> Iterator[dict[str, Matrix]]:
        """The outputs at inference, which last to the end of the `with` block. It is replayed if it comes often."""
        graph = self.graph
        can_replay = not graph.profile and graph.watch.are_replayable()
        key = (self.plan, self.sequences, graph.precisions) if can_replay else None
        with graph.replays.run(key, graph.watch.attributes, self.size) as run:
            yield run.section(lambda matrices: self.forward(matrices).outputs, inputs)


class RunnableGraph(Graph):
    profile: Profile | None = None
    precisions: Precisions = FLOAT32

    def rebuild(self, nodes: Iterable[Node], components: Mapping[str, Component]) -> None:
        super().rebuild(nodes, components)
        self._plan = lru_cache(_PLANS_KEPT)(partial(_make_plan, self.topology))
        self._stream_planners: dict[tuple[str, int], StreamPlanner] = {}
        self._by_last_node: dict[str, Self] = {}
        self.watch = Watch(self.components.values())
        self.replays = Replays(self.device, _PATIENCE)

    def with_output(self, node: str) -> Self:
        twin = super().with_output(node)
        twin.profile = self.profile
        twin.precisions = self.precisions
        return twin

    def ending_at(self, node: str) -> Self:
        """The same graph at each call, so that its plans and recordings are used again. Callers must not change it."""
        if node == "output":
            return self
        if node not in self._by_last_node:
            self._by_last_node[node] = self.with_output(node)
        twin = self._by_last_node[node]
        twin.profile, twin.precisions = self.profile, self.precisions
        return twin

    def pinned(self) -> Self:
        """One with the same components, plans and recordings, which later edits of this one leave as it is."""
        twin = object.__new__(type(self))
        vars(twin).update(vars(self))
        return twin

    def training_precisions(self, precision: str) -> Precisions:
        """For `Computation.forward` in a training step."""
        return fixed_precisions(self, available(self, precision, training=True))

    def computation(
        self,
        inputs: Mapping[str, Keys],
        outputs: Mapping[str, Keys],
        sequences: int = 1,
        deriv_times: DerivTimes = None,
    ) -> Computation:
        """How to get these keys of the output nodes from these of the input nodes."""
        if self.profile:
            self.profile.lap()
        plan = self._plan(_hashable(inputs), _hashable(outputs), deriv_times)
        if self.profile:
            self.profile.lap("(planning)")
        return Computation(self, plan, int(sequences))

    def stream_planner(self, node: str, subsampling: int) -> StreamPlanner:
        """The one that all streams of this node share, and with it their plans."""
        if (node, subsampling) not in self._stream_planners:
            self._stream_planners[node, subsampling] = StreamPlanner(self.ending_at(node), subsampling)
        return self._stream_planners[node, subsampling]


def _hashable(keys: Mapping[str, Keys]) -> _HashableKeys:
    return tuple((name, array.tobytes()) for name, array in keys.items())


def _make_plan(topology: Topology, inputs: _HashableKeys, outputs: _HashableKeys, deriv_times: DerivTimes) -> Plan:
    def arrays(keys: _HashableKeys) -> dict[str, Keys]:
        return {name: np.frombuffer(data, np.int64) for name, data in keys}

    return Plan(topology, arrays(inputs), arrays(outputs), deriv_times)
