"""Scaling to a given size: of each row, or of each column over the minibatch."""

from __future__ import annotations

import logging
from typing import NamedTuple, Self

import numpy as np

from nnet.components.config_keys import config_key
from nnet.components.contract.base import Component
from nnet.components.contract.call import Call
from nnet.components.contract.flags import IN_PLACE, Property
from nnet.components.contract.protocols import RecomputesOutput, RunningStatistics
from nnet.components.fields import BOOL, DOUBLE, FLOAT, INT, VECTOR, average, field, legacy, statistic
from nnet.components.options import Keywords, Options
from nnet.components.standalone import require_alike
from nnet.components.summary import settings, summarize_vector
from nnet.devices import Expr, Matrix, assign, column_sum, kernel, log, maximum, row_sum, sqrt, where
from nnet.devices.kernels.storage import BF16
from nnet.devices.replay.recording import on_host

_FLOOR = 2.0**-66  # of a row's mean square
_CONTIGUOUS = Property.INPUT_CONTIGUOUS | Property.OUTPUT_CONTIGUOUS


@kernel
def _normalize(x: Expr, dim: Expr, target: Expr) -> tuple[Expr, Expr]:
    """y, and the logarithm of the root mean square of x."""
    ratio = sqrt(maximum(row_sum(x * x) / (dim * target * target), _FLOOR))  # the root mean square, over the target
    return x * (1 / ratio), log(ratio * target)


@kernel
def _normalize_backward(x: Expr, dy: Expr, d_log: Expr | None, dim: Expr, target: Expr) -> Expr:
    """With y = f x and f proportional to 1 / |x|: dx = f (dy - x (x . dy) / |x|^2), unless f is at its limit."""
    squares = row_sum(x * x)
    ratio = squares / (dim * target * target)
    factor = 1 / sqrt(maximum(ratio, _FLOOR))
    along = where(ratio > _FLOOR, -factor * (row_sum(x * dy) / squares), 0)
    if d_log is not None:
        along = along + d_log / maximum(squares, dim * _FLOOR)
    return factor * dy + along * x


class NormalizeComponent(Component):
    """Scales each row, or each block of a row, to a root mean square of `target-rms`.

    With `add-log-stddev`, each block is followed by the logarithm of the root mean square that it had.
    """

    dim: int = field("InputDim", INT, key=False, absent=0)
    _older_dim = legacy("Dim", INT, into="dim")
    block_dim: int = field("BlockDim", INT, key=False, absent=lambda self: self.dim, omit=True)
    target_rms: float = field("TargetRms", FLOAT, 1.0, absent=1.0)
    add_log_stddev: bool = field("AddLogStddev", BOOL, False, absent=False)
    _value_avg = legacy("ValueAvg", VECTOR)
    _deriv_avg = legacy("DerivAvg", VECTOR)
    _count = legacy("Count", DOUBLE)
    _dim = config_key(about="required, unless there is an input-dim")
    _input_dim = config_key(about="another name for dim")
    _block_dim = config_key(about="by default dim")

    @property
    def properties(self) -> Property:
        flags = Property.SIMPLE | Property.BACKPROP_NEEDS_INPUT
        if not self.add_log_stddev:
            flags |= IN_PLACE
        if self.block_dim != self.dim:
            flags |= _CONTIGUOUS
        return flags

    @property
    def output_dim(self) -> int:
        return self.dim + self.dim // self.block_dim if self.add_log_stddev else self.dim

    def initialize(self, options: Options) -> None:
        self.dim = options.dim("input-dim" if "input-dim" in options else "dim")
        self.block_dim = options.dim("block-dim", self.dim)

    def check(self) -> None:
        self.require(self.block_dim > 0 and self.dim % self.block_dim == 0, "block-dim must divide dim")
        self.require(0 < self.target_rms < np.inf, "target-rms must be positive")

    def details(self) -> list[str]:
        items = super().details() + settings(target_rms=self.target_rms, add_log_stddev=self.add_log_stddev)
        if self.block_dim != self.dim:
            items += settings(block_dim=self.block_dim)
        return items

    def _parts(self, output: Matrix) -> tuple[Matrix, Matrix | None]:
        """With a row per block: the scaled values, and the logarithms if there are any."""
        if not self.add_log_stddev:
            return output.blocks(self.block_dim), None
        blocks = output.blocks(self.block_dim + 1)
        return blocks.columns(0, self.block_dim), blocks.columns(self.block_dim, 1)

    def propagate(self, x: Matrix, y: Matrix, call: Call) -> None:
        _normalize(x.blocks(self.block_dim), self.block_dim, self.target_rms, out=self._parts(y))

    def backprop(self, x: Matrix, y: Matrix, dy: Matrix, dx: Matrix | None, to_update: Self | None, call: Call) -> None:
        if dx is not None:
            width = self.block_dim
            _normalize_backward(x.blocks(width), *self._parts(dy), width, self.target_rms, out=dx.blocks(width))

    @classmethod
    def random_config(cls, rng: np.random.Generator) -> Keywords:
        block_dim = rng.integers(3, 40)
        return {
            "dim": block_dim * rng.integers(1, 4),
            "block_dim": block_dim,
            "target_rms": rng.choice([1, 0.5]),
            "add_log_stddev": rng.random() < 0.5,
        }


