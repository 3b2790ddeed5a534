"""From Kaldi's egs to minibatches."""

from __future__ import annotations

import logging
from collections.abc import Generator, Hashable, Sequence
from pathlib import Path
from typing import Any, Protocol, TypeVar

import numpy as np

from nnet import limits
from nnet.errors import ConfigError, located
from nnet.formats.egs import Example, NnetIo
from nnet.formats.io.files import input_name
from nnet.formats.ragged import offsets
from nnet.formats.sparse import SparseMatrix
from nnet.formats.tables.specifiers import parse_rspecifier
from nnet.formats.tables.table import read_table
from nnet.graph.graph import Graph
from nnet.indexes import Keys, pack
from nnet.objectives.base import Objective
from nnet.objectives.framewise import Framewise
from nnet.objectives.targets import fitted
from nnet.overlap import read_ahead
from nnet.training.data.minibatch import Minibatch, Rows, common_count

Eg = TypeVar("Eg", contravariant=True)

log = logging.getLogger("nnet")


class EgsFormat(Protocol[Eg]):
    """What training needs to know about one kind of egs, such as ordinary or chain egs."""

    @property
    def kind(self) -> str:
        """The kind of table that holds these egs; see `read_table`."""

    @property
    def objective(self) -> Objective[Any]: ...

    def shape(self, example: Eg) -> Hashable:
        """Egs of equal shape can be merged."""

    def sequences(self, example: Eg) -> int:
        """The example's sequences: more than 1 if it is merged already."""

    def frame_shift(self, example: Eg, epoch: int, archive_number: int, /) -> int:
        """By how many frames the inputs move against the supervision, in the minibatch that this example starts."""

    def merge(self, examples: Sequence[Eg], frame_shift: int, /) -> Minibatch:
        """A minibatch that is known to fit the network."""


class OrdinaryEgs:
    """The egs of nnet3-get-egs. Whatever is not an input of the network is taken for targets.

    A run gives its `objective`. Without one, each output has its node's, as in Kaldi's programs of one pass.
    """

    kind = "example"

    def __init__(self, network: Graph, objective: Objective[Any] | None = None) -> None:
        self.objective: Objective[Any] = objective or Framewise.of(network)
        self._acts_as_kaldi = objective is None
        self._network, self._input_dims, self._outputs = network, network.input_dims, network.output_dims
        self._seen: set[str] = set()  # the outputs that have had targets

    def shape(self, example: Example) -> Hashable:
        return shape_of_ios(example)

    def sequences(self, example: Example) -> int:
        return len(np.unique(example[0].indexes[:, 0]))

    def frame_shift(self, example: Example, epoch: int, archive_number: int) -> int:
        """A target belongs to exactly its frame, so these egs are never shifted."""
        return 0

    def merge(self, examples: Sequence[Example], frame_shift: int) -> Minibatch:
        rows, sequences = merge_ios(examples)
        inputs = {name: each for name, each in rows.items() if name in self._input_dims}
        targets = {name: each for name, each in rows.items() if name not in inputs}
        minibatch = Minibatch.from_rows(inputs, targets, sequences).checked(self._input_dims, self._outputs)
        if isinstance(self.objective, Framewise):
            self._check_targets(minibatch, self.objective)
        return minibatch

    def _check_targets(self, minibatch: Minibatch, objective: Framewise) -> None:
        """The objective checks these too, but only here can an error name the example."""
        for name, supervision in minibatch.supervision.items():
            if name in objective.criteria and not objective.criteria[name].takes_any_targets:
                fitted(name, supervision, self._outputs[name])
            if name not in self._seen:
                self._check_bounded(name, objective)
                self._seen.add(name)

    def _check_bounded(self, output: str, objective: Framewise) -> None:
        """Kaldi's scripts may train any output for one pass, so the programs that stand in for Kaldi's only warn."""
        try:
            objective.refuse_unbounded(self._network, [output])
        except ConfigError:
            if not self._acts_as_kaldi:
                raise
            log.warning("'%s' does not end in a log-softmax, so its objective is no log-likelihood", output)


