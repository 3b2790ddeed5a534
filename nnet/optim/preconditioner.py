"""Kaldi's online natural gradient (Povey, Zhang and Khudanpur, 2015): the device's share.

With the basis W = diag(sqrt(e)) R, rows X become X - H W, where H = X W^T. See `fisher` for e and R.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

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
from nnet.errors import ConfigError, FormatError
from nnet.optim import fisher
from nnet.optim.transfer import fetch, send

_EARLY_UPDATES = 10  # steps before `update_period` takes effect


class _Estimate(NamedTuple):
    spectrum: fisher.Spectrum
    basis: Matrix  # W
    shrinkage: Matrix  # e, as a row
    variances: Matrix  # d + rho, as a row


class _Pending(NamedTuple):
    """An update that waits for the host."""

    old: _Estimate
    image: Matrix  # Y
    gram: Matrix  # Y Y^T
    energy: Matrix  # |X|^2
    rows: int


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
        self._pending: _Pending | None = None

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
        if self._estimate is None:
            self._start(x, device)
        estimate = self._current()
        projected, energies = _project(x, estimate.basis)
        if out is None:
            squares = device.empty(1, projected.cols)
            _column_squares(projected, out=squares)
        if self._is_due():
            self._begin_update(x, estimate, projected, energies)
        self._calls += 1
        scale = device.empty(1, 1)
        if out is None:
            _implied_norm_ratio(_sum_of(energies), squares, estimate.shrinkage, out=scale)
            return Correction(estimate.basis, scale)
        _splice(out, x)
        matmul(out, projected, estimate.basis, -1.0, plus=out)
        dot(scale, out, out)
        _norm_ratio(_sum_of(energies), scale, out=scale)
        return Correction(None, scale)

    def _is_due(self) -> bool:
        """Whether this call updates the estimate: each of the first few does, and then one in each period."""
        past_early = self._calls - _EARLY_UPDATES
        return not self.frozen and (past_early <= 0 or past_early % self.update_period == 0)

    def settings(self) -> dict[str, float]:
        """The keywords that make another like it."""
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
        spectrum, basis, *_ = self._current()
        return {"calls": self._calls, "basis": basis.numpy(), "d": spectrum.d.copy(), "rho": spectrum.rho}

    def restore(self, state: dict[str, Any], device: Device) -> None:
        self._calls, self._estimate, self._pending = 0, None, None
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
        self._adopt(fisher.Spectrum(dim, d, rho), basis, device)

    def _adopt(self, spectrum: fisher.Spectrum, basis: np.ndarray, device: Device) -> None:
        self._estimate = _Estimate(spectrum, device.matrix(basis), *send(device, self._vectors(spectrum)))

    def _vectors(self, spectrum: fisher.Spectrum) -> list[np.ndarray]:
        return [spectrum.shrinkage(self.alpha), spectrum.d + spectrum.rho]

    def _row_scales(self, spectrum: fisher.Spectrum) -> np.ndarray:
        """What turns R into W."""
        return np.sqrt(spectrum.shrinkage(self.alpha))[:, None]

    def _current(self) -> _Estimate:
        if self._pending:
            finish_updates([self])
        assert self._estimate
        return self._estimate

    def _start(self, x: Spliced, device: Device) -> None:
        """A few updates on the first rows are quicker than their eigenvalue decomposition."""
        rank = min(self.rank, x.cols - 1)
        spectrum = fisher.Spectrum.initial(x.cols, rank)
        self._adopt(spectrum, self._row_scales(spectrum) * fisher.initial_directions(x.cols, rank), device)
        for _ in range(3 if x.rows > rank else 1):
            estimate = self._current()
            self._begin_update(x, estimate, *_project(x, estimate.basis))

    def _forgetting_rate(self, rows: int) -> float:
        if self.num_minibatches_history:
            return 1 / self.num_minibatches_history
        return min(0.9, -math.expm1(-rows / self.num_samples_history))

    def _begin_update(self, x: Spliced, old: _Estimate, projected: Matrix, energies: Matrix) -> None:
        """Y = R T = (eta / rows * H^T X + (1 - eta) (d + rho) W) / sqrt(e), and its Gram matrix."""
        device, rank = old.basis.device, old.basis.rows
        eta = self._forgetting_rate(x.rows)
        image, gram = device.empty(rank, x.cols), device.empty(rank, rank)
        x.weight_gradient(image, projected)
        _image(image, old.basis, old.shrinkage.blocks(1), old.variances.blocks(1), eta / x.rows, 1 - eta, out=image)
        matmul(gram, image, image.T)
        self._pending = _Pending(old, image, gram, energies, x.rows)


def _project(x: Spliced, basis: Matrix) -> tuple[Matrix, Matrix]:
    """H, and a row with the sum of squares of each part of X, in one pass."""
    projected = basis.device.empty(x.rows, basis.rows)
    energies = basis.device.empty(1, max(1, len(x.parts)))
    if not x.parts:
        assign(energies, 0.0)
    x.project(projected, basis)
    for number, (_, block) in enumerate(x.parts):
        dot(energies.columns(number, 1), block, block)
    return projected, energies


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


def finish_updates(preconditioners: Iterable[Preconditioner], alongside: Sequence[Matrix] = ()) -> list[np.ndarray]:
    """Finish the pending updates of preconditioners on one device, with one transfer each way.

    The matrices `alongside` travel to the host in the same transfer, and are returned.
    """
    waiting = {each: each._pending for each in preconditioners if each._pending}
    needed = [matrix for pending in waiting.values() for matrix in (pending.gram, pending.energy)]
    fetched = fetch([*needed, *alongside])
    solved = []
    for (each, pending), gram, energy in zip(waiting.items(), fetched[::2], fetched[1::2]):
        each._pending = None
        if np.isfinite(gram).all() and np.isfinite(energy).all():  # if not, training has diverged and will say so
            eta = each._forgetting_rate(pending.rows)
            precision = float(np.finfo(pending.gram.device.dtype).eps)
            advance = fisher.advance(pending.old.spectrum, gram, energy.sum() / pending.rows, eta, precision)
            solved.append(_Solved(each, pending.image, advance))
    if solved:
        _install(solved)
    return fetched[len(needed) :]


class _Solved(NamedTuple):
    """An update that the host has worked out."""

    preconditioner: Preconditioner
    image: Matrix  # Y
    advance: fisher.Advance


def _install(solved: list[_Solved]) -> None:
    """Give each preconditioner its new estimate, whose basis is a rotation of Y."""
    arrays = []
    for each, _, advance in solved:
        arrays += [each._row_scales(advance.spectrum) * advance.rotation, *each._vectors(advance.spectrum)]
    sent = send(solved[0].image.device, arrays)
    skewed = []
    for (each, image, advance), rotation, shrinkage, variances in zip(solved, sent[::3], sent[1::3], sent[2::3]):
        basis = image.device.empty(*image.shape)
        matmul(basis, rotation, image)
        each._estimate = _Estimate(advance.spectrum, basis, shrinkage, variances)
        if advance.skewed:
            skewed.append((basis, each._row_scales(advance.spectrum)))
    if skewed:
        _straighten(skewed)


def _straighten(skewed: list[tuple[Matrix, np.ndarray]]) -> None:
    """Make bases orthogonal again, with rows of the given lengths. Few need it after their first updates."""
    bases = [basis for basis, _ in skewed]
    straight = [lengths * fisher.orthonormalised(rows) for (_, lengths), rows in zip(skewed, fetch(bases))]
    for basis, new in zip(bases, send(bases[0].device, straight)):
        assign(basis, new)
