"""Components that use only what the first release's manual showed. Each must keep working as it stands."""

import numpy as np

from nnet.components import (
    FLOAT,
    INT,
    VECTOR,
    AffineComponent,
    Call,
    Component,
    NoOpComponent,
    PerElementScaleComponent,
    Property,
    SigmoidComponent,
    UpdatableComponent,
    field,
    parameter,
)
from nnet.devices import Selection, added, assign, column_sum, floor, gather_rows, kernel, sigmoid, where
from nnet.indexes import locate, pack, widen


@kernel
def forward(x, slope):
    return x * sigmoid(slope * x)


@kernel
def backward(x, dy, slope, rate):
    gate = sigmoid(slope * x)
    inner = dy * x * gate * (1 - gate)
    return dy * gate + inner * slope, column_sum(inner * x * rate)


class OldSwish(UpdatableComponent):
    """y = x * sigmoid(slope * x), with one trained slope per column."""

    properties = Property.SIMPLE | Property.UPDATABLE | Property.BACKPROP_NEEDS_INPUT | Property.BACKPROP_IN_PLACE
    slope = parameter("Slope", VECTOR)
    input_dim = property(lambda self: self.slope.cols)

    def initialize(self, options):
        self.slope = options.normal((options.dim("dim"),), stddev=0.1, mean=1)

    def propagate(self, x, y, call):
        forward(x, self.slope, out=y)

    def backprop(self, x, y, dy, dx, to_update, call):
        rate, total = (to_update.learning_rate, added(to_update.slope)) if to_update else (0, None)
        backward(x, dy, self.slope, rate, out=(dx, total))

    @classmethod
    def random_config(cls, rng):
        return {"dim": rng.integers(1, 50)}


@kernel
def leak(x, values, slope):
    return where(x > 0, values, slope * values)


class OldLeaky(Component):
    properties = Property.SIMPLE | Property.BACKPROP_NEEDS_INPUT
    dim = field("Dim", INT)
    slope = field("Slope", FLOAT, 0.25)

    def propagate(self, x, y, call: Call):
        leak(x, x, self.slope, out=y)

    def backprop(self, x, y, dy, dx, to_update, call):
        leak(x, dy, self.slope, out=dx)

    @classmethod
    def random_config(cls, rng):
        return {"dim": rng.integers(1, 50)}


class OldPairSum(Component):
    """x[t - 1] + x[t + 2], by packed keys."""

    properties = Property(0)
    dim = field("Dim", INT)

    def needs(self, outputs):
        return outputs[:, None] + pack([-1, 2])

    def layout(self, inputs, outputs):
        places = locate(inputs.keys, self.needs(outputs.keys))
        return Selection.of(np.stack([widen(column, inputs.sequences) for column in places.T], axis=1), inputs.rows)

    def propagate(self, x, y, call):
        gather_rows(y, x, call.layout)

    def backprop(self, x, y, dy, dx, to_update, call):
        if dx is not None:
            gather_rows(dx, dy, call.layout.T)

    @classmethod
    def random_config(cls, rng):
        return {"dim": rng.integers(1, 50)}


class OldDoubledAffine(AffineComponent):
    def propagate(self, x, y, call):
        super().propagate(x, y, call)
        assign(y, y, 2.0)

    def backprop(self, x, y, dy, dx, to_update, call):
        doubled = self.device.empty(dy.rows, dy.cols)
        assign(doubled, dy, 2.0)
        super().backprop(x, y, doubled, dx, to_update, call)


class OldNegatedScale(PerElementScaleComponent):
    properties = PerElementScaleComponent.properties & ~Property.PROPAGATE_IN_PLACE

    def propagate(self, x, y, call):
        super().propagate(x, y, call)
        assign(y, y, -1.0)

    def backprop(self, x, y, dy, dx, to_update, call):
        negated = self.device.empty(dy.rows, dy.cols)
        assign(negated, dy, -1.0)
        super().backprop(x, y, negated, dx, to_update, call)


class OldDampedSigmoid(SigmoidComponent):
    properties = SigmoidComponent.properties | Property.BACKPROP_NEEDS_INPUT
    inexact_derivative = "it is halved"

    def backprop(self, x, y, dy, dx, to_update, call):
        super().backprop(x, y, dy, dx, to_update, call)
        if dx is not None:
            assign(dx, dx, 0.5)


@kernel
def rounded(x):
    return floor(x + 0.5)


class OldRounding(NoOpComponent):
    inexact_derivative = "it is passed straight through"

    def propagate(self, x, y, call):
        rounded(x, out=y)