def read_egs(
    rspecifier: str | Path, egs_format: EgsFormat[Any], allow_pipes: bool | None = None
) -> Generator[Minibatch, None, None]:
    """Each example, merged or not, as one minibatch. A thread reads ahead."""
    specifier = parse_rspecifier(rspecifier)
    source = specifier.archive or specifier.script

    def minibatches() -> Generator[Minibatch, None, None]:
        for key, example in read_table(rspecifier, egs_format.kind, allow_pipes, finite=False):
            place = f"{input_name(source)}: key '{key}'"
            with located(place):
                minibatch = egs_format.merge([example], 0)
            minibatch.place = place
            yield minibatch

    # Python aborts at exit if a thread still waits on standard input.
    return minibatches() if source == "-" else read_ahead(minibatches())


def shape_of_ios(ios: Sequence[NnetIo]) -> Hashable:
    """A key that is equal for egs that `merge_ios` can merge."""
    return tuple(
        (name, indexes.tobytes(), values.shape[1], isinstance(values, SparseMatrix)) for name, indexes, values in ios
    )


def merge_ios(examples: Sequence[Sequence[NnetIo]]) -> tuple[dict[str, Rows], int]:
    """The rows of egs of one shape by name, and the number of sequences. Those of the first example come first."""
    merged: dict[str, Rows] = {}
    counts = set()
    for ios in zip(*examples):
        name, indexes, _ = ios[0]
        with located(f"'{name}'"):
            if name in merged:
                raise ConfigError("the example has it twice")
            keys, order = _sorted_rows(indexes)
        merged[name] = Rows(keys, _interleaved([io.features for io in ios], order))
        counts.add(order.shape[1] * len(ios))
    return merged, common_count(counts) if merged else 0


def _interleaved(matrices: Sequence[np.ndarray | SparseMatrix], order: np.ndarray) -> np.ndarray | SparseMatrix:
    """Rows by key, then example, then sequence. `order` is each matrix's row for each [key, sequence]."""
    starts = order.size * np.arange(len(matrices))  # of each example's rows in the stack
    rows = (order[:, None, :] + starts[:, None]).ravel()
    if sparse := [matrix for matrix in matrices if isinstance(matrix, SparseMatrix)]:  # then they all are
        return _stacked(sparse)[rows]
    dense = [np.asarray(matrix) for matrix in matrices]
    values = (dense[0] if len(dense) == 1 else np.concatenate(dense)).take(rows, axis=0)
    values.flags.writeable = False  # so a GPU's upload need not take a copy first
    return values


def _stacked(sparse: Sequence[SparseMatrix]) -> SparseMatrix:
    row_lengths = np.concatenate([np.diff(matrix.starts) for matrix in sparse])
    return SparseMatrix(
        starts=offsets(row_lengths),
        columns=np.concatenate([matrix.columns for matrix in sparse]),
        values=np.concatenate([matrix.values for matrix in sparse]),
        cols=sparse[0].cols,
    )


def _sorted_rows(indexes: np.ndarray) -> tuple[Keys, np.ndarray]:
    """From (n, t, x) rows: the keys of one sequence, and the row for each [key, sequence]."""
    if not len(indexes):
        raise ConfigError("it has no rows")
    n, t, x = indexes.T.astype(np.int64)
    if np.abs(x).max() > limits.MAX_X:
        raise ConfigError(f"an index x is past the limit of {limits.MAX_X}")
    keys = pack(t, x)
    order = np.lexsort((n, keys))
    sequences = np.count_nonzero(keys == keys[order[0]])
    if len(keys) % sequences == 0:
        order = order.reshape(-1, sequences)
        keys, n = keys[order], n[order]
        is_grid = (keys == keys[:, :1]).all() and (n == n[0]).all()
        has_no_repeats = np.diff(n[0]).all() and np.diff(keys[:, 0]).all()
        if is_grid and has_no_repeats:
            return keys[:, 0].copy(), order
    raise ConfigError("every sequence must have the same frames, once each, as nnet3-merge-egs gives them")
