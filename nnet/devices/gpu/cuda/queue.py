"""A CUDA stream whose kernels are compiled in other threads.

NVRTC takes about a tenth of a second for a kernel, and a first training step meets a hundred new ones. So the host
does not wait for a kernel as it meets it. Its launch, and all the work after that, join a backlog while the host goes
on to find more kernels. The backlog reaches the stream in order, at the latest when a result is needed.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from functools import partial
from typing import Any

import numpy as np

from nnet import system
from nnet.devices.gpu.calls import FLOAT_BYTES, Launcher
from nnet.devices.gpu.codegen.program import CUDA, CUDA_OPTIONS, FLOAT, INDEX, POINTER, Program
from nnet.devices.gpu.cuda.context import Context
from nnet.devices.gpu.cuda.drivers import cupy

_MAX_COMPILERS = 16
_MAX_BACKLOG = 1 << 14  # pieces of work

# cupy passes a numpy scalar to a kernel as the C type of the same size.
_CONVERSIONS: dict[str, Callable[[Any], np.generic]] = {
    POINTER: lambda allocation: np.uint64(allocation.address),
    INDEX: np.int64,
    FLOAT: np.float32,
}


class Queue:
    """Its user holds the device's guard. Call `flush` before giving anything to `stream` itself."""

    def __init__(self, context: Context) -> None:
        self.context = context
        with context.selected():
            self.stream = context.cuda.Stream(non_blocking=True)
        self._kernel_class = cupy().RawKernel
        self._compilers = ThreadPoolExecutor(min(system.usable_cores(), _MAX_COMPILERS), "nnet-nvrtc")
        self._builds: list[Future[Any]] = []  # since the last capture
        self._has_built = False
        self._backlog: deque[tuple[Callable[[], None], Future[Any] | None]] = deque()

    def submit(self, work: Callable[[], None], kernel: Future[Any] | None = None) -> None:
        """Call `work` with the GPU selected, after all earlier work, and once the `kernel` that it needs is built."""
        backlog = self._backlog
        backlog.append((work, kernel))
        while backlog and (len(backlog) > _MAX_BACKLOG or (awaited := backlog[0][1]) is None or awaited.done()):
            self._run_next()

    def flush(self) -> None:
        """Give the stream all the work so far."""
        while self._backlog:
            self._run_next()

    def finish_building(self) -> None:
        """Wait until no thread is loading code, which could spoil a capture."""
        wait(self._builds)
        self._builds.clear()

    def _run_next(self) -> None:
        work, kernel = self._backlog[0]
        if kernel:
            kernel.result()  # while the work is still in the backlog, so that an interrupt here loses nothing
        self._backlog.popleft()
        with self.context.selected():
            work()

    def build(self, program: Program) -> Launcher:
        """If the program does not compile, its first launch or a later command raises."""
        kernel = self._compilers.submit(self._compile, program)
        self._builds.append(kernel)
        if not self._has_built:  # cupy 14.0 looks for CUDA's headers now, and tells any other thread there are none
            self.finish_building()
            self._has_built = True
        conversions = [_CONVERSIONS[kind] for kind, _ in program.parameters]
        shared_bytes = FLOAT_BYTES * int(program.shared_floats)

        def run(groups: int, arguments: list[Any]) -> None:
            values = tuple(convert(value) for convert, value in zip(conversions, arguments, strict=True))
            with self.stream:
                kernel.result()((int(groups),), (program.lanes,), values, shared_mem=shared_bytes)

        return lambda groups, arguments: self.submit(partial(run, groups, arguments), kernel)

    def _compile(self, program: Program) -> Any:
        """The program's `__launch_bounds__` make the compiler fit its work-group, however many registers it wants."""
        kernel = self._kernel_class(program.source(CUDA), program.name, CUDA_OPTIONS)
        with self.context.selected():
            kernel.compile()  # and load it, which the thread that captures a graph may not do
            if program.shared_floats:  # more than 48 KiB must be asked for
                kernel.max_dynamic_shared_size_bytes = FLOAT_BYTES * int(program.shared_floats)
        return kernel
