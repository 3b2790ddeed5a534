"""Adding words to HCLr.fst, the graph from transition ids to words.

Its final states are those between words. Each gets an epsilon arc to the root of a tree of the new pronunciations, one
root for each left phone. Where a pronunciation is complete, an arc writes the word, and leads to a copy of a state at
which some old word with the same last phone ends:

    between words --> root --phone--> ... --phone--> . --:word--> copy of a word's end --> silence, or the next word

As in the rest of the graph, a phone's self-loop is on the state after its arc.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from nnet.errors import ConfigError
from nnet.formats.fst import Fst
from nnet.formats.fst.lookahead import LookaheadFst
from nnet.formats.io.stream import Array
from nnet.formats.ragged import offsets, ranges
from nnet.words.alignment.graphs import Phonetics
from nnet.words.lexicon.contexts import NO_UNIT
from nnet.words.lexicon.phone_arcs import phone_arcs
from nnet.words.lexicon.spelling import Pronunciation

_POSITIONS = ["begin", "end", "internal", "singleton"]  # the order in which Kaldi numbers the forms of a phone


def as_one_word(phones: Pronunciation, positions: Mapping[int, str]) -> Pronunciation:
    """The phones of several words, in the forms that they have inside one. A decoder finds a word's times by those."""
    if not positions:
        return phones
    wanted = ["begin", *["internal"] * (len(phones) - 2), "end"] if len(phones) > 1 else ["singleton"]
    return tuple(_in_position(phone, position, positions) for phone, position in zip(phones, wanted))


def _in_position(phone: int, position: str, positions: Mapping[int, str]) -> int:
    first = phone - _POSITIONS.index(positions[phone]) if positions.get(phone) in _POSITIONS else phone
    if [positions.get(first + n) for n in range(len(_POSITIONS))] != _POSITIONS:
        raise ConfigError(f"phone {phone} lacks the four forms that word_boundary.int should give it")
    return first + _POSITIONS.index(position)


def with_words(graph: LookaheadFst, phonetics: Phonetics, words: Mapping[int, Sequence[Pronunciation]]) -> LookaheadFst:
    """`words` has pronunciations by label. A label that the graph lacks must be above all that it has."""
    if phonetics.contexts.looks_right or phonetics.units.has_two_states:
        raise ConfigError("words can be added only to a model of left biphones, whose HMMs have one state")
    fst, boundaries = graph.fst, _Boundaries(graph.fst, phonetics)
    tree = _WordTree(fst.num_states, phonetics, words, boundaries)
    entries = [(state, 0, 0, fst.final[state], tree.root(left)) for state, left in boundaries.between_words.items()]
    copies = np.array(list(tree.word_ends.items()))  # rows of [an old state, its copy]
    final = np.append(fst.final, np.full(len(tree.labels_after), np.inf))
    final[copies[:, 1]] = fst.final[copies[:, 0]]

    old = fst.source, fst.ilabel, fst.olabel, fst.weight, fst.nextstate
    columns = [
        np.append(before, np.array(added, before.dtype)) for before, added in zip(old, zip(*entries, *tree.arcs))
    ]
    copy_of = np.zeros(len(final), np.int32)
    copy_of[copies[:, 0]] = copies[:, 1]
    copied = np.flatnonzero((copy_of[columns[0]] > 0) & ~boundaries.is_self_loop(columns[1]))
    columns = [np.append(columns[0], copy_of[columns[0][copied]]), *(np.append(c, c[copied]) for c in columns[1:])]
    order = np.argsort(columns[0].astype(np.int64) << 32 | columns[2], kind="stable")
    grown = Fst.from_arcs(fst.start, final, *(column[order] for column in columns))
    return LookaheadFst(grown, graph.final_label, *_labels_ahead(graph, tree, copies, list(words)))


class _Boundaries:
    """Where the graph's words begin and end, and what a frame costs in it."""

    def __init__(self, fst: Fst, phonetics: Phonetics) -> None:
        self._loop_ids = np.append(phonetics.units.transitions.ids.is_self_loop, False)
        loops = np.flatnonzero(self.is_self_loop(fst.ilabel))
        self.frame_cost = float(fst.weight[loops[0]])  # of staying in a phone, and also of leaving it
        self.has_self_loop = np.zeros(fst.num_states, bool)
        self.has_self_loop[fst.nextstate[loops]] = True

        arcs, is_final = phone_arcs(fst, phonetics.units), np.isfinite(fst.final)
        epsilons, phones = arcs.select(arcs.phone == 0), arcs.select(arcs.phone > 0)
        states, lefts = epsilons.closure(np.append(phones.target, fst.start), np.append(phones.phone, 0))
        self.between_words = dict(zip(states[is_final[states]].tolist(), lefts[is_final[states]].tolist()))

        may_pause = np.zeros(fst.num_states, bool)
        may_pause[arcs.source[(arcs.phone == phonetics.silence) & (arcs.word == 0)]] = True
        ending = (may_pause & epsilons.reaching(is_final, epsilons.word == 0))[states]
        self.word_end_after = dict(zip(lefts[ending].tolist(), states[ending].tolist()))  # by the word's last phone

    def is_self_loop(self, labels: Array) -> Array:
        return self._loop_ids.take(labels, mode="clip")  # the largest labels are disambiguation symbols


