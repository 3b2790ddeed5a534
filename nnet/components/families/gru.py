"""The core of a GRU: h = tanh(h_part + a recurrent term) and c = (1 - z) h + z c', where c' is the last c."""

from __future__ import annotations

from typing import Generic, NamedTuple, Self, TypeVar

import numpy as np

from nnet.components.arithmetic import blended, count_rows
from nnet.components.config_keys import config_key
from nnet.components.contract.call import Call
from nnet.components.contract.flags import Property
from nnet.components.contract.updatable import UpdatableComponent
from nnet.components.families.columns import product_backward
from nnet.components.fields import FLOAT, INT, TALLY, VECTOR, average, field, parameter, statistic
from nnet.components.options import Keywords, Options
from nnet.components.summary import parameter_stats, settings, summarize_vector
from nnet.components.tally import Tally
from nnet.devices import Expr, Matrix, Spliced, added, assign, column_sum, kernel, matmul, tanh, total
from nnet.optim.gradients import Fisher, OuterProduct, RowSum

T = TypeVar("T")  # a matrix outside a kernel, and an expression inside

_SAMPLED = 0.5  # the share of updates that store statistics and apply self-repair


class _CellInput(NamedTuple, Generic[T]):
    """The blocks of x or dx that both kinds of GRU have."""

    z: T
    h_part: T
    c_before: T


class _ResetInput(NamedTuple):
    """The blocks of x or dx that make the recurrent term of a GRU with a reset gate."""

    r: Matrix
    s_before: Matrix


@kernel
def _gru_forward(x: _CellInput[Expr], recurrent: Expr, weight: Expr) -> tuple[Expr, Expr]:
    h = tanh(x.h_part + recurrent * weight)
    return h, h + x.z * (x.c_before - h)


@kernel
def _gru_backward(x: _CellInput[Expr], h: Expr, dh: Expr, dc: Expr, repair: Expr) -> _CellInput[Expr]:
    """The derivative of c' is short of its way through the recurrent term."""
    return _CellInput(
        z=dc * (x.c_before - h),
        h_part=(dh + dc * (1 - x.z)) * (1 - h * h) - repair * h,
        c_before=dc * x.z,
    )


@kernel
def _output_gru_backward(
    x: _CellInput[Expr], w_h: Expr, h: Expr, dh: Expr, dc: Expr, repair: Expr
) -> tuple[_CellInput[Expr], Expr]:
    """dx, and each row's gradient of w_h."""
    dx = _gru_backward(x, h, dh, dc, repair)
    return dx._replace(c_before=dx.c_before + dx.h_part * w_h), dx.h_part * x.c_before


@kernel
def _mean_value_and_slope(h: Expr, weight: Expr) -> tuple[Expr, Expr]:
    return column_sum(h * weight), column_sum((1 - h * h) * weight)


@kernel
def _saturated(mean_slope: Expr, threshold: Expr, scale: Expr, share: Expr) -> tuple[Expr, Expr]:
    """The strength of each cell's repair, and the number of cells under repair: none, if these rows had no share."""
    below = (mean_slope < threshold) * (share > 0)
    return below * scale, total(below)


class GruCore(UpdatableComponent, registered=False):
    """The output is (h, c). Self-repair pulls towards zero the input of a tanh whose mean slope is too low."""

    properties = Property.SIMPLE | Property.UPDATABLE | Property.BACKPROP_NEEDS_INPUT | Property.BACKPROP_NEEDS_OUTPUT
    cell_dim: int
    w_h: Matrix
    value_avg: Matrix
    deriv_avg: Matrix
    self_repair_total: Tally
    count: float
    self_repair_threshold: float
    self_repair_scale: float
    alpha: float
    update_period: int

    @property
    def output_dim(self) -> int:
        return 2 * self.cell_dim

    @property
    def inexact_derivative(self) -> str:
        return "self-repair adds to the derivative" if self.self_repair_scale else ""

    def initialize(self, options: Options) -> None:
        dim = options.dim("cell-dim")
        self.value_avg = self.device.matrix(np.zeros(dim))
        self.deriv_avg = self.device.matrix(np.zeros(dim))

    def check(self) -> None:
        fit = self.value_avg.cols == self.deriv_avg.cols == self.cell_dim
        self.require(fit, f"the statistics do not fit {self.cell_dim} cells")
        for name in ("self_repair_threshold", "self_repair_scale", "alpha"):
            self.require(getattr(self, name) >= 0, f"{name.replace('_', '-')} cannot be negative")
        self.require(self.update_period > 0, "update-period must be positive")

    def _details(self, dims: list[str], ranks: list[str]) -> list[str]:
        items = super().details() + settings(cell_dim=self.cell_dim) + dims + parameter_stats("w_h", self.w_h)
        items += settings(self_repair_threshold=self.self_repair_threshold, self_repair_scale=self.self_repair_scale)
        if self.count > 0:
            items += [
                f"count={self.count:.3g}",
                f"self-repaired-proportion={self.self_repair_total.share_of(self.count * self.cell_dim):g}",
                f"value-avg={summarize_vector(self.value_avg)}",
                f"deriv-avg={summarize_vector(self.deriv_avg)}",
            ]
        return items + settings(alpha=self.alpha) + ranks + settings(update_period=self.update_period)

    def _repair(self, h: Matrix, call: Call) -> Matrix | float:
        """Store the statistics of h, and give the strength of each cell's self-repair.

        As in Kaldi, `self` is the delta here, so in training self-repair judges by the latest minibatch alone.
        """
        if call.exact or not (call.training and h.rows):
            return 0.0
        rng = call.rng
        shares = count_rows(self, "count", h.rows, is_sampled=lambda: rng.random() < _SAMPLED)
        values, slopes, strengths = (self.device.empty(1, h.cols) for _ in range(3))
        _mean_value_and_slope(h, 1 / h.rows, out=(values, slopes))
        blended(self.value_avg, values, shares)
        blended(self.deriv_avg, slopes, shares)
        outputs = strengths, added(self.self_repair_total.cell(self.device))
        strength = self.self_repair_scale / _SAMPLED
        _saturated(self.deriv_avg, self.self_repair_threshold, strength, shares[1], out=outputs)
        return strengths

    @classmethod
    def random_config(cls, rng: np.random.Generator) -> Keywords:
        return {
            "cell_dim": rng.integers(1, 40),
            "self_repair_scale": rng.choice([0, 0, 1e-5]),
            "self_repair_threshold": rng.choice([0.2, 0.6]),
            "alpha": rng.choice([2, 4]),
            "update_period": rng.choice([1, 4]),
        }


