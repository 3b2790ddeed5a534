"""Noise that looks like speech to a network, made from the network alone.

A batch-norm stores the mean and variance of what reached it in training. Each feature is a mean, plus noise that
changes slowly, plus white noise. The mean and the sizes of both noises are fitted, so that the first batch-norm sees
its stored statistics again. I-vectors are drawn from their prior, the standard normal.
"""

from __future__ import annotations

import numpy as np

from nnet.components import BatchNormComponent
from nnet.components.contract.inheritance import is_built_in
from nnet.graph.edits.rewriting import remove_orphans
from nnet.graph.graph import Graph
from nnet.graph.nodes import ComponentNode
from nnet.runtime.execution.gradients import forward
from nnet.runtime.inference.embedding import pools_over_time
from nnet.runtime.runner import Runner

_CORRELATION = 0.95  # of the slow noise, between neighbouring frames
_FIRST_SIZES = 0, 0.9, 0.4  # of the three terms: a variance of 1, and a correlation of 0.8, as MFCCs have
_STEPS, _LEARNING_RATE = 120, 0.3
_SEQUENCES, _FRAMES = 24, 16  # in each step


class TypicalInput:
    """Without a trained batch-norm, the features have a mean of 0 and a standard deviation of about 1."""

    def __init__(self, graph: Graph) -> None:
        self._dims = graph.input_dims
        self._rng = np.random.default_rng(0)
        self._sizes = np.tile(_FIRST_SIZES, (self._dims["input"], 1))  # [feature, term]
        if head := _up_to_first_batch_norm(graph):
            self._fit(*head)

    def draw(self, sequences: int, frames: int) -> tuple[np.ndarray, np.ndarray | None]:
        """Features [sequences, frames, dim], and an i-vector for each sequence if the network takes them."""
        return np.vecdot(self._terms(sequences, frames), self._sizes), self._ivectors(sequences)

    def _terms(self, sequences: int, frames: int) -> np.ndarray:
        """[sequences, frames, dim, term]: 1, the slow noise and the white noise."""
        slow, white = self._rng.standard_normal((2, sequences, frames, self._dims["input"]))
        for t in range(1, frames):
            slow[:, t] = _CORRELATION * slow[:, t - 1] + np.sqrt(1 - _CORRELATION**2) * slow[:, t]
        return np.stack([np.ones_like(slow), slow, white], axis=-1)

    def _ivectors(self, sequences: int) -> np.ndarray | None:
        return self._rng.standard_normal((sequences, self._dims["ivector"])) if "ivector" in self._dims else None

    def _fit(self, head: Graph, norm: BatchNormComponent) -> None:
        """RMSProp on asinh(sizes), in which a few steps reach features of any size."""
        runner, mean_square = Runner(head), 0.0
        for step in range(_STEPS):
            terms, ivectors = self._terms(_SEQUENCES, _FRAMES), self._ivectors(_SEQUENCES)
            feats = np.vecdot(terms, self._sizes)
            y, backward = forward(runner, feats, ivectors, training=False, subsampling=1, embedding=False, rng=0)
            dx = backward(_mismatch_derivative(y, norm)).inputs["input"]
            gradient = np.einsum("std,stdk->dk", dx, terms)
            if not np.isfinite(gradient).all():  # NaN among the weights, which the job itself will show
                return
            mean_square += max(0.2, 1 / (step + 1)) * (gradient**2 - mean_square)
            move = _LEARNING_RATE * (1 - step / _STEPS) * gradient / np.sqrt(mean_square + 1e-30)
            self._sizes = np.sinh(np.arcsinh(self._sizes) - move)


@np.errstate(all="ignore")
def _mismatch_derivative(y: np.ndarray, norm: BatchNormComponent) -> np.ndarray:
    """Of mean^2 + (stddev - its value in training)^2, summed over the columns of the batch-norm's output y."""
    stored = np.maximum(norm.stats_var.numpy(), 0)
    wanted = norm.target_rms * np.sqrt(stored / (stored + norm.epsilon))
    rows = y.reshape(-1, norm.block_dim)
    mean, stddev = rows.mean(axis=0), rows.std(axis=0) + 1e-6
    return (mean + (stddev - wanted) * (rows - mean) / stddev).reshape(y.shape)


def _up_to_first_batch_norm(graph: Graph) -> tuple[Graph, BatchNormComponent] | None:
    """The network that ends at the first trained batch-norm after `input`, if it is differentiable frame by frame."""
    reached = {"input"}
    for name in (name for stage in graph.topology.stages(["output"]) for name in stage.names):
        node = graph.nodes[name]
        if reached.isdisjoint(node.sources):
            continue
        reached.add(name)
        norm = graph.components[node.component] if isinstance(node, ComponentNode) else None
        if isinstance(norm, BatchNormComponent) and norm.count:
            head = graph.with_output(name)
            remove_orphans(head)
            has_backprop = all(is_built_in(type(component)) for component in head.components.values())
            return (head, norm) if has_backprop and not pools_over_time(head.topology) else None
    return None
