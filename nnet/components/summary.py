"""Arrays in a few numbers, as nnet3-info prints them."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import numpy as np
from numpy.typing import ArrayLike

from nnet.devices import Matrix

_PERCENTILES = ((0, 1, 2, 5), (10, 20, 50, 80, 90), (95, 98, 99, 100))
_shows_singular_values = ContextVar("shows_singular_values", default=False)


@contextmanager
def showing_singular_values() -> Iterator[None]:
    """Inside it, `info` also gives the singular values of weights, as Kaldi's does with --verbose=2."""
    token = _shows_singular_values.set(True)
    try:
        yield
    finally:
        _shows_singular_values.reset(token)


def settings(**values: object) -> list[str]:
    """Items of `info`: `settings(block_dim=4, test_mode=True)` gives `block-dim=4` and `test-mode=true`."""
    return [f"{name.replace('_', '-')}={as_printed(value)}" for name, value in values.items()]


def as_printed(value: object) -> str:
    """A value as a config line has it."""
    if isinstance(value, bool | np.bool_):
        return "true" if value else "false"
    if isinstance(value, list | tuple):
        return ",".join(map(str, value))
    return f"{value:g}" if isinstance(value, float | np.floating) else str(value)


def _host(values: Matrix | ArrayLike) -> np.ndarray:
    return np.asarray(values.numpy() if isinstance(values, Matrix) else values, np.float64)


def _brief(value: float) -> str:
    size = abs(value)
    if 10 <= size < 10000:
        return f"{value:.0f}"
    if size >= 0.995:
        return f"{value:.1f}"
    return f"{value:.2f}" if size >= 0.01 else f"{value:.1g}"


@np.errstate(all="ignore")
def summarize_vector(values: Matrix | ArrayLike) -> str:
    """Every value if there are fewer than ten; otherwise percentiles, mean and standard deviation."""
    vector = _host(values).astype(np.float32).astype(np.float64).ravel()
    if len(vector) < 10:
        return " ".join(["[", *map(_brief, vector), "]"])
    ordered, last = np.sort(vector), len(vector) - 1
    heads = " ".join(",".join(map(str, group)) for group in _PERCENTILES)
    found = " ".join(",".join(_brief(ordered[last * p // 100]) for p in group) for group in _PERCENTILES)
    return f"[percentiles({heads})=({found}), mean={vector.mean():.3g}, stddev={vector.std():.3g}]"


@np.errstate(all="ignore")
def parameter_stats(
    name: str,
    matrix: Matrix | ArrayLike,
    mean: bool = False,
    row_norms: bool = False,
    column_norms: bool = False,
    singular_values: bool = False,
) -> list[str]:
    """Items of `info`: the root mean square (or the mean and standard deviation), then whatever else is asked for."""
    array = np.atleast_2d(_host(matrix))
    centre = array.sum() / array.size if mean else 0.0
    spread = np.sqrt(np.square(array - centre).sum() / array.size)
    items = [f"{name}-{{mean,stddev}}={centre:.4g},{spread:.4g}" if mean else f"{name}-rms={spread:.4g}"]
    if row_norms:
        items.append(f"{name}-row-norms={summarize_vector(np.linalg.norm(array, axis=1))}")
    if column_norms:
        items.append(f"{name}-col-norms={summarize_vector(np.linalg.norm(array, axis=0))}")
    if singular_values:
        finite = np.isfinite(array).all()  # the decomposition fails on a model that has diverged
        values = np.linalg.svd(array, compute_uv=False) if finite else np.full(min(array.shape), np.nan)
        items.append(f"{name}-singular-values={summarize_vector(values)}")
    return items


def weight_stats(name: str, weights: Matrix) -> list[str]:
    """Items of `info` for the weights of a trained linear map."""
    singular_values = _shows_singular_values.get()
    return parameter_stats(name, weights, row_norms=True, column_norms=True, singular_values=singular_values)
