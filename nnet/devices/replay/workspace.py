"""Memory for the temporaries of recorded lists. Temporaries that are never alive together share a slab.

One list runs at a time, so all the lists of a workspace share its slabs too. Their memory is that of the largest.
"""

from __future__ import annotations

from collections.abc import Iterator
from functools import cache
from itertools import zip_longest
from typing import NamedTuple

from nnet.devices.commands import Launch, matrices_of
from nnet.devices.device import Buffer, Command, Device, Matrix
from nnet.devices.kernels.storage import FLOAT32, StorageType
from nnet.devices.replay.lifetimes import Lifetime, find_lifetimes
from nnet.devices.replay.recording import Handover, Temporary


class Placement(NamedTuple):
    slab_sizes: list[int]  # from large to small
    slab_of: dict[Buffer, int]


def place(commands: list[Command]) -> Placement:
    """The largest temporaries choose first. Each takes the smallest slab that is free for all of its life."""
    sizes: list[int] = []
    busy: list[int] = []
    slab_of: dict[Buffer, int] = {}
    for lifetime in sorted(_lifetimes(commands), key=lambda each: -each.size):
        mask = (1 << (lifetime.last + 1)) - (1 << lifetime.first)  # a bit for each command that it spans
        slab = next((slab for slab in reversed(range(len(busy))) if not busy[slab] & mask), len(busy))
        if slab == len(busy):
            sizes.append(lifetime.size)
            busy.append(0)
        busy[slab] |= mask
        slab_of |= dict.fromkeys(lifetime.buffers, slab)
    return Placement(sizes, slab_of)


def _taking_before_giving(commands: list[Command]) -> Iterator[Command]:
    """Split each handover in two, so that a section's inputs can reuse the memory of the outputs before them."""
    for command in commands:
        if isinstance(command, Handover):
            yield Handover(command.taken, {})
            yield Handover({}, command.given)
        else:
            yield command


def _lifetimes(commands: list[Command]) -> list[Lifetime]:
    commands = list(_taking_before_giving(commands))
    of_buffer = find_lifetimes(commands)
    for position, command in enumerate(commands):
        if isinstance(command, Launch):
            _reuse_in_place(command, position, of_buffer)
    return list(dict.fromkeys(of_buffer.values()))


def _reuse_in_place(launch: Launch, position: int, of_buffer: dict[Buffer, Lifetime]) -> None:
    """A kernel's new result overwrites an input that dies there, and whose memory is in the cache."""
    matrices = [matrix for matrix in matrices_of(launch) if matrix.buffer in of_buffer]
    for result, out in zip(launch.trace.results, launch.writes()):
        new = of_buffer.get(out.buffer)
        if result.summed or new is None or new.first != position:
            continue
        for old in (of_buffer[x.buffer] for x in launch.reads() if x.buffer in of_buffer):
            layouts = {
                (x.offset, x.shape, x.stride, x.storage_type) for x in matrices if of_buffer[x.buffer] in (old, new)
            }
            takes_over = old.first < old.last == new.first < new.last
            if takes_over and len(layouts) == 1:  # so each element is read before it is overwritten
                old.size = max(old.size, new.size)
                old.uses += new.uses
                old.buffers += new.buffers
                of_buffer |= dict.fromkeys(new.buffers, old)
                break


class _Retyped(Buffer):
    """A slab's memory, read as numbers of another type."""

    __slots__ = ("_slab",)

    def __init__(self, slab: Buffer, storage_type: StorageType) -> None:
        super().__init__(slab.device, slab.storage, slab.capacity, slab.size)
        self.storage_type, self._slab = storage_type, slab

    def __del__(self) -> None:
        """The slab gives the memory back."""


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
        """The commands on real memory. Unless the placement `fits`, the workspace must have been released."""
        if not self._slabs:
            self._sizes = [max(pair) for pair in zip_longest(placement.slab_sizes, self._sizes, fillvalue=0)]
            self._slabs = [self._device.empty(1, size).buffer for size in self._sizes]

        @cache
        def slab_as(number: int, storage_type: StorageType) -> Buffer:
            return self._slabs[number] if storage_type is FLOAT32 else _Retyped(self._slabs[number], storage_type)

        def bound(matrix: Matrix) -> Matrix:
            if not isinstance(matrix.buffer, Temporary):
                return matrix
            slab = slab_as(placement.slab_of[matrix.buffer], matrix.storage_type)
            return Matrix(slab, matrix.offset, matrix.rows, matrix.cols, matrix.stride)

        return [command.mapped(bound) for command in commands]
