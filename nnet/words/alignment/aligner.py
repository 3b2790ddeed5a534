"""The times of the words and phones of a transcript, and how well it fits the audio."""

from __future__ import annotations

import logging
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

import numpy as np

from nnet.corpora.problems import Problems, listed
from nnet.devices import Device
from nnet.formats.io.stream import Array
from nnet.integers import ceil_div, round_up
from nnet.progress import track
from nnet.words.alignment.graphs import NO_WORD, TranscriptGraph
from nnet.words.alignment.viterbi import ForcedSearch, FreeSearch
from nnet.words.matched_corpus import MatchedCorpus, Transcribed, open_material

log = logging.getLogger("nnet")

_BLOCK = 2000  # output frames of a long recording that are in memory at once
_SCORE_SECONDS = 1.0
# A suspect's score is below the median by so many median deviations, and by at least so much.
_SUSPECT_SPREADS, _SUSPECT_GAP = 5, 4.0


class Span(NamedTuple):
    """A word or a phone. Times are in seconds from the start of the utterance."""

    label: str
    start: float
    end: float


@dataclass(frozen=True)
class Alignment:
    """`score` is near 0 if the transcript is what the model hears anyway, and far below 0 if it does not fit.

    It is the log-likelihood by which the transcript's best path falls behind the best path of any phones,
    in the second where it loses most. An utterance that is too short for its transcript has no spans, and -infinity.
    """

    key: str
    words: list[Span]
    phones: list[Span]
    score: float


def align(
    model_dir: str | Path,
    data: str | Path,
    *,
    lexicon: str | Path | None = None,
    device: str | Device = "cpu",
    channel: int = -1,
    allow_pipes: bool | None = None,
) -> Iterator[Alignment]:
    """Align each utterance of `data` with a chain model's folder. The keywords are nnet-align's flags."""
    with open_material(
        Path(model_dir),
        Path(data),
        Problems(),
        lexicon=lexicon,
        channel=channel,
        allow_pipes=allow_pipes,
        device=device,
    ) as material:
        material.pronounce()
        material.warn_of_unknown_words()
        if material.untranscribed:
            log.warning("recordings without a transcript: %s", listed(material.untranscribed))
        yield from Aligner(material).align_all(material.utterances)


def suspects(scores: dict[str, float]) -> list[str]:
    """The keys whose scores lie far below most, the worst first."""
    finite = [score for score in scores.values() if np.isfinite(score)] or [0.0]
    median = np.median(finite)
    spread = np.median(np.abs(np.array(finite) - median))
    threshold = median - max(_SUSPECT_SPREADS * spread, _SUSPECT_GAP)
    return sorted((key for key, score in scores.items() if score < threshold), key=scores.__getitem__)


class Aligner:
    """With a `bigram`, a transcript is scored only against the pairs of phones that it allows."""

    def __init__(self, material: MatchedCorpus, bigram: Array | None = None) -> None:
        self._material, self._language = material, material.language
        allowed = None if bigram is None else (bigram > 0).astype(float)
        self._free_search = FreeSearch(self._language.phonetics.denominator(allowed))

    def align_all(self, utterances: Sequence[Transcribed]) -> Iterator[Alignment]:
        """In order."""
        frames = [self._material.output_frames(utterance.seconds) for utterance in utterances]
        short = (utterance.recording for utterance, count in zip(utterances, frames) if 0 < count <= _BLOCK)
        batched = self._material.folder.compute_all(short)
        for utterance, count in track(zip(utterances, frames), "aligning", "utterances", len(utterances)):
            if count > _BLOCK:
                yield self._align(utterance, *self._long_outputs(utterance))
            elif count:
                _, outputs = next(batched)
                yield self._align(utterance, len(outputs), outputs)
            else:
                yield Alignment(utterance.key, [], [], -np.inf)

    def _long_outputs(self, utterance: Transcribed) -> tuple[int, Iterator[Array]]:
        """Their number, and the rows, which are computed a block at a time."""
        folder = self._material.folder
        feats, ivectors = folder.inputs(utterance.recording)
        factor, period = folder.frame_subsampling_factor, folder.front_end.ivector_period
        step = factor * max(period, 1)  # a block starts at an output frame that has an i-vector
        size, margin = round_up(_BLOCK * factor, step), round_up(max(folder.network.context()), step)

        def rows() -> Iterator[Array]:
            for start in range(0, len(feats), size):
                first, end = max(start - margin, 0), start + size + margin
                online = None if ivectors is None else ivectors[first // period : end // period]
                outputs = folder.network.compute(
                    feats[first:end], online, frame_subsampling_factor=factor, online_ivector_period=period
                )
                yield from outputs[(start - first) // factor :][: size // factor]

        return ceil_div(len(feats), factor), rows()

    def _align(self, utterance: Transcribed, frames: int, outputs: Iterable[Array]) -> Alignment:
        graph = self._language.phonetics.numerator(self._language.sentence(utterance.words))
        if graph.fewest_frames > frames:
            return Alignment(utterance.key, [], [], -np.inf)
        search, free_gains = ForcedSearch(graph, frames), []
        self._free_search.restart()
        for output in outputs:
            search.advance(output)
            free_gains.append(self._free_search.advance(output))
        path = search.best_path()
        window = min(round(_SCORE_SECONDS / self._material.output_shift), frames)
        score = np.convolve(path.gains - free_gains, np.ones(window), "valid").min()
        return Alignment(utterance.key, *self._spans(utterance, graph, path.states), min(float(score), 0.0))

    def _spans(self, utterance: Transcribed, graph: TranscriptGraph, states: Array) -> tuple[list[Span], list[Span]]:
        """The words and the phones."""
        last_frames = np.flatnonzero(states < len(graph.phone))
        ends, edges = states[last_frames], (np.append(0, last_frames + 1) * self._material.output_shift).tolist()
        names = self._language.phone_names
        phones = [Span(names[phone], *edges[n : n + 2]) for n, phone in enumerate(graph.phone[ends].tolist())]
        words = []
        for place, pairs in groupby(zip(graph.word[ends].tolist(), phones), key=lambda pair: pair[0]):
            inside = [phone for _, phone in pairs]
            if place != NO_WORD:
                words.append(Span(utterance.words[place].text, inside[0].start, inside[-1].end))
        return words, phones
