"""Training. docs/training.md and docs/training-step.md describe what it does.

`trainer` has `train` and `fit`, which run for some epochs. `one_pass` trains or measures as Kaldi's programs do.
`data/` makes minibatches, `step/` trains on one, and `run/` has the loop of epochs, its folder and its checkpoints.
"""
