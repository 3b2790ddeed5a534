"""`component-layer`: one component of any type, such as a user's own, with that type's config keys."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from nnet.components import Component
from nnet.formats.text.config import ConfigLine
from nnet.xconfig.layer import INPUT, Layer, LayerType
from nnet.xconfig.parts import LayerStep, Signal

COMPONENT_LAYER = "component-layer"

_INPUT_DIM_KEYS = ("input-dim", "dim")


def component_layer_type(line: ConfigLine) -> LayerType:
    """The layer type for one line. It accepts all of the line's keys, and leaves the component to check them."""
    given = [key for key in line.values if key != "name"]
    return LayerType(_add_component, {"type": "", **dict.fromkeys(given, ""), **INPUT})


@dataclass
class _SelfFillingLine(ConfigLine):
    """A config line that answers with the input's dimension when the component asks for a missing dim or input-dim."""

    input_dim: int = 0

    def take(self, key: str, convert: Callable[[str], Any], *default: Any) -> Any:  # type: ignore[override]
        if key in _INPUT_DIM_KEYS:
            self.values.setdefault(key, str(self.input_dim))
        return super().take(key, convert, *default)


def _add_component(layer: Layer) -> Signal:
    """Add the component. A throwaway one is built first, to learn its dimension's key and its output's dimension."""
    layer.require(bool(layer["type"]), f"{COMPONENT_LAYER} needs type=")
    settings = {key: value for key, value in layer.options.items() if key != "input"}
    line = _SelfFillingLine("component", settings, folder=layer.line.folder, input_dim=layer.input.dim)
    component = Component.from_config(line, rng=0)
    layer.require(
        component.input_dim == layer.input.dim,
        f"this {component.type} takes {component.input_dim} columns, but the input has {layer.input.dim}",
    )
    return layer.add("", LayerStep(component.type, layer.input, component.output_dim, (line.values,)))
