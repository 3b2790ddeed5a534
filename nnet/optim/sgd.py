"""Plain stochastic gradient descent."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

from nnet.devices import Expr, Matrix, kernel
from nnet.errors import ConfigError
from nnet.scalars import as_float

Tensor: TypeAlias = Matrix | np.ndarray


@kernel
def _descend(
    value: Expr, gradient: Expr, velocity: Expr | None, rate: Expr, decay: Expr, momentum: Expr, nesterov: bool
) -> tuple[Expr, Expr]:
    """The new value and velocity. Being only arithmetic, it runs on numpy arrays as well."""
    change = rate * (gradient + decay * value)
    if velocity is None:
        return value - change, change
    velocity = momentum * velocity + change
    return value - (momentum * velocity + change if nesterov else velocity), velocity


class Sgd:
    """With g = gradient + weight_decay * value: h = momentum * h + learning_rate * g, then value -= h.

    `momentum` is a number or a function of the step. With `nesterov`, value -= momentum * h + learning_rate * g.
    """

    def __init__(
        self, momentum: float | Callable[[int], float] = 0.0, weight_decay: float = 0.0, nesterov: bool = False
    ) -> None:
        if not callable(momentum):
            momentum = as_float(momentum, "momentum")
            if not 0 <= momentum < 1:
                raise ConfigError(f"momentum must be at least 0 and below 1, not {momentum}")
        weight_decay = as_float(weight_decay, "weight decay")
        if not weight_decay >= 0:
            raise ConfigError(f"weight decay must be at least 0, not {weight_decay}")
        self.momentum, self.weight_decay, self.nesterov = momentum, weight_decay, nesterov
        self._velocities: dict[str, Any] = {}

    def apply(self, step: int, learning_rate: float, name: str, gradient: Tensor, value: Tensor) -> None:
        """Change `value` in place: a device matrix, or a numpy array of floats. Its velocity is kept under `name`."""
        if isinstance(value, Matrix):
            gradient = gradient if isinstance(gradient, Matrix) else value.device.matrix(gradient)
        elif isinstance(value, np.ndarray) and value.dtype.kind == "f":
            gradient = gradient.numpy() if isinstance(gradient, Matrix) else np.asarray(gradient)
        else:
            raise ConfigError(f"'{name}' must be a matrix or a numpy array of floats, to be changed in place")
        velocity = self._velocity(name, value) if self.momentum else None
        for kind, other in (("gradient", gradient), ("velocity", velocity)):
            if other is not None and other.shape != value.shape:
                raise ConfigError(f"'{name}' has shape {value.shape}, but its {kind} has shape {other.shape}")
        momentum = float(self.momentum(step)) if callable(self.momentum) else self.momentum
        arguments = value, gradient, velocity, float(learning_rate), self.weight_decay, momentum, bool(self.nesterov)
        if isinstance(value, Matrix):
            _descend(*arguments, out=(value, velocity))
        else:
            value[...], latest = _descend(*arguments)
            if velocity is not None:
                velocity[...] = latest

    def state(self) -> dict[str, np.ndarray]:
        """A copy of each name's velocity."""
        return {name: h.numpy() if isinstance(h, Matrix) else h.copy() for name, h in self._velocities.items()}

    def restore(self, state: dict[str, np.ndarray]) -> None:
        """Each velocity moves to its value's device when it is next used."""
        self._velocities = {name: np.array(velocity) for name, velocity in state.items()}

    def _velocity(self, name: str, value: Tensor) -> Any:
        velocity = self._velocities.get(name)
        if velocity is None:
            velocity = value.device.zeros(*value.shape) if isinstance(value, Matrix) else np.zeros_like(value)
        elif isinstance(value, Matrix) != isinstance(velocity, Matrix):
            velocity = value.device.matrix(velocity) if isinstance(value, Matrix) else velocity.numpy()
        self._velocities[name] = velocity
        return velocity
