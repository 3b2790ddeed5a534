"""Adam (Kingma and Ba, 2015), with the decoupled weight decay of AdamW (Loshchilov and Hutter, 2019)."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from nnet.devices import Expr, Matrix, kernel, sqrt


@kernel
def _moments(gradient: Expr, mean: Expr, square: Expr, mean_gain: Expr, square_gain: Expr) -> tuple[Expr, Expr]:
    """A gain is 1 - beta, which float32 holds far more exactly than beta itself."""
    return mean + mean_gain * (gradient - mean), square + square_gain * (gradient * gradient - square)


@kernel
def _descend(
    value: Expr, mean: Expr, square: Expr, step_size: Expr, square_scale: Expr, epsilon: Expr, decay: Expr
) -> Expr:
    return value - (decay * value + step_size * mean / (sqrt(square * square_scale) + epsilon))


@dataclass
class _Moments:
    updates: int
    mean: Matrix  # m
    square: Matrix  # v


class Adam:
    """At a matrix's t-th update, with g the gradient of the loss:

    m = beta1 m + (1 - beta1) g
    v = beta2 v + (1 - beta2) g^2
    value -= rate * (m / (1 - beta1^t) / (sqrt(v / (1 - beta2^t)) + epsilon) + weight_decay * value)
    """

    def __init__(self, beta1: float, beta2: float, epsilon: float, weight_decay: float) -> None:
        self.beta1, self.beta2, self.epsilon, self.weight_decay = beta1, beta2, epsilon, weight_decay
        self._moments: dict[str, _Moments] = {}

    def apply(self, step: int, learning_rate: float, name: str, gradient: Matrix, value: Matrix) -> None:
        """Change `value` in place. Its moments are kept under `name`, with their own count of steps."""
        if name not in self._moments:
            self._moments[name] = _Moments(0, value.device.zeros(*value.shape), value.device.zeros(*value.shape))
        moments = self._moments[name]
        moments.updates += 1
        both = moments.mean, moments.square
        _moments(gradient, *both, 1 - self.beta1, 1 - self.beta2, out=both)
        step_size = learning_rate / (1 - self.beta1**moments.updates)
        square_scale = 1 / (1 - self.beta2**moments.updates)
        _descend(value, *both, step_size, square_scale, self.epsilon, learning_rate * self.weight_decay, out=value)

    def state(self) -> dict[str, Any]:
        """Plain values and arrays, from which `restore` goes on exactly."""
        return {name: [each.updates, each.mean.numpy(), each.square.numpy()] for name, each in self._moments.items()}

    def restore(self, state: Mapping[str, Any], values: Mapping[str, Matrix]) -> None:
        """`values` are the matrices that it will change. Raises ValueError, KeyError or TypeError for a misfit."""
        self._moments = {}
        for name, (updates, mean, square) in state.items():
            value = values[name]
            if not (updates >= 1 and np.shape(mean) == np.shape(square) == value.shape and np.min(square) >= 0):
                raise ValueError(name)
            self._moments[name] = _Moments(int(updates), value.device.matrix(mean), value.device.matrix(square))
