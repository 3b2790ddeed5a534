"""The core of an LSTM with diagonal peepholes, as one kernel in each direction."""

from __future__ import annotations

from typing import Generic, NamedTuple, Self, TypeVar

import numpy as np

from nnet.components.arithmetic import blended, count_rows
from nnet.components.config_keys import config_key
from nnet.components.contract.call import Call
from nnet.components.contract.flags import Property
from nnet.components.contract.updatable import UpdatableComponent
from nnet.components.fields import BOOL, MATRIX, VECTOR, Kind, average, field, parameter, statistic
from nnet.components.options import Keywords, Options
from nnet.components.summary import parameter_stats, settings, summarize_vector
from nnet.devices import Expr, Matrix, column_sum, fill, kernel, sigmoid, tanh, total, where
from nnet.devices.replay.recording import on_host
from nnet.optim.gradients import Fisher, Summed

T = TypeVar("T", covariant=True)  # a matrix or a number outside a kernel, and an expression inside

_UNIT_NAMES = "i_t_sigmoid", "f_t_sigmoid", "c_t_tanh", "o_t_sigmoid", "m_t_tanh"  # in `info`
_FISHER = Fisher("peepholes", rank=20, update_period=2, num_samples_history=1000.0)
_HOST_VECTOR = Kind(
    VECTOR.read,
    lambda writer, values: writer.write_vector(np.array(values, np.float32)),
    place=lambda values, device: np.array(values, np.float32).tolist(),
)


class _Parts(NamedTuple, Generic[T]):
    """The blocks of x or dx: the inputs of four nonlinearities, short of the peepholes, and the last state."""

    input: T
    forget: T
    candidate: T
    output: T
    c_before: T


class _PerGate(NamedTuple, Generic[T]):
    """Something for each gate."""

    input: T
    forget: T
    output: T


class _PerUnit(NamedTuple, Generic[T]):
    """Something for each nonlinearity, in the order of every statistic. `state` is tanh(c)."""

    input: T
    forget: T
    candidate: T
    output: T
    state: T


class _Repair(NamedTuple, Generic[T]):
    """A unit is saturated if `share` * its mean slope is below its threshold. Its scale then says how hard to pull."""

    share: T
    mean_slopes: _PerUnit[T]
    thresholds: _PerUnit[T]
    scales: _PerUnit[T]


class _Sums(NamedTuple, Generic[T]):
    """What backprop adds up over the rows."""

    peephole_gradients: _PerGate[T]
    mean_values: _PerUnit[T]
    mean_slopes: _PerUnit[T]


_NO_MASKS = _PerGate(1.0, 1.0, 1.0)
_NO_REPAIR = _PerUnit(0.0, 0.0, 0.0, 0.0, 0.0)


def _step(x: _Parts[Expr], peepholes: _PerGate[Expr], masks: _PerGate[Expr]) -> tuple[Expr, _PerUnit[Expr]]:
    """The new state c, and the value of each nonlinearity."""
    i = sigmoid(x.input + peepholes.input * x.c_before)
    f = sigmoid(x.forget + peepholes.forget * x.c_before)
    g = tanh(x.candidate)
    c = f * masks.forget * x.c_before + i * masks.input * g
    o = sigmoid(x.output + peepholes.output * c)
    return c, _PerUnit(i, f, g, o, tanh(c))


def _is_saturated(repair: _Repair[Expr]) -> _PerUnit[Expr]:
    return _PerUnit(*(slope * repair.share < least for slope, least in zip(repair.mean_slopes, repair.thresholds)))


@kernel
def _lstm_forward(x: _Parts[Expr], peepholes: _PerGate[Expr], masks: _PerGate[Expr]) -> tuple[Expr, Expr]:
    c, values = _step(x, peepholes, masks)
    return c, values.output * masks.output * values.state


