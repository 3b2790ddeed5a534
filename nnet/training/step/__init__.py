"""One training step on one minibatch. `stepper` is the place to start."""
