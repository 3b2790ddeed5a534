"""Recovering the tree, the optional silence and the lexicon from a decoding graph.

A graph's input labels are transition ids. Each names a phone, with the pdfs that the tree gave it in its context. So
any three phones in a row show one entry of the tree. `spelling` has the walk that finds the lexicon.
"""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from nnet.errors import ConfigError
from nnet.formats.fst import Fst
from nnet.formats.io.stream import Array
from nnet.words.lexicon.contexts import NO_UNIT, ContextTable
from nnet.words.lexicon.phone_arcs import SEVERAL_WORDS, PhoneArcs, distinct_rows, phone_arcs
from nnet.words.lexicon.spelling import PackedLexicon, recover_lexicon
from nnet.words.lexicon.units import Units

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
            is_last = arcs.reaching(self._is_final, allowed & (arcs.phone == 0))[arcs.target]
            if len(alone := arcs.phone[first[is_last[first] & (arcs.word[first] == 0)]]):
                return int(alone.min())
        if len(both := np.intersect1d(arcs.phone[first], arcs.phone[is_last])):
            return int(both[0])
        raise ConfigError("the graph has no optional silence, without which its words cannot be told apart")

    def lexicon(self, labels: Array, silence: int, triphones: bool) -> PackedLexicon:
        """Of the words with these labels. The graph has others, such as back-off's, which no word's path has."""
        self._arcs.word[(self._arcs.word != 0) & ~np.isin(self._arcs.word, labels)] = SEVERAL_WORDS
        return recover_lexicon(self._arcs, self._start, self._is_final, silence, triphones)
