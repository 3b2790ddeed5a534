"""A whole network as a function of numpy arrays, with its exact gradient."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from nnet.components import RunningStatistics, UpdatableComponent
from nnet.devices import Matrix
from nnet.errors import ConfigError
from nnet.graph.building import Seed
from nnet.indexes import frames
from nnet.runtime.chunks import ComputeOptions
from nnet.runtime.inference import checked_array
from nnet.runtime.runnable import Computation, RunnableGraph

_STATS_KEPT = 0.8  # the weight that running statistics keep after each pass, as in Kaldi's training step


class Gradients(NamedTuple):
    """`weights` is nested as `Network.weights()` is, with the trained arrays only. `inputs` is by input node."""

    weights: dict[str, dict[str, np.ndarray]]
    inputs: dict[str, np.ndarray]


BackwardFunction: TypeAlias = Callable[[ArrayLike], Gradients]


class Differentiation:
    """One forward pass on a batch, whose `y` is [batch, time, dim], and its backward pass."""

    def __init__(
        self,
        graph: RunnableGraph,
        x: np.ndarray,
        ivectors: np.ndarray | None,
        training: bool,
        subsampling: int,
        embedding: bool,
        rng: Seed,
        differentiate: bool,
    ) -> None:
        self._device = graph.device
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
        computation = graph.computation(keys, {"output": frames(0, output_times.stop, output_times.step)}, sequences)

        trained = graph.updatable() if differentiate else {}
        self._gradients = {name: _empty_gradient(component) for name, component in trained.items()}
        derived_inputs = list(inputs) if differentiate else []
        generator = np.random.default_rng(rng)
        self._pass = computation.forward(inputs, training, generator, self._gradients, derived_inputs, exact=True)
        self.y = self._from_rows(self._pass.outputs["output"])
        if training:
            _decay_statistics(computation)

    def backward(self, dy: np.ndarray) -> Gradients:
        if not self._pass.outputs:
            raise ConfigError("backward can run once for each forward")
        d_inputs = self._pass.backward({"output": self._to_rows(dy)})
        inputs = {name: derivative.numpy() for name, derivative in d_inputs.items()}
        dx = np.zeros(self._input_shape, self._device.dtype)
        np.add.at(dx.swapaxes(0, 1), self._source_frames, self._from_rows(d_inputs["input"]).swapaxes(0, 1))
        inputs["input"] = dx
        weights = {
            name: {field: matrix.numpy() for field, matrix in gradient.parameters().items()}
            for name, gradient in self._gradients.items()
        }
        return Gradients(weights, inputs)

    def _to_rows(self, batch: np.ndarray) -> Matrix:
        return self._device.matrix(batch.swapaxes(0, 1).reshape(-1, batch.shape[2]))

    def _from_rows(self, rows: Matrix) -> np.ndarray:
        sequences = self._input_shape[0]
        return np.ascontiguousarray(rows.numpy().reshape(-1, sequences, rows.cols).swapaxes(0, 1))


def _empty_gradient(component: UpdatableComponent) -> UpdatableComponent:
    gradient = component.copy()
    gradient.scale(0.0)
    gradient.set_as_gradient()
    return gradient


def _decay_statistics(computation: Computation) -> None:
    """Of the components that have just stored some."""
    for name in {node.component for node in computation.plan.nodes.values() if node.component}:
        component = computation.graph.components[name]
        if isinstance(component, RunningStatistics) and not component.test_mode:
            component.scale(_STATS_KEPT)


def _checked_batch(values: ArrayLike, what: str, ndim: int, dim: int, is_batch: bool) -> np.ndarray:
    """With the batch as its first axis, even if there is none."""
    array = np.asarray(values)
    if is_batch and (not array.ndim or not len(array)):
        raise ConfigError(f"{what} must have an entry for each sequence of the batch, not shape {list(array.shape)}")
    return np.stack([checked_array(each, what, ndim, dim) for each in (array if is_batch else [array])])


def forward(
    graph: RunnableGraph,
    x: ArrayLike,
    ivector: ArrayLike | None,
    training: bool,
    subsampling: int,
    embedding: bool,
    rng: Seed,
    differentiate: bool = True,
) -> tuple[np.ndarray, BackwardFunction]:
    """See `Network.forward`. Unless it is to `differentiate`, nothing is kept for the backward pass."""
    subsampling = ComputeOptions(frame_subsampling_factor=subsampling).frame_subsampling_factor
    graph.context()  # this refuses a network without `input` and `output`
    dims, is_batch = graph.input_dims, np.ndim(x) == 3
    if (ivector is None) == ("ivector" in dims):
        raise ConfigError("the network needs an i-vector" if ivector is None else "the network takes no i-vector")
    batch = _checked_batch(x, "the features", 2, dims["input"], is_batch)
    ivectors = None if ivector is None else _checked_batch(ivector, "the i-vector", 1, dims["ivector"], is_batch)
    if ivectors is not None and len(ivectors) != len(batch):
        raise ConfigError(f"there are {len(ivectors)} i-vectors for a batch of {len(batch)}")

    run = Differentiation(graph, batch, ivectors, bool(training), subsampling, embedding, rng, differentiate)
    y = run.y[:, 0] if embedding else run.y
    y = y if is_batch else y[0]

    def backward(dy: ArrayLike) -> Gradients:
        if np.shape(dy) != y.shape:
            raise ConfigError(f"dy has shape {list(np.shape(dy))}, but the output has {list(y.shape)}")
        weights, inputs = run.backward(np.reshape(dy, run.y.shape))
        return Gradients(weights, inputs if is_batch else {name: array[0] for name, array in inputs.items()})

    return y, backward
