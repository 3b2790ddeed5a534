"""OpenFst's `ngram` layout: a back-off language model whose arcs do not store where they lead.

A state is a history. The states form a tree in which the root is the empty history, and each child adds an *older*
word. The tree is stored as bits, breadth first: for each state, a one for each child and then a zero (LOUDS). A state
backs off to its parent. A word leads to the longest history in the tree that ends with that word.
"""

from __future__ import annotations

import struct

import numpy as np

from nnet.formats.fst.header import FstHeader
from nnet.formats.fst.transducer import Fst
from nnet.formats.io.stream import Array, Reader

_WHAT = "an n-gram FST"
_DAMAGED = "the n-gram FST is damaged: its tables do not agree"
_LONGEST_HISTORY = 32


def read_ngram_layout(reader: Reader, header: FstHeader) -> Fst:
    states, word_arcs, finals = struct.unpack("<3Q", reader.take(24, _WHAT))
    tree_bits, arc_bits, is_final = (_bits(reader, size) for size in (2 * states + 1, word_arcs + states + 1, states))
    oldest_word, word = reader.array("<i4", states + 1, _WHAT)[:states], reader.array("<i4", word_arcs, _WHAT)
    backoff_cost, final_cost, cost = (reader.array("<f4", size, _WHAT) for size in (states + 1, finals, word_arcs + 1))
    if states < 2 or (tree_bits.sum(), arc_bits.sum(), is_final.sum()) != (states, word_arcs, finals):
        raise reader.error(_DAMAGED)

    numbers = np.arange(states)
    parent, source = np.flatnonzero(tree_bits) - numbers - 1, np.flatnonzero(arc_bits) - np.arange(word_arcs) - 1
    if parent[0] != -1 or parent[1] != 0 or (parent >= numbers).any() or not ((source >= 0) & (source < states)).all():
        raise reader.error(_DAMAGED)
    histories = _histories(parent, oldest_word)
    if len(histories) >= _LONGEST_HISTORY:
        raise reader.error(_DAMAGED)

    final = np.full(states, np.inf, np.float32)
    final[is_final] = final_cost
    labels = np.append(np.zeros(states - 1, np.int32), word)
    return Fst.from_arcs(
        start=1,
        final=final,
        source=np.append(numbers[1:], source),
        ilabel=labels,
        olabel=labels,
        weight=np.append(backoff_cost[1:states], cost[:word_arcs]),
        nextstate=np.append(parent[1:], _next_states(parent, oldest_word, histories, source, word)),
    )


def _bits(reader: Reader, count: int) -> Array:
    """They are padded to 64."""
    return np.unpackbits(reader.array("u1", (count + 63) // 64 * 8, _WHAT), count=count, bitorder="little").view(bool)


def _histories(parent: Array, oldest_word: Array) -> list[Array]:
    """Item n has, for each state, the word n places before its latest; or -1 if its history is shorter."""
    histories: list[Array] = []
    first, end = 1, int(parent.searchsorted(1))  # breadth first, the states of one depth are a range
    while first < end and len(histories) < _LONGEST_HISTORY:
        for words in histories:
            words[first:end] = words[parent[first:end]]
        histories.append(np.full(len(parent), -1, np.int32))
        histories[-1][first:end] = oldest_word[first:end]
        first, end = end, int(parent.searchsorted(end))
    return histories


def _next_states(parent: Array, oldest_word: Array, histories: list[Array], source: Array, word: Array) -> Array:
    """Walk down from the root by each arc's word, and then by the words of its source's history."""
    children = (parent << 32 | oldest_word)[1:]  # sorted, as the states are
    reached, walking = np.zeros(len(word), np.int64), np.arange(len(word))
    for words in (None, *histories):
        wanted = reached[walking] << 32 | (word if words is None else words[source[walking]])
        places = np.minimum(children.searchsorted(wanted), len(children) - 1)
        found = children[places] == wanted
        walking = walking[found]
        reached[walking] = places[found] + 1
    return reached
