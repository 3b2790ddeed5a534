"""Plain stochastic gradient descent: as an optimiser of the training step, and for a loop that a user writes."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from nnet.devices import Expr, Matrix, kernel
from nnet.errors import ConfigError
from nnet.optim.optimizer import ElementwiseOptimizer, Slot
from nnet.scalars import as_float

Tensor: TypeAlias = Matrix | np.ndarray


@kernel
def _descend(
    value: Expr, gradient: Expr, velocities: tuple[Expr, ...], rate: Expr, decay: Expr, momentum: Expr, nesterov: Expr
) -> tuple[Expr, ...]:
    """The new value, and the new velocity if there is one. Being only arithmetic, it runs on numpy arrays as well."""
    change = rate * (gradient + decay * value)
    if not velocities:
        return (value - change,)
    velocity = momentum * velocities[0] + change
    return value - (nesterov * (momentum * velocity + change) + (1 - nesterov) * velocity), velocity


class SgdOptimizer(ElementwiseOptimizer):
    """`Sgd` gives the formula."""

    rule = staticmethod(_descend)

    def __init__(self, momentum: float, weight_decay: float, nesterov: bool) -> None:
        super().__init__()
        self.momentum, self.weight_decay, self.nesterov = momentum, weight_decay, nesterov
        self.num_moments = 1 if momentum else 0

    def coefficients(self, learning_rate: float, moves: int) -> Sequence[float]:
        return learning_rate, self.weight_decay, self.momentum, float(self.nesterov)

    def state(self) -> dict[str, Any]:
        """A checkpoint holds each velocity alone, as the count of moves makes no difference."""
        return {name: velocities[0] for name, (_, *velocities) in super().state().items() if velocities}

    def restore(self, state: Mapping[str, Any], slots: Iterable[Slot]) -> None:
        super().restore({name: [1, velocity] for name, velocity in state.items()}, slots)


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
            gradient = np.asarray(gradient)
        else:
            raise ConfigError(f"'{name}' must be a matrix or a numpy array of floats, to be changed in place")
        velocities = (self._velocity(name, value),) if self.momentum else ()
        for kind, other in zip(("gradient", "velocity"), (gradient, *velocities)):
            if other.shape != value.shape:
                raise ConfigError(f"'{name}' has shape {value.shape}, but its {kind} has shape {other.shape}")
        momentum = float(self.momentum(step)) if callable(self.momentum) else self.momentum
        coefficients = float(learning_rate), self.weight_decay, momentum, float(bool(self.nesterov))
        if isinstance(value, Matrix):
            _descend(value, gradient, velocities, *coefficients, out=(value, *velocities))
        else:
            for array, new in zip((value, *velocities), _descend(value, gradient, velocities, *coefficients)):
                array[...] = new

    def _velocity(self, name: str, value: Tensor) -> Any:
        """Of the same kind as the value."""
        velocity = self._velocities.get(name)
        if velocity is None:
            velocity = value.device.zeros(*value.shape) if isinstance(value, Matrix) else np.zeros_like(value)
        elif isinstance(value, Matrix) != isinstance(velocity, Matrix):
            velocity = value.device.matrix(velocity) if isinstance(value, Matrix) else velocity.numpy()
        self._velocities[name] = velocity
        return velocity
