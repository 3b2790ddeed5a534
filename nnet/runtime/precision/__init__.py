"""Which layers are computed in a lower precision."""
