"""Kaldi's components, by their Kaldi names (`from nnet.components import AffineComponent`), and the parts of one."""

from typing import Any

from nnet.components.base import Call, Component, Property, component_types, find_type
from nnet.components.fields import BOOL, FLOAT, INT, INTS, MATRIX, VECTOR, field, parameter
from nnet.components.options import Options
from nnet.components.updatable import UpdatableComponent

__all__ = [
    "BOOL",
    "FLOAT",
    "INT",
    "INTS",
    "MATRIX",
    "VECTOR",
    "Call",
    "Component",
    "Options",
    "Property",
    "UpdatableComponent",
    "component_types",
    "field",
    "parameter",
]


def __getattr__(name: str) -> Any:
    if name.endswith("Component"):
        return find_type(name, AttributeError)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, *component_types()]
