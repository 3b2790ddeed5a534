"""One training step on one minibatch. `stepper` is the place to start."""

from nnet.training.step.options import StepOptions

__all__ = ["StepOptions"]
