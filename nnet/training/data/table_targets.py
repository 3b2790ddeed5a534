"""The targets of one output of a dataset: how they line up with the frames, and their rows in a minibatch."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from nnet.errors import ConfigError
from nnet.formats.sparse import SparseMatrix
from nnet.formats.tables.table import RandomAccessTable
from nnet.indexes import frames
from nnet.integers import ceil_div
from nnet.network import Network
from nnet.objectives.framewise import TargetNeeds
from nnet.objectives.targets import TargetRows
from nnet.runtime.inputs import checked_array
from nnet.runtime.runner import Runner
from nnet.training.data.dataset import Dataset

_LIKELY_FACTORS = range(2, 9)  # of frame subsampling


class OutputTargets:
    """If the output `pools` over a chunk of at most `longest` frames, it takes one target for the chunk."""

    def __init__(self, network: Network, output: str, criterion: TargetNeeds, data: Dataset, longest: int) -> None:
        self._data, self._criterion = data, criterion
        self._dim, self._lengths = network.dim(output), data.target_lengths[output]
        self.table = data.targets[output]
        if isinstance(self.table, RandomAccessTable):
            self.table.require_unambiguous(self._dim)
        names = data.label_names.get(output, {})
        if len(names) > self._dim and not criterion.takes_any_targets:
            raise ConfigError(f"{self.table.name}: it has {len(names)} names, but '{output}' has dimension {self._dim}")
        runner = network.runner(output)
        self.context = runner.graph.context()
        self._per_utterance = bool((self._lengths == 1).all())
        self.fewest_pooled = _fewest_pooled(runner, longest) if self._per_utterance and longest > 1 else 0
        self.pools = self.fewest_pooled > 0
        self.allows_padding = criterion.allows_padding(_are_labels(data.utterance(0).targets[output]))

    def check_lengths(self, subsampling: int) -> None:
        """Require a target for each frame, each subsampled frame or each utterance."""
        data, subsampled = self._data, ceil_div(self._data.lengths, subsampling)
        wrong = (self._lengths != subsampled) & (self._lengths != data.lengths)
        if self._per_utterance or not wrong.any():
            return
        number = int(wrong.argmax())
        message = f"key '{data.keys[number]}' has {self._lengths[number]} targets, "
        message += f"but {data.lengths[number]} frames of features"
        if subsampling > 1:
            message += f" ({subsampled[number]} when subsampled)"
        raise ConfigError(f"{self.table.name}: {message}{self._subsampling_hint(subsampling)}")

    def _subsampling_hint(self, given: int) -> str:
        errors = {factor: np.abs(ceil_div(self._data.lengths, factor) - self._lengths) for factor in _LIKELY_FACTORS}
        errors[1] = np.abs(self._data.lengths - self._lengths)
        best = min(errors, key=lambda factor: (errors[factor].sum(), factor))
        if best in (1, given) or np.median(errors[best]) > 1:
            return ""
        return f"; for one target in {best} frames, as a chain model has, give --frame-subsampling-factor={best}"

    def checked(self, targets: TargetRows) -> TargetRows:
        """One utterance's targets, checked against the output's dimension."""
        is_free = self._criterion.takes_any_targets
        if isinstance(targets, np.ndarray) and not _are_labels(targets):
            return checked_array(targets, "the targets", 2, targets.shape[-1] if is_free else self._dim)
        labels = targets.columns if isinstance(targets, SparseMatrix) else targets
        if is_free and _are_labels(targets):
            return targets
        outside = (labels < 0) | (labels >= self._dim)
        if outside.any():
            raise ConfigError(f"label {labels[outside.argmax()]} is out of the network's range, 0 to {self._dim - 1}")
        if is_free and isinstance(targets, SparseMatrix):  # so that a function gets one form in all minibatches
            return SparseMatrix(targets.starts, targets.columns, targets.values, self._dim).to_dense()
        return targets

    def of_chunk(self, targets: TargetRows, length: int, output_frames: np.ndarray, subsampling: int) -> TargetRows:
        """A chunk's targets, from those of its utterance, which has `length` frames."""
        if self.pools:
            return targets[:1]
        if self._per_utterance:
            return targets[np.zeros_like(output_frames)]
        return targets[output_frames * subsampling if len(targets) == length else output_frames]


def _are_labels(targets: TargetRows) -> bool:
    return isinstance(targets, np.ndarray) and targets.ndim == 1


def _fewest_pooled(runner: Runner, longest: int) -> int:
    """The fewest frames that give an output, if output frame 0 pools over all of a chunk. Otherwise 0."""

    def frames_used(length: int) -> int:
        inputs = {name: frames(0, length if name == "input" else 1) for name in runner.graph.input_dims}
        try:
            return len(runner.computation(inputs, {"output": frames(0, 1)}).plan.used_keys("input"))
        except ConfigError:
            return 0

    ample = max(longest, 100)
    if frames_used(ample) <= max(ample // 2, sum(runner.graph.context()) + 1):
        return 0
    return next(length for length in range(1, ample + 1) if frames_used(length))


def interleaved(chunks: Sequence[np.ndarray]) -> np.ndarray:
    """Matrices of one shape as a single matrix, in (frame, sequence) order."""
    return np.stack(chunks, axis=1, dtype=np.float32).reshape(-1, chunks[0].shape[1])


class _Entries(NamedTuple):
    rows: np.ndarray
    labels: np.ndarray
    weights: np.ndarray


def target_rows(chunks: Sequence[TargetRows], width: int) -> TargetRows:
    """The chunks' targets in (frame, sequence) order. Frames past a chunk's end, up to `width`, have no targets."""
    dense = [chunk for chunk in chunks if isinstance(chunk, np.ndarray) and chunk.ndim == 2]
    if dense:
        if len(dense) < len(chunks) or len({chunk.shape[1] for chunk in dense}) > 1:
            raise ConfigError("the targets mix labels with dense rows, or rows of several dimensions")
        return interleaved([np.pad(chunk, ((0, width - len(chunk)), (0, 0))) for chunk in dense])
    entries = [_entries(chunk) for chunk in chunks]
    rows = np.concatenate([each.rows * len(chunks) + sequence for sequence, each in enumerate(entries)])
    order = rows.argsort(kind="stable")
    return SparseMatrix(
        starts=np.append(0, np.bincount(rows, minlength=width * len(chunks)).cumsum()),
        columns=np.concatenate([each.labels for each in entries])[order].astype(np.int32),
        values=np.concatenate([each.weights for each in entries])[order].astype(np.float32),
        cols=0,
    )


def _entries(chunk: TargetRows) -> _Entries:
    if isinstance(chunk, SparseMatrix):
        return _Entries(chunk.row_numbers, chunk.columns, chunk.values)
    return _Entries(np.arange(len(chunk)), chunk, np.ones(len(chunk)))
