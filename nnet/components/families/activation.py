"""Nonlinearities, the statistics that they keep, and self-repair: a push on the derivative of units that are stuck."""

from __future__ import annotations

from collections.abc import Callable
from typing import Self

import numpy as np

from nnet.components.arithmetic import blended, count_rows
from nnet.components.contract.base import Component
from nnet.components.contract.call import Call
from nnet.components.contract.flags import IN_PLACE, Property
from nnet.components.fields import FLOAT, INT, TALLY, average, field, statistic
from nnet.components.options import Keywords
from nnet.components.summary import summarize_vector
from nnet.components.tally import Tally
from nnet.devices import (
    Expr,
    Matrix,
    added,
    assign,
    column_sum,
    exp,
    kernel,
    log,
    maximum,
    row_max,
    row_sum,
    sigmoid,
    sqrt,
    tanh,
    total,
)
from nnet.devices.kernels.derivative import backpropagate
from nnet.devices.kernels.expression import as_expr
from nnet.devices.replay.recording import Number, on_host

Formula = Callable[..., Expr]

REPAIR_PROBABILITY = 0.5  # self-repair acts on this share of minibatches, and is that much stronger when it does
_STATS_PROBABILITY = 0.5  # the share of minibatches that go into the means of y and of the slope
_ODERIV_PROBABILITY = 0.75  # the share that go into the root mean square of dy
_UNSET = -1000.0  # stands for the default threshold


@kernel
def _backward(derivative: Formula, y: Expr, dy: Expr) -> tuple[Expr, Expr]:
    return derivative(y, dy), column_sum(dy * dy)


@kernel
def _backward_with_repair(derivative: Formula, repaired: Formula, y: Expr, dy: Expr, push: Expr) -> tuple[Expr, Expr]:
    dx, squares = _backward(derivative, y, dy)
    return repaired(dx, y, push), squares


@kernel
def _mean_value_and_slope(derivative: Formula, y: Expr, weight: Expr) -> tuple[Expr, Expr]:
    return column_sum(y * weight), column_sum(derivative(y, 1.0) * weight)


@kernel
def _root_mean(sum_of_squares: Expr, rows: Expr) -> Expr:
    return sqrt(sum_of_squares / rows)


@kernel
def _push(slope: Expr, lower: Expr, upper: Expr, strength: Expr, is_due: Expr) -> tuple[Expr, Expr]:
    """The push on each unit, and the number of units that get one."""
    direction = ((slope <= lower) - (slope > upper)) * is_due
    return direction * strength, total(abs(direction))


@kernel
def _column_mean(x: Expr, weight: Expr) -> Expr:
    return column_sum(x * weight)


