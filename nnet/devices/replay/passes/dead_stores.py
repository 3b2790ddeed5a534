"""Now in `rewrites`."""

from nnet.devices.replay.rewrites.dead_stores import drop_dead_stores

__all__ = ["drop_dead_stores"]
