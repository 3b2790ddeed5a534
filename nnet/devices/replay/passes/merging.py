"""Now in `rewrites`."""

from nnet.devices.replay.rewrites.merging import merge_kernels

__all__ = ["merge_kernels"]
