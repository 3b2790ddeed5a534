"""Means and standard deviations over time, in Kaldi's two stages: sums over short periods, then over a window."""

from __future__ import annotations

from typing import Self

import numpy as np

from nnet import limits
from nnet.components.contract.across_time import ReadsWindow, Windows
from nnet.components.contract.call import Call
from nnet.components.contract.flags import Property
from nnet.components.fields import BOOL, FLOAT, INT, field
from nnet.components.options import Keywords
from nnet.devices import Expr, Matrix, fill, kernel, log, maximum, sqrt, where
from nnet.indexes import Keys, Mask, time_of


@kernel
def _moments(x: Expr) -> tuple[Expr, Expr]:
    return x, x * x


@kernel
def _moments_backward(x: Expr, d_sum: Expr, d_squares: Expr) -> Expr:
    return d_sum + 2 * x * d_squares


@kernel
def _log(count: Expr) -> Expr:
    return log(count)


@kernel
def _divided(x: Expr, count: Expr) -> Expr:
    return x * (1 / count)


@kernel
def _mean_and_stddev(sums: Expr, squares: Expr, count: Expr, floor: Expr) -> tuple[Expr, Expr]:
    mean = _divided(sums, count)
    return mean, sqrt(maximum(_divided(squares, count) - mean * mean, floor))


@kernel
def _mean_and_stddev_backward(
    mean: Expr, stddev: Expr, d_mean: Expr, d_stddev: Expr, count: Expr, floor: Expr | None
) -> tuple[Expr, Expr]:
    """The derivatives of the sums and of the sums of squares. Kaldi's ignore the floor of the variance."""
    d_variance = 0.5 * d_stddev / stddev
    if floor is not None:
        d_variance = where(stddev > sqrt(floor), d_variance, 0)
    return _divided(d_mean - 2 * mean * d_variance, count), _divided(d_variance, count)


class StatisticsExtractionComponent(ReadsWindow):
    """For each `output-period`: the number of frames, their sum, and with `include-variance` their sum of squares."""

    input_dim: int = field("InputDim", INT)
    input_period: int = field("InputPeriod", INT, 1)
    output_period: int = field("OutputPeriod", INT, 1)
    include_variance: bool = field("IncludeVarinance", BOOL, True)  # Kaldi's spelling

    @property
    def properties(self) -> Property:
        return Property.BACKPROP_NEEDS_INPUT if self.include_variance else Property(0)

    @property
    def output_dim(self) -> int:
        return 1 + (2 * self.input_dim if self.include_variance else self.input_dim)

    def check(self) -> None:
        most = limits.MAX_CONTEXT
        self.require(0 < self.output_period <= most, f"output-period must be from 1 to {most}")
        divides = self.input_period > 0 and self.output_period % self.input_period == 0
        self.require(divides, "input-period must divide output-period")

    def window(self) -> range:
        return range(0, self.output_period, self.input_period)

    def propagate(self, x: Matrix, y: Matrix, call: Call) -> None:
        windows: Windows = call.layout
        terms = self.device.empty(x.rows, y.cols) if windows.selection else y  # 1, x and x^2 for each frame
        fill(terms.columns(0, 1), 1.0)
        squares = terms.columns(1 + x.cols, x.cols) if self.include_variance else None
        _moments(x, out=(terms.columns(1, x.cols), squares))
        windows.sum(y, terms)

    def backprop(self, x: Matrix, y: Matrix, dy: Matrix, dx: Matrix | None, to_update: Self | None, call: Call) -> None:
        if dx is None:
            return
        windows: Windows = call.layout
        d_sums = dy.columns(1, dy.cols - 1)
        if not self.include_variance:
            windows.spread(dx, d_sums)
            return
        d_terms = d_sums
        if windows.selection:
            d_terms = self.device.empty(dx.rows, d_sums.cols)
            windows.spread(d_terms, d_sums)
        _moments_backward(x, *d_terms.split(2), out=dx)

    @classmethod
    def random_config(cls, rng: np.random.Generator) -> Keywords:
        period = rng.integers(1, 3)
        periods: Keywords = {"input_period": period, "output_period": period * rng.integers(1, 4)}
        return periods | {"input_dim": rng.integers(1, 40), "include_variance": rng.random() < 0.7}


