"""A whole network as a function of numpy arrays, with its exact gradient."""

from __future__ import annotations

import copy
from collections import Counter
from collections.abc import Callable, Collection, Mapping
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from nnet.components import BatchNormComponent, RunningStatistics
from nnet.components.contract.protocols import Container, leaves
from nnet.components.contract.updatable import empty_gradient
from nnet.components.standalone import as_array
from nnet.devices import Matrix
from nnet.errors import ConfigError
from nnet.graph.building import Seed
from nnet.graph.graph import Graph
from nnet.indexes import frames
from nnet.runtime.execution.parts import STATISTICS_KEPT, frozen_layers, has_statistics
from nnet.runtime.inference.embedding import check_pooling
from nnet.runtime.inputs import check_ivector_use, checked_array, ivectors_of_batch
from nnet.runtime.options import StreamOptions
from nnet.runtime.runner import Computation, Runner


class Gradients(NamedTuple):
    """`weights` is nested as `Network.weights()` is, with the trained arrays only. `inputs` is by input node."""

    weights: dict[str, dict[str, np.ndarray]]
    inputs: dict[str, np.ndarray]


BackwardFunction: TypeAlias = Callable[[ArrayLike], Gradients]
# By batch-norm: the weight that its statistics keep after a batch, or None to use them as at inference.
StatisticsKept: TypeAlias = Mapping[str, float | None]


class Differentiation:
    """One forward pass on a batch, whose `y` is [batch, time, dim], and its backward pass."""

    def __init__(
        self,
        runner: Runner,
        x: np.ndarray,
        ivectors: np.ndarray | None,
        training: bool,
        subsampling: int,
        embedding: bool,
        rng: Seed,
        differentiate: bool,
        kept: StatisticsKept,
    ) -> None:
        self._device, graph = runner.device, runner.graph
        self._input_shape = x.shape
        sequences, length, _ = x.shape
        left, right = graph.context()
        if embedding:
            output_times, input_times = range(1), range(length)
        else:
            output_times = range(0, length, subsampling)
            input_times = range(-left, output_times[-1] + right + 1)
        self._source_frames = np.clip(input_times, 0, length - 1)  # the ends are repeated, for context

        keys = {"input": frames(input_times.start, input_times.stop)}
        inputs = {"input": self._to_rows(x[:, self._source_frames])}
        if ivectors is not None:
            keys["ivector"] = frames(0, 1)
            inputs["ivector"] = self._device.matrix(ivectors)
        computation = runner.computation(keys, {"output": frames(0, output_times.stop, output_times.step)}, sequences)

        self._computation, self._inputs, self._training = computation, inputs, training
        kept = {**kept, **dict.fromkeys(frozen_statistics(graph))} if training else {}
        self._frozen = {name for name, weight in kept.items() if weight is None}
        norms = _storing_norms(computation, self._frozen) if training else {}
        generator = np.random.default_rng(rng)
        self._generator_at_start = copy.deepcopy(generator)
        self._run_forward(generator, differentiate, store_stats=True)
        self.y = self._from_rows(self._result.outputs["output"])
        for name, norm in norms.items():
            norm.scale(kept.get(name, STATISTICS_KEPT) or 0.0)

    def _run_forward(self, generator: np.random.Generator, differentiate: bool, store_stats: bool) -> None:
        trained = self._computation.graph.updatable() if differentiate else {}
        self._gradients = {name: empty_gradient(component) for name, component in trained.items()}
        self._result = self._computation.forward(
            self._inputs,
            self._training,
            generator,
            to_update=self._gradients,
            input_derivatives=list(self._inputs) if differentiate else [],
            store_stats=store_stats,
            exact=True,
            at_inference=self._frozen,
        )

    def backward(self, dy: np.ndarray) -> Gradients:
        is_first = bool(self._result.outputs)
        if not is_first:  # an earlier call has used up the tape, so repeat the pass, with the same dropout
            self._run_forward(copy.deepcopy(self._generator_at_start), differentiate=True, store_stats=False)
        d_inputs = self._result.backward({"output": self._to_rows(dy)})
        if is_first and self._training:
            self._store_inner_statistics()
        inputs = {name: derivative.numpy() for name, derivative in d_inputs.items()}
        dx = np.zeros(self._input_shape, self._device.dtype)
        np.add.at(dx.swapaxes(0, 1), self._source_frames, self._from_rows(d_inputs["input"]).swapaxes(0, 1))
        inputs["input"] = dx
        weights = {
            name: {field: matrix.numpy() for field, matrix in gradient.parameters().items()}
            for name, gradient in self._gradients.items()
        }
        return Gradients(weights, inputs)

    def _store_inner_statistics(self) -> None:
        """A container leaves its batch-norms' statistics with its gradient, in the backward pass."""
        for name, container in self._computation.graph.updatable().items():
            if isinstance(container, Container) and name in self._gradients:
                for member, twin in zip(container.children, leaves(self._gradients[name])):
                    is_kept = container.learning_rate_factor == 0 and has_statistics(member)
                    if isinstance(twin, RunningStatistics) and has_statistics(twin) and not is_kept:
                        member.add(1.0, twin)
                        member.scale(STATISTICS_KEPT)

    def _to_rows(self, batch: np.ndarray) -> Matrix:
        return self._device.matrix(batch.swapaxes(0, 1).reshape(-1, batch.shape[2]))

    def _from_rows(self, rows: Matrix) -> np.ndarray:
        sequences = self._input_shape[0]
        return np.ascontiguousarray(rows.numpy().reshape(-1, sequences, rows.cols).swapaxes(0, 1))


