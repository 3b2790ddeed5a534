"""The core of a GRU: h = tanh(h_part + a recurrent term) and c = (1 - z) h + z c', where c' is the last c."""

from __future__ import annotations

from typing import Any, Self

import numpy as np

from nnet.components.arithmetic import blended
from nnet.components.call import Call
from nnet.components.families.columns import product_backward
from nnet.components.fields import FLOAT, INT, TALLY, VECTOR, average, field, parameter, statistic
from nnet.components.flags import Property
from nnet.components.options import Options
from nnet.components.summary import parameter_stats, summarize_vector
from nnet.components.tally import Tally
from nnet.components.updatable import UpdatableComponent
from nnet.devices import Expr, Matrix, Spliced, added, assign, column_sum, kernel, matmul, tanh, total
from nnet.optim.gradients import Fisher, OuterProduct, RowSum

_SAMPLED = 0.5  # the share of updates that store statistics and apply self-repair


@kernel
def _gru_forward(z: Expr, h_part: Expr, c_before: Expr, recurrent: Expr, weight: Expr) -> tuple[Expr, Expr]:
    h = tanh(h_part + recurrent * weight)
    return h, h + z * (c_before - h)


@kernel
def _gru_backward(z: Expr, c_before: Expr, h: Expr, dh: Expr, dc: Expr, repair: Expr) -> tuple[Expr, Expr, Expr]:
    """The derivatives of z, of h_part, and of c' short of its way through the recurrent term."""
    return dc * (c_before - h), (dh + dc * (1 - z)) * (1 - h * h) - repair * h, dc * z


@kernel
def _output_gru_backward(w_h: Expr, z: Expr, c_before: Expr, *rest: Expr) -> tuple[Expr, ...]:
    """dx, and each row's gradient."""
    dz, dh_part, dc_before = _gru_backward(z, c_before, *rest)
    return dz, dh_part, dc_before + dh_part * w_h, dh_part * c_before


@kernel
def _tanh_sums(h: Expr, weight: Expr) -> tuple[Expr, Expr]:
    return column_sum(h * weight), column_sum((1 - h * h) * weight)


