"""From a dataset to minibatches. An epoch's order follows from the seed and the lengths alone, so it can be resumed."""

from __future__ import annotations

from functools import lru_cache
from typing import Any

import numpy as np

from nnet.errors import ConfigError, located
from nnet.formats.sparse import SparseMatrix
from nnet.indexes import frames
from nnet.network import Network
from nnet.runtime.inference import checked_array
from nnet.training.dataset import Dataset, Example
from nnet.training.minibatch import Minibatch, Rows
from nnet.training.options import TrainOptions

_CHUNK, _POOLED_CHUNK = 150, 400
_JITTER = 0.05  # chunks are sorted by a length that is this uncertain, so that they meet new company in each epoch
_READ_PER_CHUNK = 4000  # frames; the chunks of a longer utterance travel in groups, which share one reading of it


class Batcher:
    """A batch is an array with a row (utterance, first, count) for each chunk, in output frames.

    Every frame is in exactly one chunk. A chunk that is shorter than its batch is padded with frames of no weight.
    A network that pools gets one target for a chunk, at frame 0, and no context, as in nnet-xvector-compute.
    """

    def __init__(self, network: Network, data: Dataset, options: TrainOptions) -> None:
        self.data, self._options, self._dims = data, options, (network.input_dims, network.output_dims)
        left, right = network.context()
        if (data.ivectors is None) == ("ivector" in network.input_dims):
            raise ConfigError(
                "the network needs i-vectors" if data.ivectors is None else "the network takes no i-vectors"
            )
        self._per_utterance = bool((data.target_lengths == 1).all())
        longest = min(options.frames_per_chunk or _POOLED_CHUNK, int(data.lengths.max()))
        self._shortest = _shortest_pooled(network, longest) if self._per_utterance and longest > 1 else 0
        self.pools = self._shortest > 0
        self._step = 1 if self.pools else options.frame_subsampling_factor
        self._left, self._right = left + options.extra_left_context, right + options.extra_right_context
        self._can_pad = self.pools or network.objectives["output"] == "linear"
        outputs = -(-data.lengths // self._step)
        self._check_lengths(outputs)
        self._size = -(-(options.frames_per_chunk or (_POOLED_CHUNK if self.pools else _CHUNK)) // self._step)
        self._chunks = _even_chunks(outputs, self._size)
        self._example = lru_cache(maxsize=4)(self._checked_example)

    def _check_lengths(self, outputs: np.ndarray) -> None:
        data = self.data
        wrong = (data.target_lengths != outputs) & (data.target_lengths != data.lengths)
        if wrong.any() and not self._per_utterance:
            number = int(wrong.argmax())
            subsampled = f" ({outputs[number]} when subsampled)" if self._step > 1 else ""
            raise ConfigError(
                f"{data.targets.name}: key '{data.keys[number]}' has {data.target_lengths[number]} targets, "
                f"but {data.lengths[number]} frames of features{subsampled}"
            )

    def epoch(self, number: int) -> list[np.ndarray]:
        rng, chunks = np.random.default_rng([self._options.srand % 2**64, number]), self._chunks
        chunks = chunks[np.lexsort((rng.random(len(chunks)), chunks[:, 0]))]
        rank = np.arange(len(chunks)) - chunks[:, 0].searchsorted(chunks[:, 0])  # within its utterance
        group = np.cumsum(rank % -(-self.data.lengths[chunks[:, 0]] // _READ_PER_CHUNK) == 0) - 1
        noise = rng.uniform(-1, 1, group[-1] + 1)[group]
        sizes = chunks[:, 2] * (1 + _JITTER * noise) if self._can_pad else chunks[:, 2] + noise / 4
        chunks = chunks[np.argsort(sizes, kind="stable")]
        alike = [chunks] if self._can_pad else np.split(chunks, np.flatnonzero(np.diff(chunks[:, 2])) + 1)
        batches = [
            batch for some in alike for batch in np.array_split(some, -(-len(some) // self._options.minibatch_size))
        ]
        return [batches[index] for index in rng.permutation(len(batches))]

    def minibatch(self, batch: np.ndarray) -> Minibatch:
        width = int(batch[:, 2].max())
        if self._can_pad:  # by at most a sixteenth more, so that a few plans serve all lengths
            grain = 1 << max(width.bit_length() - 5, 0)
            width = max(min(-(-width // grain) * grain, self._size), self._shortest)
        times = np.arange(width) if self.pools else np.arange(-self._left, (width - 1) * self._step + self._right + 1)
        feats, targets, ivectors = zip(*(self._chunk(width, times, *chunk) for chunk in batch.tolist()))
        inputs = {"input": Rows(frames(times[0], times[-1] + 1), _interleaved(feats))}
        if self.data.ivectors is not None:
            inputs["ivector"] = Rows(frames(0, 1), np.array(ivectors, np.float32))
        keys = frames(0, 1 if self.pools else width * self._step, self._step)
        return Minibatch(inputs, {"output": Rows(keys, _target_rows(targets, len(keys)))}, len(batch))

    def _chunk(self, width: int, times: np.ndarray, number: int, first: int, count: int) -> tuple[Any, Any, Any]:
        feats, targets, ivector = self._example(number)
        start = first * self._step
        if self.pools:
            rows, wanted = start + np.clip(times - (width - count) // 2, 0, count - 1), np.zeros(1, int)
        else:
            stride = 0 if self._per_utterance else self._step if len(targets) == len(feats) else 1
            rows, wanted = start + times, np.arange(first, first + count) * stride
        if ivector is not None and (period := self._options.online_ivector_period):
            ivector = ivector[min((start + (count - 1) * self._step // 2) // period, len(ivector) - 1)]
        return feats.take(rows, axis=0, mode="clip"), targets[wanted], ivector

    def _checked_example(self, number: int) -> Example:
        (feats, targets, ivector), data, (inputs, outputs) = self.data.example(number), self.data, self._dims
        key = f"key '{data.keys[number]}'"
        with located(f"{data.feats.name}: {key}"):
            checked_array(feats, "the features", 2, inputs["input"])
        with located(f"{data.targets.name}: {key}"):
            targets = _checked_targets(targets, outputs["output"])
        if ivector is not None:
            with located(f"{data.ivectors.name}: {key}"):
                period = self._options.online_ivector_period
                checked_array(ivector, "the i-vector", 1 + bool(period), inputs["ivector"])
                if period and len(feats) - len(ivector) * period > 50 + period:
                    raise ConfigError(
                        f"{len(ivector)} i-vectors, one every {period} frames, do not cover {len(feats)} frames"
                    )
        return Example(feats, targets, ivector)


def balanced(batches: list[np.ndarray], ranks: int, per_round: int) -> list[np.ndarray]:
    """Each round reordered, to even out the work of ranks that take its batches in turn."""
    order = list(batches)
    for start in range(0, len(batches), per_round):
        end = min(start + per_round, len(batches))
        places = [list(range(start + rank, end, ranks)) for rank in range(ranks)]
        by_size = sorted(batches[start:end], key=_padded_frames, reverse=True)
        least = _padded_frames(by_size[-1])
        loads = [least * len(mine) for mine in places]  # a place that is still empty will cost at least this
        for batch in by_size:
            rank = min((rank for rank in range(ranks) if places[rank]), key=loads.__getitem__)
            order[places[rank].pop(0)] = batch
            loads[rank] += _padded_frames(batch) - least
    return order


def _padded_frames(batch: np.ndarray) -> int:
    return len(batch) * int(batch[:, 2].max())


def _shortest_pooled(network: Network, longest: int) -> int:
    """The fewest frames that give an output, if output frame 0 pools over all of a chunk. Otherwise 0."""

    def used(length: int) -> int:
        inputs = {name: frames(0, length if name == "input" else 1) for name in network.input_dims}
        try:
            return len(network.computation(inputs, {"output": frames(0, 1)}).plan.used_keys("input"))
        except ConfigError:
            return 0

    ample = max(longest, 100)
    if used(ample) <= max(ample // 2, sum(network.context()) + 1):
        return 0
    return next(length for length in range(1, ample + 1) if used(length))


def _even_chunks(lengths: np.ndarray, size: int) -> np.ndarray:
    counts = -(-lengths // size)
    utterance = np.repeat(np.arange(len(lengths)), counts)
    part = np.arange(len(utterance)) - (counts.cumsum() - counts)[utterance]
    first, end = (lengths[utterance] * k // counts[utterance] for k in (part, part + 1))
    return np.stack([utterance, first, end - first], axis=1)


def _checked_targets(targets: Any, dim: int) -> Any:
    if isinstance(targets, np.ndarray) and targets.ndim > 1:
        return checked_array(targets, "the targets", 2, dim)
    labels = targets.columns if isinstance(targets, SparseMatrix) else targets
    if (bad := (labels < 0) | (labels >= dim)).any():
        raise ConfigError(f"label {labels[bad.argmax()]} is out of the network's range, 0 to {dim - 1}")
    return targets


def _interleaved(arrays: Any) -> np.ndarray:
    return np.stack(arrays, axis=1, dtype=np.float32).reshape(-1, arrays[0].shape[1])


def _target_rows(chunks: Any, width: int) -> np.ndarray | SparseMatrix:
    """In (frame, sequence) order. Frames past a chunk's end have no targets."""
    if all(isinstance(chunk, np.ndarray) and chunk.ndim == 2 for chunk in chunks):
        return _interleaved([np.pad(chunk, ((0, width - len(chunk)), (0, 0))) for chunk in chunks])
    if any(isinstance(chunk, np.ndarray) and chunk.ndim == 2 for chunk in chunks):
        raise ConfigError("the targets mix labels with dense rows")
    entries = [
        (c.row_numbers, c.columns, c.values) if isinstance(c, SparseMatrix) else (np.arange(len(c)), c, np.ones(len(c)))
        for c in chunks
    ]
    rows = np.concatenate([numbers * len(chunks) + n for n, (numbers, *_) in enumerate(entries)])
    columns, values = (np.concatenate([entry[k] for entry in entries])[rows.argsort(kind="stable")] for k in (1, 2))
    starts = np.append(0, np.bincount(rows, minlength=width * len(chunks)).cumsum())
    return SparseMatrix(starts=starts, columns=columns.astype(np.int32), values=values.astype(np.float32), cols=0)
