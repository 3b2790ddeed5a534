"""The core of an LSTM with diagonal peepholes, as one kernel in each direction."""

from __future__ import annotations

from typing import Any, NamedTuple, Self

import numpy as np

from nnet.components.arithmetic import blended
from nnet.components.call import Call
from nnet.components.fields import BOOL, MATRIX, VECTOR, Kind, average, field, parameter, statistic
from nnet.components.flags import Property
from nnet.components.options import Options
from nnet.components.summary import parameter_stats, summarize_vector
from nnet.components.updatable import UpdatableComponent
from nnet.devices import Expr, Matrix, column_sum, fill, kernel, sigmoid, tanh, total, where
from nnet.optim.gradients import Fisher, Summed

# The five nonlinearities, in the order of every statistic.
_UNITS = "i_t_sigmoid", "f_t_sigmoid", "c_t_tanh", "o_t_sigmoid", "m_t_tanh"
_FISHER = Fisher("peepholes", rank=20, update_period=2, num_samples_history=1000.0)
_HOST_VECTOR = Kind(
    VECTOR.read,
    lambda writer, values: writer.write_vector(np.array(values, np.float32)),
    place=lambda values, device: np.array(values, np.float32).tolist(),
)


class _Cell(NamedTuple):
    """What both kernels are given about one cell at one frame."""

    i_part: Expr
    f_part: Expr
    g_part: Expr
    o_part: Expr
    c_before: Expr
    w_ic: Expr
    w_fc: Expr
    w_oc: Expr
    i_mask: Expr
    f_mask: Expr
    o_mask: Expr

    def evaluate(self) -> tuple[Expr, list[Expr]]:
        """The new state c, and the value of each of the five nonlinearities."""
        i = sigmoid(self.i_part + self.w_ic * self.c_before)
        f = sigmoid(self.f_part + self.w_fc * self.c_before)
        g = tanh(self.g_part)
        c = f * self.f_mask * self.c_before + i * self.i_mask * g
        return c, [i, f, g, sigmoid(self.o_part + self.w_oc * c), tanh(c)]


@kernel
def _lstm_forward(*operands: Expr) -> tuple[Expr, Expr]:
    cell = _Cell(*operands)
    c, (*_, o, h) = cell.evaluate()
    return c, o * cell.o_mask * h


@kernel
def _lstm_backward(dc: Expr, dm: Expr, share: Expr, weight: Expr, *operands: Expr) -> tuple[Expr, ...]:
    """The operands are five mean slopes, thresholds and repair scales, then a `_Cell`.

    It gives the five parts of dx, the three gradients, and `weight` times the sums of the five values and slopes.
    """
    means, thresholds, scales, cell = operands[:5], operands[5:10], operands[10:15], _Cell(*operands[15:])
    c, values = cell.evaluate()
    i, f, g, o, h = values
    slopes = [i * (1 - i), f * (1 - f), 1 - g * g, o * (1 - o), 1 - h * h]
    centred = [2 * i - 1, 2 * f - 1, g, 2 * o - 1, h]

    def through(unit: int, derivative: Expr) -> Expr:
        repair = where(means[unit] * share < thresholds[unit], scales[unit], 0)
        return derivative * slopes[unit] - repair * centred[unit]

    do = through(3, dm * cell.o_mask * h)
    dc = dc + through(4, dm * cell.o_mask * o) + do * cell.w_oc
    di = through(0, dc * cell.i_mask * g)
    df = through(1, dc * cell.f_mask * cell.c_before)
    dg = through(2, dc * cell.i_mask * i)
    dc_before = di * cell.w_ic + df * cell.w_fc + dc * cell.f_mask * f
    terms = [di * cell.c_before, df * cell.c_before, do * c, *(weight * value for value in values + slopes)]
    return di, df, dg, do, dc_before, *map(column_sum, terms)


@kernel
def _count_saturated(share: Expr, weight: Expr, *operands: Expr) -> tuple[Expr, ...]:
    """`weight` times the number of cells under repair, from five mean slopes and their thresholds."""
    return tuple(total((mean * share < threshold) * weight) for mean, threshold in zip(operands[:5], operands[5:]))


def _rows(matrix: Matrix) -> list[Matrix]:
    return [matrix.row_range(row, 1) for row in range(matrix.rows)]


