"""Memory for the temporaries of recorded lists. Temporaries that are never alive together share a slab.

One list runs at a time, so all the lists of a workspace share its slabs too. Their memory is that of the largest.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import zip_longest
from typing import NamedTuple

from nnet.devices.commands import Launch, matrices_of
from nnet.devices.device import Buffer, Command, Device, Matrix
from nnet.devices.replay.recording import Handover, Temporary


@dataclass(eq=False)
class _Lifetime:
    """Of one temporary, or of several that take over from each other in place."""

    first: int
    last: int
    size: int
    buffers: list[Buffer] = field(default_factory=list)

    @property
    def mask(self) -> int:
        """A bit for each command that it spans."""
        return (1 << (self.last + 1)) - (1 << self.first)


class Placement(NamedTuple):
    slab_sizes: list[int]  # from large to small
    slab_of: dict[Buffer, int]


def place(commands: list[Command]) -> Placement:
    """The largest temporaries choose first. Each takes the smallest slab that is free for all of its life."""
    sizes: list[int] = []
    busy: list[int] = []
    slab_of: dict[Buffer, int] = {}
    for lifetime in sorted(_lifetimes(commands), key=lambda each: -each.size):
        mask = lifetime.mask
        slab = next((slab for slab in reversed(range(len(busy))) if not busy[slab] & mask), len(busy))
        if slab == len(busy):
            sizes.append(lifetime.size)
            busy.append(0)
        busy[slab] |= mask
        slab_of |= dict.fromkeys(lifetime.buffers, slab)
    return Placement(sizes, slab_of)


def _taking_before_giving(commands: list[Command]) -> Iterator[Command]:
    """So a section's inputs can have the memory of the outputs before them, as a derivative that of its output."""
    for command in commands:
        if isinstance(command, Handover):
            yield Handover(command.taken, {})
            yield Handover({}, command.given)
        else:
            yield command


def _lifetimes(commands: list[Command]) -> list[_Lifetime]:
    commands = list(_taking_before_giving(commands))
    of_buffer: dict[Buffer, _Lifetime] = {}
    for position, command in enumerate(commands):
        for matrix in matrices_of(command):
            buffer = matrix.buffer
            if isinstance(buffer, Temporary):
                if buffer not in of_buffer:
                    of_buffer[buffer] = _Lifetime(position, position, buffer.size, [buffer])
                of_buffer[buffer].last = position
    for position, command in enumerate(commands):
        if isinstance(command, Launch):
            _reuse_in_place(command, position, of_buffer)
    return list(dict.fromkeys(of_buffer.values()))


def _reuse_in_place(launch: Launch, position: int, of_buffer: dict[Buffer, _Lifetime]) -> None:
    """A kernel's new result overwrites an input that dies there, and whose memory is in the cache."""
    matrices = [matrix for matrix in matrices_of(launch) if matrix.buffer in of_buffer]
    for result, out in zip(launch.trace.results, launch.writes()):
        new = of_buffer.get(out.buffer)
        if result.summed or new is None or new.first != position:
            continue
        for old in (of_buffer[x.buffer] for x in launch.reads() if x.buffer in of_buffer):
            layouts = {(x.offset, x.shape, x.stride) for x in matrices if of_buffer[x.buffer] in (old, new)}
            takes_over = old.first < old.last == new.first < new.last
            if takes_over and len(layouts) == 1:  # so each element is read before it is overwritten
                old.last, old.size = new.last, max(old.size, new.size)
                old.buffers += new.buffers
                of_buffer |= dict.fromkeys(new.buffers, old)
                break


class Workspace:
    def __init__(self, device: Device) -> None:
        self._device = device
        self._sizes: list[int] = []  # enough for every list so far
        self._slabs: list[Buffer] = []

    @property
    def size(self) -> int:
        return sum(self._sizes) if self._slabs else 0

    def fits(self, placement: Placement) -> bool:
        sizes = zip_longest(placement.slab_sizes, self._sizes, fillvalue=0)
        return all(needed <= size for needed, size in sizes)

    def release(self) -> None:
        """The memory goes back to the pool, once the lists that are bound to it are dropped."""
        self._slabs = []

    def bind(self, commands: list[Command], placement: Placement) -> list[Command]:
        """The commands on real memory. Unless it `fits`, the workspace must have been released."""
        if not self._slabs:
            self._sizes = [max(pair) for pair in zip_longest(placement.slab_sizes, self._sizes, fillvalue=0)]
            self._slabs = [self._device.empty(1, size).buffer for size in self._sizes]

        def bound(matrix: Matrix) -> Matrix:
            if not isinstance(matrix.buffer, Temporary):
                return matrix
            slab = self._slabs[placement.slab_of[matrix.buffer]]
            return Matrix(slab, matrix.offset, matrix.rows, matrix.cols, matrix.stride)

        return [command.mapped(bound) for command in commands]
