"""Aligning the utterances of a corpus with their transcripts."""

from __future__ import annotations

import copy
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from nnet.errors import ConfigError
from nnet.formats.io.stream import Array
from nnet.progress import Progress
from nnet.speech.folders.folder import ModelFolder
from nnet.words.alignment.alignment import Alignment, TrackReader
from nnet.words.alignment.background import Background, Frames
from nnet.words.alignment.fit import CLEAR_SCORE, LOWEST_SCORE
from nnet.words.alignment.graphs import Sentence
from nnet.words.alignment.tracking import WINDOW, Track, Tracker
from nnet.words.matched_corpus import MatchedCorpus, Transcribed

_BACKGROUND_WORDS, _BACKGROUND_SENTENCES = 2000, (500, 8)  # the sample of the lexicon, and the sentences drawn from it
_BIAS_SHARE = 0.5  # of a long recording's mean output that is taken for the channel's doing


class Aligner:
    """It uses the network of the corpus's folder as it is at each call. `corpus.pronounce()` must have been called."""

    def __init__(self, corpus: MatchedCorpus) -> None:
        self._corpus, self._language = corpus, corpus.language
        phonetics = self._language.phonetics
        words = list(self._language.look_up(self._language.sample_words[:_BACKGROUND_WORDS]).values())
        if not words:
            raise ConfigError(f"{self._language.graph_path}: no pronunciation could be recovered from the graph")
        drawn = np.random.default_rng(0).integers(len(words), size=_BACKGROUND_SENTENCES)
        bigram = phonetics.bigram([words[number] for number in sentence] for sentence in drawn)
        phone, _, loop_pdf = phonetics.inventory
        graph, silence_pdfs = phonetics.denominator(bigram), np.unique(loop_pdf[phone == phonetics.silence])
        self._background = Background(graph, silence_pdfs, phonetics.num_pdfs, corpus.folder.network.device)

    def align_all(self, utterances: Sequence[Transcribed]) -> Iterator[Alignment]:
        """In order. Those that fit in one window of the search are computed in batches."""
        counts = [self._corpus.output_frames(utterance.seconds) for utterance in utterances]
        short = [utterance for utterance, count in zip(utterances, counts) if 0 < count < WINDOW]
        batched, decoys = self._corpus.folder.compute_all(each.recording for each in short), _decoys(short)
        with Progress("aligning", "frames", sum(counts)) as progress:
            for utterance, count in zip(utterances, counts):
                if count >= WINDOW:
                    yield self._align_long(utterance, progress)
                elif count:
                    (frames,) = self._background.frames([next(batched)[1]])
                    yield self._align_short(utterance, frames, next(decoys))
                    progress.advance(count)
                else:
                    yield self._alignment(utterance, Track(), -np.inf, fits=False)

    def _align_short(self, utterance: Transcribed, frames: Frames, decoy: Transcribed | None) -> Alignment:
        """The score is that of the whole text, with no gaps.

        On a hard channel gaps open by chance. So they are believed only if the rest is clear, or the text cannot fit.
        """
        tracker = self._tracker(utterance)
        track = tracker.follow([frames])
        forced = track if track.is_whole(len(utterance.words)) else tracker.force(frames)
        score = _score(forced)
        if forced and score >= LOWEST_SCORE and not track.is_clear():
            track = forced
        alignment = self._alignment(utterance, track, score, fits=False)
        fits = score >= LOWEST_SCORE and not alignment.unspoken and not alignment.unwritten
        decoy_score = _score(self._tracker(decoy).force(frames)) if decoy and score < CLEAR_SCORE else None
        return replace(alignment, fits=fits, decoy_score=decoy_score)

    def _align_long(self, utterance: Transcribed, progress: Progress) -> Alignment:
        outputs = _without_bias(_unadapted(self._corpus.folder).outputs(utterance.recording), progress)
        track = self._tracker(utterance).follow(self._background.frames(outputs))
        alignment = self._alignment(utterance, track, track.score(), fits=False)
        return replace(alignment, fits=alignment.is_much_covered)

    def _tracker(self, utterance: Transcribed) -> Tracker:
        known = iter(self._language.sentence([word for word in utterance.words if word.spelling]))
        sentence: Sentence = [next(known) if word.spelling else [] for word in utterance.words]
        return Tracker(self._language.phonetics, sentence)

    def _alignment(self, utterance: Transcribed, track: Track, score: float, fits: bool) -> Alignment:
        reader = TrackReader(track, utterance, self._corpus.output_shift)
        parts = reader.words(), reader.phones(self._language.phone_names), reader.unwritten(), reader.stretches()
        return Alignment(utterance.recording, utterance.seconds, *parts, score, fits)


def _score(track: Track | None) -> float:
    return track.score() if track else -np.inf


def _decoys(utterances: Sequence[Transcribed]) -> Iterator[Transcribed | None]:
    """For each utterance, one with another text of about the same length: in turn a shorter and a longer."""
    texts = sorted({each.text: each for each in utterances}.values(), key=lambda each: len(each.text))
    places = {each.text: place for place, each in enumerate(texts)}
    for number, utterance in enumerate(utterances):
        place, step = places[utterance.text], 1 if number % 2 else -1
        yield next((texts[other] for other in (place + step, place - step) if 0 <= other < len(texts)), None)


def _unadapted(folder: ModelFolder) -> ModelFolder:
    """The same model with its i-vector held at the prior.

    An i-vector that is gathered over minutes of noise, pauses and several speakers makes the model miss whole
    sentences that it hears at the start of an utterance.
    """
    if folder.front_end.extractor is None:
        return folder
    extractor, folder = copy.copy(folder.front_end.extractor), copy.copy(folder)
    extractor.options = replace(extractor.options, posterior_scale=0.0)
    folder.front_end = copy.copy(folder.front_end)
    folder.front_end.extractor = extractor
    return folder


def _without_bias(blocks: Iterable[Array], progress: Progress) -> Iterator[Array]:
    """Take off a share of each output's mean so far. A hard channel favours some pdfs throughout, silence above all."""
    total, count = np.zeros(1), 0
    for block in blocks:
        total, count = total + block.sum(axis=0), count + len(block)
        yield block - (_BIAS_SHARE * total / count).astype(np.float32)
        progress.advance(len(block))
