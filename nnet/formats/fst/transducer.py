"""A weighted finite-state transducer, as arrays. `read_fst` and `write_fst` read and write it."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike, NDArray

from nnet.formats.fst.header import Symbols
from nnet.formats.ragged import offsets


@dataclass(frozen=True, eq=False)
class Fst:
    """The arcs that leave state s are those in `range(first_arc[s], first_arc[s + 1])`.

    Weights are costs: negated log-probabilities. Label 0 is epsilon. Do not change the arrays: an acceptor's two
    arrays of labels may be one, and those of a large const FST are strided views of the file, mapped into memory.
    """

    start: int  # -1 if there are no states
    final: NDArray[np.float32]  # each state's cost of ending there; infinity if it is not final
    first_arc: NDArray[np.int64]
    ilabel: NDArray[np.int32]
    olabel: NDArray[np.int32]
    weight: NDArray[np.float32]
    nextstate: NDArray[np.int32]
    input_symbols: Symbols | None = None
    output_symbols: Symbols | None = None

    @classmethod
    def from_arcs(
        cls,
        start: int,
        final: ArrayLike,
        source: ArrayLike,
        ilabel: ArrayLike,
        olabel: ArrayLike,
        weight: ArrayLike,
        nextstate: ArrayLike,
    ) -> Fst:
        """From arcs in any order, each with the state that it leaves. A state's own arcs keep their order."""
        costs, sources = np.asarray(final, np.float32), np.asarray(source, np.int64)
        order = sources.argsort(kind="stable")
        return cls(
            int(start),
            costs,
            offsets(np.bincount(sources, minlength=len(costs))),
            np.asarray(ilabel, np.int32)[order],
            np.asarray(olabel, np.int32)[order],
            np.asarray(weight, np.float32)[order],
            np.asarray(nextstate, np.int32)[order],
        )

    @property
    def num_states(self) -> int:
        return len(self.final)

    @property
    def num_arcs(self) -> int:
        return len(self.nextstate)

    @property
    def source(self) -> NDArray[np.int32]:
        """The state that each arc leaves."""
        return np.arange(self.num_states, dtype=np.int32).repeat(np.diff(self.first_arc))

    @property
    def is_acceptor(self) -> bool:
        return self.ilabel is self.olabel or np.array_equal(self.ilabel, self.olabel)
