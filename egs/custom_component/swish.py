"""A component of your own. Defining the class is all that it takes to train, save, load, test and export it."""

from nnet.components import VECTOR, UpdatableComponent, parameter
from nnet.devices import kernel, sigmoid


class SwishComponent(UpdatableComponent):
    """y = x * sigmoid(slope * x), with one trained slope per column."""

    slope = parameter("Slope", VECTOR, initial=1.0)

    @kernel
    def function(x, slope):
        return x * sigmoid(slope * x)
