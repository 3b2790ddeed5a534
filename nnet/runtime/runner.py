"""What it takes to run a graph: a precision for each layer, and the plans and recordings of the shapes that it meets.

    computation = runner.computation({"input": frames(-2, 12)}, {"output": frames(0, 10)}, sequences=4)
    result = computation.forward({"input": x}, training=True, to_update=gradients)
    result.backward({"output": dy})

Threads may share a runner. A plan never changes, and a run that finds the recordings in use goes without them.
"""

from __future__ import annotations

from collections.abc import Collection, Hashable, Iterator, Mapping
from contextlib import contextmanager
from functools import lru_cache, partial
from typing import TYPE_CHECKING, NamedTuple, TypeAlias

import numpy as np

from nnet.components import Component
from nnet.devices import Matrix
from nnet.devices.replay.routines import Recorded, Replays
from nnet.graph.graph import Graph
from nnet.graph.topology import Topology
from nnet.indexes import Keys
from nnet.runtime.execution.backward import BackwardPass
from nnet.runtime.execution.forward import ForwardPass, PassOptions
from nnet.runtime.execution.profile import Profile
from nnet.runtime.execution.watch import Watch
from nnet.runtime.planning.plan import DerivTimes, Plan
from nnet.runtime.precision.precisions import FLOAT32, Precisions, available, fixed_precisions

if TYPE_CHECKING:
    from numpy.random import Generator

    from nnet.runtime.streaming.stream_plan import StreamPlanner

_PLANS_KEPT = 128
_RECORDINGS_KEPT = 64  # utterances that are computed one by one come in 16 sizes for each doubling of their length
_PATIENCE = 2  # plain runs of a computation, before it is likely to come often enough to repay its recording

_HashableKeys: TypeAlias = tuple[tuple[str, bytes], ...]


class ForwardResult:
    """A finished forward pass. `outputs` has a matrix for each output node; leave them unchanged until `backward`."""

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

    runner: Runner
    plan: Plan
    sequences: int

    @property
    def graph(self) -> Graph:
        return self.runner.graph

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
    ) -> ForwardResult:
        """The inputs are only read. The precisions are the runner's, unless given. `PassOptions` explains the rest."""
        precisions = precisions or self.runner.precisions
        options = PassOptions(
            training, rng, to_update or {}, input_derivatives, store_stats, exact, at_inference, precisions
        )
        device, profile = self.runner.device, self.runner.profile
        if profile:
            profile.shapes[self.plan, self.sequences] += 1
        with device.sole_writer():
            return ForwardResult(ForwardPass(self.plan, self.sequences, device, inputs, options, profile))

    @contextmanager
    def inferred(self, inputs: Mapping[str, np.ndarray]) -> Iterator[dict[str, Matrix]]:
        """The outputs at inference, which last to the end of the `with` block. A frequent shape is replayed."""
        with self.runner.replays.run(self._replay_key(), self.runner.watch.attributes, self.size) as run:
            yield run.section(lambda matrices: self.forward(matrices).outputs, inputs)

    def recorded(self) -> Recorded | None:
        """The recording that `inferred` would replay, if there is one."""
        return self.runner.replays.recorded(self._replay_key(), self.runner.watch.attributes)

    def _replay_key(self) -> Hashable | None:
        runner = self.runner
        can_replay = not runner.profile and runner.watch.are_replayable()
        return (self.plan, self.sequences, runner.precisions) if can_replay else None


class Runner:
    """Made by `Network.runner`. Its `graph` has the network's own components, and nodes that are never edited."""

    def __init__(self, graph: Graph, precisions: Precisions = FLOAT32) -> None:
        self.graph = graph
        self.device = graph.device
        self.precisions = precisions
        self.profile: Profile | None = None
        self.watch = Watch(graph.components.values())
        self.replays = Replays(graph.device, _PATIENCE, _RECORDINGS_KEPT)
        self._plan = lru_cache(_PLANS_KEPT)(partial(_make_plan, graph.topology))
        self._stream_planners: dict[int, StreamPlanner] = {}

    def training_precisions(self, precision: str) -> Precisions:
        """The precision of each layer in a training step, for `Computation.forward`."""
        return fixed_precisions(self.graph, available(self.graph, precision, training=True))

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

    def stream_planner(self, subsampling: int) -> StreamPlanner:
        """All streams with this subsampling share one planner, and so their plans."""
        from nnet.runtime.streaming.stream_plan import StreamPlanner

        if subsampling not in self._stream_planners:
            self._stream_planners[subsampling] = StreamPlanner(self.graph, subsampling)
        return self._stream_planners[subsampling]


def _hashable(keys: Mapping[str, Keys]) -> _HashableKeys:
    return tuple((name, array.tobytes()) for name, array in keys.items())


def _make_plan(topology: Topology, inputs: _HashableKeys, outputs: _HashableKeys, deriv_times: DerivTimes) -> Plan:
    def arrays(keys: _HashableKeys) -> dict[str, Keys]:
        return {name: np.frombuffer(data, np.int64) for name, data in keys}

    return Plan(topology, arrays(inputs), arrays(outputs), deriv_times)
