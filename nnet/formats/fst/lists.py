"""Many small FSTs in one set of arrays, as the numerators of a minibatch are read and used."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import overload

import numpy as np
from numpy.typing import NDArray

from nnet.formats.fst.transducer import Fst
from nnet.formats.ragged import offsets


@dataclass(frozen=True, eq=False)
class FstList(Sequence[Fst]):
    """Each `Fst`'s arrays, end to end. `starts` and `nextstate` count from their own FST's first state."""

    starts: NDArray[np.int64]  # of each FST
    state_counts: NDArray[np.int64]  # of each FST
    final: NDArray[np.float32]  # of each state
    arc_counts: NDArray[np.int64]  # of each state
    ilabel: NDArray[np.int32]
    olabel: NDArray[np.int32]
    weight: NDArray[np.float32]
    nextstate: NDArray[np.int32]

    @classmethod
    def of(cls, fsts: Sequence[Fst]) -> FstList:
        """The FSTs, of which there is at least one, without their symbols."""
        if isinstance(fsts, FstList):
            return fsts
        starts, state_counts = np.array([(fst.start, fst.num_states) for fst in fsts]).T
        columns = zip(*((f.final, np.diff(f.first_arc), f.ilabel, f.olabel, f.weight, f.nextstate) for f in fsts))
        return cls(starts, state_counts, *map(np.concatenate, columns))

    @classmethod
    def joined(cls, lists: Iterable[FstList]) -> FstList:
        return cls(*map(np.concatenate, zip(*(vars(each).values() for each in lists))))

    def __len__(self) -> int:
        return len(self.starts)

    @overload
    def __getitem__(self, number: int) -> Fst: ...

    @overload
    def __getitem__(self, number: slice) -> list[Fst]: ...

    def __getitem__(self, number: int | slice) -> Fst | list[Fst]:
        chosen = range(len(self))[number]
        if isinstance(chosen, range):
            return [self[each] for each in chosen]
        first_state = int(self.state_counts[:chosen].sum())
        states = slice(first_state, first_state + self.state_counts[chosen])
        first_arc, earlier_arcs = offsets(self.arc_counts[states]), int(self.arc_counts[:first_state].sum())
        arcs = slice(earlier_arcs, earlier_arcs + first_arc[-1])
        columns = self.ilabel[arcs], self.olabel[arcs], self.weight[arcs], self.nextstate[arcs]
        return Fst(int(self.starts[chosen]), self.final[states], first_arc, *columns)
