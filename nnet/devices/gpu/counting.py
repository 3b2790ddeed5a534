"""A GPU that does nothing, and counts what it is asked. It shows what a job costs the host."""

from __future__ import annotations

from collections import Counter
from typing import Any

import numpy as np

from nnet.devices.gpu.calls import Launcher
from nnet.devices.gpu.codegen.program import Program
from nnet.devices.gpu.device import GpuDevice
from nnet.devices.gpu.geometry import gpu_geometry
from nnet.devices.resources.guard import is_memory_error


class CountingDevice(GpuDevice):
    """It is given the launches of `cuda`, or else of `opencl`, one by one. Every matrix reads as zeros."""

    def __init__(self, like_cuda: bool = True) -> None:
        super().__init__("counting", gpu_geometry(max_threads=1024, shared_bytes=227 << 10), (), is_memory_error)
        self.launches: Counter[str] = Counter()  # by the name of the program
        if like_cuda:
            self.blas = self._launcher("cublas", None)
            self.address_of = id

    def _launcher(self, name: str, program: Program | None) -> Launcher:
        def launch(groups: int, arguments: list[Any]) -> None:
            self.launches[name] += 1

        return launch

    def _reserve(self, size: int) -> object:
        return object()

    def _write(self, storage: object, start: int, array: np.ndarray) -> None:
        """`traffic` counts it."""

    def _read(self, storage: object, start: int, array: np.ndarray) -> None:
        array.fill(0)

    def _build(self, program: Program) -> Launcher:
        return self._launcher(program.name, program)

    def _finish(self) -> None:
        """`traffic` counts it."""