class StatisticsPoolingComponent(ReadsWindow):
    """From the extracted sums in a window: the log of the count if asked for, the mean, and the standard deviation."""

    input_dim: int = field("InputDim", INT)
    input_period: int = field("InputPeriod", INT, 1)
    left_context: int = field("LeftContext", INT)
    right_context: int = field("RightContext", INT)
    num_log_count_features: int = field("NumLogCountFeatures", INT, 0)
    output_stddevs: bool = field("OutputStddevs", BOOL, False)
    variance_floor: float = field("VarianceFloor", FLOAT, float(np.float32(1e-10)))

    @property
    def properties(self) -> Property:
        flags = Property.BACKPROP_ADDS | Property.USES_MEMO
        return flags | Property.BACKPROP_NEEDS_OUTPUT if self.output_stddevs else flags

    @property
    def output_dim(self) -> int:
        return self.input_dim - 1 + self.num_log_count_features

    def check(self) -> None:
        contexts, most = (self.left_context, self.right_context), limits.MAX_CONTEXT
        self.require(min(contexts) >= 0 and 0 < max(contexts) <= most, f"contexts must be from 0 to {most}, not both 0")
        divides = self.input_period > 0 and not any(context % self.input_period for context in contexts)
        self.require(divides, "input-period must divide both contexts")
        self.require(0 < self.variance_floor < 1, "variance-floor must be between 0 and 1")
        self.require(self.num_log_count_features >= 0, "num-log-count-features cannot be negative")
        self.require(self.input_dim > 1, "input-dim must have room for a count and a sum")
        self.require(self.input_dim % 2 or not self.output_stddevs, "with output-stddevs, input-dim must be odd")

    def window(self) -> range:
        return range(-self.left_context, self.right_context + 1, self.input_period)

    def computable(self, outputs: Keys, present: Mask) -> Mask:
        return super().computable(outputs, present) & (time_of(outputs) % self.input_period == 0)

    def propagate(self, x: Matrix, y: Matrix, call: Call) -> None:
        sums = self.device.empty(y.rows, x.cols)
        call.layout.sum(sums, x)
        count = call.memo = sums[:, :1]
        logs = y[:, : self.num_log_count_features]
        moments = y[:, self.num_log_count_features :]
        if logs.cols:
            _log(count, out=logs)
        if self.output_stddevs:
            _mean_and_stddev(*sums[:, 1:].split(2), count, self.variance_floor, out=tuple(moments.split(2)))
        else:
            _divided(sums[:, 1:], count, out=moments)

    def backprop(self, x: Matrix, y: Matrix, dy: Matrix, dx: Matrix | None, to_update: Self | None, call: Call) -> None:
        """The counts get no derivative: nothing that is trained can change them."""
        if dx is None:
            return
        count = call.memo
        d_moments = dy[:, self.num_log_count_features :]
        d_sums = self.device.empty(dy.rows, dx.cols - 1)
        if self.output_stddevs:
            moments = y[:, self.num_log_count_features :]
            floor = self.variance_floor if call.exact else None
            _mean_and_stddev_backward(*moments.split(2), *d_moments.split(2), count, floor, out=tuple(d_sums.split(2)))
        else:
            _divided(d_moments, count, out=d_sums)
        call.layout.spread(dx[:, 1:], d_sums, add=True)

    def random_input(self, rng: np.random.Generator, rows: int) -> np.ndarray:
        """Counts and sums that could have come from real frames."""
        counts = rng.integers(2, 5, (rows, 1))
        values = super().random_input(rng, rows)[:, 1:]
        if self.output_stddevs:
            means, spreads = np.split(values, 2, axis=1)
            values = np.hstack([means, means**2 + spreads**2 + 0.5])
        return counts * np.hstack([np.ones((rows, 1)), values])

    def fixed_columns(self) -> list[int]:
        return [0]

    @classmethod
    def random_config(cls, rng: np.random.Generator) -> Keywords:
        period = rng.integers(1, 3)
        return {
            "input_dim": 1 + 2 * rng.integers(1, 20),
            "input_period": period,
            "left_context": period * rng.integers(4),
            "right_context": period * rng.integers(1, 4),
            "num_log_count_features": rng.integers(3),
            "output_stddevs": rng.random() < 0.7,
        }
