"""Components with trained parameters."""

from __future__ import annotations

from functools import cached_property
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from numpy.typing import ArrayLike

from nnet.components.base import Component
from nnet.components.fields import BOOL, FLOAT, field
from nnet.components.options import Options
from nnet.devices import dot
from nnet.errors import ConfigError

if TYPE_CHECKING:
    from nnet.optim import Preconditioner


class UpdatableComponent(Component, registered=False):
    """Its backprop adds `to_update.learning_rate` * gradient: preconditioned, unless `to_update.is_gradient`."""

    learning_rate_factor: float = field("LearningRateFactor", FLOAT, 1.0, omit=True)
    is_gradient: bool = field("IsGradient", BOOL, False, key=False, omit=True)
    max_change: float = field("MaxChange", FLOAT, 0.0, absent=0.0, when=lambda self: self.max_change > 0)
    l2_regularize: float = field("L2Regularize", FLOAT, 0.0, absent=0.0, when=lambda self: self.l2_regularize > 0)
    learning_rate: float = field("LearningRate", FLOAT, 0.001, absent=0.001)
    preconditioners_frozen = False  # they learn nothing from backstitch's step back

    def _configure(self, options: Options, device: Any) -> None:
        super()._configure(options, device)
        for name in ("learning_rate", "learning_rate_factor", "max_change", "l2_regularize"):
            self.require(getattr(self, name) >= 0, f"{name.replace('_', '-')} cannot be negative")

    def details(self) -> list[str]:
        items = [*super().details(), f"learning-rate={self.learning_rate:g}"]
        items += ["is-gradient=true"] * self.is_gradient
        items += [f"l2-regularize={self.l2_regularize:g}"] * (self.l2_regularize != 0)
        items += [f"learning-rate-factor={self.learning_rate_factor:g}"] * (self.learning_rate_factor != 1)
        return items + [f"max-change={self.max_change:g}"] * (self.max_change > 0)

    def members(self) -> list[UpdatableComponent]:
        """The components that hold the learning rates and preconditioners: itself, unless it contains others."""
        return [self]

    def set_learning_rate(self, rate: float) -> None:
        """The stored rate is this one times the learning-rate factor."""
        self.learning_rate = float(np.float32(rate) * np.float32(self.learning_rate_factor))

    def set_as_gradient(self) -> None:
        """Make backprop add the plain gradient to it. `scale(0)` clears it."""
        for member in (self, *self.members()):
            member.learning_rate, member.is_gradient = 1.0, True

    @cached_property
    def preconditioners(self) -> dict[str, Preconditioner]:
        """The natural-gradient state, which is neither copied nor written with the component."""
        return {}

    def preconditioner(self, name: str, **settings: Any) -> Preconditioner:
        """The one of this name, made on first use."""
        from nnet.optim import Preconditioner

        if name not in self.preconditioners:
            self.preconditioners[name] = Preconditioner(**settings)
        self.preconditioners[name].frozen = self.preconditioners_frozen
        return self.preconditioners[name]

    @property
    def num_parameters(self) -> int:
        return sum(matrix.size for matrix in self.parameters().values())

    def dot(self, other: Self) -> float:
        self.require_like(other)
        result = self.device.zeros(1, 1)
        for mine, theirs in zip(self.parameters().values(), other.parameters().values()):
            dot(result, mine, theirs, add=True)
        return result.item()

    def perturb(self, stddev: float, rng: np.random.Generator | int | None = None) -> None:
        """Add Gaussian noise to the parameters."""
        self.unvectorize(self.vectorize() + stddev * np.random.default_rng(rng).standard_normal(self.num_parameters))

    def vectorize(self) -> np.ndarray:
        arrays = [matrix.numpy().ravel() for matrix in self.parameters().values()]
        return np.concatenate(arrays) if arrays else np.zeros(0, self.device.dtype)

    def unvectorize(self, vector: ArrayLike) -> None:
        rest = np.asarray(vector)
        if rest.shape != (self.num_parameters,):
            raise ConfigError(f"{self.type} has {self.num_parameters} parameters, not an array of shape {rest.shape}")
        for matrix in self.parameters().values():
            matrix.set(rest[: matrix.size].reshape(matrix.shape))
            rest = rest[matrix.size :]
