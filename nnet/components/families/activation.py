"""Nonlinearities, the statistics that they keep, and self-repair: a push on the derivative of units that are stuck."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Self

import numpy as np

from nnet.components.arithmetic import blended
from nnet.components.base import Component
from nnet.components.call import Call
from nnet.components.fields import FLOAT, INT, TALLY, average, field, statistic
from nnet.components.flags import IN_PLACE, Property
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

Formula = Callable[..., Expr]

REPAIR_PROBABILITY = 0.5  # self-repair acts on this share of minibatches, and is that much stronger when it does
_UNSET = -1000.0  # stands for the default threshold


@kernel
def _forward(function: Formula, x: Expr) -> Expr:
    return function(x)


@kernel
def _backward(derivative: Formula, y: Expr, dy: Expr, push: Expr | None) -> tuple[Expr, Expr]:
    return derivative(y, dy) if push is None else derivative(y, dy, push), column_sum(dy * dy)


@kernel
def _column_means(derivative: Formula, y: Expr, weight: Expr) -> tuple[Expr, Expr]:
    return column_sum(y * weight), column_sum(derivative(y, 1.0) * weight)


@kernel
def _root_mean(sum_of_squares: Expr, rows: Expr) -> Expr:
    return sqrt(sum_of_squares / rows)


@kernel
def _push(slope: Expr, lower: Expr, upper: Expr, strength: Expr) -> tuple[Expr, Expr]:
    direction = (slope <= lower) - (slope > upper)
    return direction * strength, total(abs(direction))


@kernel
def _column_mean(x: Expr, weight: Expr) -> Expr:
    return column_sum(x * weight)


class Nonlinearity(Component, registered=False):
    """y = function(x), with running means of y, of the slope, and of the squared derivative that reaches it.

    Backprop keeps its statistics in `to_update`, and repairs only if there is one.
    """

    properties = Property.SIMPLE | Property.BACKPROP_NEEDS_OUTPUT | Property.STORES_STATS | IN_PLACE
    dim: int = field("Dim", INT)
    block_dim: int = field("BlockDim", INT, lambda self: self.dim, omit=True)
    value_avg: Matrix = average("ValueAvg", "count")
    deriv_avg: Matrix = average("DerivAvg", "count")
    count: float = statistic("Count")
    oderiv_rms: Matrix = average("OderivRms", "oderiv_count", absent=(), rms=True)
    oderiv_count: float = statistic("OderivCount", absent=0.0)
    num_dims_self_repaired: Tally = statistic("NumDimsSelfRepaired", TALLY, absent=0.0)
    num_dims_processed: float = statistic("NumDimsProcessed", absent=0.0)
    self_repair_lower_threshold: float = field("SelfRepairLowerThreshold", FLOAT, _UNSET, omit=True)
    self_repair_upper_threshold: float = field("SelfRepairUpperThreshold", FLOAT, _UNSET, omit=True)
    self_repair_scale: float = field("SelfRepairScale", FLOAT, 0.0, omit=True)

    derivative: Any  # (y, dy) -> dx, as a kernel; one that repairs itself also takes each column's push

    def check(self) -> None:
        self.require(self.block_dim > 0 and self.dim % self.block_dim == 0, "block-dim must divide dim")
        self.require(self.self_repair_scale >= 0, "self-repair-scale cannot be negative")
        for stats in (self.value_avg, self.deriv_avg, self.oderiv_rms):
            self.require(stats.cols in (0, self.dim), f"{stats.cols} statistics do not fit dim={self.dim}")

    def details(self) -> list[str]:
        items = [f"dim={self.dim}"] + [f"block-dim={self.block_dim}"] * (self.block_dim != self.dim)
        for name, default in (("lower-threshold", _UNSET), ("upper-threshold", _UNSET), ("scale", 0)):
            value = getattr(self, "self_repair_" + name.replace("-", "_"))
            items += [f"self-repair-{name}={value:g}"] * (value != default)
        if self.count > 0 and self.value_avg.size:
            share = float(self.num_dims_self_repaired) / self.num_dims_processed if self.num_dims_processed > 0 else 0
            items += [f"count={self.count:.3g}", f"self-repaired-proportion={share:g}"]
            items.append(f"value-avg={summarize_vector(self.value_avg)}")
            items += [f"deriv-avg={summarize_vector(self.deriv_avg)}"] * bool(self.deriv_avg.size)
        if self.oderiv_count > 0 and self.oderiv_rms.size:
            items += [f"oderiv-rms={summarize_vector(self.oderiv_rms)}", f"oderiv-count={self.oderiv_count:g}"]
        return items

    def propagate(self, x: Matrix, y: Matrix, call: Call) -> None:
        _forward(self.function, x, out=y)

    def record(self, y: Matrix, slopes: bool) -> None:
        """Bring these rows into the mean of y, and into that of the slope if `slopes`."""
        if not self.value_avg.size or (slopes and not self.deriv_avg.size):
            self.count = 0.0
        value, slope = self.device.empty(1, self.dim), self.device.empty(1, self.dim) if slopes else None
        _column_means(self.derivative, y, 1 / y.rows, out=(value, slope))
        self.value_avg = blended(self.value_avg, self.count, value, y.rows)
        if slope:
            self.deriv_avg = blended(self.deriv_avg, self.count, slope, y.rows)
        self.count += y.rows

    def repair(self, to_update: Self, call: Call) -> Matrix | None:
        """The push on each column, if this minibatch gets one."""
        return None

    def backprop(self, x: Matrix, y: Matrix, dy: Matrix, dx: Matrix | None, to_update: Self | None, call: Call) -> None:
        if to_update is None or not call.training or call.exact:
            _backward(self.derivative, y, dy, None, out=(dx, None))
            return
        sampled = not to_update.oderiv_count or call.rng.random() < 0.75
        squares = self.device.empty(1, self.dim) if sampled else None
        _backward(self.derivative, y, dy, self.repair(to_update, call) if dx else None, out=(dx, squares))
        if squares:
            _root_mean(squares, dy.rows, out=squares)
            to_update.oderiv_rms = blended(to_update.oderiv_rms, to_update.oderiv_count, squares, dy.rows, rms=True)
            to_update.oderiv_count += dy.rows

    @classmethod
    def random_config(cls, rng: np.random.Generator) -> dict[str, Any]:
        return {"dim": rng.integers(1, 70)}


class SelfRepairing(Nonlinearity, registered=False):
    """A function of each element. A unit whose mean slope is outside the thresholds is pushed back into use."""

    default_lower_threshold: float

    @property
    def inexact_derivative(self) -> str:
        return "self-repair adds to the derivative" if self.self_repair_scale else ""

    def store_stats(self, x: Matrix, y: Matrix, call: Call) -> None:
        if not self.count or call.rng.random() < 0.5:  # half of the minibatches are enough
            self.record(y, slopes=True)

    def repairs_now(self, call: Call) -> bool:
        ready = self.self_repair_scale and self.count and self.deriv_avg.size
        return bool(ready and call.rng.random() < REPAIR_PROBABILITY)

    def push(self, slopes: Matrix, upper: float, to_update: Self) -> Matrix:
        lower = self.self_repair_lower_threshold
        lower = self.default_lower_threshold if lower == _UNSET else lower
        push, repaired = self.device.empty(*slopes.shape), to_update.num_dims_self_repaired.cell(self.device)
        _push(slopes, lower, upper, self.self_repair_scale / REPAIR_PROBABILITY, out=(push, added(repaired)))
        return push

    def repair(self, to_update: Self, call: Call) -> Matrix | None:
        to_update.num_dims_processed += self.dim
        return self.push(self.deriv_avg, np.inf, to_update) if self.repairs_now(call) else None

    @classmethod
    def random_config(cls, rng: np.random.Generator) -> dict[str, Any]:
        repair = {"self_repair_scale": 1e-5, "self_repair_lower_threshold": rng.choice([_UNSET, 0.1])}
        return super().random_config(rng) | (repair if rng.random() < 0.3 else {})


class SigmoidComponent(SelfRepairing):
    """y = 1 / (1 + exp(-x)). Self-repair pushes the input of a saturated unit towards zero."""

    default_lower_threshold = 0.05
    function = staticmethod(sigmoid)

    @staticmethod
    def derivative(y: Expr, dy: Expr, push: Expr | None = None) -> Expr:
        dx = dy * y * (1 - y)
        return dx if push is None else dx + push * (1 - 2 * y)


class TanhComponent(SelfRepairing):
    """y = tanh(x). Self-repair pushes the input of a saturated unit towards zero."""

    default_lower_threshold = 0.2
    function = staticmethod(tanh)

    @staticmethod
    def derivative(y: Expr, dy: Expr, push: Expr | None = None) -> Expr:
        dx = dy * (1 - y * y)
        return dx if push is None else dx - push * y


class RectifiedLinearComponent(SelfRepairing):
    """y = max(x, 0). Self-repair pushes up a unit that is seldom on, and pushes down one that is seldom off.

    With `block-dim`, the units at the same place in each block are judged together.
    """

    default_lower_threshold = 0.05

    @staticmethod
    def function(x: Expr) -> Expr:
        return maximum(x, 0)

    @staticmethod
    def derivative(y: Expr, dy: Expr, push: Expr | None = None) -> Expr:
        dx = (y > 0) * dy
        return dx if push is None else dx + push

    def repair(self, to_update: Self, call: Call) -> Matrix | None:
        if not self.repairs_now(call):
            return None
        to_update.num_dims_processed += self.block_dim
        upper = 0.95 if self.self_repair_upper_threshold == _UNSET else self.self_repair_upper_threshold
        if self.block_dim == self.dim:
            return self.push(self.deriv_avg, upper, to_update)
        slopes, push = self.device.empty(1, self.block_dim), self.device.empty(1, self.dim)
        _column_mean(self.deriv_avg.blocks(self.block_dim), self.block_dim / self.dim, out=slopes)
        assign(push.blocks(self.block_dim), self.push(slopes, upper, to_update))
        return push

    @classmethod
    def random_config(cls, rng: np.random.Generator) -> dict[str, Any]:
        config = super().random_config(rng)
        return config | {"block_dim": config["dim"], "dim": config["dim"] * rng.integers(1, 3)}


class SoftmaxComponent(Nonlinearity):
    """y = exp(x) / sum(exp(x)) over each row, and at least 1e-20 so that its logarithm is finite."""

    @staticmethod
    def function(x: Expr) -> Expr:
        weight = exp(x - row_max(x))
        return maximum(weight * (1 / row_sum(weight)), 1e-20)

    @staticmethod
    def derivative(y: Expr, dy: Expr) -> Expr:
        return y * (dy - row_sum(y * dy))

    def store_stats(self, x: Matrix, y: Matrix, call: Call) -> None:
        self.record(y, slopes=False)


class LogSoftmaxComponent(Nonlinearity):
    """y = x - log(sum(exp(x))) over each row."""

    @staticmethod
    def function(x: Expr) -> Expr:
        shifted = x - row_max(x)
        return shifted - log(row_sum(exp(shifted)))

    @staticmethod
    def derivative(y: Expr, dy: Expr) -> Expr:
        return dy - exp(y) * row_sum(dy)
