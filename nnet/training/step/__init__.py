"""One training step on one minibatch. `stepper` is the place to start."""

from nnet.training.step.options import DeclaredStepOptions as StepOptions

__all__ = ["StepOptions"]
