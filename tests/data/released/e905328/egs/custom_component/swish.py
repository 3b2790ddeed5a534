"""A component of your own. Defining the class is all that it takes to train, save, load, test and export it."""

from nnet.components import VECTOR, Property, UpdatableComponent, parameter
from nnet.devices import added, column_sum, kernel, sigmoid


@kernel
def forward(x, slope):
    return x * sigmoid(slope * x)


@kernel
def backward(x, dy, slope, rate):
    gate = sigmoid(slope * x)
    inner = dy * x * gate * (1 - gate)
    return dy * gate + inner * slope, column_sum(inner * x * rate)


class SwishComponent(UpdatableComponent):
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
