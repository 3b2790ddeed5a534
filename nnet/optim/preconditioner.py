"""Kaldi's online natural gradient (Povey, Zhang and Khudanpur, 2015): the device's share.

With the basis W = diag(sqrt(e)) R, rows X become X - H W, where H = X W^T. See `fisher` for e and R.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from nnet import system
from nnet.devices import (
    Device,
    Expr,
    Matrix,
    Spliced,
    assign,
    column,
    column_sum,
    dot,
    kernel,
    matmul,
    maximum,
    row_max,
    row_sum,
    sqrt,
    total,
    where,
)
from nnet.devices.precision import rounding_to
from nnet.devices.replay.recording import claim, on_host
from nnet.devices.replay.routines import Replays
from nnet.errors import ConfigError, FormatError
from nnet.optim import fisher
from nnet.optim.transfer import fetch

_EARLY_UPDATES = 10  # steps before `update_period` takes effect


class _Estimate:
    """An estimate of the Fisher matrix. Its matrices are changed in place, so that recorded steps can refer to them."""

    def __init__(self, spectrum: fisher.Spectrum, basis: Matrix) -> None:
        device, rank = basis.device, basis.rows
        self.spectrum = spectrum
        self.basis = basis  # W
        self.vectors = device.empty(1, 2 * rank)
        self.shrinkage, self.variances = self.vectors.split(2)  # e, and d + rho
        # An update leaves Y here, and for the host a report: Y Y^T, and then |X|^2.
        self.image = device.empty(*basis.shape)
        self.report = device.empty(1, rank * rank + 1)


class Correction(NamedTuple):
    """What preconditioning does to some rows X: they become scale * X (I - basis^T basis)."""

    basis: Matrix | None  # None if nothing is left to take away
    scale: Matrix


@kernel
def _column_squares(x: Expr) -> Expr:
    return column_sum(x * x)


@kernel
def _total(x: Expr) -> Expr:
    return total(x)


@kernel
def _norm_ratio(before: Expr, after: Expr) -> Expr:
    return where(after > 0, sqrt(before / after), 1)


@kernel
def _implied_norm_ratio(before: Expr, projected: Expr, e: Expr) -> Expr:
    """|X - H W|^2 = |X|^2 - sum (2 - e_r) |H_r|^2, held to its least possible value in case the two cancel."""
    kept = 1 - row_max(e)
    after = maximum(before - row_sum((2 - e) * projected), kept * kept * before)
    return row_sum(where(column() < 1, _norm_ratio(before, after), 0))


@kernel
def _image(correlation: Expr, basis: Expr, e: Expr, variances: Expr, new: Expr, old: Expr) -> Expr:
    return (new * correlation + old * variances * basis) / sqrt(e)


class Preconditioner:
    """Multiplies rows by a smoothed inverse of their own covariance, which it estimates as they pass.

    `rank` directions are tracked, and updated every `update_period` calls unless `frozen`. `alpha` is the smoothing.
    The estimate remembers `num_samples_history` rows, or `num_minibatches_history` calls if that is not 0.
    """

    def __init__(
        self,
        rank: int,
        update_period: int = 1,
        alpha: float = 4.0,
        num_samples_history: float = 2000.0,
        num_minibatches_history: float = 0.0,
    ) -> None:
        for name, value, valid, wanted in (
            ("rank", rank, rank >= 1, "at least 1"),
            ("update period", update_period, update_period >= 1, "at least 1"),
            ("alpha", alpha, 0 <= alpha < math.inf, "at least 0"),
            ("num-samples-history", num_samples_history, 0 < num_samples_history < math.inf, "above 0"),
            (
                "num-minibatches-history",
                num_minibatches_history,
                num_minibatches_history == 0 or 1 < num_minibatches_history < math.inf,
                "0 or above 1",
            ),
        ):
            if not valid:
                raise ConfigError(f"the natural gradient's {name} must be {wanted}, not {value}")
        self.rank, self.update_period, self.alpha = rank, update_period, alpha
        self.num_samples_history, self.num_minibatches_history = num_samples_history, num_minibatches_history
        self.frozen = False
        self._calls = 0
        self._estimate: _Estimate | None = None
        self._pending_rows = 0  # the rows of X in an update that waits for the host; 0 if none does

    def precondition(self, rows: Matrix) -> Matrix:
        """Change the rows in place. Returns the 1 x 1 factor that would give them their old Frobenius norm."""
        return self.correct(Spliced.of(rows), rows).scale

    def correct(self, x: Spliced, out: Matrix | None = None) -> Correction:
        """Learn from the rows, and correct them into `out`, or leave that to the caller if there is no `out`."""
        device = (out or x.parts[0][1]).device
        if x.cols <= 1 or not x.rows:
            scale = device.empty(1, 1)
            assign(scale, 1.0)
            if out is not None:
                _splice(out, x)
            return Correction(None, scale)
        claim(self)  # a second call in one step waits for the first call's update, which a replay cannot do
        if self._estimate is None:
            self._start(x, device)
        estimate = self._current()
        projected, energy = _project(x, estimate.basis)
        if out is None:
            squares = device.empty(1, projected.cols)
            _column_squares(projected, out=squares)
        if self.is_due:
            self._begin_update(x, estimate, projected, energy)
        on_host(self._count_call)
        scale = device.empty(1, 1)
        if out is None:
            _implied_norm_ratio(energy, squares, estimate.shrinkage, out=scale)
            return Correction(estimate.basis, scale)
        _splice(out, x)
        matmul(out, projected, estimate.basis, -1.0, plus=out)
        dot(scale, out, out)
        _norm_ratio(energy, scale, out=scale)
        return Correction(None, scale)

    def _count_call(self) -> tuple[()]:
        self._calls += 1
        return ()

    @property
    def is_due(self) -> bool:
        """Whether the next call updates the estimate: each of the first few does, and then one in each period."""
        past_early = self._calls - _EARLY_UPDATES
        return not self.frozen and (past_early <= 0 or past_early % self.update_period == 0)

    def settings(self) -> dict[str, float]:
        """The keywords that make another preconditioner like this one."""
        return {
            "rank": int(self.rank),
            "update_period": int(self.update_period),
            "alpha": float(self.alpha),
            "num_samples_history": float(self.num_samples_history),
            "num_minibatches_history": float(self.num_minibatches_history),
        }

    def state(self) -> dict[str, Any]:
        """Plain values and arrays, from which `restore` goes on exactly."""
        if self._estimate is None:
            return {}
        estimate = self._current()
        _, d, rho = estimate.spectrum
        return {"calls": self._calls, "basis": estimate.basis.numpy(), "d": d.copy(), "rho": rho.item()}

    def restore(self, state: dict[str, Any], device: Device) -> None:
        self._calls, self._estimate, self._pending_rows = 0, None, 0
        if not state:
            return
        try:
            basis, d = np.asarray(state["basis"], np.float64), np.array(state["d"], np.float64)
            calls, rho = int(state["calls"]), float(state["rho"])
            rank, dim = basis.shape
            valid = 0 < rank == min(self.rank, dim - 1) and d.shape == (rank,) and rho > 0 and d.min() > 0
        except (KeyError, TypeError, ValueError, OverflowError):
            valid = False
        if not valid or not np.isfinite(basis.sum() + d.sum() + rho):
            raise FormatError("the natural gradient's saved state is damaged, or belongs to another component")
        self._calls = calls
        self._adopt(fisher.Spectrum.of(dim, d, rho), basis, device)

    def _adopt(self, spectrum: fisher.Spectrum, basis: np.ndarray, device: Device) -> None:
        self._estimate = _Estimate(spectrum, device.matrix(basis))
        self._estimate.vectors.set(np.concatenate([spectrum.shrinkage(self.alpha), spectrum.d + spectrum.rho]))

    def _current(self) -> _Estimate:
        """The estimate, after any update that nobody has finished yet."""
        if report := self.report:
            finish_updates({self: report.numpy()})
        assert self._estimate
        return self._estimate

    @rounding_to("float32")
    def _start(self, x: Spliced, device: Device) -> None:
        """Make the first estimate by a few updates on these rows, which is quicker than decomposing them."""
        rank = min(self.rank, x.cols - 1)
        spectrum = fisher.Spectrum.initial(x.cols, rank)
        row_lengths = np.sqrt(spectrum.shrinkage(self.alpha))[:, None]
        self._adopt(spectrum, row_lengths * fisher.initial_directions(x.cols, rank), device)
        for _ in range(3 if x.rows > rank else 1):
            estimate = self._current()
            self._begin_update(x, estimate, *_project(x, estimate.basis))

    def _forgetting_rate(self, rows: int) -> float:
        if self.num_minibatches_history:
            return 1 / self.num_minibatches_history
        return min(0.9, -math.expm1(-rows / self.num_samples_history))

    @rounding_to("float32")
    def _begin_update(self, x: Spliced, old: _Estimate, projected: Matrix, energy: Matrix) -> None:
        """Y = R T = (eta / rows * H^T X + (1 - eta) (d + rho) W) / sqrt(e), and its Gram matrix."""
        image, rank, rows = old.image, old.basis.rows, x.rows
        eta = self._forgetting_rate(rows)
        x.weight_gradient(image, projected)
        _image(image, old.basis, old.shrinkage.blocks(1), old.variances.blocks(1), eta / rows, 1 - eta, out=image)
        matmul(old.report[:, :-1].blocks(rank), image, image.T)
        assign(old.report[:, -1:], energy)

        def note_pending() -> tuple[()]:
            self._pending_rows = rows
            return ()

        on_host(note_pending)

    @property
    def report(self) -> Matrix | None:
        """What `finish_updates` needs, if an update waits for it."""
        return self._estimate.report if self._estimate and self._pending_rows else None


def _project(x: Spliced, basis: Matrix) -> tuple[Matrix, Matrix]:
    """H and |X|^2."""
    projected = basis.device.empty(x.rows, basis.rows)
    energies = basis.device.empty(1, max(1, len(x.parts)))
    if not x.parts:
        assign(energies, 0.0)
    x.project(projected, basis)
    x.squared_norms(energies)
    return projected, _sum_of(energies)


def _sum_of(energies: Matrix) -> Matrix:
    if energies.cols == 1:
        return energies
    out = energies.device.empty(1, 1)
    _total(energies, out=out)
    return out


def _splice(out: Matrix, x: Spliced) -> None:
    if sum(block.cols for _, block in x.parts) < x.cols:
        assign(out, 0.0)
    for start, block in x.parts:
        assign(out.columns(start, block.cols), block)


def finish_updates(reports: Mapping[Preconditioner, np.ndarray], replays: Replays | None = None) -> None:
    """The host's part of the updates on one device, given its copy of each `report`. The results go in one upload."""
    by_rank: dict[int, dict[Preconditioner, np.ndarray]] = defaultdict(dict)
    for preconditioner, report in reports.items():
        # If a report is not finite, training has diverged and will say so.
        if preconditioner.report and np.isfinite(report).all():
            by_rank[math.isqrt(report.size - 1)][preconditioner] = report.ravel()
    solutions = [_solve(rank, alike) for rank, alike in by_rank.items()]
    for preconditioner in reports:
        preconditioner._pending_rows = 0
    if solutions:
        estimates = tuple(estimate for solution in solutions for estimate in solution.estimates)
        numbers = np.concatenate([solution.numbers for solution in solutions], axis=None)
        with (replays or Replays(estimates[0].basis.device)).run(estimates) as run:
            run.section(partial(_install, estimates), {"numbers": numbers})
        _straighten({estimate: lengths for solution in solutions for estimate, lengths in solution.skewed.items()})


