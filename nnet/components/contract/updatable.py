"""Components with trained parameters."""

from __future__ import annotations

import copy
from functools import cached_property
from typing import Self, TypeVar

import numpy as np
from numpy.typing import ArrayLike

from nnet.components.contract.base import Component
from nnet.components.contract.flags import Property
from nnet.components.contract.protocols import Container, leaves
from nnet.components.fields import BOOL, FLOAT, STATISTICS, Role, field
from nnet.components.options import Options, Seed
from nnet.components.standalone import require_alike
from nnet.devices import Device, Matrix, dot
from nnet.devices.replay.recording import on_host
from nnet.errors import ConfigError
from nnet.optim.gradients import Accumulator, Fisher, Gradient, RowSum


class UpdatableComponent(Component, registered=False):
    """Its backprop adds `to_update.learning_rate` * gradient to `to_update`, directly or by `add_gradient`."""

    learning_rate_factor: float = field("LearningRateFactor", FLOAT, 1.0, omit=True)
    is_gradient: bool = field("IsGradient", BOOL, False, key=False, omit=True)
    max_change: float = field("MaxChange", FLOAT, 0.0, absent=0.0, when=lambda self: self.max_change > 0)
    l2_regularize: float = field("L2Regularize", FLOAT, 0.0, absent=0.0, when=lambda self: self.l2_regularize > 0)
    learning_rate: float = field("LearningRate", FLOAT, 0.001, absent=0.001)
    _is_trained = True
    _varying = ("learning_rate",)

    def _configure(self, options: Options, device: Device) -> None:
        super()._configure(options, device)
        for name in ("learning_rate", "learning_rate_factor", "max_change", "l2_regularize"):
            self.require(getattr(self, name) >= 0, f"{name.replace('_', '-')} cannot be negative")

    def details(self) -> list[str]:
        names = "learning_rate", "is_gradient", "l2_regularize", "learning_rate_factor", "max_change"
        return super().details() + self._info_of(*names)

    def set_learning_rate(self, rate: float) -> None:
        """The stored rate is this one times the learning-rate factor."""
        self.learning_rate = float(np.float32(rate) * np.float32(self.learning_rate_factor))

    def set_as_gradient(self) -> None:
        """Make backprop add the plain gradient to this component's parameters. `scale(0)` clears them."""
        for member in (self, *trained_leaves(self)):
            member.learning_rate, member.is_gradient = 1.0, True

    @cached_property
    def accumulator(self) -> Accumulator:
        """The optimiser's state, which is neither copied nor written with the component."""
        return Accumulator()

    def add_gradient(self, gradient: Gradient) -> None:
        """Add its learning rate times a gradient of its parameters: the natural one, unless it `is_gradient`."""
        (rate,) = on_host(lambda: [self.learning_rate])
        self.accumulator.add(gradient, rate, natural=not self.is_gradient)

    def _fisher(self, name: str) -> Fisher | None:
        """How to precondition a trained argument of `function`, if at all."""
        return None

    def _gradient_rows(self, rows: int) -> dict[str, Matrix]:
        """The natural gradient needs a row for each frame. Otherwise their sum will do."""
        gradients = {}
        for name, vector in self.parameters().items():
            if name in self._function.argument_names:
                is_natural = self._fisher(name) is not None and not self.is_gradient
                gradients[name] = self.device.empty(rows if is_natural else 1, vector.cols)
        return gradients

    def _add_gradient_rows(self, gradients: dict[str, Matrix]) -> None:
        for name, rows in gradients.items():
            self.add_gradient(RowSum(getattr(self, name), rows, self._fisher(name)))

    @property
    def num_parameters(self) -> int:
        """How many numbers are trained."""
        return sum(matrix.size for matrix in self.parameters().values())

    def dot(self, other: Self) -> float:
        """The dot product of its parameters with those of another of the same shape."""
        require_alike(self, other)
        result = self.device.zeros(1, 1)
        for mine, theirs in zip(self.parameters().values(), other.parameters().values()):
            dot(result, mine, theirs, add=True)
        return result.item()

    def perturb(self, stddev: float, rng: Seed = None) -> None:
        """Add Gaussian noise to the parameters."""
        self.unvectorize(self.vectorize() + stddev * np.random.default_rng(rng).standard_normal(self.num_parameters))

    def vectorize(self) -> np.ndarray:
        """A copy of the parameters as one vector, [num_parameters]."""
        arrays = [matrix.numpy().ravel() for matrix in self.parameters().values()]
        return np.concatenate(arrays) if arrays else np.zeros(0, self.device.dtype)

    def unvectorize(self, vector: ArrayLike) -> None:
        """Set the parameters from a vector such as `vectorize` gives."""
        rest = np.asarray(vector)
        if rest.shape != (self.num_parameters,):
            raise ConfigError(f"{self.type} has {self.num_parameters} parameters, not an array of shape {rest.shape}")
        for matrix in self.parameters().values():
            matrix.set(rest[: matrix.size].reshape(matrix.shape))
            rest = rest[matrix.size :]


def trained_leaves(component: Component) -> list[UpdatableComponent]:
    """Those of the component's `leaves` that have trained parameters."""
    updatable = (leaf for leaf in leaves(component) if isinstance(leaf, UpdatableComponent))
    return [leaf for leaf in updatable if Property.UPDATABLE in leaf.properties]


AnyComponent = TypeVar("AnyComponent", bound=Component)


def zeroed_copy(component: AnyComponent) -> AnyComponent:
    """A copy whose parameters and statistics are zeros. `copy` would take their numbers through the host."""
    device, hollow, shapes = component.device, copy.copy(component), {}
    for entry in component.fields:
        if entry.role in (Role.PARAMETER, *STATISTICS):
            value = getattr(component, entry.name)
            setattr(hollow, entry.name, device.empty(0, 0) if isinstance(value, Matrix) else 0.0)
            if isinstance(value, Matrix):
                shapes[entry.name] = value.shape
    if isinstance(hollow, Container):
        hollow.children = []
    twin = hollow.copy()
    for name, shape in shapes.items():
        setattr(twin, name, device.zeros(*shape))
    if isinstance(twin, Container):
        twin.children = [zeroed_copy(child) for child in leaves(component)]
    return twin


def empty_gradient(component: AnyComponent) -> AnyComponent:
    """A copy to which backprop adds the plain gradient."""
    twin = zeroed_copy(component)
    if isinstance(twin, UpdatableComponent) and Property.UPDATABLE in twin.properties:
        twin.set_as_gradient()
    return twin
