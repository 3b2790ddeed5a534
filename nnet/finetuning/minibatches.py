"""Minibatches of whole utterances, made from the audio afresh in each epoch, so that nothing is stored."""

from __future__ import annotations

import hashlib
import math
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from nnet.finetuning.objective import FinetuneTarget
from nnet.finetuning.options import FinetuneOptions
from nnet.finetuning.perturbation import at_speed, with_pauses
from nnet.formats.io.stream import Array, encode
from nnet.indexes import frames
from nnet.integers import ceil_div, round_up
from nnet.objectives.base import Supervision
from nnet.objectives.chain import ChainSupervision
from nnet.speech.folders.front_end import Inputs
from nnet.training.data.minibatch import Minibatch, Rows
from nnet.words.matched_corpus import MatchedCorpus, Transcribed

_STEPS_IN_EPOCH = 40  # the fewest that minibatches are sized for
_FEWEST_FRAMES, _MOST_FRAMES = 300, 2400  # output frames in a minibatch
_MOST_SEQUENCES = 64
_JITTER = 0.1  # of the lengths by which utterances are grouped, so that the groups differ between epochs
_PAUSE_CHANCE = 1 / 3
_PRIOR_IVECTOR_CHANCE = 1 / 3


class UtteranceBatch(NamedTuple):
    utterances: list[Transcribed]
    seed: tuple[int, ...]

    @property
    def is_general(self) -> bool:
        return not self.utterances[0].words


