"""Running one component outside a network."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import ArrayLike

from nnet.components.contract.call import Call
from nnet.components.contract.flags import Property
from nnet.components.options import Seed
from nnet.devices import Device, Matrix
from nnet.errors import ConfigError
from nnet.indexes import Indexes, Keys, Mask, Positions, distinct, find, frames, locate, widen


class ComponentLike(Protocol):
    """As much of a `Component` as is needed here."""

    device: Device

    @property
    def type(self) -> str: ...
    @property
    def properties(self) -> Property: ...
    @property
    def input_dim(self) -> int: ...
    @property
    def output_dim(self) -> int: ...
    def needs(self, outputs: Keys) -> Keys: ...
    def computable(self, outputs: Keys, present: Mask) -> Mask: ...
    def arrange(self, inputs: Keys, outputs: Keys) -> tuple[Keys, Keys]: ...
    def layout(self, inputs: Indexes, outputs: Indexes) -> object: ...
    def propagate(self, x: Matrix, y: Matrix, call: Call) -> None: ...
    def store_stats(self, x: Matrix, y: Matrix, call: Call) -> None: ...
    def backprop(self, x: Matrix, y: Matrix, dy: Matrix, dx: Matrix, to_update: Any, call: Call) -> None: ...
    def parameters(self) -> dict[str, Matrix]: ...


def require_alike(first: ComponentLike, second: ComponentLike) -> None:
    """Raise unless the parameters of one could be added to those of the other."""

    def outline(component: ComponentLike) -> tuple[object, ...]:
        shapes = [matrix.shape for matrix in component.parameters().values()]
        return component.type, component.input_dim, component.output_dim, shapes

    if outline(first) != outline(second):
        raise ConfigError(f"{first!r} and {second!r} differ in type or shape")


class Arrangement(NamedTuple):
    """The rows that a component wants, and where they stand among the keys that were offered and computed."""

    inputs: Indexes
    outputs: Indexes
    sources: Positions  # for each input row, its row among those offered, or -1 for padding
    results: Positions  # the output rows that are not padding, in order of key

    @classmethod
    def of(cls, component: ComponentLike, offered: Keys, wanted: Keys, sequences: int = 1) -> Arrangement:
        """The arrangement for whichever of the sorted keys `wanted` can be computed from the sorted keys `offered`."""
        needs = component.needs(wanted)
        present = find(offered, needs) >= 0
        is_computable = component.computable(wanted, present)
        if not is_computable.any():
            raise ConfigError(f"{component.type}: {len(offered)} frames are too few to compute any output")
        computed = wanted[is_computable]
        used = distinct(needs[is_computable][present[is_computable]])
        inputs, outputs = component.arrange(used, computed)
        sources = np.where(find(used, inputs) >= 0, find(offered, inputs), -1)
        results = locate(outputs, computed)
        return cls(
            Indexes(inputs, sequences),
            Indexes(outputs, sequences),
            widen(sources, sequences),
            widen(results, sequences),
        )


def as_array(values: ArrayLike, what: str) -> np.ndarray:
    """`np.asarray`, with an error of ours for a list of sequences of different lengths."""
    try:
        return np.asarray(values)
    except ValueError:
        raise ConfigError(f"the parts of {what} differ in shape, but a batch needs sequences of one length") from None


def _to_rows(array: np.ndarray, dim: int, what: str) -> np.ndarray:
    """[batch, time, dim] -> [time * batch, dim]."""
    if array.ndim not in (2, 3) or array.shape[-1] != dim or not array.size or array.dtype.kind not in "biuf":
        raise ConfigError(f"{what} must be numbers of shape [time, {dim}] or [batch, time, {dim}], not {array.shape}")
    return array.swapaxes(0, -2).reshape(-1, dim)


def forward_alone(
    component: ComponentLike, values: ArrayLike, training: bool, rng: Seed
) -> tuple[np.ndarray, Callable[..., np.ndarray]]:
    """See `Component.forward`."""
    device = component.device
    what = f"the input of {component.type}"
    x = as_array(values, what)
    given = _to_rows(x, component.input_dim, what)
    keys = frames(0, x.shape[-2])
    rows = Arrangement.of(component, keys, keys, len(given) // len(keys))
    call = Call(training, np.random.default_rng(rng), component.layout(rows.inputs, rows.outputs))
    real = rows.sources >= 0
    inputs = device.matrix(np.where(real[:, None], given[rows.sources], 0))
    outputs = device.zeros(rows.outputs.rows, component.output_dim)
    component.propagate(inputs, outputs, call)
    if training and Property.STORES_STATS in component.properties:
        component.store_stats(inputs, outputs, call)

    def from_rows(array: np.ndarray) -> np.ndarray:
        return array.reshape(-1, *x.shape[:-2], array.shape[1]).swapaxes(0, -2)

    y = from_rows(outputs.numpy()[rows.results])

    def backward(dy: ArrayLike, to_update: ComponentLike | None = None) -> np.ndarray:
        dy = as_array(dy, "dy")
        if dy.shape != y.shape:
            raise ConfigError(f"{component.type}: dy has shape {dy.shape}, but the output has {y.shape}")
        if to_update is not None:
            require_alike(component, to_update)
        padded, dx = np.zeros(outputs.shape), device.zeros(*inputs.shape)
        padded[rows.results] = _to_rows(dy, component.output_dim, "dy")
        component.backprop(inputs, outputs, device.matrix(padded), dx, to_update, call)
        result = np.zeros(given.shape, device.dtype)
        np.add.at(result, rows.sources[real], dx.numpy()[real])
        return from_rows(result)

    return y, backward
