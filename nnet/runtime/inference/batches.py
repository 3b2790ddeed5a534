"""Three ways to make batches of utterances. Each batcher takes an utterance, and gives the batches that it completes.

- `PackingBatcher` lays utterances end to end, for a network whose outputs do not depend on the cut.
- `SortingBatcher` groups chunks of like size. It suits a CPU, which pays for each padded row.
- `FixedBatcher` pads chunks to a few shapes. It suits a GPU, which pays for each shape that it cannot replay.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

import numpy as np

from nnet.integers import ceil_div, round_up_coarsely
from nnet.runtime.inference.chunks import Chunk, Chunker

_LEAST_FILL = 0.85  # of its batch's length, for a chunk that could as well run in another batch


@dataclass(eq=False)
class Utterance:
    key: str
    feats: np.ndarray
    chunks: list[Chunk]
    ivectors: np.ndarray | None  # a row for each chunk
    output: np.ndarray
    outputs_to_start: int  # rows of `output` that no batch has begun to compute
    downloads: list[Callable[[], None]] = field(default_factory=list)  # each waits for some rows of `output`


class Piece(NamedTuple):
    """`size` of an utterance's outputs, from number `first` on. They start at this `row` of a batch's `sequence`.

    A piece that is longer than a sequence goes on in the next sequences.
    """

    utterance: Utterance
    first: int
    size: int
    sequence: int
    row: int = 0


class Batch(NamedTuple):
    shape: Chunk  # of each sequence
    sequences: int
    pieces: list[Piece]


_Chunks: TypeAlias = list[tuple[Utterance, Chunk]]


class PackingBatcher:
    """Each batch is one long sequence, so one plan and one recording serve utterances of all lengths.

    An utterance brings its own context, and the outputs that straddle two utterances are thrown away:

        batch     |        0        |        1        |
        outputs    aaaaaaaaaaa..bbbb bbbbbbb..cccccccc
    """

    def __init__(self, shape: Chunk, step: int) -> None:
        """There is an output every `step` frames."""
        self._shape = shape
        self._gap = (shape.left + shape.right) // step  # outputs that straddle two utterances
        self._pieces: list[Piece] = []  # of the batch that is being filled
        self._next_row = 0

    def add(self, utterance: Utterance) -> list[Batch]:
        full, first = [], 0
        while first < len(utterance.output):
            size = min(len(utterance.output) - first, self._shape.size - self._next_row)
            self._pieces.append(Piece(utterance, first, size, 0, self._next_row))
            first += size
            self._next_row += size + self._gap
            if self._next_row >= self._shape.size:
                full.append(self._take(self._shape.size))
        return full

    def flush(self) -> list[Batch]:
        if not self._pieces:
            return []
        return [self._take(min(round_up_coarsely(self._next_row - self._gap), self._shape.size))]

    def _take(self, size: int) -> Batch:
        pieces, self._pieces, self._next_row = self._pieces, [], 0
        return Batch(self._shape._replace(size=size), 1, pieces)


class SortingBatcher:
    """It collects `enough_rows` frames, sorts their chunks by size, and cuts batches of up to `batch_rows`."""

    def __init__(self, chunker: Chunker, batch_rows: int, enough_rows: int) -> None:
        self._chunker, self._batch_rows, self._enough_rows = chunker, batch_rows, enough_rows
        self._chunks: _Chunks = []
        self._rows = 0

    def add(self, utterance: Utterance) -> list[Batch]:
        self._chunks += [(utterance, chunk) for chunk in utterance.chunks]
        self._rows += len(utterance.feats)
        if self._rows < self._enough_rows:
            return []
        return self._take(len(self._chunks) - self._num_left_over(utterance))

    def flush(self) -> list[Batch]:
        return self._take(len(self._chunks))

    def _num_left_over(self, latest: Utterance) -> int:
        """Chunks that wait for the next round, as a batch that is not full has a shape too rare to be replayed.

        Those of a long utterance do not wait, since they would keep its large output in memory.
        """
        if self._chunker.is_free or len(latest.feats) > self._batch_rows:
            return 0
        longest = max((chunk for _, chunk in self._chunks), key=self._chunker.frames)
        return len(self._chunks) % _most_sequences(longest, self._chunker.step, self._batch_rows)

    def _take(self, count: int) -> list[Batch]:
        by_kind: dict[tuple[int | None, int, int], _Chunks] = defaultdict(list)
        for utterance, chunk in self._chunks[:count]:
            exact_size = None if self._chunker.can_be_padded(chunk) else chunk.size
            by_kind[exact_size, chunk.left, chunk.right].append((utterance, chunk))
        self._chunks, self._rows = self._chunks[count:], 0
        return [batch for (exact_size, _, _), chunks in by_kind.items() for batch in self._cut(chunks, exact_size)]

    def _cut(self, chunks: _Chunks, exact_size: int | None) -> list[Batch]:
        chunks.sort(key=lambda item: item[1].size, reverse=True)
        batches, start = [], 0
        while start < len(chunks):
            _, longest = chunks[start]
            shape = longest._replace(size=exact_size or self._chunker.padded_size(longest.size))
            taken = chunks[start : start + self._count(shape, chunks, start)]
            pieces = [Piece(each, chunk.first, chunk.size, number) for number, (each, chunk) in enumerate(taken)]
            batches.append(Batch(shape, len(pieces), pieces))
            start += len(pieces)
        return batches

    def _count(self, shape: Chunk, chunks: _Chunks, start: int) -> int:
        """How many chunks, from `start` on, run together in this shape."""
        most = _most_sequences(shape, self._chunker.step, self._batch_rows)
        if self._chunker.is_free:  # with no recurrence whose steps they could share, they are not worth much padding
            return max(1, sum(chunk.size > _LEAST_FILL * shape.size for _, chunk in chunks[start : start + most]))
        remaining = len(chunks) - start
        if not self._chunker.is_recurrent:  # all but the last have one shape, which is replayed
            return min(most, remaining)
        return ceil_div(remaining, ceil_div(remaining, most))  # even sizes: 50 and 50, not 90 and 10


class FixedBatcher:
    """Chunks queue by their padded shape, and a queue runs when it has `batch_rows` frames.

    The chunks keep their order, so an utterance's outputs lie together, and leave the device in one copy.
    """

    def __init__(self, chunker: Chunker, batch_rows: int) -> None:
        self._chunker, self._batch_rows = chunker, batch_rows
        self._queues: dict[Chunk, _Chunks] = defaultdict(list)

    def add(self, utterance: Utterance) -> list[Batch]:
        full = []
        for chunk in utterance.chunks:
            shape = Chunk(0, self._padded_size(chunk), chunk.left, chunk.right)
            queue = self._queues[shape]
            queue.append((utterance, chunk))
            if len(queue) == _most_sequences(shape, self._chunker.step, self._batch_rows):
                full.append(_batch_in_order(shape, self._queues.pop(shape)))
        return full

    def flush(self) -> list[Batch]:
        """These shapes may never come again, so they are padded no more than on a CPU."""
        batches = []
        for shape, queue in self._queues.items():
            size = min(self._chunker.padded_size(max(chunk.size for _, chunk in queue)), shape.size)
            batches.append(_batch_in_order(shape._replace(size=size), queue))
        self._queues.clear()
        return batches

    def _padded_size(self, chunk: Chunk) -> int:
        """A last chunk joins the full ones before it. An utterance's only chunk is padded to a power of two."""
        if not self._chunker.can_be_padded(chunk):
            return chunk.size
        full_size = self._chunker.full_size
        return full_size if chunk.first else min(1 << (chunk.size - 1).bit_length(), full_size)


def _most_sequences(shape: Chunk, step: int, batch_rows: int) -> int:
    return max(1, batch_rows // (shape.left + shape.size * step + shape.right))


def _batch_in_order(shape: Chunk, chunks: _Chunks) -> Batch:
    """Chunks that follow one another in an utterance become one piece."""
    pieces: list[Piece] = []
    for sequence, (utterance, chunk) in enumerate(chunks):
        last = pieces[-1] if pieces else None
        if last and last.utterance is utterance and last.first + last.size == chunk.first:
            pieces[-1] = Piece(utterance, last.first, last.size + chunk.size, last.sequence)
        else:
            pieces.append(Piece(utterance, chunk.first, chunk.size, sequence))
    return Batch(shape, len(chunks), pieces)
