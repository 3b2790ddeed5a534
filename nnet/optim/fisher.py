"""The host's share of the online natural gradient: the eigenvalues of the Fisher matrix's estimate.

The estimate is F = R^T diag(d) R + rho I, where R has a few orthonormal rows. Up to a constant, the inverse of
F + alpha * mean(eigenvalues) * I is I - R^T diag(e) R. See docs/training-step.md.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import NamedTuple, TypeVar

import numpy as np

from nnet import system

T = TypeVar("T")

MOST_THREADS = 16
_SMALLEST = 1e-10  # floor of d and rho
_SMALLEST_RATIO = 5e-4  # their floor relative to the largest eigenvalue
_LARGEST_CONDITION = 1e6
_TOLERATED_SKEW = 1e-3  # the largest element of R R^T - I that is let stand


class Spectrum(NamedTuple):
    """The eigenvalues of one estimate, or of a stack of estimates of one rank. The last axis of dim and rho is 1."""

    dim: np.ndarray
    d: np.ndarray
    rho: np.ndarray

    @classmethod
    def of(cls, dim: int, d: np.ndarray, rho: float) -> Spectrum:
        return cls(np.array([dim]), d, np.array([rho]))

    @classmethod
    def initial(cls, dim: int, rank: int) -> Spectrum:
        return cls.of(dim, np.full(rank, _SMALLEST), _SMALLEST)

    def shrinkage(self, alpha: float | np.ndarray) -> np.ndarray:
        """e: the share of each direction of R that preconditioning takes away."""
        return self.d / (self.d + self.rho * (1 + alpha) + alpha * _sums(self.d) / self.dim)


class Advance(NamedTuple):
    """A stack of updated estimates."""

    spectrum: Spectrum
    rotation: np.ndarray  # the new R is this times Y
    skewed: np.ndarray  # whether rounding may leave the new R too far from orthonormal


def _sums(rows: np.ndarray) -> np.ndarray:
    return np.asarray(rows.sum(axis=-1, keepdims=True))


def initial_directions(dim: int, rank: int) -> np.ndarray:
    """Row r covers columns r, r + rank, ... Its first entry is larger, so that no sum of rows is constant."""
    directions, columns = np.zeros((rank, dim)), np.arange(dim)
    directions[columns % rank, columns] = np.where(columns < rank, 1.1, 1.0)
    return directions / np.linalg.norm(directions, axis=1, keepdims=True)


@cache
def _workers() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(MOST_THREADS, "nnet-fisher")


system.register_at_fork(after_in_child=_workers.cache_clear)


def in_threads(function: Callable[[np.ndarray], T], arrays: Sequence[np.ndarray], threads: int) -> list[T]:
    """The function of each array. LAPACK releases the GIL, so threads share its work."""
    return list(map(function, arrays) if threads == 1 else _workers().map(function, arrays))


def decompose(grams: np.ndarray, threads: int) -> tuple[np.ndarray, np.ndarray]:
    """For each matrix of a stack: its eigenvalues from large to small, and its eigenvectors as rows."""
    shares = np.array_split(grams, min(threads, len(grams)))
    values, vectors = zip(*in_threads(np.linalg.eigh, shares, len(shares)))
    return np.concatenate(values)[:, ::-1], np.concatenate([each.swapaxes(1, 2)[:, ::-1] for each in vectors])


def advance(
    old: Spectrum, grams: np.ndarray, mean_square: np.ndarray, eta: np.ndarray, rounding: float, threads: int
) -> Advance:
    """One step of the power method on T = eta * X^T X / rows + (1 - eta) * F, given Y Y^T for Y = R T.

    It takes a stack of estimates. `mean_square` is |X|^2 / rows; it and `eta` are columns. `rounding` is the relative
    error of the numbers that made `grams`.
    """
    values, vectors = decompose(grams, threads)
    lowest = (old.rho * (1 - eta)) ** 2
    roots = np.sqrt(np.maximum(values, lowest))
    trace = eta * mean_square + (1 - eta) * (old.dim * old.rho + _sums(old.d))
    rho = (trace - _sums(roots)) / (old.dim - roots.shape[1])  # so that F keeps the trace of T
    floor = np.maximum(_SMALLEST, _SMALLEST_RATIO * roots[:, :1])
    spectrum = Spectrum(old.dim, np.maximum(roots - rho, floor), np.maximum(rho, floor))
    rotation = vectors / roots[:, :, None]

    skewed = values[:, -1] < lowest[:, 0]
    for number in np.flatnonzero(values[:, 0] > _LARGEST_CONDITION * values[:, -1]):
        # gram[i, j] is off by rounding * |Y_i| * |Y_j|.
        skewed[number] |= rounding * (rotation[number] ** 2 @ grams[number].diagonal()).max() > _TOLERATED_SKEW
    return Advance(spectrum, rotation, skewed)


def orthonormalised(rows: np.ndarray) -> np.ndarray:
    """Gram-Schmidt from the first row down, up to sign. A dependent row becomes some new direction."""
    return np.linalg.qr(rows.T)[0].T
