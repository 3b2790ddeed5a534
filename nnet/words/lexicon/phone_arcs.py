"""A decoding graph seen as a graph of phones: one arc for each phone, without self-loops and weights.

Graphs have up to a hundred million arcs, so every walk here moves a whole frontier of paths at once.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from nnet.errors import ConfigError
from nnet.formats import ragged
from nnet.formats.fst import Fst
from nnet.formats.io.stream import Array
from nnet.words.lexicon.units import Units

SEVERAL_WORDS = -1

_MOST_EPSILONS = 200  # in a row; only a loop of them goes on for longer


def ranges(begins: Array, ends: Array) -> tuple[Array, Array]:
    """The ranges laid end to end: for each number, which range it is from, and the number."""
    counts = ends - begins
    return np.arange(len(counts)).repeat(counts), ragged.ranges(begins, counts)


def distinct_rows(*columns: Array) -> Array:
    """The places of a table's distinct rows, in sorted order."""
    order = np.lexsort(columns)
    is_first = np.ones(len(order), bool)
    is_first[1:] = np.any([np.diff(column[order]) != 0 for column in columns], axis=0)
    return order[is_first]


def _sorted_set(numbers: Array) -> Array:
    """As `np.unique`, whose hash table is many times slower than a sort on arrays of millions."""
    ordered = np.sort(numbers)
    return ordered[np.diff(ordered, prepend=-1) != 0]


class Paths(NamedTuple):
    """Paths through a graph."""

    state: Array  # where each has got to
    tag: Array  # what the walk remembers of it, such as its phones so far
    word: Array  # its label; 0 if none has come yet, and SEVERAL_WORDS after a second

    def select(self, chosen: Array) -> Paths:
        return Paths(self.state[chosen], self.tag[chosen], self.word[chosen])

    def distinct(self) -> Paths:
        return self.select(distinct_rows(*self))


def joined(*parts: Paths) -> Paths:
    return Paths(*(np.concatenate(columns) for columns in zip(*parts)))


@dataclass(eq=False)
class PhoneArcs:
    """Some of a graph's arcs, in the order of their source states."""

    num_states: int
    source: Array
    target: Array
    phone: Array  # 0 on an epsilon
    word: Array  # 0 for none
    first_pdf: Array
    loop_pdf: Array

    def select(self, chosen: Array) -> PhoneArcs:
        columns = (self.source, self.target, self.phone, self.word, self.first_pdf, self.loop_pdf)
        return PhoneArcs(self.num_states, *(column[chosen] for column in columns))

    @cached_property
    def _first(self) -> Array:
        return self.source.searchsorted(np.arange(self.num_states + 1, dtype=self.source.dtype)).astype(np.int32)

    def leaving(self, states: Array) -> tuple[Array, Array]:
        """Every arc out of these states: the place of its source in `states`, and its own number."""
        return ranges(self._first[states], self._first[states + 1])

    def reaching(self, goals: Array, usable: Array) -> Array:
        """For each state, whether a path of the `usable` arcs leads from it to a state that `goals` marks."""
        reaches, source, target = goals.copy(), self.source[usable], self.target[usable]
        while (useful := reaches[target]).any():
            reaches[source[useful]] = True
            undecided = ~reaches[source]
            source, target = source[undecided], target[undecided]
        return reaches

    def closure(self, states: Array, tags: Array) -> tuple[Array, Array]:
        """The distinct (state, tag) pairs that these arcs lead to from the given ones, which are included."""
        found = fresh = _sorted_set(states.astype(np.int64) << 32 | tags)
        while len(fresh):
            origin, arcs = self.leaving(fresh >> 32)
            reached = _sorted_set(self.target[arcs].astype(np.int64) << 32 | fresh[origin] & 0xFFFFFFFF)
            fresh = reached[~np.isin(reached, found, assume_unique=True)]
            found = np.concatenate([found, fresh])
        return found >> 32, found & 0xFFFFFFFF

    def follow(self, paths: Paths) -> tuple[Paths, Array]:
        """The paths one arc longer, and the number of that arc."""
        origin, arcs = self.leaving(paths.state)
        earlier, latest = paths.word[origin], self.word[arcs]
        word = np.where((earlier != 0) & (latest != 0), SEVERAL_WORDS, earlier + latest)
        return Paths(self.target[arcs], paths.tag[origin], word), arcs

    def follow_all(self, paths: Paths) -> Paths:
        """The distinct paths, with all that any number of these arcs make of them."""
        parts = [paths]
        while len(parts[-1].state) and len(parts) < _MOST_EPSILONS:
            parts.append(self.follow(parts[-1].select(parts[-1].word != SEVERAL_WORDS))[0].distinct())
        return joined(*parts).distinct()


def phone_arcs(fst: Fst, units: Units) -> PhoneArcs:
    """Of HCLG.fst or HCLr.fst, whose input labels are transition ids."""
    ids = units.transitions.ids
    labels = np.where(fst.ilabel < len(ids.pdf), fst.ilabel, 0)  # larger labels are disambiguation symbols
    source, repeats = fst.source, ids.is_self_loop[labels]
    is_loop = source == fst.nextstate
    # A lookahead composition unrolls some self-loops, to push a weight or a label. Those arcs count as epsilons.
    if fst.start < 0 or 2 * np.count_nonzero(repeats & is_loop) <= np.count_nonzero(repeats):
        raise ConfigError("the graph is another model's: its self-loops do not have this one's transition ids")
    kept = ~(repeats & is_loop)
    labels = np.where(repeats, 0, labels)[kept]
    # Small integers, because the arcs are most of the memory that recovery takes.
    columns = ids.phone, ids.pdf, units.loop_pdf_of_transition
    phone, *pdfs = (column.astype(np.min_scalar_type(-1 - column.max()))[labels] for column in columns)
    arcs = PhoneArcs(fst.num_states, source[kept], fst.nextstate[kept], phone, fst.olabel[kept], *pdfs)
    return _joining_states(arcs, ids.hmm_state[labels], ids.is_final[labels]) if units.has_two_states else arcs


def _joining_states(arcs: PhoneArcs, hmm_state: Array, ends_phone: Array) -> PhoneArcs:
    """For HMMs of two states: one arc for each way through both. The way that skips the second adds nothing."""
    epsilons, seconds = arcs.select(arcs.phone == 0), arcs.select(hmm_state == 1)
    firsts = np.flatnonzero((hmm_state == 0) & ~ends_phone)
    paths, last = seconds.follow(epsilons.follow_all(Paths(arcs.target[firsts], firsts, arcs.word[firsts])))
    both = arcs.select(np.concatenate([paths.tag, np.flatnonzero(arcs.phone == 0)]))
    count = len(last)
    both.target[:count], both.word[:count], both.loop_pdf[:count] = paths.state, paths.word, seconds.loop_pdf[last]
    return both.select(np.argsort(both.source, kind="stable"))
