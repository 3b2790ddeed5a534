"""What layers are made of: signals (descriptors with a dimension) and steps (a component applied to a signal)."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

Settings = Mapping[str, object]


class Signal(NamedTuple):
    """A descriptor, and the number of its columns."""

    text: str
    dim: int


class LayerStep(NamedTuple):
    """A component that has no name yet. Where groups of settings share a key the first wins, as in a config line."""

    kind: str  # the component's type
    source: Signal
    dim: int  # of its output
    settings: tuple[Settings, ...]


def append(*signals: Signal) -> Signal:
    return Signal(f"Append({', '.join(signal.text for signal in signals)})", sum(signal.dim for signal in signals))


def total(*signals: Signal) -> Signal:
    return Signal(f"Sum({', '.join(signal.text for signal in signals)})", signals[0].dim)


def scaled(scale: float, signal: Signal) -> Signal:
    return Signal(f"Scale({scale}, {signal.text})", signal.dim)


def offset(signal: Signal, frames: int) -> Signal:
    return Signal(f"Offset({signal.text}, {frames})", signal.dim) if frames else signal


def keep(kind: str, source: Signal, *settings: Settings) -> LayerStep:
    """A component that keeps its input's dimension, which it takes as `dim`."""
    return LayerStep(kind, source, source.dim, ({"dim": source.dim}, *settings))


def resize(kind: str, source: Signal, dim: int, *settings: Settings) -> LayerStep:
    """A component with the keys input-dim and output-dim."""
    return LayerStep(kind, source, dim, ({"input-dim": source.dim, "output-dim": dim}, *settings))


def affine(source: Signal, dim: int, *settings: Settings) -> LayerStep:
    return resize("NaturalGradientAffineComponent", source, dim, *settings)


def linear(source: Signal, dim: int, *settings: Settings) -> LayerStep:
    return resize("LinearComponent", source, dim, *settings)


def batchnorm(source: Signal, *settings: Settings) -> LayerStep:
    return keep("BatchNormComponent", source, *settings)


def product(first: Signal, second: Signal) -> LayerStep:
    return resize("ElementwiseProductComponent", append(first, second), first.dim)
