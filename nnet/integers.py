"""Rounding of whole numbers, alone or in numpy arrays."""

from __future__ import annotations

from typing import TYPE_CHECKING, TypeVar

if TYPE_CHECKING:
    import numpy as np

Integers = TypeVar("Integers", int, "np.ndarray")


def ceil_div(number: Integers, divisor: Integers | int) -> Integers:
    """The quotient, rounded up."""
    return (number + divisor - 1) // divisor


def round_up(number: int, multiple: int) -> int:
    return ceil_div(number, multiple) * multiple


def round_up_coarsely(number: int) -> int:
    """Round up by at most a sixteenth, so that many sizes become few: 993 to 1024 all give 1024."""
    spare_bits = max(number.bit_length() - 5, 0)
    return round_up(number, 1 << spare_bits)
