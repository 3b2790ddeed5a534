"""Recovering the tree and the lexicon from a decoding graph.

A graph's input labels are transition ids. Each names a *unit*: a phone, with the pdfs that the tree gave it in its
context. So any two phones in a row show one entry of the tree.

Its output labels are words, but determinisation has moved each to wherever the word became certain, which can be as
late as the first arc after it. So labels do not show where words meet. Optional silence does: the phones between two
silences, on a path that has just one label, are a pronunciation of that word.

Graphs have up to a hundred million arcs, so every walk here moves a whole frontier of paths at once.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from nnet.errors import ConfigError
from nnet.formats.fst import Fst
from nnet.formats.io.stream import Array
from nnet.words.lexicon.units import NO_UNIT, Units

Pronunciation = tuple[int, ...]

_LONGEST_WORD = 200  # phones; only a loop without a word label goes on for longer
_STATES_AT_ONCE = 1 << 16


class _Paths(NamedTuple):
    """Paths that began at a word's start."""

    state: Array  # where each has got to
    prefix: Array  # its phones so far, as a row of the walk's table of prefixes
    word: Array  # its label, or 0 if none has come yet

    def select(self, chosen: Array) -> _Paths:
        return _Paths(self.state[chosen], self.prefix[chosen], self.word[chosen])

    def distinct(self) -> _Paths:
        paths = self.select(np.lexsort(self))
        first = np.ones(len(paths.state), bool)
        first[1:] = np.any([column[1:] != column[:-1] for column in paths], axis=0)
        return paths.select(first)


@dataclass(eq=False)
class _PhoneArcs:
    """Some of a graph's arcs, in the order of their source states."""

    num_states: int
    source: Array
    target: Array
    unit: Array
    phone: Array  # 0 on an epsilon
    word: Array  # 0 for none

    def select(self, chosen: Array) -> _PhoneArcs:
        columns = (self.source, self.target, self.unit, self.phone, self.word)
        return _PhoneArcs(self.num_states, *(column[chosen] for column in columns))

    @cached_property
    def _first(self) -> Array:
        return np.concatenate([[0], np.bincount(self.source, minlength=self.num_states).cumsum()])

    def leaving(self, states: Array) -> tuple[Array, Array]:
        """Every arc out of these states: the place of its source in `states`, and its own number."""
        return ranges(self._first[states], self._first[states + 1])

    def reaching(self, goals: Array) -> Array:
        """For each state, whether a path of these arcs leads from it to a state that `goals` marks."""
        reaches, source, target = goals.copy(), self.source, self.target
        while (useful := reaches[target]).any():
            reaches[source[useful]] = True
            undecided = ~reaches[source]
            source, target = source[undecided], target[undecided]
        return reaches

    def closure(self, states: Array, tags: Array) -> tuple[Array, Array]:
        """The distinct (state, tag) pairs that these arcs lead to from the given ones, which are included."""
        found = fresh = np.unique(states.astype(np.int64) << 32 | tags)
        while len(fresh):
            origin, arcs = self.leaving(fresh >> 32)
            reached = np.unique(self.target[arcs].astype(np.int64) << 32 | fresh[origin] & 0xFFFFFFFF)
            fresh = reached[~np.isin(reached, found, assume_unique=True)]
            found = np.concatenate([found, fresh])
        return found >> 32, found & 0xFFFFFFFF

    def follow(self, paths: _Paths) -> tuple[_Paths, Array]:
        """The paths one arc longer, without those that would have two labels; and the phone of that arc."""
        origin, arcs = self.leaving(paths.state)
        single = (paths.word[origin] == 0) | (self.word[arcs] == 0)
        origin, arcs = origin[single], arcs[single]
        return _Paths(self.target[arcs], paths.prefix[origin], paths.word[origin] + self.word[arcs]), self.phone[arcs]


def ranges(begins: Array, ends: Array) -> tuple[Array, Array]:
    """The ranges laid end to end: for each number, which range it is from, and the number."""
    counts = ends - begins
    which = np.repeat(np.arange(len(counts)), counts)
    return which, np.arange(len(which)) + (ends - counts.cumsum())[which]


