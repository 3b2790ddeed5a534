"""Self-attention over a few neighbouring frames."""

from __future__ import annotations

from typing import NamedTuple, Self

import numpy as np

from nnet import limits
from nnet.components.arithmetic import count_rows
from nnet.components.contract.across_time import ReadsOffsets
from nnet.components.contract.call import Call
from nnet.components.contract.flags import Property
from nnet.components.families.activation import SoftmaxComponent
from nnet.components.fields import BOOL, DOUBLE_MATRIX, DOUBLE_VECTOR, FLOAT, INT, field, statistic
from nnet.components.options import Keywords, Options
from nnet.devices import Expr, Matrix, added, assign, column_sum, kernel, log, maximum, row_sum, total

_HEADS_IN_INFO = 5


@kernel
def _scaled_dot(a: Expr, b: Expr, scale: Expr) -> Expr:
    return row_sum(a * b) * scale


@kernel
def _softmax(dots: Expr, positions: Expr) -> Expr:
    return SoftmaxComponent.function(dots + positions)


@kernel
def _softmax_backward(weights: Expr, through_values: Expr, direct: Expr) -> Expr:
    return SoftmaxComponent.derivative(weights, through_values + direct)


@kernel
def _weighted(x: Expr, weight: Expr, scale: Expr) -> Expr:
    return x * (weight * scale)


@kernel
def _weight_sums(weights: Expr) -> tuple[Expr, Expr]:
    """The sum of each offset's weights, and that of the entropies."""
    return column_sum(weights), total(-weights * log(maximum(weights, 1e-20)))


class _Head(NamedTuple):
    """Views of x or dx. Keys and values are given for each offset."""

    keys: list[Matrix]
    values: list[Matrix]
    query: Matrix
    positions: Matrix  # a score for each offset