class Nonlinearity(Component, registered=False):
    """y = function(x), with running means of y, of the slope, and of the squared derivative that reaches it.

    Backprop keeps its statistics in `to_update`, and repairs only if there is one. A subclass that replaces a
    `function` gets the true derivative of its own, with no statistics and no self-repair.
    """

    properties = Property.SIMPLE | Property.BACKPROP_NEEDS_OUTPUT | Property.STORES_STATS | IN_PLACE
    dim: int = field("Dim", INT)
    block_dim: int = field("BlockDim", INT, lambda self: self.dim, omit=True, about="by default dim")
    value_avg: Matrix = average("ValueAvg", "count")
    deriv_avg: Matrix = average("DerivAvg", "count")
    count: float = statistic("Count")
    oderiv_rms: Matrix = average("OderivRms", "oderiv_count", absent=(), rms=True)
    oderiv_count: float = statistic("OderivCount", absent=0.0)
    num_dims_self_repaired: Tally = statistic("NumDimsSelfRepaired", TALLY, absent=0.0)
    num_dims_processed: float = statistic("NumDimsProcessed", absent=0.0)
    self_repair_lower_threshold: float = field(
        "SelfRepairLowerThreshold", FLOAT, _UNSET, omit=True, about="which means 0.2 for tanh, and else 0.05"
    )
    self_repair_upper_threshold: float = field(
        "SelfRepairUpperThreshold", FLOAT, _UNSET, omit=True, about="which means 0.95; only for a ReLU"
    )
    self_repair_scale: float = field("SelfRepairScale", FLOAT, 0.0, omit=True)

    @classmethod
    def derivative(cls, y: Expr, dy: Expr) -> Expr:
        """dx, which must not need x. By default it is derived from `function`."""
        x = Expr("load")
        return backpropagate(cls.function(x), as_expr(dy), [x], stored=y)[0]

    def check(self) -> None:
        self.require(self.block_dim > 0 and self.dim % self.block_dim == 0, "block-dim must divide dim")
        self.require(self.self_repair_scale >= 0, "self-repair-scale cannot be negative")
        for stats in (self.value_avg, self.deriv_avg, self.oderiv_rms):
            self.require(stats.cols in (0, self.dim), f"{stats.cols} statistics do not fit dim={self.dim}")

    def details(self) -> list[str]:
        items = self._info_of("dim", "block_dim")
        items += self._info_of("self_repair_lower_threshold", "self_repair_upper_threshold", "self_repair_scale")
        if self.count > 0 and self.value_avg.size:
            repaired = self.num_dims_self_repaired.share_of(self.num_dims_processed)
            items += [f"count={self.count:.3g}", f"self-repaired-proportion={repaired:g}"]
            items.append(f"value-avg={summarize_vector(self.value_avg)}")
            if self.deriv_avg.size:
                items.append(f"deriv-avg={summarize_vector(self.deriv_avg)}")
        if self.oderiv_count > 0 and self.oderiv_rms.size:
            items += [f"oderiv-rms={summarize_vector(self.oderiv_rms)}", f"oderiv-count={self.oderiv_count:g}"]
        return items

    def _add_to_means(self, y: Matrix, with_slopes: bool, is_sampled: Callable[[], object] | None = None) -> None:
        if not self.value_avg.size or (with_slopes and not self.deriv_avg.size):
            self.count = 0.0
        value = self.device.empty(1, self.dim)
        slope = self.device.empty(1, self.dim) if with_slopes else None
        _mean_value_and_slope(self.derivative, y, 1 / y.rows, out=(value, slope))
        shares = count_rows(self, "count", y.rows, is_sampled)
        self.value_avg = blended(self.value_avg, value, shares)
        if slope:
            self.deriv_avg = blended(self.deriv_avg, slope, shares)

    def backprop(self, x: Matrix, y: Matrix, dy: Matrix, dx: Matrix | None, to_update: Self | None, call: Call) -> None:
        if to_update is None or not call.training or call.exact:
            _backward(self.derivative, y, dy, out=(dx, None))
            return
        rng = call.rng

        def is_sampled() -> bool:
            return not to_update.oderiv_count or rng.random() < _ODERIV_PROBABILITY

        shares = count_rows(to_update, "oderiv_count", dy.rows, is_sampled)
        squares = self.device.empty(1, self.dim)
        if dx and (push := self._repair(to_update, call)):
            _backward_with_repair(self.derivative, self._repaired, y, dy, push, out=(dx, squares))
        else:
            _backward(self.derivative, y, dy, out=(dx, squares))
        _root_mean(squares, dy.rows, out=squares)
        to_update.oderiv_rms = blended(to_update.oderiv_rms, squares, shares, rms=True)

    def _repair(self, to_update: Self, call: Call) -> Matrix | None:
        """The push on each column, if it has self-repair. In some minibatches that is zero."""
        return None

    @staticmethod
    def _repaired(dx: Expr, y: Expr, push: Expr) -> Expr:
        return dx + push


class SelfRepairing(Nonlinearity, registered=False):
    """A function of each element. A unit whose mean slope is outside the thresholds is pushed back into use."""

    heeds_exact = True
    _default_lower_threshold = 0.05

    @property
    def inexact_derivative(self) -> str:
        return "self-repair adds to the derivative" if self.self_repair_scale else ""

    def store_stats(self, x: Matrix, y: Matrix, call: Call) -> None:
        """An exact pass draws no random number here, so that its dropout masks follow from the seed alone."""
        rng, is_exact = call.rng, call.exact
        self._add_to_means(y, True, lambda: is_exact or not self.count or rng.random() < _STATS_PROBABILITY)

    @property
    def _can_repair(self) -> bool:
        return bool(self.self_repair_scale and self.deriv_avg.size)

    def _draw_repair(self, rng: np.random.Generator) -> bool:
        return bool(self._can_repair and self.count and rng.random() < REPAIR_PROBABILITY)

    def _push_for(self, slopes: Matrix, upper: float, is_due: Number, to_update: Self) -> Matrix:
        lower = self.self_repair_lower_threshold
        if lower == _UNSET:
            lower = self._default_lower_threshold
        push = self.device.empty(*slopes.shape)
        num_repaired = to_update.num_dims_self_repaired.cell(self.device)
        strength = self.self_repair_scale / REPAIR_PROBABILITY
        _push(slopes, lower, upper, strength, is_due, out=(push, added(num_repaired)))
        return push

    def _repair(self, to_update: Self, call: Call) -> Matrix | None:
        rng = call.rng

        def draw() -> list[float]:
            to_update.num_dims_processed += self.dim
            return [float(self._draw_repair(rng))]

        (is_due,) = on_host(draw)
        return self._push_for(self.deriv_avg, np.inf, is_due, to_update) if self._can_repair else None

    @classmethod
    def random_config(cls, rng: np.random.Generator) -> Keywords:
        config = super().random_config(rng)
        if rng.random() < 0.3:
            config |= {"self_repair_scale": 1e-5, "self_repair_lower_threshold": rng.choice([_UNSET, 0.1])}
        return config


