"""Recovering every word's pronunciations from a decoding graph.

A graph's output labels are words, but determinisation has moved each to wherever the word became certain. So labels do
not show where words meet. Optional silence does: the phones between two silences, on a path that has just one label,
are a pronunciation of that word. With biphones, the label can be as late as the silence after the word. With
triphones, each phone is chosen one arc ahead, so the label can be as early as the silence before it.
"""

from __future__ import annotations

from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from nnet.formats.io.stream import Array
from nnet.formats.ragged import offsets, ranges
from nnet.words.lexicon.phone_arcs import Paths, PhoneArcs, distinct_rows, joined

Pronunciation = tuple[int, ...]

_LONGEST_WORD = 200  # phones; only a loop without a word label goes on for longer
_MOST_BEGINNINGS = 1000  # of one length, for one word; only a model of any phones, as --unk-fst makes, has more
_PATHS_AT_ONCE = 1 << 16


class PackedLexicon(NamedTuple):
    """Pronunciation n is `phones[bounds[n]:bounds[n + 1]]`, of the word with `labels[n]`. The labels are sorted."""

    labels: Array
    bounds: Array
    phones: Array

    def of(self, label: int) -> list[Pronunciation]:
        first, end = self.labels.searchsorted(np.array([label, label + 1], self.labels.dtype))
        return [tuple(self.phones[begin:stop].tolist()) for begin, stop in pairwise(self.bounds[first : end + 1])]


class _Spellings(NamedTuple):
    """Pronunciations of one length."""

    labels: Array
    phones: Array  # a row for each


def recover_lexicon(arcs: PhoneArcs, start: int, is_final: Array, silence: int, triphones: bool) -> PackedLexicon:
    """A word that can be any phones at all has no pronunciation."""
    # In a lexicon, or a language model that backs off, any word can come first. A grammar needs the wider search.
    walk = _Walk(arcs, is_final, silence, triphones)
    found = list(walk.spell(Paths(np.array([start]), np.zeros(1, int), np.zeros(1, int))))
    is_missing = (arcs.word > 0) & ~np.isin(arcs.word, np.concatenate([walk.endless, *(each.labels for each in found)]))
    endless = walk.endless
    del walk  # to free its copy of the arcs
    if is_missing.any():
        pauses = arcs.select(arcs.phone == silence)
        after_pauses = Paths(pauses.target, np.zeros_like(pauses.target), pauses.word * triphones)
        after_pauses = after_pauses.select((after_pauses.word == 0) | is_missing[arcs.phone == silence]).distinct()
        is_early = triphones & (arcs.phone == silence)
        walk = _Walk(arcs.select((arcs.word == 0) | is_missing | is_early), is_final, silence, triphones)
        found += walk.spell(after_pauses)
        endless = np.append(endless, walk.endless)
    return _packed(found, endless)


class _Walk:
    """A walk along paths of one phone, then two, and so on. A path's tag is its row in a table of phones so far."""

    def __init__(self, arcs: PhoneArcs, is_final: Array, silence: int, triphones: bool) -> None:
        self.endless = np.zeros(0, int)  # the labels of the words that turned out to be loops of phones
        self._is_final = is_final
        self._epsilons, self._pauses = arcs.select(arcs.phone == 0), arcs.select(arcs.phone == silence)
        self._phones = arcs.select((arcs.phone != silence) & (arcs.phone != 0))
        if triphones:
            self._pauses.word[:] = 0  # those labels are the next word's

        # Without pruning, each word's end would go on into the beginnings of all the words that can follow it.
        unlabelled = (arcs.word == 0) & (arcs.phone != silence)
        ends_word, has_label = is_final.copy(), np.zeros(arcs.num_states, bool)
        ends_word[self._pauses.source[self._pauses.word == 0]] = True
        has_label[arcs.source[arcs.word > 0]] = True
        self._can_end, self._can_get_label = arcs.reaching(ends_word, unlabelled), arcs.reaching(has_label, unlabelled)

    def spell(self, origins: Paths) -> Iterator[_Spellings]:
        pending = [(origins, np.zeros((1, 0), np.int32))]
        while pending:
            paths, prefixes = pending.pop()
            paths = self._epsilons.follow_all(paths)
            self._note_endless_words(paths)
            paths = paths.select(self._are_alive(paths))
            if prefixes.shape[1]:
                ended = joined(self._pauses.follow(paths)[0], paths.select(self._is_final[paths.state]))
                ended = ended.select(ended.word > 0)
                ended = ended.select(distinct_rows(ended.tag, ended.word))
                yield _Spellings(ended.word, prefixes[ended.tag])
            if prefixes.shape[1] < _LONGEST_WORD:
                pending += self._one_phone_longer(paths, prefixes)

    def _are_alive(self, paths: Paths) -> Array:
        labelled = (paths.word > 0) & ~np.isin(paths.word, self.endless)
        return labelled & self._can_end[paths.state] | (paths.word == 0) & self._can_get_label[paths.state]

    def _note_endless_words(self, paths: Paths) -> None:
        labelled = paths.select(paths.word > 0)
        words = labelled.word[distinct_rows(labelled.tag, labelled.word)]  # sorted, with one for each beginning
        later = words[_MOST_BEGINNINGS:]
        self.endless = np.union1d(self.endless, later[later == words[: len(later)]])

    def _one_phone_longer(self, paths: Paths, prefixes: Array) -> Iterator[tuple[Paths, Array]]:
        """In parts that bound the memory. Paths with the same phones stay in one part, so none is found twice."""
        paths, arcs = self._phones.follow(paths)
        alive = self._are_alive(paths)
        paths, phone = paths.select(alive), self._phones.phone[arcs[alive]]
        longer, tags = np.unique(paths.tag.astype(np.int64) << 32 | phone, return_inverse=True)
        for first in range(0, len(longer), _PATHS_AT_ONCE):
            part = longer[first : first + _PATHS_AT_ONCE]
            inside = paths._replace(tag=tags - first).select((first <= tags) & (tags < first + len(part)))
            yield inside, np.column_stack([prefixes[part >> 32], (part & 0xFFFFFFFF).astype(np.int32)])


def _packed(found: list[_Spellings], without: Array) -> PackedLexicon:
    """Each word's shortest pronunciation comes first."""
    found = [_Spellings(np.zeros(0, int), np.zeros((0, 0), np.int32)), *found]
    labels = np.concatenate([each.labels for each in found])
    lengths = np.concatenate([np.full(*each.phones.shape) for each in found])
    order = np.lexsort((lengths, labels))
    order = order[~np.isin(labels[order], without)]
    phones = np.concatenate([each.phones.ravel() for each in found])[ranges(offsets(lengths)[order], lengths[order])]
    return PackedLexicon(labels[order].astype(np.int32), offsets(lengths[order]), phones)
