"""How a network runs: the planner, the executor, and the cutting of utterances into chunks."""