class RestrictedAttentionComponent(ReadsOffsets):
    """Each head's input is (key, value, query, a score for each offset), and its output is (value, weights).

    The weights are the softmax over offsets of key-scale * query . key + score. A missing frame is zeros.
    """

    properties = (
        Property.REORDERS_INDEXES
        | Property.BACKPROP_NEEDS_INPUT
        | Property.PROPAGATE_ADDS
        | Property.BACKPROP_ADDS
        | Property.STORES_STATS
        | Property.USES_MEMO
    )
    num_heads: int = field("NumHeads", INT, 1)
    key_dim: int = field("KeyDim", INT)
    value_dim: int = field("ValueDim", INT)
    num_left_inputs: int = field("NumLeftInputs", INT)
    num_right_inputs: int = field("NumRightInputs", INT)
    time_stride: int = field("TimeStride", INT, 1)
    num_left_inputs_required: int = field("NumLeftInputsRequired", INT, -1, about="which means all")
    num_right_inputs_required: int = field("NumRightInputsRequired", INT, -1, about="which means all")
    output_context: bool = field("OutputContext", BOOL, True)
    key_scale: float = field("KeyScale", FLOAT, -1.0, about="which means 1 / sqrt(key-dim)")
    stats_count: float = statistic("StatsCount")
    entropy_stats: Matrix = statistic("EntropyStats", DOUBLE_VECTOR, ())
    posterior_stats: Matrix = statistic("PosteriorStats", DOUBLE_MATRIX, ())

    @property
    def context_dim(self) -> int:
        return self.num_left_inputs + 1 + self.num_right_inputs

    @property
    def input_dim(self) -> int:
        return self.num_heads * (2 * self.key_dim + self.value_dim + self.context_dim)

    @property
    def output_dim(self) -> int:
        return self.num_heads * (self.value_dim + self.context_dim if self.output_context else self.value_dim)

    @property
    def time_offsets(self) -> range:  # type: ignore[override]
        return self._offsets(self.num_left_inputs, self.num_right_inputs)

    @property
    def required_time_offsets(self) -> range:
        return self._offsets(self.num_left_inputs_required, self.num_right_inputs_required)

    def _offsets(self, left: int, right: int) -> range:
        return range(-left * self.time_stride, right * self.time_stride + 1, self.time_stride)

    def initialize(self, options: Options) -> None:
        if self.key_scale < 0:
            self.key_scale = float(np.float32(options.dim("key-dim") ** -0.5))
        if self.num_left_inputs_required < 0:
            self.num_left_inputs_required = self.num_left_inputs
        if self.num_right_inputs_required < 0:
            self.num_right_inputs_required = self.num_right_inputs

    def check(self) -> None:
        sizes = self.num_heads, self.key_dim, self.value_dim, self.time_stride, self.context_dim - 1
        self.require(min(sizes) > 0, "heads, dims, time-stride and the number of other inputs must be positive")
        self.require(self.context_dim <= limits.MAX_TERMS, f"it may attend to at most {limits.MAX_TERMS} frames")
        left, right = self.num_left_inputs_required, self.num_right_inputs_required
        valid = 0 <= left <= self.num_left_inputs and 0 <= right <= self.num_right_inputs
        self.require(valid, "the inputs required on each side must be from 0 to the number used")
        self.require(0 < self.key_scale < np.inf, "key-scale must be positive")
        if self.entropy_stats.size or self.posterior_stats.size:
            self.require(self.entropy_stats.cols == self.num_heads, "the statistics do not fit")
            self.require(self.posterior_stats.shape == (self.num_heads, self.context_dim), "the statistics do not fit")

    def details(self) -> list[str]:
        items = super().details() + self._info_of("num_heads", "time_stride", "key_dim", "value_dim")
        items += self._info_of("num_left_inputs", "num_right_inputs", "context_dim")
        items += self._info_of("num_left_inputs_required", "num_right_inputs_required", "output_context", "key_scale")
        if self.stats_count:
            for entropies in self.entropy_stats.numpy():
                items.append(f"entropy={self._listed_means(entropies)}")
            for head, posteriors in enumerate(self.posterior_stats.numpy()[:_HEADS_IN_INFO]):
                items.append(f"posterior-stats[{head}]={self._listed_means(posteriors)}")
            items += self._info_of("stats_count")
        return items

    def _listed_means(self, sums: np.ndarray) -> str:
        return ",".join(f"{value / self.stats_count:g}" for value in sums)

    def _heads(self, x: Matrix, call: Call) -> list[_Head]:
        key_dim, value_dim = self.key_dim, self.value_dim
        heads = []
        for columns in x.split(self.num_heads):
            frames = call.at_offsets(columns)
            now = frames[self.num_left_inputs]
            head = _Head(
                keys=[frame.columns(0, key_dim) for frame in frames],
                values=[frame.columns(key_dim, value_dim) for frame in frames],
                query=now.columns(key_dim + value_dim, key_dim),
                positions=now[:, 2 * key_dim + value_dim :],
            )
            heads.append(head)
        return heads

    def propagate(self, x: Matrix, y: Matrix, call: Call) -> None:
        call.memo = [self.device.empty(y.rows, self.context_dim) for _ in range(self.num_heads)]
        for head, out, weights in zip(self._heads(x, call), y.split(self.num_heads), call.memo):
            columns = weights.split(self.context_dim)
            for key, weight in zip(head.keys, columns):
                _scaled_dot(head.query, key, self.key_scale, out=weight)
            _softmax(weights, head.positions, out=weights)
            for value, weight in zip(head.values, columns):
                assign(out.columns(0, self.value_dim), value, weight, add=True)
            if self.output_context:
                assign(out[:, self.value_dim :], weights, add=True)

    def store_stats(self, x: Matrix, y: Matrix, call: Call) -> None:
        if not self.entropy_stats.size:
            self.entropy_stats, self.stats_count = self.device.zeros(1, self.num_heads), 0.0
            self.posterior_stats = self.device.zeros(self.num_heads, self.context_dim)
        for head, weights in enumerate(call.memo):
            posteriors, entropy = self.posterior_stats.row_range(head, 1), self.entropy_stats.columns(head, 1)
            _weight_sums(weights, out=(added(posteriors), added(entropy)))
        count_rows(self, "stats_count", y.rows)

    def backprop(self, x: Matrix, y: Matrix, dy: Matrix, dx: Matrix | None, to_update: Self | None, call: Call) -> None:
        if dx is None:
            return
        heads, d_heads = self._heads(x, call), self._heads(dx, call)
        for head, d_head, d_out, weights in zip(heads, d_heads, dy.split(self.num_heads), call.memo):
            self._backprop_head(head, d_head, d_out, weights)

    def _backprop_head(self, head: _Head, d_head: _Head, d_out: Matrix, weights: Matrix) -> None:
        d_mixture = d_out.columns(0, self.value_dim)
        d_context = d_out[:, self.value_dim :] if self.output_context else 0.0
        d_scores = self.device.empty(*weights.shape)  # at first it holds the derivative of the weights
        weight_columns, d_columns = weights.split(self.context_dim), d_scores.split(self.context_dim)
        for value, d_value, weight, d_weight in zip(head.values, d_head.values, weight_columns, d_columns):
            _scaled_dot(d_mixture, value, 1.0, out=d_weight)
            assign(d_value, d_mixture, weight, add=True)
        _softmax_backward(weights, d_scores, d_context, out=d_scores)
        assign(d_head.positions, d_scores, add=True)
        for key, d_key, d_score in zip(head.keys, d_head.keys, d_columns):
            _weighted(key, d_score, self.key_scale, out=added(d_head.query))
            _weighted(head.query, d_score, self.key_scale, out=added(d_key))

    @classmethod
    def random_config(cls, rng: np.random.Generator) -> Keywords:
        return {
            "num_heads": rng.integers(1, 4),
            "key_dim": rng.integers(1, 20),
            "value_dim": rng.integers(1, 20),
            "num_left_inputs": rng.integers(1, 3),
            "num_right_inputs": rng.integers(3),
            "time_stride": rng.integers(1, 3),
            "num_left_inputs_required": rng.choice([-1, 0]),
            "output_context": rng.random() < 0.5,
        }
