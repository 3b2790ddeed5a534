"""A component's options, whether they came from a config line or from Python keywords."""

from __future__ import annotations

import math
import os
from collections.abc import Callable
from functools import cached_property
from typing import Any, TypeAlias, TypeVar

import numpy as np

from nnet import limits
from nnet.errors import ConfigError, located
from nnet.formats.io import files
from nnet.formats.text.config import ConfigLine, to_ints
from nnet.scalars import to_bool, to_float, to_int

REQUIRED: Any = object()  # in place of a default
_MOST_LISTED = 100_000

Keywords: TypeAlias = dict[str, object]  # config keys with underscores, and their values
Seed: TypeAlias = "np.random.Generator | int | np.integer | None"
T = TypeVar("T")


def _as_text(value: object) -> str:
    if not isinstance(value, list | tuple | range | np.ndarray) or not np.ndim(value):
        return str(value)
    if np.size(value) >= _MOST_LISTED:  # so it is an array of weights, which `Options.matrix` takes as it is
        return "..."
    return ",".join(map(str, value))


def _inline_array(text: str) -> np.ndarray:
    """`[ 1 2 ; 3 4 ]`."""
    rows = [[to_float(word) for word in row.split()] for row in text.strip("[] ").split(";")]
    if len(set(map(len, rows))) > 1:
        raise ValueError("the rows have different lengths")
    return np.array(rows)


class Options:
    """Each getter marks its key as used. A key is required unless the call or its `config_key` gives a default."""

    def __init__(self, line: ConfigLine, rng: Seed = None) -> None:
        self.line = line
        self.objects: dict[str, object] = {}  # keywords as they were given
        self.defaults: dict[str, Any] = {}  # by key, the defaults that the component declares
        self._seed = rng

    @classmethod
    def of(cls, keywords: Keywords, rng: Seed = None) -> Options:
        objects = {key.replace("_", "-"): value for key, value in keywords.items() if value is not None}
        options = cls(ConfigLine(values={key: _as_text(value) for key, value in objects.items()}), rng)
        options.objects = objects
        return options

    @cached_property
    def rng(self) -> np.random.Generator:
        return np.random.default_rng(self._seed)

    def __contains__(self, key: str) -> bool:
        return key in self.line

    def take(self, key: str, convert: Callable[[str], T], default: T = REQUIRED) -> T:
        if default is REQUIRED:
            default = self.defaults.get(key, REQUIRED)
        return self.line.take(key, convert) if default is REQUIRED else self.line.take(key, convert, default)

    def integer(self, key: str, default: int = REQUIRED) -> int:
        return self.take(key, to_int, default)

    def dim(self, key: str, default: int = REQUIRED) -> int:
        """An integer that is fit to be a number of columns."""
        if not 0 < (value := self.integer(key, default)) <= limits.MAX_DIM:
            raise ConfigError(f"{key}={value}: expected a dimension from 1 to {limits.MAX_DIM}")
        return value

    def number(self, key: str, default: float = REQUIRED) -> float:
        """Rounded to float32, as it will be in a file."""
        return float(np.float32(self.take(key, to_float, default)))

    def boolean(self, key: str, default: bool = REQUIRED) -> bool:
        return self.take(key, to_bool, default)

    def integers(self, key: str, default: list[int] = REQUIRED) -> list[int]:
        return self.take(key, to_ints, default)

    def matrix(self, key: str) -> np.ndarray:
        """From a file, written in the line as `[ 1 2 ; 3 4 ]`, or an array."""
        return self._array(key, files.read_matrix, 2)

    def vector(self, key: str) -> np.ndarray:
        return self._array(key, files.read_vector, 1)

    def _array(self, key: str, read: Callable[[str], np.ndarray], ndim: int) -> np.ndarray:
        text = self.take(key, str)
        if not isinstance(self.objects.get(key, ""), str | os.PathLike):
            array = np.asarray(self.objects[key], float)
        elif text.startswith("["):
            array = self.take(key, _inline_array)
            array = array.ravel() if ndim == 1 else array
        else:
            is_command = text.endswith("|")
            with located(f"{key}="):
                array = read(text if is_command else os.path.join(self.line.folder or "", text))
        if array.ndim != ndim or not array.size or not np.isfinite(array).all():
            raise ConfigError(f"{key}= needs a {'vector' if ndim == 1 else 'matrix'} of finite numbers")
        return array

    def normal(self, shape: tuple[int, ...], stddev: float = 1.0, mean: float = 0.0) -> np.ndarray:
        """Random starting values."""
        if stddev < 0:
            raise ConfigError(f"a standard deviation cannot be {stddev:g}")
        if min(shape) < 0 or math.prod(shape) > limits.MAX_PARAMETERS:
            raise ConfigError(f"parameters of shape {shape} are past the limit of {limits.MAX_PARAMETERS} numbers")
        values = self.rng.standard_normal(shape, np.float32) if stddev else np.zeros(shape, np.float32)
        return values * np.float32(stddev) + np.float32(mean)
