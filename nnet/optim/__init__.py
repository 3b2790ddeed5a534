"""SGD, Adam, schedules and the online natural gradient. See docs/training-step.md."""

from nnet.optim.adam import Adam
from nnet.optim.natural_gradient import add_natural_gradient
from nnet.optim.preconditioner import Preconditioner, finish_updates
from nnet.optim.schedules import DropoutSchedule, exponential_decay
from nnet.optim.sgd import Sgd

__all__ = [
    "Adam",
    "DropoutSchedule",
    "Preconditioner",
    "Sgd",
    "add_natural_gradient",
    "exponential_decay",
    "finish_updates",
]