@kernel
def _mean(x: Expr, weight: Expr) -> Expr:
    return column_sum(x * weight)


@kernel
def _variance(x: Expr, mean: Expr, weight: Expr) -> Expr:
    """In a second pass, as E[x^2] - mean^2 cancels to noise in a column that hardly varies."""
    centred = x - mean
    return column_sum(centred * weight * centred)


@kernel
def _centred(mean: Expr, mean_square: Expr) -> Expr:
    return maximum(mean_square - mean * mean, 0)


@kernel
def _mean_and_product(a: Expr, b: Expr, weight: Expr) -> tuple[Expr, Expr]:
    """The column means of a and of a * b."""
    return column_sum(a * weight), column_sum(a * weight * b)


@kernel
def _gain(variance: Expr, epsilon: Expr, target: Expr) -> Expr:
    return target / sqrt(maximum(variance, 0) + epsilon)


@kernel
def _scale_and_offset(mean: Expr, variance: Expr, epsilon: Expr, target: Expr) -> tuple[Expr, Expr]:
    gain = _gain(variance, epsilon, target)
    return gain, -mean * gain


@kernel
def _standardize(x: Expr, mean: Expr, gain: Expr) -> Expr:
    return (x - mean) * gain


def _standardized(kept: Expr, mean: Expr | None, gain: Expr) -> Expr:
    """y, from whichever the forward pass kept: x if there is a `mean`, and otherwise y itself."""
    return kept if mean is None else _standardize(kept, mean, gain)


@kernel
def _means_for_backward(kept: Expr, mean: Expr | None, gain: Expr, dy: Expr, weight: Expr) -> tuple[Expr, Expr]:
    return _mean_and_product(dy, _standardized(kept, mean, gain), weight)


@kernel
def _standardize_backward(
    kept: Expr, mean: Expr | None, gain: Expr, dy: Expr, mean_dy: Expr, mean_y_dy: Expr, target: Expr
) -> Expr:
    """What is left of dy after the parts that would only change the mean and the variance."""
    y = _standardized(kept, mean, gain)
    return (dy - mean_dy - y * mean_y_dy * (1 / (target * target))) * gain


@kernel
def _scale_and_shift(x: Expr, scale: Expr, offset: Expr) -> Expr:
    return x * scale + offset


@kernel
def _pool(
    mean: Expr, variance: Expr, share: Expr, other_mean: Expr, other_variance: Expr, other_share: Expr
) -> tuple[Expr, Expr]:
    """The mean and variance of two sets of rows together."""
    gap = mean - other_mean
    within = variance * share + other_variance * other_share
    return mean * share + other_mean * other_share, within + gap * gap * share * other_share


class _Standardization(NamedTuple):
    """How one minibatch was standardized: y = (x - mean) * gain."""

    mean: Matrix
    variance: Matrix
    gain: Matrix


