"""Mixing the n-grams of a text into a back-off language model.

After a history h that the text has, a word w gets

    P(w | h) = own(h, w) + (1 - sum of own(h, v) over all v) * P(w | h without its oldest word)

where own(h, w) = weight / 2 * count(h, w) / (count(h) + the number of distinct words after h), as in Witten-Bell
smoothing. It is halved because a speaker repeats words far more than phrases. For the empty history, own(w) = weight *
count(w) / (all words + `_PRIOR_WORDS`), so that a short list of names does not crowd out the rest of the language. The
original model is what is left at the end of that chain.

Each history of the text becomes a new state. That of one word backs off to the original's state for the word, and takes
the arcs that led there. So every path of the original remains, at a slightly higher cost.
"""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from nnet.errors import ConfigError
from nnet.formats.fst import Fst
from nnet.formats.io.stream import Array

START, END, GAP = -1, -2, -3  # in place of labels: the ends of a sentence, and a word that cannot be used

History = tuple[int, ...]
Counts = dict[History, Counter[int]]

_PRIOR_WORDS = 500
_LEAST_COST = 1.0  # nats, after a bonus; with less, a word would be heard everywhere
_OVER_PIECES = 2  # a new word is at least so many times as likely as the words that spell it


def count_ngrams(sentences: Iterable[Sequence[int]], order: int) -> Counts:
    """How often each label follows each history. No n-gram spans a GAP."""
    counts: Counts = defaultdict(Counter)
    for sentence in sentences:
        history: History = (START,)
        for label in (*sentence, END):
            history = history[max(len(history) - order + 1, 0) :]
            if label != GAP:
                for first in range(len(history) + 1):
                    counts[history[first:]][label] += 1
            history = () if label == GAP else (*history, label)
    return dict(counts)


def unigram_state(grammar: Fst) -> int:
    """Where backing off from the start ends. A back-off arc is one that writes no word."""
    sizes, state = np.diff(grammar.first_arc), grammar.start
    for _ in range(grammar.num_states):
        first = grammar.first_arc[state]
        backoffs = np.flatnonzero(grammar.olabel[first : first + sizes[state]] == 0)
        if len(backoffs) != 1:
            break
        state = int(grammar.nextstate[first + backoffs[0]])
    words = grammar.ilabel[grammar.first_arc[state] : grammar.first_arc[state + 1]]
    if not grammar.num_arcs or 2 * np.isin(grammar.ilabel, words).sum() < np.count_nonzero(grammar.olabel):
        raise ConfigError("this is a grammar, not an n-gram model that backs off, so a text cannot be mixed into it")
    return state


def favour_whole_words(grammar: Fst, counts: Counts, weight: float, spellings: Mapping[int, History]) -> None:
    """Raise the count of each new word that would lose to its own pieces, which sound the same."""
    mixture = _Mixture(grammar, counts, weight)
    for label, pieces in spellings.items():
        as_pieces = math.prod(mixture.probability(pieces[:place], piece) for place, piece in enumerate(pieces))
        shortfall = _OVER_PIECES * as_pieces / mixture.probability((), label)
        counts[()][label] = math.ceil(counts[()][label] * max(shortfall, 1))


def mixed(grammar: Fst, counts: Counts, weight: float) -> Fst:
    """The grammar's input labels name the words. The result writes those same labels, and is sorted by them."""
    mixture = _Mixture(grammar, counts, weight)
    source, target, cost = grammar.source, mixture.redirected_targets(), grammar.weight.copy()
    final = np.append(grammar.final, np.full(len(mixture.states) - 1, np.inf))
    from_unigram = source == mixture.unigram
    cost[from_unigram] += mixture.backoff_cost(())
    final[mixture.unigram] += mixture.backoff_cost(())
    kept = ~(from_unigram & np.isin(grammar.ilabel, list(counts[()])))

    arcs = []
    for history, state in mixture.states.items():
        if history:
            arcs.append((state, 0, mixture.backoff_cost(history), mixture.backoff_state(history)))
        for label in counts[history]:
            word_cost = -math.log(mixture.probability(history, label))
            if label == END:
                final[state] = word_cost
            else:
                arcs.append((state, label, word_cost, mixture.state_after((*history, label))))

    written = np.where(grammar.olabel == 0, 0, grammar.ilabel)
    sources, labels, costs, targets = zip(*arcs)
    old, new = (source, grammar.ilabel, written, cost, target), (sources, labels, labels, costs, targets)
    columns = [np.append(before[kept], np.array(added, before.dtype)) for before, added in zip(old, new)]
    order = np.argsort(columns[0].astype(np.int64) << 32 | columns[1], kind="stable")
    return Fst.from_arcs(mixture.states.get((START,), grammar.start), final, *(column[order] for column in columns))


