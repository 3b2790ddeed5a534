"""The `cpu` device: kernels and products compiled for the host by LLVM."""

from nnet.devices.cpu.device import CpuDevice, describe

__all__ = ["CpuDevice", "describe"]