class BatchNormComponent(RunningStatistics, RecomputesOutput):
    """Gives each column a mean of 0 and a standard deviation of `target-rms`.

    Training uses the minibatch's own mean and variance, and stores them; inference and test mode use those stored.
    With `block-dim`, the columns at the same place in each block share their statistics.
    """

    dim: int = field("Dim", INT)
    block_dim: int = field("BlockDim", INT, lambda self: self.dim, about="by default dim")
    epsilon: float = field("Epsilon", FLOAT, float(np.float32(1e-3)))
    target_rms: float = field("TargetRms", FLOAT, 1.0)
    test_mode: bool = field("TestMode", BOOL, False)
    count: float = statistic("Count")
    stats_mean: Matrix = average("StatsMean", "count")
    stats_var: Matrix = average("StatsVar", "count")  # centred, so it needs an `add` of its own

    can_recompute = True
    _inference: tuple[Matrix, Matrix] | None = None
    _warned = False

    def __setattr__(self, name: str, value: object) -> None:
        """Whatever changes the statistics also sets the count, and so drops what was derived from them."""
        super().__setattr__("_inference", None)
        super().__setattr__(name, value)

    @property
    def properties(self) -> Property:
        flags = Property.SIMPLE | IN_PLACE
        if self.test_mode:
            return flags
        flags |= Property.BACKPROP_NEEDS_OUTPUT | Property.USES_MEMO | Property.STORES_STATS
        return flags if self.block_dim == self.dim else flags | _CONTIGUOUS

    def initialize(self, options: Options) -> None:
        dim = options.dim("dim")
        self.block_dim = dim if self.block_dim == -1 else options.dim("block-dim", dim)
        self.stats_mean = self.device.matrix(np.zeros(self.block_dim))
        self.stats_var = self.device.matrix(np.zeros(self.block_dim))

    def check(self) -> None:
        self.require(self.block_dim > 0 and self.dim % self.block_dim == 0, "block-dim must divide dim")
        self.require(0 < self.epsilon < np.inf, "epsilon must be positive")
        self.require(0 < self.target_rms < np.inf, "target-rms must be positive")
        for stats in (self.stats_mean, self.stats_var):
            self.require(stats.cols == self.block_dim, f"{stats.cols} statistics do not fit block-dim={self.block_dim}")

    def details(self) -> list[str]:
        items = settings(dim=self.dim, block_dim=self.block_dim, epsilon=self.epsilon, target_rms=self.target_rms)
        items += settings(count=self.count, test_mode=self.test_mode)
        if self.count > 0:
            stddev = np.sqrt(np.maximum(self.stats_var.numpy(), 0))
            items += [f"data-mean={summarize_vector(self.stats_mean)}", f"data-stddev={summarize_vector(stddev)}"]
        return items

    def scale_and_offset(self) -> tuple[Matrix, Matrix]:
        """Two rows of `dim` numbers, such that y = x * scale + offset at inference. Do not change them.

        The same pair comes back until a field is set or the statistics change.
        """
        if self._inference is None:
            if not self.count and not self._warned:
                self._warned = True
                logging.getLogger("nnet").warning("a batch-norm has no statistics yet: using mean 0 and variance 1")
            stats = (self.stats_mean, self.stats_var) if self.count else (0.0, 1.0)
            scale, offset = self.device.empty(1, self.dim), self.device.empty(1, self.dim)
            blocks = scale.blocks(self.block_dim), offset.blocks(self.block_dim)
            _scale_and_offset(*stats, self.epsilon, self.target_rms, out=blocks)
            self._inference = scale, offset
        return self._inference

    def propagate(self, x: Matrix, y: Matrix, call: Call) -> None:
        if self.test_mode or not call.training:
            scale, offset = self.scale_and_offset()
            _scale_and_shift(x, scale, offset, out=y)
            if call.exact:  # another pass may change the statistics before this one's backprop
                call.memo = scale
            return
        x = x.blocks(self.block_dim)
        mean, variance, gain = (self.device.empty(1, x.cols) for _ in range(3))
        call.memo = _Standardization(mean, variance, gain)
        if x.storage_type is BF16:  # one pass will do: x's own rounding is far larger than what the sums lose
            _mean_and_product(x, x, 1 / x.rows, out=(mean, variance))
            _centred(mean, variance, out=variance)
        else:
            _mean(x, 1 / x.rows, out=mean)
            _variance(x, mean, 1 / x.rows, out=variance)
        _gain(variance, self.epsilon, self.target_rms, out=gain)
        _standardize(x, mean, gain, out=y.blocks(x.cols))

    def store_stats(self, x: Matrix, y: Matrix, call: Call) -> None:
        if isinstance(call.memo, _Standardization):
            self._include(call.memo.mean, call.memo.variance, y.size // self.block_dim)

    def backprop(self, x: Matrix, y: Matrix, dy: Matrix, dx: Matrix | None, to_update: Self | None, call: Call) -> None:
        if dx is None:
            return
        if self.test_mode or not call.training:
            assign(dx, dy, self.scale_and_offset()[0] if call.memo is None else call.memo)
            return
        kept, dy, dx = (matrix.blocks(self.block_dim) for matrix in (y or x, dy, dx))
        output = kept, None if y else call.memo.mean, call.memo.gain
        means = self.device.empty(1, dy.cols), self.device.empty(1, dy.cols)
        _means_for_backward(*output, dy, 1 / dy.rows, out=means)
        _standardize_backward(*output, dy, *means, self.target_rms, out=dx)

    def _include(self, mean: Matrix, variance: Matrix, count: float) -> None:
        """Bring in the statistics of `count` more rows."""

        def add_to_count() -> tuple[float, float]:
            before, whole = self.count, self.count + count
            self.count = whole
            return (before / whole, count / whole) if whole else (0.0, 0.0)

        my_share, their_share = on_host(add_to_count)
        mine = self.stats_mean, self.stats_var
        _pool(*mine, my_share, mean, variance, their_share, out=mine)

    def add(self, alpha: float, other: Self) -> None:
        require_alike(self, other)
        self.require(other.block_dim == self.block_dim, "statistics with different block-dims cannot be added")
        self._include(other.stats_mean, other.stats_var, float(alpha) * other.count)

    def zero_stats(self) -> None:
        """In test mode the statistics define the function, and stay."""
        if not self.test_mode:
            super().zero_stats()

    @classmethod
    def random_config(cls, rng: np.random.Generator) -> Keywords:
        block_dim = rng.integers(1, 40)
        return {
            "dim": block_dim * rng.integers(1, 4),
            "block_dim": block_dim,
            "epsilon": rng.choice([0.001, 0.1]),
            "target_rms": rng.choice([1, 0.5]),
            "test_mode": rng.random() < 0.25,
        }
