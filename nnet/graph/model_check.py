"""Refusing to write a model that could not be read back."""

from __future__ import annotations

import math

import numpy as np
from numpy.typing import ArrayLike

from nnet import limits
from nnet.components import Component
from nnet.components.contract.protocols import Container
from nnet.components.fields import FLOAT, Field, Role
from nnet.components.tally import Tally
from nnet.devices import Matrix
from nnet.errors import ConfigError, located
from nnet.formats.io.stream import encode
from nnet.formats.text.config import ConfigLine
from nnet.formats.text.quoting import shown
from nnet.graph.graph import Graph
from nnet.graph.nodes import parse_nodes


def check_network(network: Graph) -> None:
    for name, component in network.components.items():
        with located(f"component {shown(name)}"):
            if len(encode(name)) > limits.MAX_TOKEN:
                raise ConfigError(f"its name is past the limit of {limits.MAX_TOKEN} bytes")
            _check_numbers(component)
    # A node is written in normal form, in which two nested offsets become one, perhaps past the limit.
    parse_nodes(ConfigLine.parse(node.line(), f"node {shown(name)}") for name, node in network.nodes.items())


def are_valid_priors(priors: np.ndarray) -> bool:
    return bool((np.isfinite(priors) & (priors >= 0)).all())


def _check_numbers(component: Component) -> None:
    for entry in component.fields:
        if entry.role is not Role.LEGACY and not _is_readable(getattr(component, entry.name, None), entry):
            raise ConfigError(f"{entry.name} holds NaN or infinity")
    if isinstance(component, Container):
        for child in component.children:
            _check_numbers(child)


def _is_readable(value: object, entry: Field) -> bool:
    if isinstance(value, Matrix):
        return _fits_float32(value.numpy())
    if isinstance(value, float | np.floating | Tally):
        is_fair_threshold = entry.kind is FLOAT and math.isinf(float(value))
        return is_fair_threshold or _fits_float32(float(value))
    return True


def _fits_float32(values: ArrayLike) -> bool:
    with np.errstate(over="ignore"):
        return bool(np.isfinite(np.asarray(values, np.float32)).all())
