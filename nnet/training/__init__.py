"""Training. Read from the inside out; docs/training.md and docs/training-step.md describe what it does.

One step:   `step`, on a `minibatch`, with `updates`, `orthonormal` and `evaluation`
The data:   `source` is the protocol; `table_source` and `egs_source` are two that `inputs` makes
A run:      `trainer` has `train` and `fit`, which start the `loop`; `schedule`, `statistics` and `ranks` serve it
Its files:  `folder`, `checkpoint` and `run_state`
"""