def lower_costs(grammar: Fst, bonuses: Mapping[int, float]) -> None:
    """In place, take each label's bonus off the costs of its arcs. The grammar is then no longer normalised."""
    arcs = np.flatnonzero(np.isin(grammar.ilabel, list(bonuses)))
    lowered = grammar.weight[arcs] - [bonuses[label] for label in grammar.ilabel[arcs].tolist()]
    grammar.weight[arcs] = np.maximum(lowered, np.minimum(grammar.weight[arcs], _LEAST_COST))


class _Mixture:
    """The states and probabilities of the text's histories."""

    def __init__(self, grammar: Fst, counts: Counts, weight: float) -> None:
        self._grammar, self._counts = grammar, counts
        self.unigram = unigram_state(grammar)
        self.states = {history: grammar.num_states + n for n, history in enumerate(filter(None, counts))}
        self.states[()] = self.unigram
        self._scales = {  # own(h, w) = scale * count(h, w)
            history: weight / 2 / (following.total() + len(following)) for history, following in counts.items()
        }
        self._scales[()] = weight / (counts[()].total() + _PRIOR_WORDS)
        self._rests = {history: 1 - self._scales[history] * following.total() for history, following in counts.items()}

        arcs = np.arange(grammar.first_arc[self.unigram], grammar.first_arc[self.unigram + 1])
        arcs = arcs[np.isin(grammar.ilabel[arcs], list(counts[()]))]
        labels = grammar.ilabel[arcs].tolist()
        self._original_cost = {END: grammar.final[self.unigram], **dict(zip(labels, grammar.weight[arcs].tolist()))}
        self._original_state = {START: grammar.start, **dict(zip(labels, grammar.nextstate[arcs].tolist()))}

    def probability(self, history: History, label: int) -> float:
        """With the original's unigram in place of its longer histories, which the decoder reaches by backing off."""
        if history not in self._counts:
            return self.probability(history[1:], label)
        original_cost = max(self._original_cost.get(label, math.inf), 0)
        lower = self.probability(history[1:], label) if history else math.exp(-original_cost)
        return self._scales[history] * self._counts[history][label] + self._rests[history] * lower

    def backoff_cost(self, history: History) -> float:
        return -math.log(self._rests[history])

    def backoff_state(self, history: History) -> int:
        return self.states[history[1:]] if len(history) > 1 else self._original_state.get(history[0], self.unigram)

    def state_after(self, words: History) -> int:
        """That of the longest history that the words end with."""
        known = (words[first:] for first in range(len(words)) if words[first:] in self.states)
        return self.states[longest] if (longest := next(known, ())) else self.backoff_state(words[-1:])

    def redirected_targets(self) -> Array:
        """The original's arcs lead to the text's state for a word, where they led to their own, or to the unigram."""
        grammar = self._grammar
        replacement = np.arange(grammar.num_states, dtype=np.int32)
        words = sorted(history[0] for history in self.states if len(history) == 1 and history != (START,))
        after_word = np.array([self.states[word,] for word in words], np.int32)
        for word, state in zip(words, after_word):
            if self.backoff_state((word,)) != self.unigram:
                replacement[self.backoff_state((word,))] = state
        targets = replacement[grammar.nextstate]
        forgetful = (grammar.nextstate == self.unigram) & np.isin(grammar.ilabel, words)
        targets[forgetful] = after_word[np.searchsorted(words, grammar.ilabel[forgetful])]
        return targets
