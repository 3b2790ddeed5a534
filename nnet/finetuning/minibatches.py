"""Minibatches of whole utterances, made from the audio afresh in each epoch, so that nothing is stored."""

from __future__ import annotations

import hashlib
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from nnet.finetuning.objective import FinetuneTarget
from nnet.finetuning.options import FinetuneOptions
from nnet.formats.io.stream import Array, encode
from nnet.indexes import frames
from nnet.integers import ceil_div, round_up
from nnet.objectives.base import Supervision
from nnet.objectives.chain import ChainSupervision
from nnet.speech.audio.reading import Audio
from nnet.speech.folders.front_end import Inputs
from nnet.speech.resample import resample
from nnet.training.data.minibatch import Minibatch, Rows
from nnet.words.matched_corpus import MatchedCorpus, Transcribed

_STEPS_IN_EPOCH = 40  # the fewest that minibatches are sized for
_FEWEST_FRAMES, _MOST_FRAMES = 300, 2400  # output frames in a minibatch
_MOST_SEQUENCES = 64
_JITTER = 0.1  # of the lengths by which utterances are grouped, so that the groups differ between epochs
_PRIOR_IVECTOR_CHANCE = 1 / 3


class UtteranceBatch(NamedTuple):
    members: list[int]  # places in the list of utterances
    seed: tuple[int, ...]


class UtteranceSource:
    """The trainer's source. Unless it is to `perturb` them, each epoch has the same minibatches."""

    def __init__(
        self,
        material: MatchedCorpus,
        utterances: Sequence[Transcribed],
        bigram: Array | None,
        options: FinetuneOptions,
        perturb: bool,
    ) -> None:
        self._material, self._utterances, self._bigram = material, utterances, bigram
        self._options, self._perturb = options, perturb
        self._context = material.folder.network.context()
        self._frames = np.array([material.output_frames(utterance.seconds) for utterance in utterances])
        usual = np.clip(self._frames.sum() // _STEPS_IN_EPOCH, _FEWEST_FRAMES, _MOST_FRAMES)
        self._ends = _batch_ends(np.sort(self._frames), options.minibatch_frames or int(usual))

    def epoch(self, number: int) -> list[UtteranceBatch]:
        seed = self._options.srand, number if self._perturb else 0
        rng = np.random.default_rng(seed)
        by_length = np.argsort(self._frames * rng.uniform(1 - _JITTER, 1 + _JITTER, len(self._frames)), kind="stable")
        groups = np.split(by_length, self._ends[:-1])
        return [
            UtteranceBatch(groups[place].tolist(), (*seed, place + 1))
            for place in rng.permutation(len(groups)).tolist()
        ]

    def cost(self, batch: UtteranceBatch) -> int:
        return len(batch.members) * int(self._frames[batch.members].max())

    def digest(self) -> str:
        digest = hashlib.sha256()
        for utterance in self._utterances:
            digest.update(encode(repr((utterance.key, utterance.seconds, utterance.words))))
        return digest.hexdigest()

    def minibatch(self, batch: UtteranceBatch) -> Minibatch:
        rng, language = np.random.default_rng(batch.seed), self._material.language
        factor, (left, right) = self._material.folder.frame_subsampling_factor, self._context
        utterances = [self._utterances[member] for member in batch.members]
        graphs = [language.phonetics.numerator(language.sentence(each.words), self._bigram) for each in utterances]
        heard = self._hear(utterances, rng)

        # An utterance that has become too fast for its transcript is lengthened by its last frame.
        lengths = [
            max(ceil_div(len(each.feats), factor), int(graph.fewest_frames)) for each, graph in zip(heard, graphs)
        ]
        padded = _padded_length(max(lengths))
        times = np.arange(-left, (padded - 1) * factor + right + 1)
        shifts = rng.integers(factor, size=len(heard)) - factor // 2 if self._perturb else np.zeros(len(heard), int)
        feats = np.stack([each.feats.take(times + shift, 0, mode="clip") for each, shift in zip(heard, shifts)], axis=1)
        inputs = {"input": Rows(frames(times[0], times[-1] + 1), feats.reshape(-1, feats.shape[-1]))}
        if ivectors := [_draw_ivector(each.ivectors, rng) for each in heard if each.ivectors is not None]:
            inputs["ivector"] = Rows(frames(0, 1), np.stack(ivectors))

        chain = ChainSupervision([graph.fst for graph in graphs], padded, language.phonetics.units.num_pdfs, lengths)
        supervision = Supervision(frames(0, padded * factor, factor), len(heard), FinetuneTarget(chain, inputs))
        return Minibatch(inputs, {"output": supervision}, len(heard), f"the minibatch with '{utterances[0].key}'")

    def _hear(self, utterances: list[Transcribed], rng: np.random.Generator) -> list[Inputs]:
        """All at one speed, so that their lengths stay alike."""
        folder, options = self._material.folder, self._options
        if not self._perturb:
            return [folder.inputs(utterance.recording) for utterance in utterances]
        speed = 1 + options.speed_perturbation * int(rng.integers(-1, 2))
        shortest = folder.front_end.features.options.window_size
        heard = []
        for utterance in utterances:
            audio = utterance.recording.read()
            gain = 10 ** (options.volume_perturbation * rng.uniform(-1, 1) / 20)
            samples = gain * resample(audio.samples, round(audio.rate * speed), folder.sample_rate)
            samples = np.pad(samples, (0, max(shortest - len(samples), 0)))
            heard.append(folder.inputs(Audio(samples, folder.sample_rate, f"dither {rng.integers(1 << 32)}")))
        return heard


def _batch_ends(sorted_frames: Array, budget: int) -> list[int]:
    """Where each minibatch ends. Its size is a power of two, which suits the vector lanes of the objective."""
    ends = [0]
    while ends[-1] < len(sorted_frames):
        size = _MOST_SEQUENCES
        while size > 1 and size * sorted_frames[ends[-1] : ends[-1] + size].max() > budget:
            size //= 2
        ends.append(min(ends[-1] + size, len(sorted_frames)))
    return ends[1:]


def _padded_length(length: int) -> int:
    """Each length has to be planned, so only four in an octave are used: 16, 20, 24, 28, 32, 40 and so on."""
    return round_up(length, 2 ** max(int(math.log2(length)) - 2, 1))


def _draw_ivector(ivectors: Array, rng: np.random.Generator) -> Array:
    """One that a decoder could have. It starts from zero, the prior, and Vosk stays near that until it hears speech."""
    if rng.random() < _PRIOR_IVECTOR_CHANCE:
        return np.zeros_like(ivectors[0])
    return ivectors[rng.integers(len(ivectors))]
