"""Which rows of each node a computation needs, and in what order. `plan` is the place to start."""
