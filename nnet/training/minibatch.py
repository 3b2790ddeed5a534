"""What one training step sees: a few sequences that share their frames."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from nnet import limits
from nnet.errors import ConfigError, located, suggest
from nnet.formats.sparse import SparseMatrix
from nnet.indexes import Keys, frames, pack, time_of

if TYPE_CHECKING:
    from nnet.formats.egs import Example


class Rows(NamedTuple):
    """The key at position p owns rows p * sequences to (p + 1) * sequences - 1 of the values. Keys are sorted."""

    keys: Keys
    values: np.ndarray | SparseMatrix


@dataclass
class Minibatch:
    """Features for input nodes and targets for output nodes, by name. See `nnet.indexes` for keys."""

    inputs: dict[str, Rows]
    targets: dict[str, Rows]
    sequences: int
    place: str = ""  # where it came from, for messages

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
        for name, array in _named(inputs, "input"):
            counts.add(len(array))
            features[name] = _dense_rows(name, array, -left_context if array.ndim == 3 else 0, 1)
        for name, array in _named(targets, "output"):
            counts.add(len(array))
            if array.dtype.kind in "iu":
                wanted[name] = _label_rows(name, array, subsampling)
            else:
                wanted[name] = _dense_rows(name, array, 0, subsampling)
        return cls(features, wanted, _only(counts))

    @classmethod
    def from_example(cls, example: Example, input_dims: Mapping[str, int]) -> Minibatch:
        """From one of Kaldi's egs, merged or not. Whatever `input_dims` does not name is taken for targets."""
        features: dict[str, Rows] = {}
        wanted: dict[str, Rows] = {}
        counts = set()
        for name, indexes, values in example:
            with located(f"'{name}'"):
                if name in features or name in wanted:
                    raise ConfigError("the example has it twice")
                keys, order, sequences = _sorted_rows(indexes)
            counts.add(sequences)
            (features if name in input_dims else wanted)[name] = Rows(keys, values[order])
        return cls(features, wanted, _only(counts))

    def checked(self, input_dims: Mapping[str, int], output_dims: Mapping[str, int]) -> Minibatch:
        """The same data, known to fit nodes of these dims. Inputs are dense, and labels have their node's dim."""
        for kind, given, dims in (("input", self.inputs, input_dims), ("output", self.targets, output_dims)):
            for name in given:
                if name not in dims:
                    hint = suggest(name, [*input_dims, *output_dims])
                    raise ConfigError(f"the data has '{name}', but the network has no such {kind} node{hint}")
        if not self.inputs or not self.targets:
            raise ConfigError(f"the data has no {'targets' if self.inputs else 'inputs'}")
        inputs = {name: self._fitted(name, rows, input_dims[name]) for name, rows in self.inputs.items()}
        for name, (keys, values) in inputs.items():
            if isinstance(values, SparseMatrix):
                inputs[name] = Rows(keys, values.to_dense())
        targets = {name: self._fitted(name, rows, output_dims[name]) for name, rows in self.targets.items()}
        return replace(self, inputs=inputs, targets=targets)

    def _fitted(self, name: str, rows: Rows, dim: int) -> Rows:
        keys, values = rows

        def wrong(row: Any, cause: str) -> ConfigError:
            position, sequence = divmod(int(row), self.sequences)
            return ConfigError(f"'{name}', sequence {sequence}, frame {time_of(keys)[position]}: {cause}")

        if not len(keys) or len(values) != len(keys) * self.sequences or not self.sequences:
            raise ConfigError(f"'{name}' has {len(values)} rows for {len(keys)} frames of {self.sequences} sequences")
        if (keys[1:] <= keys[:-1]).any():
            raise ConfigError(f"the frames of '{name}' are not in increasing order")
        if isinstance(values, SparseMatrix):
            if (bad := (values.columns < 0) | (values.columns >= dim)).any():
                label = values.columns[bad.argmax()]
                raise wrong(values.row_numbers[bad.argmax()], f"label {label} is out of the range 0 to {dim - 1}")
            if (bad := ~np.isfinite(values.values)).any():
                raise wrong(values.row_numbers[bad.argmax()], "a weight is NaN or infinite")
            values = values if values.cols else replace(values, cols=dim)
        elif not np.isfinite(values).all():
            raise wrong(np.isfinite(values).all(axis=1).argmin(), "NaN or infinity")
        if values.shape[1] != dim:
            raise ConfigError(f"'{name}' has dimension {values.shape[1]} in the data, but {dim} in the network")
        return Rows(keys, values)


def _only(counts: set[int]) -> int:
    if len(counts) != 1:
        raise ConfigError(f"inputs and targets must have one number of sequences, not {sorted(counts)}")
    return counts.pop()


def _named(arrays: Any, default: str) -> list[tuple[str, np.ndarray]]:
    named = arrays if isinstance(arrays, Mapping) else {default: arrays}
    return [(name, np.atleast_1d(array)) for name, array in named.items()]


def _dense_rows(name: str, array: np.ndarray, first: int, step: int) -> Rows:
    if array.ndim not in (2, 3) or not array.size or array.dtype.kind not in "fiub":
        raise ConfigError(f"'{name}' must be numbers of shape [sequence, frame, dim] or [sequence, dim]: {array.shape}")
    by_frame = array.swapaxes(0, 1) if array.ndim == 3 else array[None]
    with np.errstate(over="ignore"):
        values = np.ascontiguousarray(by_frame, np.float32).reshape(-1, array.shape[-1])
    return Rows(frames(first, first + len(by_frame) * step, step), values)


def _label_rows(name: str, labels: np.ndarray, step: int) -> Rows:
    """Labels do not say how many classes there are, which 0 columns stands for."""
    if labels.ndim > 2 or not labels.size:
        raise ConfigError(f"the labels of '{name}' must have shape [sequence, frame] or [sequence]: {labels.shape}")
    if np.abs(labels).max() > limits.MAX_DIM:
        raise ConfigError(f"'{name}' has a label past the limit of {limits.MAX_DIM}")
    by_frame = labels.reshape(len(labels), -1).T
    return Rows(frames(0, len(by_frame) * step, step), SparseMatrix.one_hot(by_frame.ravel(), 0))


def _sorted_rows(indexes: np.ndarray) -> tuple[Keys, np.ndarray, int]:
    """From (n, t, x) rows: the keys of one sequence, the rows in (t, x, n) order, and the number of sequences."""
    if not len(indexes):
        raise ConfigError("it has no rows")
    n, t, x = indexes.T.astype(np.int64)
    if np.abs(x).max() > limits.MAX_X:
        raise ConfigError(f"an index x is past the limit of {limits.MAX_X}")
    keys = pack(t, x)
    order = np.lexsort((n, keys))
    keys, n = keys[order], n[order]
    sequences = int(keys.searchsorted(keys[0], "right"))
    if len(keys) % sequences == 0:
        keys, n = keys.reshape(-1, sequences), n.reshape(-1, sequences)
        if (keys == keys[:, :1]).all() and (n == n[0]).all() and np.diff(n[0]).all() and np.diff(keys[:, 0]).all():
            return keys[:, 0].copy(), order, sequences
    raise ConfigError("every sequence must have the same frames, once each, as nnet3-merge-egs gives them")
