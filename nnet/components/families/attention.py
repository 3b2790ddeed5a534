"""Self-attention over a few neighbouring frames."""

from __future__ import annotations

from typing import Any, NamedTuple, Self

import numpy as np

from nnet import limits
from nnet.components.across_time import ReadsOffsets
from nnet.components.call import Call
from nnet.components.families.activation import SoftmaxComponent
from nnet.components.fields import BOOL, DOUBLE_MATRIX, DOUBLE_VECTOR, FLOAT, INT, field, statistic
from nnet.components.flags import Property
from nnet.components.options import Options
from nnet.devices import Expr, Matrix, added, assign, column_sum, kernel, log, maximum, row_sum, total


@kernel
def _match(a: Expr, b: Expr, scale: Expr) -> Expr:
    return row_sum(a * b) * scale


@kernel
def _softmax(matches: Expr, positions: Expr) -> Expr:
    return SoftmaxComponent.function(matches + positions)


@kernel
def _softmax_backward(weights: Expr, through_values: Expr, direct: Expr) -> Expr:
    return SoftmaxComponent.derivative(weights, through_values + direct)


@kernel
def _weighted(x: Expr, weight: Expr, scale: Expr) -> Expr:
    return x * (weight * scale)


@kernel
def _weight_sums(weights: Expr) -> tuple[Expr, Expr]:
    return column_sum(weights), total(-weights * log(maximum(weights, 1e-20)))


class _Head(NamedTuple):
    """Views of x or dx. Keys and values are given for each offset."""

    keys: list[Matrix]
    values: list[Matrix]
    query: Matrix
    positions: Matrix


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
    num_left_inputs_required: int = field("NumLeftInputsRequired", INT, -1)
    num_right_inputs_required: int = field("NumRightInputsRequired", INT, -1)
    output_context: bool = field("OutputContext", BOOL, True)
    key_scale: float = field("KeyScale", FLOAT, -1.0)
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
        return self.num_heads * (self.value_dim + self.context_dim * self.output_context)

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
        shapes = self.entropy_stats.cols, *self.posterior_stats.shape
        empty = not self.entropy_stats.size and not self.posterior_stats.size
        self.require(empty or shapes == (self.num_heads, self.num_heads, self.context_dim), "the statistics do not fit")

    def details(self) -> list[str]:
        names = "num-heads time-stride key-dim value-dim num-left-inputs num-right-inputs context-dim"
        names += " num-left-inputs-required num-right-inputs-required output-context"
        items = super().details() + [
            f"{name}={getattr(self, name.replace('-', '_'))}".lower() for name in names.split()
        ]
        items.append(f"key-scale={self.key_scale:g}")
        if self.stats_count:
            rows = [*self.entropy_stats.numpy(), *self.posterior_stats.numpy()[:5]]
            labels = ["entropy", *(f"posterior-stats[{head}]" for head in range(5))]
            items += [
                f"{label}={','.join(f'{v / self.stats_count:g}' for v in row)}" for label, row in zip(labels, rows)
            ]
            items.append(f"stats-count={self.stats_count:g}")
        return items

    def _heads(self, x: Matrix, rows: int, call: Call) -> list[_Head]:
        heads, key, value = [], self.key_dim, self.value_dim
        for columns in x.split(self.num_heads):
            taps = call.at_offsets(columns)
            keys, values = [tap.columns(0, key) for tap in taps], [tap.columns(key, value) for tap in taps]
            now = taps[self.num_left_inputs]
            heads.append(_Head(keys, values, now.columns(key + value, key), now[:, 2 * key + value :]))
        return heads

    def propagate(self, x: Matrix, y: Matrix, call: Call) -> None:
        call.memo = [self.device.empty(y.rows, self.context_dim) for _ in range(self.num_heads)]
        for head, out, weights in zip(self._heads(x, y.rows, call), y.split(self.num_heads), call.memo):
            columns = weights.split(self.context_dim)
            for key, weight in zip(head.keys, columns):
                _match(head.query, key, self.key_scale, out=weight)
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
            sums = self.posterior_stats.row_range(head, 1), self.entropy_stats.columns(head, 1)
            _weight_sums(weights, out=tuple(map(added, sums)))
        self.stats_count += y.rows

    def backprop(self, x: Matrix, y: Matrix, dy: Matrix, dx: Matrix | None, to_update: Self | None, call: Call) -> None:
        if dx is None:
            return
        heads = self._heads(x, dy.rows, call), self._heads(dx, dy.rows, call), dy.split(self.num_heads), call.memo
        for head, d_head, d_out, weights in zip(*heads):
            d_value, d_scores = d_out.columns(0, self.value_dim), self.device.empty(*weights.shape)
            d_columns = d_scores.split(self.context_dim)
            for value, total_value, weight, column in zip(
                head.values, d_head.values, weights.split(weights.cols), d_columns
            ):
                _match(d_value, value, 1.0, out=column)
                assign(total_value, d_value, weight, add=True)
            _softmax_backward(
                weights, d_scores, d_out[:, self.value_dim :] if self.output_context else 0.0, out=d_scores
            )
            assign(d_head.positions, d_scores, add=True)
            for key, d_key, column in zip(head.keys, d_head.keys, d_columns):
                _weighted(key, column, self.key_scale, out=added(d_head.query))
                _weighted(head.query, column, self.key_scale, out=added(d_key))

    @classmethod
    def random_config(cls, rng: np.random.Generator) -> dict[str, Any]:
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