@kernel
def _lstm_backward(
    x: _Parts[Expr],
    peepholes: _PerGate[Expr],
    masks: _PerGate[Expr],
    dc: Expr,
    dm: Expr,
    repair: _Repair[Expr],
    weight: Expr,
) -> tuple[_Parts[Expr], _Sums[Expr]]:
    """`weight` is 1 / the number of rows. Self-repair enters at each nonlinearity, so this cannot be derived."""
    c, values = _step(x, peepholes, masks)
    i, f, g, o, h = values
    slopes = _PerUnit(i * (1 - i), f * (1 - f), 1 - g * g, o * (1 - o), 1 - h * h)
    centred = _PerUnit(2 * i - 1, 2 * f - 1, g, 2 * o - 1, h)
    strengths = (where(saturated, scale, 0) for saturated, scale in zip(_is_saturated(repair), repair.scales))
    pulls = _PerUnit(*(strength * value for strength, value in zip(strengths, centred)))

    do = dm * masks.output * h * slopes.output - pulls.output
    dc = dc + (dm * masks.output * o * slopes.state - pulls.state) + do * peepholes.output
    di = dc * masks.input * g * slopes.input - pulls.input
    df = dc * masks.forget * x.c_before * slopes.forget - pulls.forget
    dg = dc * masks.input * i * slopes.candidate - pulls.candidate
    dc_before = di * peepholes.input + df * peepholes.forget + dc * masks.forget * f

    sums = _Sums(
        peephole_gradients=_PerGate(column_sum(di * x.c_before), column_sum(df * x.c_before), column_sum(do * c)),
        mean_values=_PerUnit(*(column_sum(weight * value) for value in values)),
        mean_slopes=_PerUnit(*(column_sum(weight * slope) for slope in slopes)),
    )
    return _Parts(di, df, dg, do, dc_before), sums


