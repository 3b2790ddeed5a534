"""Components that pass their input on, and exist to change the derivative on its way back."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from typing import Self

import numpy as np

from nnet.components.arithmetic import count_rows
from nnet.components.contract.base import Component
from nnet.components.contract.call import Call
from nnet.components.contract.flags import IN_PLACE, Property
from nnet.components.families.activation import REPAIR_PROBABILITY
from nnet.components.families.columns import row_norm
from nnet.components.fields import BOOL, DOUBLE, FLOAT, INT, TALLY, VECTOR, Kind, field, legacy, statistic
from nnet.components.options import Keywords
from nnet.components.summary import settings
from nnet.components.tally import Tally
from nnet.devices import Expr, Matrix, added, assign, clip, column_sum, kernel, where
from nnet.devices.replay.recording import on_host
from nnet.formats.io.stream import Reader, Writer
from nnet.indexes import Indexes

_NO_LIMIT = 1e10
_REPAIR_SETTINGS = "self_repair_clipped_proportion_threshold", "self_repair_target", "self_repair_scale"


def _write_whole(writer: Writer, count: Tally | float) -> None:
    writer.write_int(int(np.clip(np.nan_to_num(float(count)), -(2**31), 2**31 - 1)))


# Counts that files hold as int32.
_WHOLE = Kind(Reader.read_int, _write_whole)
_WHOLE_TALLY = Kind(Reader.read_int, _write_whole, place=TALLY.place)


@kernel
def _clip_elements(dy: Expr, threshold: Expr) -> Expr:
    return clip(dy, -threshold, threshold)


@kernel
def _clip_rows(dy: Expr, threshold: Expr) -> tuple[Expr, Expr]:
    """dx, and the number of rows clipped."""
    norm = row_norm(dy)
    return dy * where(norm > threshold, threshold / norm, 1), column_sum(norm >= threshold)


@kernel
def _truncate(dy: Expr, scale: Expr, boundary: Expr, clipping: Expr, zeroing: Expr) -> tuple[Expr, Expr, Expr]:
    """dx, and the numbers of rows clipped and zeroed. `boundary` is 1 in the rows that may be zeroed."""
    dx, clipped = _clip_rows(dy * scale, clipping)
    zeroed = boundary * (row_norm(dy * scale) > zeroing)
    return dx * (1 - zeroed), clipped, column_sum(zeroed)


def _excess(y: Expr, target: Expr) -> Expr:
    """How far y is outside the target."""
    return y - clip(y, -target, target)


@kernel
def _norm_sums(dx: Expr, y: Expr, target: Expr) -> tuple[Expr, Expr]:
    return column_sum(row_norm(dx)), column_sum(row_norm(_excess(y, target)))


@kernel
def _repair_gain(
    clipped: Expr, count: Expr, threshold: Expr, strength: Expr, size: Expr, excess_size: Expr
) -> tuple[Expr, Expr]:
    """The factor that makes the pull `strength * share` times the size of dx, and whether there is any pull."""
    share = clipped / count
    active = share > threshold
    return where(active * (excess_size > 0), strength * share * size / excess_size, 0), active


@kernel
def _pull_back(dx: Expr, y: Expr, target: Expr, gain: Expr) -> tuple[Expr, Expr]:
    """dx with the pull, and the sum of the norms of its rows."""
    repaired = dx - gain * _excess(y, target)
    return repaired, column_sum(row_norm(repaired))


@kernel
def _resize(dx: Expr, size: Expr, wanted: Expr) -> Expr:
    return dx * where(size > 0, wanted / size, 1)


class NoOpComponent(Component):
    """y = x, which gives a name to a descriptor. Its derivative is scaled by `backprop-scale`."""

    properties = Property.SIMPLE | IN_PLACE
    dim: int = field("Dim", INT)
    _value_avg = legacy("ValueAvg", VECTOR)
    _deriv_avg = legacy("DerivAvg", VECTOR)
    _count = legacy("Count", DOUBLE)
    _oderiv_rms = legacy("OderivRms", VECTOR)
    _oderiv_count = legacy("OderivCount", DOUBLE)
    _num_dims_self_repaired = legacy("NumDimsSelfRepaired", DOUBLE)
    _num_dims_processed = legacy("NumDimsProcessed", DOUBLE)
    backprop_scale: float = field("BackpropScale", FLOAT, 1.0, absent=1.0)
    heeds_exact = True

    @property
    def inexact_derivative(self) -> str:
        return "backprop-scale scales the derivative" if self.backprop_scale != 1 else ""

    def details(self) -> list[str]:
        items = settings(dim=self.dim)
        if self.backprop_scale != 1:
            items += settings(backprop_scale=self.backprop_scale)
        return items

    def propagate(self, x: Matrix, y: Matrix, call: Call) -> None:
        assign(y, x)

    def backprop(self, x: Matrix, y: Matrix, dy: Matrix, dx: Matrix | None, to_update: Self | None, call: Call) -> None:
        if dx is not None:
            assign(dx, dy, 1.0 if call.exact else self.backprop_scale)

    @classmethod
    def random_config(cls, rng: np.random.Generator) -> Keywords:
        return {"dim": rng.integers(1, 70), "backprop_scale": rng.choice([1, 1, 0.5])}


class ClipGradientComponent(Component):
    """y = x, with a limit on each element of the derivative, or on the norm of each of its rows.

    If too many rows are clipped, self-repair turns the derivative to pull the input within `self-repair-target`.
    """

    inexact_derivative = "the derivative is clipped"
    heeds_exact = True
    dim: int = field("Dim", INT)
    clipping_threshold: float = field("ClippingThreshold", FLOAT, 15.0)
    norm_based_clipping: bool = field("NormBasedClipping", BOOL, False)
    self_repair_clipped_proportion_threshold: float = field(
        "SelfRepairClippedProportionThreshold", FLOAT, float(np.float32(0.01)), absent=1.0
    )
    self_repair_target: float = field("SelfRepairTarget", FLOAT, 0.0, absent=0.0)
    self_repair_scale: float = field("SelfRepairScale", FLOAT, 1.0, absent=0.0)
    num_clipped: Tally = statistic("NumElementsClipped", _WHOLE_TALLY)
    count: float = statistic("NumElementsProcessed", _WHOLE)
    # As in Kaldi, scale and add leave these two alone.
    num_self_repaired: Tally = field("NumSelfRepaired", _WHOLE_TALLY, 0, key=False, absent=0)
    num_backpropped: int = field("NumBackpropped", _WHOLE, 0, key=False, absent=0)
    _varying = ("num_backpropped",)

    @property
    def _repairs(self) -> bool:
        return self.self_repair_scale != 0 and self.self_repair_clipped_proportion_threshold < 1

    @property
    def properties(self) -> Property:
        flags = Property.SIMPLE | IN_PLACE
        return flags | Property.BACKPROP_NEEDS_OUTPUT if self._repairs else flags

    def check(self) -> None:
        for name in ("clipping_threshold", *_REPAIR_SETTINGS):
            self.require(getattr(self, name) >= 0, f"{name.replace('_', '-')} cannot be negative")

    def details(self) -> list[str]:
        items = self._info_of("dim", "norm_based_clipping", "clipping_threshold")
        items += settings(clipped_proportion=self.num_clipped.share_of(self.count))
        return items + self._info_of(*_REPAIR_SETTINGS) if self.self_repair_scale else items

    def zero_stats(self) -> None:
        super().zero_stats()
        self.num_self_repaired, self.num_backpropped = Tally(), 0

    def propagate(self, x: Matrix, y: Matrix, call: Call) -> None:
        assign(y, x)

    def backprop(self, x: Matrix, y: Matrix, dy: Matrix, dx: Matrix | None, to_update: Self | None, call: Call) -> None:
        if dx is None:
            return
        if call.exact:
            assign(dx, dy)
            return
        if not self.clipping_threshold:
            assign(dx, 0.0)
            return
        if not self.norm_based_clipping:
            _clip_elements(dy, self.clipping_threshold, out=dx)
        elif to_update is None:
            _clip_rows(dy, self.clipping_threshold, out=(dx, None))
        else:
            _clip_rows(dy, self.clipping_threshold, out=(dx, added(to_update.num_clipped.cell(self.device))))
            count_rows(to_update, "count", dy.rows)
        if to_update is not None:
            count_rows(to_update, "num_backpropped", 1)
            if self._repairs and call.training and (self.norm_based_clipping or self.count > 0):
                self._repair(y, dx, to_update.num_self_repaired, call.rng)

    def _repair(self, y: Matrix, dx: Matrix, repairs: Tally, rng: np.random.Generator) -> None:
        """Add a pull whose size grows with the share of rows clipped, then restore dx's sum of row norms.

        When that share is under its threshold, or this minibatch is not drawn, the pull is made with a gain of zero.
        """

        def draw() -> tuple[float, float]:
            is_due = self.count > 0 and rng.random() < REPAIR_PROBABILITY
            return self.count, self.self_repair_clipped_proportion_threshold if is_due else np.inf

        count, threshold = on_host(draw)
        size, excess_size, gain, new_size = (self.device.empty(1, 1) for _ in range(4))
        clipped = self.num_clipped.cell(self.device)
        strength = self.self_repair_scale / REPAIR_PROBABILITY
        _norm_sums(dx, y, self.self_repair_target, out=(size, excess_size))
        _repair_gain(
            clipped, count, threshold, strength, size, excess_size, out=(gain, added(repairs.cell(self.device)))
        )
        _pull_back(dx, y, self.self_repair_target, gain, out=(dx, new_size))
        _resize(dx, new_size, size, out=dx)

    @classmethod
    def random_config(cls, rng: np.random.Generator) -> Keywords:
        return {
            "dim": rng.integers(1, 70),
            "clipping_threshold": rng.choice([0.5, 4, 15]),
            "norm_based_clipping": rng.random() < 0.5,
            "self_repair_target": rng.choice([0, 0.5]),
            "self_repair_scale": rng.choice([0, 1]),
        }


class BackpropTruncationComponent(Component):
    """y = scale * x, with a limit on the norm of each row of the derivative, for use in a recurrence.

    Once every `zeroing-interval` frames, a row whose norm is past `zeroing-threshold` is zeroed, which cuts the
    recurrence there. A threshold of 0 is no limit.
    """

    properties = IN_PLACE
    inexact_derivative = "the derivative is clipped, and zeroed at intervals"
    heeds_exact = True
    dim: int = field("Dim", INT)
    factor: float = field("Scale", FLOAT, 1.0, key="scale", absent=1.0)
    clipping_threshold: float = field("ClippingThreshold", FLOAT, 30.0)
    zeroing_threshold: float = field("ZeroingThreshold", FLOAT, 15.0)
    zeroing_interval: int = field("ZeroingInterval", INT, 20)
    recurrence_interval: int = field("RecurrenceInterval", INT, 1)
    num_clipped: Tally = statistic("NumElementsClipped", TALLY)
    num_zeroed: Tally = statistic("NumElementsZeroed", TALLY)
    count: float = statistic("NumElementsProcessed")
    count_zeroing_boundaries: float = statistic("NumZeroingBoundaries")

    def check(self) -> None:
        self.require(0 < self.factor < np.inf, "scale must be positive")
        self.require(self.clipping_threshold >= 0, "clipping-threshold cannot be negative")
        self.require(self.zeroing_threshold >= 0, "zeroing-threshold cannot be negative")
        self.require(self.zeroing_interval > 0, "zeroing-interval must be positive")
        self.require(self.recurrence_interval > 0, "recurrence-interval must be positive")

    def details(self) -> list[str]:
        return [
            f"dim={self.dim}",
            f"scale={self.factor:g}",
            f"count={self.count:.3g}",
            f"recurrence-interval={self.recurrence_interval}",
            f"clipping-threshold={self.clipping_threshold:g}",
            f"clipped-proportion={self.num_clipped.share_of(self.count):g}",
            f"zeroing-threshold={self.zeroing_threshold:g}",
            f"zeroing-interval={self.zeroing_interval}",
            f"zeroed-proportion={self.num_zeroed.share_of(self.count_zeroing_boundaries):g}",
            f"count-zeroing-boundaries={int(self.count_zeroing_boundaries)}",
        ]

    def layout(self, inputs: Indexes, outputs: Indexes) -> Callable[[], tuple[Matrix, int]]:
        @cache
        def boundaries() -> tuple[Matrix, int]:
            """The rows whose step back in time crosses a multiple of the interval, shifted for each sequence."""
            crosses = (outputs.t - outputs.n) % self.zeroing_interval < self.recurrence_interval
            return self.device.matrix(crosses[:, None].astype(np.float32)), int(crosses.sum())

        return boundaries  # a function, as only backprop needs the boundaries

    def propagate(self, x: Matrix, y: Matrix, call: Call) -> None:
        assign(y, x, self.factor)

    def backprop(self, x: Matrix, y: Matrix, dy: Matrix, dx: Matrix | None, to_update: Self | None, call: Call) -> None:
        if dx is None:
            return
        if call.exact:
            assign(dx, dy, self.factor)
            return
        boundaries, count = call.layout()
        clipped = zeroed = None
        if to_update is not None:
            clipped, zeroed = to_update.num_clipped.cell(self.device), to_update.num_zeroed.cell(self.device)
            count_rows(to_update, "count", dy.rows)
            count_rows(to_update, "count_zeroing_boundaries", count)
        thresholds = self.clipping_threshold or _NO_LIMIT, self.zeroing_threshold or _NO_LIMIT
        _truncate(dy, self.factor, boundaries, *thresholds, out=(dx, added(clipped), added(zeroed)))

    @classmethod
    def random_config(cls, rng: np.random.Generator) -> Keywords:
        return {
            "dim": rng.integers(1, 70),
            "scale": rng.choice([1, 0.75]),
            "clipping_threshold": rng.choice([0, 4, 30]),
            "zeroing_threshold": rng.choice([0, 3, 15]),
            "zeroing_interval": rng.integers(1, 6),
            "recurrence_interval": rng.integers(1, 3),
        }
