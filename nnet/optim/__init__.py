"""Optimisers, schedules and the online natural gradient. See docs/training-step.md."""

from nnet.optim.preconditioner import Preconditioner
from nnet.optim.schedules import DropoutSchedule, exponential_decay
from nnet.optim.sgd import Sgd

__all__ = ["DropoutSchedule", "Preconditioner", "Sgd", "exponential_decay"]