@kernel
def _saturated_shares(repair: _Repair[Expr], weight: Expr) -> _PerUnit[Expr]:
    """`weight` is 1 / the number of cells."""
    return _PerUnit(*(total(saturated * weight) for saturated in _is_saturated(repair)))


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
    _cell_dim = config_key()
    _param_stddev = config_key(1.0)
    _sigmoid_self_repair_threshold = config_key(0.05)
    _tanh_self_repair_threshold = config_key(0.2)
    _self_repair_scale = config_key(1e-5)
    heeds_exact = True

    @property
    def cell_dim(self) -> int:
        return self.peepholes.cols

    @property
    def input_dim(self) -> int:
        return 5 * self.cell_dim + (3 if self.use_dropout else 0)

    @property
    def output_dim(self) -> int:
        return 2 * self.cell_dim

    @property
    def inexact_derivative(self) -> str:
        return "self-repair adds to the derivative" if any(self.self_repair_config[5:]) else ""

    def fixed_columns(self) -> list[int]:
        return list(range(5 * self.cell_dim, self.input_dim))

    def initialize(self, options: Options) -> None:
        def bounded(key: str, most: float) -> float:
            value = options.number(key)
            self.require(0 <= value <= np.float32(most), f"{key} must be from 0 to {most:g}, not {value:g}")
            return value

        dim = options.dim("cell-dim")
        self.peepholes = self.device.matrix(options.normal((3, dim), options.number("param-stddev")))
        self.value_avg = self.device.matrix(np.zeros((5, dim)))
        self.deriv_avg = self.device.matrix(np.zeros((5, dim)))
        self.self_repair_prob = self.device.matrix(np.zeros(5))
        of_sigmoid = bounded("sigmoid-self-repair-threshold", 0.25)
        of_tanh = bounded("tanh-self-repair-threshold", 1)
        thresholds = _PerUnit(input=of_sigmoid, forget=of_sigmoid, candidate=of_tanh, output=of_sigmoid, state=of_tanh)
        scale = bounded("self-repair-scale", 0.1)
        self.self_repair_config = [*thresholds, *(scale for _ in thresholds)]

    def check(self) -> None:
        self.require(self.peepholes.rows == 3, f"it needs 3 rows of peephole weights, not {self.peepholes.rows}")
        fit = self.value_avg.shape == self.deriv_avg.shape == (5, self.cell_dim)
        self.require(fit, f"the statistics do not fit {self.cell_dim} cells")
        sizes = len(self.self_repair_config), self.self_repair_prob.cols
        self.require(sizes == (10, 5), f"self-repair needs 10 settings and 5 proportions, not {sizes}")

    def details(self) -> list[str]:
        items = super().details() + settings(cell_dim=self.cell_dim, use_dropout=self.use_dropout)
        for name, weights in zip(("w_ic", "w_fc", "w_oc"), self.peepholes.numpy()):
            items += parameter_stats(name, weights)
        if self.count > 0:
            items.append(f"count={self.count:.3g}")
        for unit, name in enumerate(_UNIT_NAMES):
            items.append(name + "={ " + ", ".join(self._unit_details(unit)) + " }")
        return items

    def _unit_details(self, unit: int) -> list[str]:
        threshold, scale = self.self_repair_config[unit], self.self_repair_config[5 + unit]
        items = settings(self_repair_lower_threshold=threshold, self_repair_scale=scale)
        if self.count:
            items += [
                f"self-repaired-proportion={self.self_repair_prob.columns(unit, 1).item():g}",
                f"value-avg={summarize_vector(self.value_avg.row_range(unit, 1))}",
                f"deriv-avg={summarize_vector(self.deriv_avg.row_range(unit, 1))}",
            ]
        return items

    def _parts(self, x: Matrix) -> _Parts[Matrix]:
        dim = self.cell_dim
        return _Parts(*[x.columns(start, dim) for start in range(0, 5 * dim, dim)])

    def _masks(self, x: Matrix) -> _PerGate[Matrix] | _PerGate[float]:
        return _PerGate(*x.columns(x.cols - 3, 3).split(3)) if self.use_dropout else _NO_MASKS

    def _repair(self, call: Call) -> _Repair[object]:
        # As in Kaldi, the means count one more row, of zeros.
        (share,) = on_host(lambda: [self.count / ((self.count + 1) or 1.0)])
        thresholds = _PerUnit(*self.self_repair_config[:5])
        scales = _NO_REPAIR if call.exact else _PerUnit(*self.self_repair_config[5:])
        return _Repair(share, _PerUnit(*_rows(self.deriv_avg)), thresholds, scales)

    def propagate(self, x: Matrix, y: Matrix, call: Call) -> None:
        _lstm_forward(self._parts(x), _PerGate(*_rows(self.peepholes)), self._masks(x), out=tuple(y.split(2)))

    def backprop(self, x: Matrix, y: Matrix, dy: Matrix, dx: Matrix | None, to_update: Self | None, call: Call) -> None:
        if not dy.rows:
            return
        dc, dm = dy.split(2)
        repair = self._repair(call)
        given = self._parts(x), _PerGate(*_rows(self.peepholes)), self._masks(x), dc, dm, repair, 1 / dy.rows
        dx_parts = self._parts(dx) if dx else None
        if dx and self.use_dropout:
            fill(dx.columns(dx.cols - 3, 3), 0.0)
        if to_update is None:
            _lstm_backward(*given, out=(dx_parts, None))
            return

        gradient, values, slopes = (self.device.empty(rows, self.cell_dim) for rows in (3, 5, 5))
        sums = _Sums(_PerGate(*_rows(gradient)), _PerUnit(*_rows(values)), _PerUnit(*_rows(slopes)))
        _lstm_backward(*given, out=(dx_parts, sums))
        saturated = self.device.empty(1, 5)
        _saturated_shares(repair, 1 / self.cell_dim, out=_PerUnit(*saturated.split(5)))
        to_update._add_stats(values, slopes, saturated, dy.rows)
        to_update.add_gradient(Summed(to_update.peepholes, None, gradient, _FISHER))

    def _add_stats(self, values: Matrix, slopes: Matrix, saturated: Matrix, rows: int) -> None:
        shares = count_rows(self, "count", rows)
        blended(self.value_avg, values, shares)
        blended(self.deriv_avg, slopes, shares)
        blended(self.self_repair_prob, saturated, shares)

    @classmethod
    def random_config(cls, rng: np.random.Generator) -> Keywords:
        return {
            "cell_dim": rng.integers(1, 40),
            "param_stddev": rng.choice([0.3, 1]),
            "use_dropout": rng.random() < 0.8,  # without it the masks are ones, which hide a mistake
            "self_repair_scale": rng.choice([0, 0, 1e-5]),
            "sigmoid_self_repair_threshold": rng.choice([0.05, 0.2]),
            "tanh_self_repair_threshold": rng.choice([0.2, 0.6]),
        }
