"""Components as a researcher would write them."""

import numpy as np

from nnet.components import (
    BOOL,
    FLOAT,
    INT,
    INTS,
    VECTOR,
    BatchNormComponent,
    Component,
    FixedBiasComponent,
    NaturalGradientPerElementScaleComponent,
    PerElementScaleComponent,
    ReadsOffsets,
    RectifiedLinearComponent,
    SigmoidComponent,
    SoftmaxComponent,
    UpdatableComponent,
    config_key,
    field,
    parameter,
)
from nnet.devices import assign, exp, kernel, log, maximum, row_max, row_sum, sigmoid, sqrt, tanh, where


class Mish(Component):
    @kernel
    def function(x):
        return x * tanh(maximum(x, 0) + log(1 + exp(-abs(x))))


class Leaky(Component):
    slope = field("Slope", FLOAT, 0.25)
    squared = field("Squared", BOOL, False)

    @kernel
    def function(x, slope, squared):
        return where(x > 0, x**2 if squared else x, slope * x)

    @classmethod
    def random_config(cls, rng):
        return {"dim": rng.integers(1, 50), "squared": rng.random() < 0.5}


class LayerNorm(UpdatableComponent):
    gain = parameter("Gain", VECTOR, initial=1.0)
    bias = parameter("Bias", VECTOR, initial=0.0)
    epsilon = field("Epsilon", FLOAT, 0.01)

    @kernel
    def function(x, gain, bias, epsilon, dim):
        centred = x - row_sum(x) / dim
        return gain * centred / sqrt(row_sum(centred**2) / dim + epsilon) + bias


class SharedSlope(UpdatableComponent):
    slope = parameter("Slope", VECTOR)
    _start = config_key(0.25)

    def initialize(self, options):
        self.slope = np.array([options.number("start")])

    @kernel
    def function(x, slope):
        return where(x > 0, x, slope * x)


class LogSumExp(Component):
    @kernel
    def function(x):
        return row_max(x) + log(row_sum(exp(x - row_max(x))))


class Score(UpdatableComponent):
    output_dim = 1
    weights = parameter("Weights", VECTOR, initial=0.1)

    @kernel
    def function(x, weights):
        return row_sum(x * weights)


class Softsign(SigmoidComponent):
    @kernel
    def function(x):
        return x / (1 + abs(x))


class Silu(RectifiedLinearComponent):
    @kernel
    def function(x):
        return x * sigmoid(x)


class Sharpening:
    @kernel
    def function(x):
        return SoftmaxComponent.function(2 * x)


class Sharpened(Sharpening, SoftmaxComponent):
    pass


class Gate(PerElementScaleComponent):
    @kernel
    def function(x, scales):
        return tanh(x) * sigmoid(scales)


class ShiftedGate(NaturalGradientPerElementScaleComponent):
    shift = parameter("Shift", VECTOR, initial=0.5)

    @kernel
    def function(x, scales, shift):
        return tanh(x * scales + shift)


class Margin(FixedBiasComponent):
    @staticmethod
    @kernel
    def function(x, bias):
        return tanh(x + bias)


class Renamed(BatchNormComponent):
    pass


class Product(ReadsOffsets):
    time_offsets = field("TimeOffsets", INTS, [-2, 0, 1])

    @kernel
    def function(x):
        return tanh(x[0]) * x[1] + sigmoid(x[2])


class Trend(ReadsOffsets, UpdatableComponent):
    """The earlier frame is optional."""

    time_offsets = (-1, 0)
    required_time_offsets = (0,)
    weight = parameter("Weight", VECTOR, initial=0.5)

    @kernel
    def function(x, weight):
        before, now = x
        return now + weight * tanh(now - before)


class Delta(ReadsOffsets):
    dim = field("Dim", INT)
    time_offsets = (-1, 1)

    def propagate(self, x, y, call):
        before, after = call.at_offsets(x)
        assign(y, after, 0.5)
        assign(y, before, -0.5, add=True)

    def backprop(self, x, y, dy, dx, to_update, call):
        if dx is not None:
            before, after = call.at_offsets(dx)
            assign(after, dy, 0.5, add=True)
            assign(before, dy, -0.5, add=True)
