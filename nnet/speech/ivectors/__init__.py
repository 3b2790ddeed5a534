"""Online i-vectors. `online` has the equations."""
