"""A list of commands as jobs, which the team runs in one call."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence

from nnet.devices.commands import Loop
from nnet.devices.cpu.scheduling.tasks import Machine, Packed, Scratch, TaskQueue, packing_of
from nnet.devices.cpu.scheduling.team import looped
from nnet.devices.device import Buffer, Command, Device, Matrix


class JobList(TaskQueue):
    """It stands in for the device's queue while the commands are issued, and keeps the jobs where that runs them.

    Weights that the list only reads are packed before it starts, if they have changed. Those that it writes are packed
    by jobs of its own.
    """

    def __init__(self, machine: Machine, scratch: Scratch) -> None:
        super().__init__(machine, scratch)
        self.sole_writers = 1  # nothing else happens during a replay
        self._pieces: list[bytes] = []
        self._jobs = b""
        self._kept_alive: list[object] = []
        self._packed_before: dict[tuple[Buffer, Hashable], Packed] = {}
        self._written: dict[Buffer, dict[Hashable, Packed]] = {}  # each with what has been packed from it since

    def fill(self, commands: Sequence[Command], device: Device) -> None:
        self._jobs = self._jobs_of(commands, device)
        self._kept_alive.append(commands)

    def _jobs_of(self, commands: Sequence[Command], device: Device) -> bytes:
        outer, self._pieces = self._pieces, []
        for command in commands:
            if isinstance(command, Loop):
                self.flush()
                self._pieces.append(self._loop(command, device))
            else:
                command.issue(device)
        self.flush()
        pieces, self._pieces = self._pieces, outer
        return b"".join(pieces)

    def _loop(self, loop: Loop, device: Device) -> bytes:
        """From one turn to the next, only addresses change. But the first turn may have weights to pack."""
        starts = [self._jobs_of(list(loop.turn(number)), device) for number in range(min(loop.turns, 4))]
        rest = looped(starts[1:], loop.turns - 1) if loop.turns > 4 else None
        if rest is not None:
            return starts[0] + rest
        return b"".join([*starts, *(self._jobs_of(list(loop.turn(k)), device) for k in range(4, loop.turns))])

    def _run(self, jobs: bytes, kept_alive: object) -> None:
        self._pieces.append(jobs)
        self._kept_alive.append(kept_alive)

    def _note_written(self, buffer: Buffer) -> None:
        self._written[buffer] = {}

    def packed(self, b: Matrix, form: Hashable, prepare: Callable[[], Packed]) -> Packed:
        buffer, key = b.buffer, (b.offset, b.rows, b.cols, b.stride, form)
        packing = packing_of(buffer, key, prepare)
        if buffer not in self._written:
            self._packed_before[buffer, key] = packing
        elif key not in self._written[buffer]:
            self.flush()  # an earlier task may write b, or read the old panels
            self._run(packing.jobs, packing)
            self._written[buffer][key] = packing
        return packing

    def replay(self) -> None:
        stale = []
        for (buffer, key), packing in self._packed_before.items():
            if buffer.derived is None or key not in buffer.derived:
                stale.append(packing.jobs)
                if not buffer.shared:
                    buffer.derived = (buffer.derived or {}) | {key: packing}
        for buffer in self._written:
            buffer.derived = None
        self.machine.run_jobs(b"".join([*stale, self._jobs]))
