"""From a dataset to minibatches. An epoch's order follows from the seed and the lengths alone, so it can be resumed."""

from __future__ import annotations

from collections.abc import Mapping
from functools import lru_cache

import numpy as np

from nnet.errors import ConfigError, located
from nnet.indexes import frames
from nnet.integers import ceil_div, round_up_coarsely
from nnet.network import Network
from nnet.objectives.framewise import TargetNeeds
from nnet.runtime.inputs import checked_array
from nnet.training.data.dataset import Dataset, Labelled
from nnet.training.data.minibatch import Minibatch, Rows
from nnet.training.data.table_targets import OutputTargets, interleaved, target_rows
from nnet.training.options import TrainOptions

_CHUNK, _POOLED_CHUNK = 150, 400  # frames, unless the options say otherwise
_JITTER = 0.05  # chunks are sorted by a length that is this uncertain, so that each epoch groups them differently
_READ_PER_CHUNK = 4000  # frames; the chunks of a longer utterance travel in groups, which share one reading of it
_IVECTOR_SLACK = 50  # frames at the end that online i-vectors need not cover, as in Kaldi

_UTTERANCE, _FIRST, _COUNT = range(3)  # the columns of a batch


class TableSource:
    """A batch is an array with a row (utterance, first, count) for each chunk, in output frames.

    Every frame is in exactly one chunk. A chunk that is shorter than its batch is padded with frames of no weight.
    An output that pools gets one target for a chunk, at frame 0. If all outputs pool, a chunk has no context, as in
    nnet-xvector-compute.
    """

    def __init__(
        self, network: Network, data: Dataset, criteria: Mapping[str, TargetNeeds], options: TrainOptions
    ) -> None:
        self._data, self._options, self._input_dims = data, options, network.input_dims
        longest = min(options.frames_per_chunk or _POOLED_CHUNK, int(data.lengths.max()))
        self._outputs = {name: OutputTargets(network, name, criteria[name], data, longest) for name in data.targets}
        if data.ivectors is None and "ivector" in network.input_dims:
            raise ConfigError("the network needs i-vectors")
        if data.ivectors is not None and "ivector" not in network.input_dims:
            raise ConfigError("the network takes no i-vectors")
        outputs = self._outputs.values()
        self._all_pool = all(output.pools for output in outputs)
        self._can_pad = self._all_pool or all(output.allows_padding and not output.pools for output in outputs)
        self._subsampling = 1 if self._all_pool else options.frame_subsampling_factor
        self._left = max(output.context[0] for output in outputs) + options.extra_left_context
        self._right = max(output.context[1] for output in outputs) + options.extra_right_context
        self._narrowest = max(output.fewest_pooled for output in outputs)
        for output in outputs:
            output.check_lengths(self._subsampling)
        frames_per_chunk = options.frames_per_chunk or (_POOLED_CHUNK if self._all_pool else _CHUNK)
        self._widest = ceil_div(frames_per_chunk, self._subsampling)
        self._chunks = _even_chunks(ceil_div(data.lengths, self._subsampling), self._widest)
        self._utterance = lru_cache(maxsize=4)(self._checked_utterance)

    def digest(self) -> str:
        return self._data.digest()

    def contents(self) -> dict[str, str]:
        return self._data.contents()

    def cost(self, batch: np.ndarray) -> int:
        return len(batch) * int(batch[:, _COUNT].max())

    def epoch(self, number: int) -> list[np.ndarray]:
        rng = np.random.default_rng([self._options.srand % 2**64, number])
        chunks = self._by_rough_length(rng)
        new_lengths = np.flatnonzero(np.diff(chunks[:, _COUNT])) + 1
        alike = [chunks] if self._can_pad else np.split(chunks, new_lengths)
        size = self._options.minibatch_size
        batches = [batch for some in alike for batch in np.array_split(some, ceil_div(len(some), size))]
        return [batches[index] for index in rng.permutation(len(batches))]

    def _by_rough_length(self, rng: np.random.Generator) -> np.ndarray:
        """All chunks, sorted by length plus noise. The chunks of one group get the same noise, and so stay together."""
        chunks = self._chunks[np.lexsort((rng.random(len(self._chunks)), self._chunks[:, _UTTERANCE]))]
        utterances, counts = chunks[:, _UTTERANCE], chunks[:, _COUNT]
        place_in_utterance = np.arange(len(chunks)) - utterances.searchsorted(utterances)
        group_size = ceil_div(self._data.lengths[utterances], _READ_PER_CHUNK)
        group = np.cumsum(place_in_utterance % group_size == 0) - 1
        noise = rng.uniform(-1, 1, group[-1] + 1)[group]
        # Without padding, the noise only shuffles the chunks of one length.
        lengths = counts * (1 + _JITTER * noise) if self._can_pad else counts + noise / 4
        return chunks[np.argsort(lengths, kind="stable")]

    def minibatch(self, batch: np.ndarray) -> Minibatch:
        width = int(batch[:, _COUNT].max())
        if self._can_pad:  # a little more, so that a few plans serve all lengths
            width = max(min(round_up_coarsely(width), self._widest), self._narrowest)
        if self._all_pool:
            times = np.arange(width)
        else:
            times = np.arange(-self._left, (width - 1) * self._subsampling + self._right + 1)
        chunks = [self._chunk(times, *chunk) for chunk in batch.tolist()]
        inputs = {"input": Rows(frames(times[0], times[-1] + 1), interleaved([chunk.feats for chunk in chunks]))}
        if self._data.ivectors is not None:
            inputs["ivector"] = Rows(frames(0, 1), np.array([chunk.ivector for chunk in chunks], np.float32))
        targets = {}
        for name, output in self._outputs.items():
            keys = frames(0, 1 if output.pools else width * self._subsampling, self._subsampling)
            targets[name] = Rows(keys, target_rows([chunk.targets[name] for chunk in chunks], len(keys)))
        return Minibatch.from_rows(inputs, targets, len(batch))

    def _chunk(self, times: np.ndarray, number: int, first: int, count: int) -> Labelled:
        """The piece of an utterance, with its features at these times from the chunk's start."""
        feats, targets, ivector = self._utterance(number)
        start = first * self._subsampling
        if self._all_pool:  # the chunk lies in the middle, and its own ends are repeated
            times = np.clip(times - (len(times) - count) // 2, 0, count - 1)
        if ivector is not None and (period := self._options.online_ivector_period):
            middle = start + (count - 1) * self._subsampling // 2
            ivector = ivector[min(middle // period, len(ivector) - 1)]
        output_frames = np.arange(first, first + count)
        wanted = {
            name: output.of_chunk(targets[name], len(feats), output_frames, self._subsampling)
            for name, output in self._outputs.items()
        }
        return Labelled(feats.take(start + times, axis=0, mode="clip"), wanted, ivector)

    def _checked_utterance(self, number: int) -> Labelled:
        data = self._data
        feats, targets, ivector = data.utterance(number)
        key = f"key '{data.keys[number]}'"
        with located(f"{data.feats.name}: {key}"):
            checked_array(feats, "the features", 2, self._input_dims["input"])
        for name, output in self._outputs.items():
            with located(f"{output.table.name}: {key}"):
                targets[name] = output.checked(targets[name])
        if data.ivectors is not None and ivector is not None:
            with located(f"{data.ivectors.name}: {key}"):
                self._check_ivector(ivector, len(feats))
        return Labelled(feats, targets, ivector)

    def _check_ivector(self, ivector: np.ndarray, length: int) -> None:
        period = self._options.online_ivector_period
        checked_array(ivector, "the i-vector", 2 if period else 1, self._input_dims["ivector"])
        if period and length - len(ivector) * period > _IVECTOR_SLACK + period:
            raise ConfigError(f"{len(ivector)} i-vectors, one every {period} frames, do not cover {length} frames")


def _even_chunks(lengths: np.ndarray, size: int) -> np.ndarray:
    """Each utterance in as few chunks of at most `size` as will do: 10 frames with a size of 4 give 3, 3 and 4."""
    counts = ceil_div(lengths, size)
    utterance = np.repeat(np.arange(len(lengths)), counts)
    part = np.arange(len(utterance)) - (counts.cumsum() - counts)[utterance]
    first = lengths[utterance] * part // counts[utterance]
    end = lengths[utterance] * (part + 1) // counts[utterance]
    return np.stack([utterance, first, end - first], axis=1)