class _Solution(NamedTuple):
    """The updates of some estimates of one rank."""

    estimates: list[_Estimate]
    numbers: np.ndarray  # for each: the rotation that makes Y the new basis, then a row of e, then one of d + rho
    skewed: dict[_Estimate, np.ndarray]  # those whose new basis must be made orthogonal again, with its rows' lengths


def _solve(rank: int, reports: Mapping[Preconditioner, np.ndarray]) -> _Solution:
    estimates = [each._estimate for each in reports if each._estimate]
    device = estimates[0].basis.device
    settings = [(each._pending_rows, each._forgetting_rate(each._pending_rows), each.alpha) for each in reports]
    rows, eta, alpha = np.hsplit(np.array(settings), 3)
    stacked = np.array(list(reports.values()), np.float64)
    grams, energies = stacked[:, :-1].reshape(-1, rank, rank), stacked[:, -1:]
    old = fisher.Spectrum(*map(np.array, zip(*(estimate.spectrum for estimate in estimates))))
    rounding = float(np.finfo(device.dtype).eps)
    new, rotation, is_skewed = fisher.advance(old, grams, energies / rows, eta, rounding, _host_threads(device))
    for estimate, *spectrum in zip(estimates, *new):
        estimate.spectrum = fisher.Spectrum(*spectrum)

    shrinkage = new.shrinkage(alpha)
    lengths = np.sqrt(shrinkage)[:, :, None]
    blocks = lengths * rotation, shrinkage[:, None], (new.d + new.rho)[:, None]
    numbers = np.concatenate(blocks, axis=1, dtype=device.dtype)
    return _Solution(estimates, numbers, {estimates[number]: lengths[number] for number in np.flatnonzero(is_skewed)})


def _host_threads(device: Device) -> int:
    """While a GPU works, all the host's cores are idle. The cpu device has finished by now, and so are its own."""
    return min(device.concurrent_replays if device.uses_host_cores else system.usable_cores(), fisher.MOST_THREADS)


@rounding_to("float32")
def _install(estimates: Sequence[_Estimate], inputs: dict[str, Matrix]) -> dict[str, Matrix]:
    start = 0
    for estimate in estimates:
        rank = estimate.basis.rows
        numbers = inputs["numbers"].columns(start, rank * (rank + 2)).blocks(rank)
        matmul(estimate.basis, numbers[:rank], estimate.image)
        assign(estimate.vectors, numbers[rank:].blocks(2 * rank))
        start += numbers.size
    return {}


def _straighten(row_lengths: Mapping[_Estimate, np.ndarray]) -> None:
    """Make these bases orthogonal again, which waits for the device. Few need it after their first updates."""
    if bases := [estimate.basis for estimate in row_lengths]:
        straight = fisher.in_threads(fisher.orthonormalised, fetch(bases), _host_threads(bases[0].device))
        for basis, lengths, rows in zip(bases, row_lengths.values(), straight):
            basis.set(lengths * rows)
