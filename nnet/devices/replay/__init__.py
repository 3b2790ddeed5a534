"""Recording a routine's commands once, and replaying them. `routines` is the place to start."""
