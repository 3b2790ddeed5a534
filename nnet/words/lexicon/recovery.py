"""Recovering the tree and the lexicon from a decoding graph.

A graph's input labels are transition ids. Each names a phone, with the pdfs that the tree gave it in its context. So
any three phones in a row show one entry of the tree.

Its output labels are words, but determinisation has moved each to wherever the word became certain. So labels do not
show where words meet. Optional silence does: the phones between two silences, on a path that has just one label, are
a pronunciation of that word. With biphones, the label can be as late as the silence after the word. With triphones,
each phone is chosen one arc ahead, so the label can be as early as the silence before it.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from nnet.errors import ConfigError
from nnet.formats.fst import Fst
from nnet.formats.io.stream import Array
from nnet.words.lexicon.contexts import NO_UNIT, ContextTable
from nnet.words.lexicon.phone_arcs import Paths, PhoneArcs, distinct_rows, joined, phone_arcs, ranges
from nnet.words.lexicon.units import Units

__all__ = ["DecodingGraph", "Pronunciation", "ranges"]

Pronunciation = tuple[int, ...]

_LONGEST_WORD = 200  # phones; only a loop without a word label goes on for longer
_MOST_BEGINNINGS = 1000  # of one length, for one word; only a model of any phones, as --unk-fst makes, has more
_STATES_AT_ONCE = 1 << 16


class DecodingGraph:
    """HCLG.fst or HCLr.fst."""

    def __init__(self, fst: Fst, units: Units) -> None:
        self._arcs, self._units = phone_arcs(fst, units), units
        self._start, self._is_final, self._size = fst.start, np.isfinite(fst.final), units.num_phones + 1

    def contexts(self) -> ContextTable:
        """The unit of each context that the graph has."""
        epsilons, phones = self._arcs.select(self._arcs.phone == 0), self._arcs.select(self._arcs.phone > 0)
        return self._biphones(epsilons, phones) or self._triphones(epsilons, phones)

    def _after_each_phone(self, epsilons: PhoneArcs, phones: PhoneArcs) -> Iterator[tuple[Array, Array, Array]]:
        """In blocks: each phone, or 0 for the start; an arc of `phones` that can come next; and that arc's unit."""
        states, lefts = epsilons.closure(np.append(phones.target, self._start), np.append(phones.phone, 0))
        for begin in range(0, len(states), _STATES_AT_ONCE):
            origin, arcs = phones.leaving(states[begin : begin + _STATES_AT_ONCE])
            yield lefts[begin + origin], arcs, self._units.of_pdfs(phones.first_pdf[arcs], phones.loop_pdf[arcs])

    def _biphones(self, epsilons: PhoneArcs, phones: PhoneArcs) -> ContextTable | None:
        """None if the left phone does not decide the unit."""
        table = np.full((self._size, self._size), NO_UNIT)
        for left, arcs, unit in self._after_each_phone(epsilons, phones):
            phone = phones.phone[arcs]
            unseen = table[left, phone] == NO_UNIT
            table[left[unseen], phone[unseen]] = unit[unseen]
            if (table[left, phone] != unit).any():
                return None
        return ContextTable.of_phones(self._size, 1, enumerate(table.T[:, :, None]))

    def _triphones(self, epsilons: PhoneArcs, phones: PhoneArcs) -> ContextTable:
        next_phones = phones.select(distinct_rows(phones.phone, phones.source))
        found = np.zeros((4, 0), np.int64)  # a column for each context: left, phone, unit and right
        for left, arcs, unit in self._after_each_phone(epsilons, phones):
            heads, tags = np.unique((unit * self._size + phones.phone[arcs]) * self._size + left, return_inverse=True)
            states, tags = epsilons.closure(phones.target[arcs], tags)
            origin, following = next_phones.leaving(states)
            last_tags = tags[self._is_final[states]]
            rights = np.append(next_phones.phone[following], np.zeros_like(last_tags))
            tags, rights = np.divmod(np.unique(np.append(tags[origin], last_tags) * self._size + rights), self._size)
            rest, left = np.divmod(heads[tags], self._size)
            found = np.hstack([found, [left, rest % self._size, rest // self._size, rights]])
            found = found[:, distinct_rows(*found)]
        left, phone, unit, right = found
        table = ContextTable.of_triphones(self._size, left, phone, right, unit)
        if (conflicts := table.unit(left, phone, right) != unit).any():
            place = conflicts.argmax()
            raise ConfigError(
                f"phone {phone[place]} between phones {left[place]} and {right[place]} has more than one pair of pdfs: "
                "either the graph is another model's, or its tree is wider than a triphone"
            )
        return table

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

    def pronunciations(self, labels: Array, silence: int, triphones: bool) -> dict[int, list[Pronunciation]]:
        """Those of each of these word labels that the graph has. A word that can be any phones at all has none."""
        # In a lexicon, or a language model that backs off, any word can come first. A grammar needs the wider search.
        start = Paths(np.array([self._start]), np.zeros(1, int), np.zeros(1, int))
        found = self._spell(labels, start, silence, triphones)
        missing = np.setdiff1d(labels, list(found))
        if np.isin(self._arcs.word, missing).any():
            pauses = self._arcs.select(self._arcs.phone == silence)
            after_pauses = Paths(pauses.target, np.zeros_like(pauses.target), pauses.word * triphones).distinct()
            found |= self._spell(missing, after_pauses, silence, triphones)
        return {label: pronunciations for label, pronunciations in found.items() if pronunciations}

    def _spell(self, labels: Array, origins: Paths, silence: int, triphones: bool) -> dict[int, list[Pronunciation]]:
        """Walk one phone, then two, and so on. A path's tag is its row in `prefixes`, which has its phones so far."""
        pauses = self._arcs.select(self._arcs.phone == silence)
        if triphones:
            pauses.word[:] = 0  # those labels are the next word's
        arcs = self._arcs.select((self._arcs.word == 0) | np.isin(self._arcs.word, labels))
        epsilons, phones = arcs.select(arcs.phone == 0), arcs.select((arcs.phone != silence) & (arcs.phone != 0))
        pauses = pauses.select((pauses.word == 0) | np.isin(pauses.word, labels))
        can_end, can_get_label = self._prospects(arcs, pauses, silence)

        def are_alive(paths: Paths) -> Array:
            return (paths.word > 0) & can_end[paths.state] | (paths.word == 0) & can_get_label[paths.state]

        found: dict[int, list[Pronunciation]] = defaultdict(list)
        prefixes, paths = np.zeros((1, 0), np.int32), origins.select(np.isin(origins.word, np.append(labels, 0)))
        while len(paths.state) and prefixes.shape[1] < _LONGEST_WORD:
            paths = epsilons.follow_all(paths)
            endless = _endless_words(paths)
            found |= {word: [] for word in endless.tolist()}
            paths = paths.select(are_alive(paths) & ~np.isin(paths.word, endless))
            if prefixes.shape[1]:
                ended = joined(pauses.follow(paths)[0], paths.select(self._is_final[paths.state]))
                ended = ended.select(ended.word > 0)
                ended = ended.select(distinct_rows(ended.tag, ended.word))
                for word, spelling in zip(ended.word.tolist(), prefixes[ended.tag].tolist()):
                    found[word].append(tuple(spelling))
            paths, last_arcs = phones.follow(paths)
            alive = are_alive(paths)
            paths, phone = paths.select(alive), phones.phone[last_arcs[alive]]
            longer, tags = np.unique(paths.tag.astype(np.int64) * self._size + phone, return_inverse=True)
            prefixes = np.column_stack([prefixes[longer // self._size], (longer % self._size).astype(np.int32)])
            paths = paths._replace(tag=tags)
        return dict(found)

    def _prospects(self, arcs: PhoneArcs, pauses: PhoneArcs, silence: int) -> tuple[Array, Array]:
        """For each state: whether a word can end from there with no further label, and whether it can get a label.

        Without pruning by these, each word's end would go on into the beginnings of all the words that can follow it.
        """
        unlabelled = arcs.select((arcs.word == 0) & (arcs.phone != silence))
        can_end, has_label = self._is_final.copy(), np.zeros(arcs.num_states, bool)
        can_end[pauses.source[pauses.word == 0]] = True
        has_label[arcs.source[arcs.word > 0]] = True
        return unlabelled.reaching(can_end), unlabelled.reaching(has_label)


def _endless_words(paths: Paths) -> Array:
    """The labels whose paths have begun in too many ways for a word."""
    beginnings = np.unique(paths.word.astype(np.int64) << 32 | paths.tag) >> 32
    words, counts = np.unique(beginnings[beginnings > 0], return_counts=True)
    return words[counts > _MOST_BEGINNINGS]