class LstmNonlinearityComponent(UpdatableComponent):
    """The gates and cell of an LSTM, with trained peephole weights.

    It maps (i_part, f_part, g_part, o_part, c') to (c, m), where c' is the last c:
    i = sigmoid(i_part + w_ic c'), f = sigmoid(f_part + w_fc c'), c = f c' + i tanh(g_part),
    o = sigmoid(o_part + w_oc c) and m = o tanh(c). With `use-dropout`, three more columns scale i, f and o.
    Self-repair pulls towards zero the input of any nonlinearity whose mean slope is below its threshold.
    """

    properties = Property.SIMPLE | Property.UPDATABLE | Property.BACKPROP_NEEDS_INPUT
    peepholes: Matrix = parameter("Params")  # w_ic, w_fc, w_oc
    value_avg: Matrix = average("ValueAvg", "count", MATRIX)
    deriv_avg: Matrix = average("DerivAvg", "count", MATRIX)
    self_repair_config: list[float] = field("SelfRepairConfig", _HOST_VECTOR)  # five thresholds, then five scales
    self_repair_prob: Matrix = average("SelfRepairProb", "count")
    use_dropout: bool = field("UseDropout", BOOL, False, omit=True)
    count: float = statistic("Count")

    @property
    def cell_dim(self) -> int:
        return self.peepholes.cols

    @property
    def input_dim(self) -> int:
        return 5 * self.cell_dim + 3 * self.use_dropout

    @property
    def output_dim(self) -> int:
        return 2 * self.cell_dim

    @property
    def inexact_derivative(self) -> str:
        return "self-repair adds to the derivative" if any(self.self_repair_config[5:]) else ""

    def fixed_columns(self) -> list[int]:
        return list(range(5 * self.cell_dim, self.input_dim))

    def initialize(self, options: Options) -> None:
        def bounded(key: str, default: float, most: float) -> float:
            value = options.number(key, default)
            self.require(0 <= value <= np.float32(most), f"{key} must be from 0 to {most:g}, not {value:g}")
            return value

        dim = options.dim("cell-dim")
        self.peepholes = self.device.matrix(options.normal((3, dim), options.number("param-stddev", 1.0)))
        self.value_avg, self.deriv_avg = (self.device.matrix(np.zeros((5, dim))) for _ in range(2))
        self.self_repair_prob = self.device.matrix(np.zeros(5))
        gate = bounded("sigmoid-self-repair-threshold", 0.05, 0.25)
        squash = bounded("tanh-self-repair-threshold", 0.2, 1)
        self.self_repair_config = [gate, gate, squash, gate, squash] + 5 * [bounded("self-repair-scale", 1e-5, 0.1)]

    def check(self) -> None:
        self.require(self.peepholes.rows == 3, f"it needs 3 rows of peephole weights, not {self.peepholes.rows}")
        fit = self.value_avg.shape == self.deriv_avg.shape == (5, self.cell_dim)
        self.require(fit, f"the statistics do not fit {self.cell_dim} cells")
        sizes = len(self.self_repair_config), self.self_repair_prob.cols
        self.require(sizes == (10, 5), f"self-repair needs 10 settings and 5 proportions, not {sizes}")

    def details(self) -> list[str]:
        items = [*super().details(), f"cell-dim={self.cell_dim}", f"use-dropout={str(self.use_dropout).lower()}"]
        for name, weights in zip(("w_ic", "w_fc", "w_oc"), self.peepholes.numpy()):
            items += parameter_stats(name, weights)
        items += [f"count={self.count:.3g}"] * (self.count > 0)
        return items + [f"{name}={{ {', '.join(self._unit_details(unit))} }}" for unit, name in enumerate(_UNITS)]

    def _unit_details(self, unit: int) -> list[str]:
        threshold, scale = self.self_repair_config[unit::5]
        items = [f"self-repair-lower-threshold={threshold:g}", f"self-repair-scale={scale:g}"]
        if self.count:
            items += [
                f"self-repaired-proportion={self.self_repair_prob.columns(unit, 1).item():g}",
                f"value-avg={summarize_vector(self.value_avg.row_range(unit, 1))}",
                f"deriv-avg={summarize_vector(self.deriv_avg.row_range(unit, 1))}",
            ]
        return items

    def _parts(self, x: Matrix) -> list[Matrix]:
        dim = self.cell_dim
        return [x.columns(start, dim) for start in range(0, 5 * dim, dim)]

    def _cell(self, x: Matrix) -> list[Matrix | float]:
        masks = x.columns(x.cols - 3, 3).split(3) if self.use_dropout else [1.0] * 3
        return [*self._parts(x), *_rows(self.peepholes), *masks]

    def propagate(self, x: Matrix, y: Matrix, call: Call) -> None:
        _lstm_forward(*self._cell(x), out=tuple(y.split(2)))

    def backprop(self, x: Matrix, y: Matrix, dy: Matrix, dx: Matrix | None, to_update: Self | None, call: Call) -> None:
        if not dy.rows:
            return
        share = self.count / (self.count + 1 or 1.0)  # the mean slopes count one more row, of zeros
        repair = [*_rows(self.deriv_avg), *self.self_repair_config]
        if call.exact:
            repair[10:] = [0.0] * 5
        sums = self.device.empty(13, self.cell_dim) if to_update else None
        outputs = *(self._parts(dx) if dx else [None] * 5), *(_rows(sums) if sums else [None] * 13)
        _lstm_backward(*dy.split(2), share, 1 / dy.rows, *repair, *self._cell(x), out=outputs)
        if dx and self.use_dropout:
            fill(dx.columns(dx.cols - 3, 3), 0.0)
        if to_update and sums:
            repaired = self.device.empty(1, 5)
            _count_saturated(share, 1 / self.cell_dim, *repair[:10], out=tuple(repaired.split(5)))
            to_update._add_stats(sums[3:8], sums[8:], repaired, dy.rows)
            to_update.add_gradient(Summed(to_update.peepholes, None, sums[:3], _FISHER))

    def _add_stats(self, values: Matrix, slopes: Matrix, repaired: Matrix, rows: int) -> None:
        for mean, latest in ((self.value_avg, values), (self.deriv_avg, slopes), (self.self_repair_prob, repaired)):
            blended(mean, self.count, latest, rows)
        self.count += rows

    @classmethod
    def random_config(cls, rng: np.random.Generator) -> dict[str, Any]:
        return {
            "cell_dim": rng.integers(1, 40),
            "param_stddev": rng.choice([0.3, 1]),
            "use_dropout": rng.random() < 0.25,
            "self_repair_scale": rng.choice([0, 0, 1e-5]),
            "sigmoid_self_repair_threshold": rng.choice([0.05, 0.2]),
            "tanh_self_repair_threshold": rng.choice([0.2, 0.6]),
        }
