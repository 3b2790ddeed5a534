"""The precisions to which a product's factors may be rounded. Sums are float32 in all of them."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import numpy as np

from nnet.devices.device import Product

PRECISIONS = ("float32", "tf32", "bf16", "int8")  # that a user may ask for; devices may have "int16" too
TRAINING_PRECISIONS = ("float32", "tf32", "bf16")
ROW_LEVELS = 254  # in int8, the steps from a row's least number to its greatest; one is spare, so that 0 is exact
_COLUMN_LEVELS = 127  # in int8, the steps from 0 to a column's largest number
INT16_LENGTH = 32600  # of a row or a column, in steps; rounding may add to it, but not so much as to reach 2^15
_SIGNIFICANT_BITS = {"bf16": 8, "tf32": 11}
_FEWEST_TERMS, _FEWEST_COLUMNS = 32, 16


precision_in_force = ContextVar("precision_in_force", default="float32")


@contextmanager
def rounding_to(precision: str) -> Iterator[None]:
    """Inside, this thread's calls of `matmul` have this precision. It also serves as a decorator."""
    token = precision_in_force.set(precision)
    try:
        yield
    finally:
        precision_in_force.reset(token)


def is_worth_rounding(product: Product) -> bool:
    """Whether the product is large enough. For a few short sums, rounding the factors takes longer than it saves."""
    terms = product.depth * (1 if product.repeat.c else product.repeat.times)
    return terms >= _FEWEST_TERMS and product.c.cols >= _FEWEST_COLUMNS


def rounded_factors(left: np.ndarray, right: np.ndarray, precision: str) -> tuple[np.ndarray, np.ndarray]:
    """What the factors of `left @ right` become. This is the definition, which the reference device follows."""
    if precision == "int8":
        extent = left.max(axis=1, initial=0, keepdims=True) - left.min(axis=1, initial=0, keepdims=True)
        column_scale = np.abs(right).max(axis=0) / _COLUMN_LEVELS
        return _in_steps(left, extent / ROW_LEVELS), _in_steps(right, column_scale)
    if precision == "int16":
        row_lengths, column_lengths = np.linalg.norm(left, axis=1, keepdims=True), np.linalg.norm(right, axis=0)
        return _in_steps(left, row_lengths / INT16_LENGTH), _in_steps(right, column_lengths / INT16_LENGTH)
    if precision in _SIGNIFICANT_BITS:
        return _with_bits(left, _SIGNIFICANT_BITS[precision]), _with_bits(right, _SIGNIFICANT_BITS[precision])
    return left, right


def rounded_to_bf16(values: np.ndarray) -> np.ndarray:
    """The nearest numbers that bf16 can hold."""
    return _with_bits(values, _SIGNIFICANT_BITS["bf16"])


def _in_steps(values: np.ndarray, step: np.ndarray) -> np.ndarray:
    return np.rint(values / np.where(step == 0, 1, step)) * step


def _with_bits(values: np.ndarray, bits: int) -> np.ndarray:
    fraction, exponent = np.frexp(values)
    return np.ldexp(np.rint(fraction * 2**bits), exponent - bits)
