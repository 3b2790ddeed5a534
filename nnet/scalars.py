"""Numbers and truth values as plain Python, from text or from numpy's types."""

from __future__ import annotations

import math
import numbers
import re

import numpy as np

from nnet.errors import ConfigError


def to_int(text: str, bits: int = 32) -> int:
    if not re.fullmatch(r"\s*[-+]?[0-9]+\s*", text):
        raise ValueError("expected an integer")
    if len(text) > 100 or not -(1 << bits - 1) <= int(text) < 1 << bits - 1:
        raise ValueError(f"expected an integer that fits in {bits} bits")
    return int(text)


def to_float(text: str) -> float:
    try:
        value = float(text)
    except ValueError:
        raise ValueError("expected a number") from None
    if not math.isfinite(value) or abs(value) > 3.4028235e38:  # files hold it as a float32
        raise ValueError("expected a finite number")
    return value


def to_bool(text: str) -> bool:
    word = text.strip().lower()
    if word not in ("true", "t", "false", "f"):
        raise ValueError("expected true or false")
    return word[0] == "t"


def to_flag(text: str) -> bool:
    """Unlike a config line, a flag may also give 0 or 1."""
    return text == "1" if text in ("0", "1") else to_bool(text)


def plain(value: object) -> object:
    """Python's own form of a numpy scalar, or of an array with no axes. Anything else is left as it is."""
    if isinstance(value, np.generic | np.ndarray) and value.ndim == 0:
        return value.item()
    return value


def as_float(value: object, name: str) -> float:
    """`name` is for the error."""
    number = plain(value)
    if isinstance(number, numbers.Real):
        return float(number)
    raise ConfigError(f"{name} must be a number, not {' '.join(repr(value).split())[:80]}")