class GruNonlinearityComponent(GruCore):
    """The core of a GRU, with the trained matrix of its recurrent term.

    It maps (z, r, h_part, c', s') to (h, c), where h = tanh(h_part + w_h (r s')) and c = (1 - z) h + z c'.
    s' is the last projected state, of `recurrent-dim` columns. If that equals `cell-dim`, c' stands for it.
    """

    cell_dim: int = field("CellDim", INT)
    recurrent_dim: int = field("RecurrentDim", INT, -1, about="which means cell-dim")
    w_h: Matrix = parameter("w_h")
    value_avg: Matrix = average("ValueAvg", "count")
    deriv_avg: Matrix = average("DerivAvg", "count")
    self_repair_total: Tally = statistic("SelfRepairTotal", TALLY)
    count: float = statistic("Count")
    self_repair_threshold: float = field("SelfRepairThreshold", FLOAT, 0.2)
    self_repair_scale: float = field("SelfRepairScale", FLOAT, 1e-5)
    alpha: float = field("Alpha", FLOAT, 4.0)
    rank_in: int = field("RankInOut", INT, 20)
    rank_out: int = field(None, INT, 80)
    update_period: int = field("UpdatePeriod", INT, 4)
    _param_stddev = config_key(about="by default 1 / sqrt(cell-dim)")
    heeds_exact = True

    @property
    def is_projected(self) -> bool:
        return self.recurrent_dim != self.cell_dim

    @property
    def input_dim(self) -> int:
        return 3 * self.cell_dim + self.recurrent_dim + (self.recurrent_dim if self.is_projected else 0)

    def initialize(self, options: Options) -> None:
        super().initialize(options)
        if self.recurrent_dim < 0:
            self.recurrent_dim = self.cell_dim
        stddev = options.number("param-stddev", self.cell_dim**-0.5)
        self.w_h = self.device.matrix(options.normal((self.cell_dim, self.recurrent_dim), stddev))

    def check(self) -> None:
        super().check()
        self.require(0 < self.recurrent_dim <= self.cell_dim, "recurrent-dim must be from 1 to cell-dim")
        self.require(self.w_h.shape == (self.cell_dim, self.recurrent_dim), "w_h is not cell-dim by recurrent-dim")
        self.require(min(self.rank_in, self.rank_out) > 0, "ranks must be positive")

    def details(self) -> list[str]:
        ranks = settings(rank_in=self.rank_in, rank_out=self.rank_out)
        return self._details(settings(recurrent_dim=self.recurrent_dim), ranks)

    def _parts(self, x: Matrix) -> tuple[_CellInput[Matrix], _ResetInput]:
        cells, recurrent = self.cell_dim, self.recurrent_dim
        z = x.columns(0, cells)
        r = x.columns(cells, recurrent)
        h_part = x.columns(cells + recurrent, cells)
        c_before = x.columns(2 * cells + recurrent, cells)
        s_before = x.columns(x.cols - recurrent, recurrent)
        return _CellInput(z, h_part, c_before), _ResetInput(r, s_before)

    def _gated_state(self, reset: _ResetInput) -> Matrix:
        """r s'."""
        product = self.device.empty(reset.r.rows, reset.r.cols)
        assign(product, reset.r, reset.s_before)
        return product

    def propagate(self, x: Matrix, y: Matrix, call: Call) -> None:
        cell, reset = self._parts(x)
        h, c = y.split(2)
        matmul(h, self._gated_state(reset), self.w_h.T)  # h holds the recurrent term until the kernel replaces it
        _gru_forward(cell, h, 1.0, out=(h, c))

    def backprop(self, x: Matrix, y: Matrix, dy: Matrix, dx: Matrix | None, to_update: Self | None, call: Call) -> None:
        cell, reset = self._parts(x)
        h = y.columns(0, self.cell_dim)
        dh, dc = dy.split(2)
        repair = to_update._repair(h, call) if to_update else 0.0
        if dx:
            d_cell, d_reset = self._parts(dx)
            _gru_backward(cell, h, dh, dc, repair, out=d_cell)
            dh_part = d_cell.h_part
            d_gated = d_reset.r  # it holds the derivative of r s' until the kernel replaces it
            matmul(d_gated, dh_part, self.w_h)
            ds_before = added(d_reset.s_before, add=not self.is_projected)  # if s' is c', it has a derivative already
            product_backward(reset.r, reset.s_before, d_gated, out=(d_reset.r, ds_before))
        else:
            dh_part = self.device.empty(*h.shape)
            _gru_backward(cell, h, dh, dc, repair, out=_CellInput(z=None, h_part=dh_part, c_before=None))
        if to_update:
            to_update._update(self._gated_state(reset), dh_part)

    def _update(self, gated_state: Matrix, dh_part: Matrix) -> None:
        inward = Fisher("in", self.rank_in, self.update_period, self.alpha)
        outward = Fisher("out", self.rank_out, self.update_period, self.alpha)
        self.add_gradient(OuterProduct(self.w_h, None, Spliced.of(gated_state), dh_part, (inward, outward)))

    @classmethod
    def random_config(cls, rng: np.random.Generator) -> Keywords:
        cell_dim = int(rng.integers(1, 40))
        return super().random_config(rng) | {
            "cell_dim": cell_dim,
            "recurrent_dim": rng.choice([-1, int(rng.integers(cell_dim)) + 1]),
            "rank_in": rng.choice([3, 20]),
            "rank_out": rng.choice([4, 80]),
        }