def frozen_statistics(graph: Graph) -> set[str]:
    """The batch-norms of frozen layers, which use and keep the statistics that they have, as in a run."""
    frozen = [name for name, component in graph.updatable().items() if component.learning_rate_factor == 0]
    if not frozen:
        return set()
    components = {name: graph.components[name] for name in frozen_layers(graph, ["output"], frozen)}
    return {name for name, each in components.items() if isinstance(each, RunningStatistics) and has_statistics(each)}


def _storing_norms(computation: Computation, frozen: Collection[str]) -> dict[str, RunningStatistics]:
    """The batch-norms that will use and store the statistics of this batch. It refuses a batch that is too small."""
    graph, plan = computation.graph, computation.plan
    rows: Counter[str] = Counter()
    for node in plan.nodes.values():
        if node.component and node.component not in frozen:
            rows[node.component] += len(plan.keys(node.name)) * computation.sequences
    norms = {}
    for name, count in rows.items():
        component = graph.components[name]
        if isinstance(component, RunningStatistics) and not component.test_mode:
            norms[name] = component
            if count == 1 and isinstance(component, BatchNormComponent) and component.block_dim == component.dim:
                raise ConfigError(
                    f"in training, '{name}' would have the statistics of just one row, and so ignore its input; "
                    "give a batch of several sequences, or use inference mode"
                )
    return norms


def _checked_batch(batch: np.ndarray, what: str, ndim: int, dim: int) -> np.ndarray:
    if not len(batch):
        raise ConfigError(f"{what} must have an entry for each sequence of the batch, not shape {list(batch.shape)}")
    return np.stack([checked_array(each, what, ndim, dim) for each in batch])


def forward(
    runner: Runner,
    x: ArrayLike,
    ivector: ArrayLike | None,
    training: bool,
    subsampling: int,
    embedding: bool,
    rng: Seed,
    differentiate: bool = True,
    kept: StatisticsKept | None = None,
) -> tuple[np.ndarray, BackwardFunction]:
    """See `Network.forward`. Unless it is to `differentiate`, nothing is kept for the backward pass."""
    graph = runner.graph
    subsampling = StreamOptions(frame_subsampling_factor=subsampling).frame_subsampling_factor
    graph.context()  # this refuses a network without `input` and `output`
    x = as_array(x, "the features")
    dims, is_batch = graph.input_dims, x.ndim == 3
    check_ivector_use(dims, is_given=ivector is not None)
    batch = _checked_batch(x if is_batch else x[None], "the features", 2, dims["input"])
    ivectors = None
    if ivector is not None:
        given = ivectors_of_batch(ivector, len(batch)) if is_batch else as_array(ivector, "the i-vector")[None]
        ivectors = _checked_batch(given, "the i-vector", 1, dims["ivector"])
    if embedding:
        check_pooling(runner, batch.shape[1])

    run = Differentiation(
        runner, batch, ivectors, bool(training), subsampling, embedding, rng, differentiate, kept or {}
    )
    y = run.y[:, 0] if embedding else run.y
    y = y if is_batch else y[0]

    def backward(dy: ArrayLike) -> Gradients:
        dy = as_array(dy, "dy")
        if dy.shape != y.shape:
            raise ConfigError(f"dy has shape {list(dy.shape)}, but the output has {list(y.shape)}")
        if dy.dtype.kind not in "fiub":
            raise ConfigError(f"dy must be real numbers, not {dy.dtype}")
        weights, inputs = run.backward(np.reshape(dy, run.y.shape))
        return Gradients(weights, inputs if is_batch else {name: array[0] for name, array in inputs.items()})

    return y, backward
