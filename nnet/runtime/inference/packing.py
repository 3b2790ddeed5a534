"""Long utterances laid end to end, and cut into chunks of one size. So one plan and one recording serve all lengths.

It is for networks whose outputs do not depend on the cut. Each utterance brings its own context, and the outputs that
straddle two of them are thrown away:

    chunk     |        0        |        1        |
    outputs    aaaaaaaaaaa..bbbb bbbbbbb..cccccccc
"""

from __future__ import annotations

from typing import Generic, NamedTuple, TypeVar

from nnet.integers import round_up_coarsely
from nnet.runtime.inference.chunks import Chunk

Owner = TypeVar("Owner")

# In a batch, a chunk's context costs less at each layer, and here it costs in full. So short utterances are batched.
_LEAST_CONTEXTS = 5
_LEAST_FRAMES = 100


class RibbonPiece(NamedTuple, Generic[Owner]):
    """`outputs` of an utterance's, from number `first` on. They are those of a chunk from `row` on."""

    owner: Owner
    first: int
    outputs: int
    row: int


class Filled(NamedTuple, Generic[Owner]):
    shape: Chunk
    pieces: list[RibbonPiece[Owner]]


class PackedUtterances(Generic[Owner]):
    def __init__(self, shape: Chunk, step: int) -> None:
        """There is an output every `step` frames."""
        self._shape = shape
        self._gap = (shape.left + shape.right) // step  # outputs that straddle two utterances
        self._pieces: list[RibbonPiece[Owner]] = []  # of the chunk that is being filled
        self._next_row = 0

    def suits(self, frames: int) -> bool:
        return frames >= max(_LEAST_FRAMES, _LEAST_CONTEXTS * (self._shape.left + self._shape.right))

    def add(self, owner: Owner, outputs: int) -> list[Filled[Owner]]:
        """The chunks that an utterance with this many outputs completes."""
        full, first = [], 0
        while first < outputs:
            count = min(outputs - first, self._shape.size - self._next_row)
            self._pieces.append(RibbonPiece(owner, first, count, self._next_row))
            first += count
            self._next_row += count + self._gap
            if self._next_row >= self._shape.size:
                full.append(self._take(self._shape.size))
        return full

    def finish(self) -> list[Filled[Owner]]:
        """What is left, as a shorter chunk."""
        if not self._pieces:
            return []
        return [self._take(min(round_up_coarsely(self._next_row - self._gap), self._shape.size))]

    def _take(self, size: int) -> Filled[Owner]:
        pieces, self._pieces, self._next_row = self._pieces, [], 0
        return Filled(self._shape._replace(size=size), pieces)
