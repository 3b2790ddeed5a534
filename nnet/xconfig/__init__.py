"""Kaldi's xconfig layers, expanded to the plain config lines that describe a network.

A layer is a function in families/. It reads its options from a `Layer` (layer.py), and builds its nodes from parts.py.
scope.py resolves its `input=`.
"""

from __future__ import annotations

from collections.abc import Mapping

from nnet.errors import ConfigError, located, suggest
from nnet.formats.text.config import ConfigLine
from nnet.formats.text.quoting import name_lookalikes
from nnet.xconfig.families.any_component import COMPONENT_LAYER, component_layer_type
from nnet.xconfig.layer import LAYER_TYPES, Layer, LayerType
from nnet.xconfig.scope import Scope

__all__ = ["expand", "is_xconfig"]

_PLAIN = ("component", "component-node", "dim-range-node", "input-node", "output-node")


def is_xconfig(lines: list[ConfigLine]) -> bool:
    """Whether most lines are layers. A majority decides, so that one stray or misspelt line gets the error."""
    layers = sum(line.first in LAYER_TYPES or line.first.endswith(("-layer", "-block")) for line in lines)
    return layers > sum(line.first in _PLAIN for line in lines)


def expand(lines: list[ConfigLine], existing: Mapping[str, int] | None = None) -> list[ConfigLine]:
    """The config lines of these layers. `existing` gives the dimension of each node of a model to build upon."""
    scope = Scope(existing or {}, {line.values.get("name", "") for line in lines})
    layers = []
    for line in lines:
        with located(line.place):
            try:
                layers.append(_build(line, scope))
            except ConfigError as error:
                raise ConfigError(name_lookalikes(str(error))) from None
    return [line for layer in layers for line in layer.config_lines(scope.read)]


def _type_of(line: ConfigLine) -> LayerType:
    if line.first in _PLAIN:
        raise ConfigError(
            f"a plain config line ({line.first}) cannot stand among xconfig layers; "
            f"to use a component of any type, write '{COMPONENT_LAYER} name=NAME type=TYPE'"
        )
    if line.first == COMPONENT_LAYER:
        return component_layer_type(line)
    if line.first not in LAYER_TYPES:
        hint = suggest(line.first, [*LAYER_TYPES, COMPONENT_LAYER])
        raise ConfigError(f"unknown layer type '{line.first[:80]}'{hint}")
    return LAYER_TYPES[line.first]


def _build(line: ConfigLine, scope: Scope) -> Layer:
    build, defaults = _type_of(line)
    layer = Layer(line, defaults)
    if "input" in defaults:
        layer.input = scope.resolve(layer["input"])
    output = build(layer)
    if line.first == "existing" and output:
        scope.declare(output.text, output.dim)
    else:
        scope.add(layer, output)
    return layer
