"""When each temporary of a recorded list is alive, and how much memory it takes."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from nnet.devices.commands import matrices_of
from nnet.devices.device import Buffer, Command
from nnet.devices.replay.recording import Temporary


@dataclass(eq=False)
class Lifetime:
    """Of one temporary, or of several that take over from each other in place."""

    buffers: list[Buffer]
    size: int  # in floats
    uses: list[int]  # the positions of the commands that name it, in order

    @property
    def first(self) -> int:
        return self.uses[0]

    @property
    def last(self) -> int:
        return self.uses[-1]


def find_lifetimes(commands: Sequence[Command]) -> dict[Buffer, Lifetime]:
    found: dict[Buffer, Lifetime] = {}
    for position, command in enumerate(commands):
        for buffer in dict.fromkeys(matrix.buffer for matrix in matrices_of(command)):
            if buffer in found:
                found[buffer].uses.append(position)
            elif isinstance(buffer, Temporary):
                size = buffer.device.floats_for(buffer.storage_type, buffer.size)
                found[buffer] = Lifetime([buffer], size, [position])
    return found