class SigmoidComponent(SelfRepairing):
    """y = 1 / (1 + exp(-x)). Self-repair pushes the input of a saturated unit towards zero."""

    @kernel
    @staticmethod
    def function(x: Expr) -> Expr:
        return sigmoid(x)

    @staticmethod
    def _repaired(dx: Expr, y: Expr, push: Expr) -> Expr:
        return dx + push * (1 - 2 * y)


class TanhComponent(SelfRepairing):
    """y = tanh(x). Self-repair pushes the input of a saturated unit towards zero."""

    _default_lower_threshold = 0.2

    @kernel
    @staticmethod
    def function(x: Expr) -> Expr:
        return tanh(x)

    @staticmethod
    def _repaired(dx: Expr, y: Expr, push: Expr) -> Expr:
        return dx - push * y


class RectifiedLinearComponent(SelfRepairing):
    """y = max(x, 0). Self-repair pushes up a unit that is seldom on, and pushes down one that is seldom off.

    With `block-dim`, the units at the same place in each block are judged together.
    """

    @kernel
    @staticmethod
    def function(x: Expr) -> Expr:
        return maximum(x, 0)

    def _repair(self, to_update: Self, call: Call) -> Matrix | None:
        if not self._can_repair:
            return None
        rng = call.rng

        def draw() -> list[float]:
            is_due = self._draw_repair(rng)
            if is_due:  # as in Kaldi, a ReLU counts its dims only when it repairs them
                to_update.num_dims_processed += self.block_dim
            return [float(is_due)]

        (is_due,) = on_host(draw)
        upper = 0.95 if self.self_repair_upper_threshold == _UNSET else self.self_repair_upper_threshold
        if self.block_dim == self.dim:
            return self._push_for(self.deriv_avg, upper, is_due, to_update)
        slopes = self.device.empty(1, self.block_dim)
        _column_mean(self.deriv_avg.blocks(self.block_dim), self.block_dim / self.dim, out=slopes)
        push = self.device.empty(1, self.dim)
        assign(push.blocks(self.block_dim), self._push_for(slopes, upper, is_due, to_update))
        return push

    @classmethod
    def random_config(cls, rng: np.random.Generator) -> Keywords:
        block_dim = rng.integers(1, 70)
        return super().random_config(rng) | {"block_dim": block_dim, "dim": block_dim * rng.integers(1, 3)}


# The derived backprop of the two softmaxes would keep x and compute them again, so they have their own.


class SoftmaxComponent(Nonlinearity):
    """y = exp(x) / sum(exp(x)) over each row, and at least 1e-20 so that its logarithm is finite."""

    @kernel
    @staticmethod
    def function(x: Expr) -> Expr:
        weight = exp(x - row_max(x))
        return maximum(weight * (1 / row_sum(weight)), 1e-20)

    @staticmethod
    def derivative(y: Expr, dy: Expr) -> Expr:
        return y * (dy - row_sum(y * dy))

    def store_stats(self, x: Matrix, y: Matrix, call: Call) -> None:
        self._add_to_means(y, with_slopes=False)


class LogSoftmaxComponent(Nonlinearity):
    """y = x - log(sum(exp(x))) over each row."""

    @kernel
    @staticmethod
    def function(x: Expr) -> Expr:
        shifted = x - row_max(x)
        return shifted - log(row_sum(exp(shifted)))

    @staticmethod
    def derivative(y: Expr, dy: Expr) -> Expr:
        return dy - exp(y) * row_sum(dy)
