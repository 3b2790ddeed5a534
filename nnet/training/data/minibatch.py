"""What one training step sees: a few sequences that share their frames."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from nnet import limits
from nnet.errors import ConfigError, suggest
from nnet.formats.sparse import SparseMatrix
from nnet.indexes import Keys, frames
from nnet.objectives.base import Supervision
from nnet.objectives.targets import TargetRows, fitted, row_error


class Rows(NamedTuple):
    """The key at position p owns rows p * sequences to (p + 1) * sequences - 1 of the values. Keys are sorted."""

    keys: Keys
    values: np.ndarray | SparseMatrix


@dataclass
class Minibatch:
    """Features for input nodes and supervision for output nodes, by name. See `nnet.indexes` for keys."""

    inputs: dict[str, Rows]
    supervision: dict[str, Supervision[Any]]  # only the objective knows what a target is
    sequences: int
    place: str = ""  # where it came from, for messages
    _checked_for: object = field(default=None, init=False, repr=False, compare=False)  # the nodes that it fits

    @classmethod
    def from_rows(cls, inputs: dict[str, Rows], targets: Mapping[str, Rows], sequences: int) -> Minibatch:
        supervision = {name: Supervision(keys, sequences, values) for name, (keys, values) in targets.items()}
        return cls(inputs, supervision, sequences)

    @classmethod
    def from_arrays(
        cls,
        inputs: ArrayLike | Mapping[str, ArrayLike],
        targets: ArrayLike | Mapping[str, ArrayLike],
        left_context: int = 0,
        subsampling: int = 1,
    ) -> Minibatch:
        """From arrays of [sequence, frame, dim], or of [sequence, dim] for one frame at t = 0.

        Targets may instead be integer labels, of [sequence, frame] or [sequence]. An array without a name belongs
        to `input` or `output`. Inputs start at t = -left_context, and targets are at t = 0, subsampling, ...
        """
        features, wanted, counts = {}, {}, set()
        for name, array in _named(inputs, "input").items():
            counts.add(len(array))
            features[name] = _dense_rows(name, array, -left_context if array.ndim == 3 else 0, 1)
        for name, array in _named(targets, "output").items():
            counts.add(len(array))
            if array.dtype.kind in "iu":
                wanted[name] = _label_rows(name, array, subsampling)
            else:
                wanted[name] = _dense_rows(name, array, 0, subsampling)
        return cls.from_rows(features, wanted, common_count(counts))

    def checked(self, input_dims: Mapping[str, int], outputs: Collection[str]) -> Minibatch:
        """The same data with dense inputs, known to fit these nodes. The objective checks that targets fit."""
        nodes = dict(input_dims), set(outputs)
        if self._checked_for == nodes:  # the thread that read it has done the work
            return self
        for kind, given, known in (("input", self.inputs, input_dims), ("output", self.supervision, outputs)):
            for name in given:
                if name not in known:
                    hint = suggest(name, [*input_dims, *outputs])
                    raise ConfigError(f"the data has '{name}', but the network has no such {kind} node{hint}")
        if not self.inputs or not self.supervision:
            raise ConfigError(f"the data has no {'targets' if self.inputs else 'inputs'}")
        inputs = {name: self._checked_input(name, rows, input_dims[name]) for name, rows in self.inputs.items()}
        for name, (keys, _, target) in self.supervision.items():
            if isinstance(target, TargetRows):
                self._check_rows(name, Rows(keys, target))
        checked = replace(self, inputs=inputs)
        checked._checked_for = nodes
        return checked

    def _checked_input(self, name: str, rows: Rows, dim: int) -> Rows:
        self._check_rows(name, rows)
        values = fitted(name, Supervision(rows.keys, self.sequences, rows.values), dim)
        return Rows(rows.keys, values.to_dense() if isinstance(values, SparseMatrix) else values)

    def _check_rows(self, name: str, rows: Rows) -> None:
        keys, values = rows
        if not len(keys) or not self.sequences or len(values) != len(keys) * self.sequences:
            raise ConfigError(f"'{name}' has {len(values)} rows for {len(keys)} frames of {self.sequences} sequences")
        if (keys[1:] <= keys[:-1]).any():
            raise ConfigError(f"the frames of '{name}' are not in increasing order")
        if isinstance(values, SparseMatrix):
            if not (finite := np.isfinite(values.values)).all():
                row = values.row_numbers[finite.argmin()]
                raise row_error(name, keys, self.sequences, row, "a weight is NaN or infinite")
        elif not (finite := np.isfinite(values)).all():
            raise row_error(name, keys, self.sequences, finite.all(axis=1).argmin(), "NaN or infinity")


def common_count(sequences: set[int]) -> int:
    if len(sequences) != 1:
        raise ConfigError(f"inputs and targets must have one number of sequences, not {sorted(sequences)}")
    return sequences.pop()


def _named(arrays: ArrayLike | Mapping[str, ArrayLike], default: str) -> dict[str, np.ndarray]:
    named = arrays if isinstance(arrays, Mapping) else {default: arrays}
    return {name: np.atleast_1d(array) for name, array in named.items()}


def _dense_rows(name: str, array: np.ndarray, first: int, step: int) -> Rows:
    if array.ndim not in (2, 3) or not array.size or array.dtype.kind not in "fiub":
        raise ConfigError(f"'{name}' must be numbers of shape [sequence, frame, dim] or [sequence, dim]: {array.shape}")
    by_frame = array.swapaxes(0, 1) if array.ndim == 3 else array[None]
    with np.errstate(over="ignore"):
        values = np.ascontiguousarray(by_frame, np.float32).reshape(-1, array.shape[-1])
    return Rows(frames(first, first + len(by_frame) * step, step), values)


def _label_rows(name: str, labels: np.ndarray, step: int) -> Rows:
    if labels.ndim > 2 or not labels.size:
        raise ConfigError(f"the labels of '{name}' must have shape [sequence, frame] or [sequence]: {labels.shape}")
    if np.abs(labels).max() > limits.MAX_DIM:
        raise ConfigError(f"'{name}' has a label past the limit of {limits.MAX_DIM}")
    by_frame = labels.reshape(len(labels), -1).T
    return Rows(frames(0, len(by_frame) * step, step), SparseMatrix.one_hot(by_frame.ravel(), cols=0))