class _WordTree:
    """The new states, which are made as they are asked for, and their arcs."""

    def __init__(
        self, first: int, phonetics: Phonetics, words: Mapping[int, Sequence[Pronunciation]], boundaries: _Boundaries
    ) -> None:
        self.arcs: list[tuple[int, int, int, float, int]] = []  # source, input, output, cost and target
        self.labels_after: list[Iterable[int]] = []  # by new state: the words that it can lead to
        self.word_ends: dict[int, int] = {}  # the copy of each old state
        self._first, self._boundaries, self._transition_ids = first, boundaries, _TransitionIds(phonetics)
        self._states: dict[tuple[Pronunciation, int], int] = {}  # by the phones so far, and the last one's context
        self._ending: dict[Pronunciation, list[int]] = defaultdict(list)
        self._below: dict[Pronunciation, set[int]] = defaultdict(set)
        self._next_phones: dict[Pronunciation, set[int]] = defaultdict(set)
        for label, pronunciations in words.items():
            for phones in pronunciations:
                self._ending[phones].append(label)
                self._below[phones].add(label)
                for length, phone in enumerate(phones):
                    self._below[phones[:length]].add(label)
                    self._next_phones[phones[:length]].add(phone)

    def root(self, left: int) -> int:
        if ((), left) not in self._states:
            self._states[(), left] = self._add_state(self._below[()])
            self._add_phones(self._states[(), left], (), left, cost=0.0)
        return self._states[(), left]

    def _add_state(self, labels: Iterable[int]) -> int:
        self.labels_after.append(labels)
        return self._first + len(self.labels_after) - 1

    def _add_phones(self, state: int, before: Pronunciation, left: int, cost: float) -> None:
        for phone in sorted(self._next_phones[before]):
            forward, self_loop = self._transition_ids.of(left, phone)
            self.arcs.append((state, forward, 0, cost, self._state_after((*before, phone), self_loop)))

    def _state_after(self, phones: Pronunciation, self_loop: int) -> int:
        if (phones, self_loop) not in self._states:
            state = self._states[phones, self_loop] = self._add_state(self._below[phones])
            cost = self._boundaries.frame_cost
            self.arcs.append((state, self_loop, 0, cost, state))
            self._add_phones(state, phones, phones[-1], cost)
            for label in self._ending[phones]:
                self.arcs.append((state, 0, label, *self._word_end(phones[-1])))
        return self._states[phones, self_loop]

    def _word_end(self, phone: int) -> tuple[float, int]:
        """The cost of leaving a word's last phone, and the state after it.

        If no old word ends in the phone, the graph does not show what may follow it, and the nearest phone stands in.
        """
        ends = self._boundaries.word_end_after
        old = ends[min(filter(None, ends), key=lambda last: abs(last - phone))]
        if old not in self.word_ends:
            self.word_ends[old] = self._add_state(())
        is_paid_later = self._boundaries.has_self_loop[old]  # that cost is on all the arcs out of such a state
        return 0.0 if is_paid_later else self._boundaries.frame_cost, self.word_ends[old]


class _TransitionIds:
    def __init__(self, phonetics: Phonetics) -> None:
        ids, units = phonetics.units.transitions.ids, phonetics.units
        forward, loops = np.flatnonzero(ids.is_final), np.flatnonzero(ids.is_self_loop)
        keys = zip(ids.phone[forward].tolist(), units.of_pdfs(ids.pdf[forward], ids.pdf[loops]).tolist())
        self._by_unit = dict(zip(keys, zip(forward.tolist(), loops.tolist())))
        self._units = phonetics.contexts.unit(*np.indices(phonetics.pairs.shape))

    def of(self, left: int, phone: int) -> tuple[int, int]:
        """The forward id and the self-loop id. A pair of phones that no old word has gets the phone's usual unit."""
        if (unit := self._units[left, phone]) != NO_UNIT:
            return self._by_unit[phone, unit]
        own = [unit for each, unit in self._by_unit if each == phone]
        return self._by_unit[phone, max(own, key=lambda unit: np.count_nonzero(self._units[:, phone] == unit))]


def _labels_ahead(graph: LookaheadFst, tree: _WordTree, copies: Array, labels: list[int]) -> tuple[Array, Array]:
    """Each state's number of intervals, and the intervals. Whatever reached a final state reaches the new words."""
    count, starts = graph.fst.num_states, offsets(graph.interval_counts)
    sizes = graph.interval_counts[copies[:, 0]]
    owner = np.append(np.arange(count).repeat(graph.interval_counts), copies[:, 1].repeat(sizes))
    intervals = np.vstack([graph.intervals, graph.intervals[ranges(starts[copies[:, 0]], sizes)]])
    highest = intervals[:, 1].max()
    ending = owner[(intervals[:, 0] <= graph.final_label) & (graph.final_label < intervals[:, 1])]
    new = _intervals(label for label in labels if label >= highest)
    in_tree = [(count + n, *each) for n, below in enumerate(tree.labels_after) for each in _intervals(below)]
    added = np.vstack([np.array(in_tree), *(np.column_stack(np.broadcast_arrays(ending, *each)) for each in new)])
    owner, intervals = np.append(owner, added[:, 0]), np.vstack([intervals, added[:, 1:].astype(np.int32)])
    return np.bincount(owner, minlength=count + len(tree.labels_after)), intervals[owner.argsort(kind="stable")]


def _intervals(labels: Iterable[int]) -> list[list[int]]:
    """[first, end) for each run of consecutive labels."""
    runs: list[list[int]] = []
    for label in sorted(labels):
        if runs and runs[-1][1] == label:
            runs[-1][1] += 1
        else:
            runs.append([label, label + 1])
    return runs
