"""Now in `rewrites`."""

from nnet.devices.replay.rewrites.copies import forward_copies

__all__ = ["forward_copies"]
