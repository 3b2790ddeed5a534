"""Settings that change as training goes from progress 0 to progress 1."""

from __future__ import annotations

import math
from bisect import bisect_right
from fnmatch import fnmatchcase

from nnet.errors import ConfigError, located


def exponential_decay(initial: float, final: float, progress: float) -> float:
    """Kaldi's learning rate: a geometric path from `initial` to `final`."""
    if initial == final:
        return initial
    if not (0 < initial < math.inf and 0 < final < math.inf):
        raise ConfigError(f"a learning rate can only decay between positive numbers, not from {initial} to {final}")
    return initial * (final / initial) ** min(max(progress, 0.0), 1.0)


class DropoutSchedule:
    """Kaldi's `--dropout-schedule`: piecewise-linear functions such as `0,0@0.20,0.5@0.50,0`.

    The first proportion holds at progress 0 and the last at 1. Those between give their progress after `@`, or are
    at 0.5. Several functions are separated by spaces, and `pattern=` before one limits it to matching components.
    """

    def __init__(self, text: str) -> None:
        self.rules: list[tuple[str, list[tuple[float, float]]]] = []
        for rule in text.split():
            pattern, _, function = rule.rpartition("=")
            with located(f"dropout schedule '{rule}'"):
                self.rules.append((pattern or "*", _points(function)))

    def proportion(self, name: str, progress: float) -> float | None:
        """By the last rule that matches the component's name, or None if none does."""
        for pattern, points in reversed(self.rules):
            if fnmatchcase(name, pattern):
                return _interpolate(points, max(progress, 0.0))
        return None


def _fraction(text: str) -> float:
    try:
        value = float(text)
    except ValueError:
        value = math.nan
    if not 0 <= value <= 1:
        raise ConfigError(f"'{text}' is not a number from 0 to 1")
    return value


def _points(function: str) -> list[tuple[float, float]]:
    """(progress, proportion) pairs."""
    entries = function.split(",")
    if len(entries) < 2:
        raise ConfigError("it needs a first and a last proportion, as in 0,0.2,0")
    points = [(0.0, _fraction(entries[0]))]
    for entry in entries[1:-1]:
        proportion, at, progress = entry.partition("@")
        points.append((_fraction(progress) if at else 0.5, _fraction(proportion)))
        if points[-1][0] < points[-2][0]:
            raise ConfigError(f"'{entry}' is earlier than the point before it")
    return [*points, (1.0, _fraction(entries[-1]))]


def _interpolate(points: list[tuple[float, float]], progress: float) -> float:
    after = bisect_right(points, progress, key=lambda point: point[0])
    if after == len(points):
        return points[-1][1]
    (start, low), (end, high) = points[after - 1], points[after]
    return low + (high - low) * (progress - start) / (end - start)
