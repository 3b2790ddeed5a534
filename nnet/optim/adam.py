"""Adam (Kingma and Ba, 2015), with the decoupled weight decay of AdamW (Loshchilov and Hutter, 2019)."""

from __future__ import annotations

from collections.abc import Sequence

from nnet.devices import Expr, sqrt
from nnet.optim.optimizer import ElementwiseOptimizer


class AdamOptimizer(ElementwiseOptimizer):
    """At a matrix's t-th move, with g the gradient of the loss:

    m = beta1 m + (1 - beta1) g
    v = beta2 v + (1 - beta2) g^2
    value -= rate * (m / (1 - beta1^t) / (sqrt(v / (1 - beta2^t)) + epsilon) + weight_decay * value)
    """

    num_moments = 2

    def __init__(self, beta1: float, beta2: float, epsilon: float, weight_decay: float) -> None:
        super().__init__()
        self.beta1, self.beta2, self.epsilon, self.weight_decay = beta1, beta2, epsilon, weight_decay

    def coefficients(self, learning_rate: float, moves: int) -> Sequence[float]:
        step_size = learning_rate / (1 - self.beta1**moves)
        square_scale = 1 / (1 - self.beta2**moves)
        gains = 1 - self.beta1, 1 - self.beta2  # float32 holds these far more exactly than the betas
        return *gains, step_size, square_scale, self.epsilon, learning_rate * self.weight_decay

    @staticmethod
    def rule(value: Expr, gradient: Expr, moments: tuple[Expr, ...], *coefficients: Expr) -> tuple[Expr, ...]:
        mean_gain, square_gain, step_size, square_scale, epsilon, decay = coefficients
        mean, square = moments
        mean = mean + mean_gain * (gradient - mean)
        square = square + square_gain * (gradient * gradient - square)
        return value - (decay * value + step_size * mean / (sqrt(square * square_scale) + epsilon)), mean, square