class DecodingGraph:
    """HCLG.fst or HCLr.fst, seen as a graph of phones: without self-loops, weights and disambiguation symbols."""

    def __init__(self, fst: Fst, units: Units) -> None:
        num_ids = len(units.of_transition)
        ids = np.where(fst.ilabel < num_ids, fst.ilabel, 0)  # larger labels are disambiguation symbols
        kept = ~units.is_self_loop[ids]
        unit = units.of_transition[ids[kept]]
        source = fst.source
        if fst.start < 0 or kept.all() or (source != fst.nextstate)[~kept].any():
            raise ConfigError("the graph is another model's: its self-loops do not have this one's transition ids")
        phone = np.where(unit == NO_UNIT, 0, units.phone[unit])
        self._arcs = _PhoneArcs(fst.num_states, source[kept], fst.nextstate[kept], unit, phone, fst.olabel[kept])
        self._start, self._is_final, self._num_phones = fst.start, np.isfinite(fst.final), units.num_phones

    def tree(self) -> Array:
        """The unit of each [left phone, phone] that the graph has, and otherwise NO_UNIT. Left of the first is 0."""
        epsilons, phones = self._arcs.select(self._arcs.phone == 0), self._arcs.select(self._arcs.phone > 0)
        states, lefts = np.concatenate([phones.target, [self._start]]), np.concatenate([phones.phone, [0]])
        states, lefts = epsilons.closure(states, lefts)
        tree = np.full((self._num_phones + 1, self._num_phones + 1), NO_UNIT, np.int32)
        for begin in range(0, len(states), _STATES_AT_ONCE):
            origin, arcs = phones.leaving(states[begin : begin + _STATES_AT_ONCE])
            left, phone, unit = lefts[begin + origin], phones.phone[arcs], phones.unit[arcs]
            unseen = tree[left, phone] == NO_UNIT
            tree[left[unseen], phone[unseen]] = unit[unseen]
            if (conflicts := tree[left, phone] != unit).any():
                place = conflicts.argmax()
                raise ConfigError(
                    f"phone {phone[place]} after phone {left[place]} has more than one pair of pdfs: either the graph "
                    "is another model's, or the tree looks at more than the left phone, which is not supported"
                )
        return tree

    def optional_silence(self) -> int:
        """A phone that is a whole sentence without any word; or else the lowest that begins and ends sentences."""
        arcs = self._arcs
        for allowed in (arcs.word == 0, np.ones(len(arcs.word), bool)):
            epsilons = arcs.select(allowed & (arcs.phone == 0))
            _, first = arcs.leaving(epsilons.closure(np.array([self._start]), np.array([0]))[0])
            first = first[allowed[first] & (arcs.phone[first] > 0)]
            is_last = epsilons.reaching(self._is_final)[arcs.target]
            if len(alone := arcs.phone[first[is_last[first] & (arcs.word[first] == 0)]]):
                return int(alone.min())
        if len(both := np.intersect1d(arcs.phone[first], arcs.phone[is_last])):
            return int(both[0])
        raise ConfigError("the graph has no optional silence, without which its words cannot be told apart")

    def pronunciations(self, labels: Array, silence: int) -> dict[int, list[Pronunciation]]:
        """Those of each of these word labels that the graph has."""
        # In a lexicon, or a language model that backs off, any word can come first. A grammar needs the wider search.
        found = self._spell(labels, np.array([self._start]), silence)
        missing = np.setdiff1d(labels, list(found))
        if np.isin(self._arcs.word, missing).any():
            found |= self._spell(missing, np.unique(self._arcs.target[self._arcs.phone == silence]), silence)
        return found

    def _spell(self, labels: Array, origins: Array, silence: int) -> dict[int, list[Pronunciation]]:
        found: dict[int, list[Pronunciation]] = defaultdict(list)
        for words, spellings in self._walk(labels, origins, silence):
            for word, spelling in zip(words.tolist(), spellings.tolist()):
                found[word].append(tuple(spelling))
        return dict(found)

    def _walk(self, labels: Array, origins: Array, silence: int) -> Iterator[tuple[Array, Array]]:
        """For one phone, then two, and so on: the words that are so long, and a row of phones for each."""
        arcs = self._arcs.select((self._arcs.word == 0) | np.isin(self._arcs.word, labels))
        silences, epsilons = arcs.select(arcs.phone == silence), arcs.select(arcs.phone == 0)
        phones = arcs.select((arcs.phone != silence) & (arcs.phone != 0))

        # Without pruning, each word's end would go on into the beginnings of all the words that can follow it.
        unlabelled = arcs.select((arcs.word == 0) & (arcs.phone != silence))
        can_end, has_label = self._is_final.copy(), np.zeros(arcs.num_states, bool)
        can_end[silences.source[silences.word == 0]] = True
        has_label[arcs.source[arcs.word > 0]] = True
        can_end, can_get_label = unlabelled.reaching(can_end), unlabelled.reaching(has_label)

        def are_alive(paths: _Paths) -> Array:
            return np.where(paths.word > 0, can_end[paths.state], can_get_label[paths.state])

        prefixes = np.zeros((1, 0), np.int32)
        paths = _Paths(origins, np.zeros_like(origins), np.zeros_like(origins))
        while len(paths.state) and prefixes.shape[1] < _LONGEST_WORD:
            paths = _with_epsilons(paths, epsilons)
            paths = paths.select(are_alive(paths))
            if prefixes.shape[1]:
                ended = _joined(silences.follow(paths)[0], paths.select(self._is_final[paths.state]))
                ended = ended._replace(state=np.zeros_like(ended.state)).select(ended.word > 0).distinct()
                yield ended.word, prefixes[ended.prefix]
            paths, phone = phones.follow(paths)
            alive = are_alive(paths)
            paths, phone, base = paths.select(alive), phone[alive], self._num_phones + 1
            longer, numbers = np.unique(paths.prefix.astype(np.int64) * base + phone, return_inverse=True)
            prefixes = np.column_stack([prefixes[longer // base], (longer % base).astype(np.int32)])
            paths = paths._replace(prefix=numbers)


def _joined(*parts: _Paths) -> _Paths:
    return _Paths(*(np.concatenate(columns) for columns in zip(*parts)))


def _with_epsilons(paths: _Paths, epsilons: _PhoneArcs) -> _Paths:
    """The distinct paths, with all that epsilons make of them."""
    parts = [paths]
    while len(parts[-1].state) and len(parts) < _LONGEST_WORD:
        parts.append(epsilons.follow(parts[-1])[0].distinct())
    return _joined(*parts).distinct()