class OutputGruNonlinearityComponent(GruCore):
    """The core of an output-gate GRU, whose recurrent term has one trained weight per cell.

    It maps (z, h_part, c') to (h, c), where h = tanh(h_part + w_h c') and c = (1 - z) h + z c'.
    """

    cell_dim: int = field("CellDim", INT)
    w_h: Matrix = parameter("w_h", VECTOR)
    value_avg: Matrix = average("ValueAvg", "count")
    deriv_avg: Matrix = average("DerivAvg", "count")
    self_repair_total: Tally = statistic("SelfRepairTotal", TALLY)
    count: float = statistic("Count")
    self_repair_threshold: float = field("SelfRepairThreshold", FLOAT, 0.2)
    self_repair_scale: float = field("SelfRepairScale", FLOAT, 1e-5)
    alpha: float = field("Alpha", FLOAT, 4.0)
    rank: int = field("Rank", INT, 8)
    update_period: int = field("UpdatePeriod", INT, 10)
    _param_stddev = config_key(1.0)
    _param_mean = config_key(0.0)
    heeds_exact = True

    @property
    def input_dim(self) -> int:
        return 3 * self.cell_dim

    def initialize(self, options: Options) -> None:
        super().initialize(options)
        stddev, mean = options.number("param-stddev"), options.number("param-mean")
        self.w_h = self.device.matrix(options.normal((self.cell_dim,), stddev, mean))

    def check(self) -> None:
        super().check()
        self.require(self.w_h.cols == self.cell_dim, f"{self.w_h.cols} weights do not fit {self.cell_dim} cells")
        self.require(self.rank > 0, "rank must be positive")

    def details(self) -> list[str]:
        return self._details([], settings(rank=self.rank))

    def propagate(self, x: Matrix, y: Matrix, call: Call) -> None:
        cell = _CellInput(*x.split(3))
        _gru_forward(cell, cell.c_before, self.w_h, out=tuple(y.split(2)))

    def backprop(self, x: Matrix, y: Matrix, dy: Matrix, dx: Matrix | None, to_update: Self | None, call: Call) -> None:
        cell = _CellInput(*x.split(3))
        d_cell = _CellInput(*dx.split(3)) if dx else None
        h = y.columns(0, self.cell_dim)
        dh, dc = dy.split(2)
        if to_update is None:
            _output_gru_backward(cell, self.w_h, h, dh, dc, 0.0, out=(d_cell, None))
            return
        gradients = self.device.empty(*h.shape)
        _output_gru_backward(cell, self.w_h, h, dh, dc, to_update._repair(h, call), out=(d_cell, gradients))
        fisher = Fisher("w_h", self.rank, self.update_period, self.alpha)
        to_update.add_gradient(RowSum(to_update.w_h, gradients, fisher))

    @classmethod
    def random_config(cls, rng: np.random.Generator) -> Keywords:
        return super().random_config(rng) | {"param_mean": rng.choice([0, 0.5]), "rank": rng.choice([3, 8])}
