"""Rewrites of a recorded list of commands, for every device alike. None changes a bit of any result."""
