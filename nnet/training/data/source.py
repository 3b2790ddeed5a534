"""Where a run gets its minibatches."""

from __future__ import annotations

from collections.abc import Callable, Generator, Sequence
from typing import Protocol, TypeVar

from nnet.overlap import read_ahead
from nnet.training.data.minibatch import Minibatch

Batch = TypeVar("Batch")  # a small description of a minibatch, such as which chunks it holds

_FEW = 4  # so few minibatches are not worth a thread


class MinibatchSource(Protocol[Batch]):
    """Tables, egs or anything else. As an epoch is planned before it is read, a run can resume anywhere in it."""

    def epoch(self, number: int) -> Sequence[Batch]:
        """That epoch's batches, in order. All epochs have equally many, and the same number gives the same batches."""

    def minibatch(self, batch: Batch) -> Minibatch:
        """Read a batch's data. This may be called from another thread."""

    def cost(self, batch: Batch) -> int:
        """Roughly the batch's frames, padding included, by which MPI ranks share the work."""

    def digest(self) -> str:
        """A quick digest of the data. A run does not resume if it has changed."""


def minibatches(source: MinibatchSource[Batch], batches: Sequence[Batch]) -> Generator[Minibatch, None, None]:
    """A thread reads ahead, until the generator ends or is closed."""
    made = (source.minibatch(batch) for batch in batches)
    return read_ahead(made) if len(batches) > _FEW else made


def balanced(batches: Sequence[Batch], cost: Callable[[Batch], int], ranks: int, per_round: int) -> list[Batch]:
    """Each round reordered, to even out the work of ranks that take its batches in turn."""
    order = list(batches)
    for start in range(0, len(batches), per_round):
        end = min(start + per_round, len(batches))
        places = [list(range(start + rank, end, ranks)) for rank in range(ranks)]
        largest_first = sorted(batches[start:end], key=cost, reverse=True)
        least = cost(largest_first[-1])
        loads = [least * len(mine) for mine in places]  # a place that is still empty will cost at least this
        for batch in largest_first:
            rank = min((rank for rank in range(ranks) if places[rank]), key=loads.__getitem__)
            order[places[rank].pop(0)] = batch
            loads[rank] += cost(batch) - least
    return order