@kernel
def _saturated(mean_slope: Expr, threshold: Expr, scale: Expr) -> tuple[Expr, Expr]:
    below = mean_slope < threshold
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
        self.value_avg, self.deriv_avg = (self.device.matrix(np.zeros(dim)) for _ in range(2))

    def check(self) -> None:
        fit = self.value_avg.cols == self.deriv_avg.cols == self.cell_dim
        self.require(fit, f"the statistics do not fit {self.cell_dim} cells")
        for name in ("self_repair_threshold", "self_repair_scale", "alpha"):
            self.require(getattr(self, name) >= 0, f"{name.replace('_', '-')} cannot be negative")
        self.require(self.update_period > 0, "update-period must be positive")

    def _details(self, dims: list[str], ranks: list[str]) -> list[str]:
        items = [*super().details(), f"cell-dim={self.cell_dim}", *dims, *parameter_stats("w_h", self.w_h)]
        items += (
            f"self-repair-threshold={self.self_repair_threshold:g}",
            f"self-repair-scale={self.self_repair_scale:g}",
        )
        if self.count > 0:
            items += [
                f"count={self.count:.3g}",
                f"self-repaired-proportion={float(self.self_repair_total) / (self.count * self.cell_dim):g}",
                f"value-avg={summarize_vector(self.value_avg)}",
                f"deriv-avg={summarize_vector(self.deriv_avg)}",
            ]
        return [*items, f"alpha={self.alpha:g}", *ranks, f"update-period={self.update_period}"]

    def _repair(self, h: Matrix, call: Call) -> Matrix | float:
        """Store the statistics of h, and give the strength of each cell's self-repair.

        As in Kaldi this is asked of the component being updated, so in training it judges by the latest minibatch.
        """
        if call.exact or not (call.training and h.rows and call.rng.random() < _SAMPLED):
            return 0.0
        values, slopes, strengths = (self.device.empty(1, h.cols) for _ in range(3))
        _tanh_sums(h, 1 / h.rows, out=(values, slopes))
        blended(self.value_avg, self.count, values, h.rows)
        blended(self.deriv_avg, self.count, slopes, h.rows)
        self.count += h.rows
        if self.count <= 0:
            return 0.0
        outputs = strengths, added(self.self_repair_total.cell(self.device))
        _saturated(self.deriv_avg, self.self_repair_threshold, self.self_repair_scale / _SAMPLED, out=outputs)
        return strengths

    @classmethod
    def random_config(cls, rng: np.random.Generator) -> dict[str, Any]:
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
    recurrent_dim: int = field("RecurrentDim", INT, -1)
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

    @property
    def is_projected(self) -> bool:
        return self.recurrent_dim != self.cell_dim

    @property
    def input_dim(self) -> int:
        return 3 * self.cell_dim + self.recurrent_dim * (1 + self.is_projected)

    def initialize(self, options: Options) -> None:
        super().initialize(options)
        self.recurrent_dim = self.cell_dim if self.recurrent_dim < 0 else self.recurrent_dim
        stddev = options.number("param-stddev", self.cell_dim**-0.5)
        self.w_h = self.device.matrix(options.normal((self.cell_dim, self.recurrent_dim), stddev))

    def check(self) -> None:
        super().check()
        self.require(0 < self.recurrent_dim <= self.cell_dim, "recurrent-dim must be from 1 to cell-dim")
        self.require(self.w_h.shape == (self.cell_dim, self.recurrent_dim), "w_h is not cell-dim by recurrent-dim")
        self.require(min(self.rank_in, self.rank_out) > 0, "ranks must be positive")

    def details(self) -> list[str]:
        ranks = [f"rank-in={self.rank_in}", f"rank-out={self.rank_out}"]
        return self._details([f"recurrent-dim={self.recurrent_dim}"], ranks)

    def _parts(self, x: Matrix) -> list[Matrix]:
        cells, recurrent = self.cell_dim, self.recurrent_dim
        starts = 0, cells, cells + recurrent, 2 * cells + recurrent, x.cols - recurrent
        return list(map(x.columns, starts, (cells, recurrent, cells, cells, recurrent)))

    def _reset(self, r: Matrix, s_before: Matrix) -> Matrix:
        product = r.device.empty(r.rows, r.cols)
        assign(product, r, s_before)
        return product

    def propagate(self, x: Matrix, y: Matrix, call: Call) -> None:
        (z, r, h_part, c_before, s_before), (h, c) = self._parts(x), y.split(2)
        matmul(h, self._reset(r, s_before), self.w_h.T)
        _gru_forward(z, h_part, c_before, h, 1.0, out=(h, c))

    def backprop(self, x: Matrix, y: Matrix, dy: Matrix, dx: Matrix | None, to_update: Self | None, call: Call) -> None:
        (z, r, _, c_before, s_before), h = self._parts(x), y.columns(0, self.cell_dim)
        given = z, c_before, h, *dy.split(2), to_update._repair(h, call) if to_update else 0.0
        if dx:
            dz, dr, dh_part, dc_before, ds_before = self._parts(dx)
            _gru_backward(*given, out=(dz, dh_part, dc_before))
            matmul(dr, dh_part, self.w_h)
            product_backward(r, s_before, dr, out=(dr, added(ds_before, not self.is_projected)))
        else:
            dh_part = self.device.empty(*h.shape)
            _gru_backward(*given, out=(None, dh_part, None))
        if to_update:
            to_update._update(Spliced.of(self._reset(r, s_before)), dh_part)

    def _update(self, x: Spliced, dy: Matrix) -> None:
        inward = Fisher("in", self.rank_in, self.update_period, self.alpha)
        outward = Fisher("out", self.rank_out, self.update_period, self.alpha)
        self.add_gradient(OuterProduct(self.w_h, None, x, dy, (inward, outward)))

    @classmethod
    def random_config(cls, rng: np.random.Generator) -> dict[str, Any]:
        config = super().random_config(rng)
        recurrent_dim = rng.choice([-1, rng.integers(config["cell_dim"]) + 1])
        return config | {
            "recurrent_dim": recurrent_dim,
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

    @property
    def input_dim(self) -> int:
        return 3 * self.cell_dim

    def initialize(self, options: Options) -> None:
        super().initialize(options)
        stddev, mean = options.number("param-stddev", 1.0), options.number("param-mean", 0.0)
        self.w_h = self.device.matrix(options.normal((self.cell_dim,), stddev, mean))

    def check(self) -> None:
        super().check()
        self.require(self.w_h.cols == self.cell_dim, f"{self.w_h.cols} weights do not fit {self.cell_dim} cells")
        self.require(self.rank > 0, "rank must be positive")

    def details(self) -> list[str]:
        return self._details([], [f"rank={self.rank}"])

    def propagate(self, x: Matrix, y: Matrix, call: Call) -> None:
        z, h_part, c_before = x.split(3)
        _gru_forward(z, h_part, c_before, c_before, self.w_h, out=tuple(y.split(2)))

    def backprop(self, x: Matrix, y: Matrix, dy: Matrix, dx: Matrix | None, to_update: Self | None, call: Call) -> None:
        (z, _, c_before), h = x.split(3), y.columns(0, self.cell_dim)
        repair, gradients = (to_update._repair(h, call), self.device.empty(*h.shape)) if to_update else (0.0, None)
        outputs = *(dx.split(3) if dx else [None] * 3), gradients
        _output_gru_backward(self.w_h, z, c_before, h, *dy.split(2), repair, out=outputs)
        if to_update and gradients:
            fisher = Fisher("w_h", self.rank, self.update_period, self.alpha)
            to_update.add_gradient(RowSum(to_update.w_h, gradients, fisher))

    @classmethod
    def random_config(cls, rng: np.random.Generator) -> dict[str, Any]:
        return super().random_config(rng) | {"param_mean": rng.choice([0, 0.5]), "rank": rng.choice([3, 8])}