class UtteranceSource:
    """The trainer's source of minibatches.

    `general` utterances have no transcripts, and are rehearsed: see objective.py. A training epoch goes once through
    the transcribed utterances, and follows each of their minibatches with a general one. So it may take several
    epochs to go through the general audio, or an epoch may repeat it. Validation has each utterance once, unchanged.
    """

    def __init__(
        self,
        corpus: MatchedCorpus,
        transcribed: Sequence[Transcribed],
        general: Sequence[Transcribed],
        bigram: Array | None,
        options: FinetuneOptions,
        is_training: bool,
    ) -> None:
        self._corpus, self._bigram, self._options, self._is_training = corpus, bigram, options, is_training
        self.srand = options.srand  # it may be changed between trainings
        self._context = corpus.folder.network.context()
        all_frames = sum(corpus.output_frames(utterance.seconds) for utterance in transcribed)
        budget = options.minibatch_frames or int(np.clip(all_frames // _STEPS_IN_EPOCH, _FEWEST_FRAMES, _MOST_FRAMES))
        self._transcribed, self._general = (_LengthGroups(corpus, each, budget) for each in (transcribed, general))
        self._excluded: Collection[str] = ()
        self._excluded_from = 0

    def exclude(self, keys: Collection[str], from_epoch: int) -> None:
        """Leave out these transcribed utterances. Others of like length stand in, as epochs must keep their steps."""
        self._excluded, self._excluded_from = keys, from_epoch

    def epoch(self, number: int) -> list[UtteranceBatch]:
        srand = self.srand % 2**64
        if not self._is_training:
            return self._transcribed.shuffled((srand, 0)) + self._general.shuffled((srand, 0, 0))
        batches = self._transcribed.shuffled((srand, number), self._excluded if number >= self._excluded_from else ())
        if not len(self._general):
            return batches
        first_cycle, skipped = divmod(number * len(batches), len(self._general))
        cycles = range(first_cycle, first_cycle + ceil_div(skipped + len(batches), len(self._general)))
        general = [batch for cycle in cycles for batch in self._general.shuffled((srand, cycle, 0, 1))]
        return [batch for pair in zip(batches, general[skipped:]) for batch in pair]

    def cost(self, batch: UtteranceBatch) -> int:
        return len(batch.utterances) * self._corpus.output_frames(max(each.seconds for each in batch.utterances))

    def digest(self) -> str:
        """Of the transcribed utterances. Stored checkpoints hold it, so the text that is hashed cannot change."""
        digest = hashlib.sha256()
        for each in self._transcribed.utterances:
            words = ", ".join(f"Word(text={word.text!r}, spelling={word.spelling!r})" for word in each.words)
            digest.update(encode(f"({each.key!r}, {each.seconds!r}, [{words}])"))
        return digest.hexdigest()

    def minibatch(self, batch: UtteranceBatch) -> Minibatch:
        rng, utterances = np.random.default_rng(batch.seed), batch.utterances
        language, factor = self._corpus.language, self._corpus.folder.frame_subsampling_factor
        made = self._network_inputs(utterances, rng)
        lengths = np.array([ceil_div(len(each.feats), factor) for each in made])
        sentences = [language.sentence(each.words) for each in utterances if each.words]
        graphs = [language.phonetics.numerator(sentence, self._bigram) for sentence in sentences]
        if graphs:  # an utterance that has become too fast for its transcript is lengthened by its last frame
            lengths = np.maximum(lengths, [int(graph.fewest_frames) for graph in graphs])
        padded = _padded_length(int(lengths.max()))

        shifts = (rng.integers(factor, size=len(made)) - factor // 2) * self._is_training
        inputs = {"input": self._side_by_side([each.feats for each in made], shifts, padded)}
        if ivectors := [_draw_ivector(each.ivectors, rng) for each in made if each.ivectors is not None]:
            inputs["ivector"] = Rows(frames(0, 1), np.stack(ivectors))

        chain = None
        if graphs:
            network = self._corpus.folder.network
            chain = ChainSupervision([graph.fst for graph in graphs], padded, network.dim("output"), lengths)
            chain.numerator.tables(network.device)  # made now, in the thread that reads ahead
        keys = frames(0, padded * factor, factor)
        supervision = Supervision(keys, len(utterances), FinetuneTarget(chain, lengths, inputs))
        return Minibatch(inputs, {"output": supervision}, len(utterances), f"the minibatch with '{utterances[0].key}'")

    def _side_by_side(self, feats: list[Array], shifts: Array, outputs: int) -> Rows:
        """The input rows for so many output frames. An utterance's first and last frames repeat as needed."""
        left, right = self._context
        times = np.arange(-left, (outputs - 1) * self._corpus.folder.frame_subsampling_factor + right + 1)
        rows = np.stack([each.take(times + shift, 0, mode="clip") for each, shift in zip(feats, shifts)], axis=1)
        return Rows(frames(times[0], times[-1] + 1), rows.reshape(-1, rows.shape[-1]))

    def _network_inputs(self, utterances: list[Transcribed], rng: np.random.Generator) -> list[Inputs]:
        """In training, all get one speed and one amount of added quiet, so that their lengths stay alike."""
        folder, options = self._corpus.folder, self._options
        if not self._is_training:
            return [folder.inputs(utterance.recording) for utterance in utterances]
        speed = 1 + options.speed_perturbation * int(rng.integers(-1, 2))
        pauses = options.pauses * rng.random() if rng.random() < _PAUSE_CHANCE else 0.0
        shortest = 2 * folder.front_end.features.options.window_size / folder.sample_rate  # seconds
        inputs = []
        for utterance in utterances:
            audio = utterance.recording.read()
            samples = at_speed(audio, speed)
            samples = with_pauses(samples, audio.rate, max(pauses, shortest - len(samples) / audio.rate), rng)
            gain = 10 ** (options.volume_perturbation * rng.uniform(-1, 1) / 20)
            inputs.append(folder.inputs(replace(audio, samples=gain * samples, key=f"dither {rng.integers(1 << 32)}")))
        return inputs


class _LengthGroups:
    """Divides utterances into minibatches of like length, of up to `budget` output frames. `len` counts those."""

    def __init__(self, corpus: MatchedCorpus, utterances: Sequence[Transcribed], budget: int) -> None:
        self.utterances = utterances
        self._frames = np.array([corpus.output_frames(utterance.seconds) for utterance in utterances])
        sorted_frames, self._edges = np.sort(self._frames), [0]
        while (start := self._edges[-1]) < len(utterances):
            size = _MOST_SEQUENCES  # a power of two suits the vector lanes of the objective
            while size > 1 and size * sorted_frames[start : start + size].max() > budget:
                size //= 2
            self._edges.append(min(start + size, len(utterances)))

    def __len__(self) -> int:
        return len(self._edges) - 1

    def shuffled(self, seed: tuple[int, ...], excluded: Collection[str] = ()) -> list[UtteranceBatch]:
        rng = np.random.default_rng(seed)
        by_length = np.argsort(self._frames * rng.uniform(1 - _JITTER, 1 + _JITTER, len(self._frames)), kind="stable")
        is_kept = np.array([self.utterances[member].key not in excluded for member in by_length], bool)
        if is_kept.any():
            by_length = by_length[is_kept][np.maximum(is_kept.cumsum() - 1, 0)]  # the last one kept, at or before each
        groups = np.split(by_length, self._edges[1:-1])
        return [
            UtteranceBatch([self.utterances[member] for member in groups[place]], (*seed, place + 1))
            for place in rng.permutation(len(self)).tolist()
        ]


def _padded_length(length: int) -> int:
    """Each length has to be planned, so only four in an octave are used: 16, 20, 24, 28, 32, 40 and so on."""
    return round_up(length, 2 ** max(int(math.log2(length)) - 2, 1))


def _draw_ivector(ivectors: Array, rng: np.random.Generator) -> Array:
    """An i-vector that a decoder could have. Vosk's starts at zero, the prior, and stays near it until speech comes."""
    if rng.random() < _PRIOR_IVECTOR_CHANCE:
        return np.zeros_like(ivectors[0])
    return ivectors[rng.integers(len(ivectors))]
