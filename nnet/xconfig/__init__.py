"""Kaldi's xconfig layers, expanded to the plain config lines that describe a network."""

from __future__ import annotations

from collections.abc import Mapping

from nnet.errors import ConfigError, located, suggest
from nnet.formats.config import ConfigLine
from nnet.xconfig import context, convolution, dense, fixed, gru, lstm, single  # noqa: F401 (they register layers)
from nnet.xconfig.layer import LAYER_TYPES, Layer
from nnet.xconfig.scope import Scope

__all__ = ["expand", "is_xconfig"]

_PLAIN = ("component", "component-node", "dim-range-node", "input-node", "output-node")


def is_xconfig(lines: list[ConfigLine]) -> bool:
    """Whether most lines are layers, so that a stray or misspelt line is reported in the file's own language."""
    layers = sum(line.first in LAYER_TYPES or line.first.endswith(("-layer", "-block")) for line in lines)
    return layers > sum(line.first in _PLAIN for line in lines)


def expand(lines: list[ConfigLine], existing: Mapping[str, int] | None = None) -> list[ConfigLine]:
    """The config lines of these layers. `existing` gives the dimension of each node of a model to build upon."""
    scope = Scope(existing or {}, {line.values.get("name", "") for line in lines})
    layers = []
    for line in lines:
        with located(line.place):
            layers.append(_build(line, scope))
    return [line for layer in layers for line in layer.config_lines(scope.read)]


def _build(line: ConfigLine, scope: Scope) -> Layer:
    if line.first in _PLAIN:
        raise ConfigError(f"a plain config line ({line.first}) cannot stand among xconfig layers")
    if line.first not in LAYER_TYPES:
        raise ConfigError(f"unknown layer type '{line.first[:80]}'{suggest(line.first, LAYER_TYPES)}")
    build, defaults = LAYER_TYPES[line.first]
    layer = Layer(line, defaults)
    if "input" in defaults:
        layer.input = scope.resolve(layer["input"])
    output = build(layer)
    if line.first == "existing" and output:
        scope.declare(output.text, output.dim)
    else:
        scope.add(layer, output)
    return layer
