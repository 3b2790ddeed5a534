"""Utterances with their targets, in tables or arrays. Only their keys and lengths stay in memory."""

from __future__ import annotations

import hashlib
import logging
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from nnet.errors import ConfigError, located, suggest
from nnet.formats.sparse import SparseMatrix
from nnet.formats.tables.table import RandomAccessTable
from nnet.objectives.targets import TargetRows

# A table's specifier or Path, an open table, a mapping from keys to arrays, or a sequence of arrays.
Data: TypeAlias = str | Path | RandomAccessTable[Any] | Mapping[Any, Any] | Iterable[Any]

_KEYS_SHOWN = 3


class Labelled(NamedTuple):
    feats: np.ndarray
    targets: dict[str, TargetRows]  # by output; a vector holds integer labels
    ivector: np.ndarray | None


class Arrays:
    """Arrays with a table's methods. A sequence is keyed by position."""

    def __init__(self, values: Iterable[Any], name: str) -> None:
        self.name = name
        self.is_sequence = not isinstance(values, Mapping)
        pairs = values.items() if isinstance(values, Mapping) else enumerate(values)
        self._values = {str(key): value for key, value in pairs}

    def keys(self) -> list[str]:
        return list(self._values)

    def __contains__(self, key: str) -> bool:
        return key in self._values

    def __getitem__(self, key: str) -> Any:
        value = self._values[key]
        return value if isinstance(value, SparseMatrix | str) else np.asarray(value)

    def rows(self, key: str) -> int:
        """A vector is one frame, unless it holds the integer labels of many."""
        value = self[key]
        if isinstance(value, SparseMatrix):
            return len(value)
        if np.ndim(value) == 0:
            return 1
        is_one_frame = value.ndim == 1 and (value.dtype.kind == "f" or self.name == "feats")
        return 1 if is_one_frame else len(value)


Table: TypeAlias = RandomAccessTable[Any] | Arrays


def open_table(
    data: Data, name: str, kind: str, stack: ExitStack, allow_pipes: bool | None, utt2spk: str | Path | None = None
) -> Table:
    """`name` stands for arrays in messages. What is opened here is closed with `stack`."""
    if isinstance(data, str | Path):
        return stack.enter_context(RandomAccessTable(data, kind, utt2spk, allow_pipes))
    if utt2spk:
        raise ConfigError(f"utt2spk needs the {name} as a table's specifier; give arrays by utterance")
    return data if isinstance(data, RandomAccessTable) else Arrays(data, name)


class Dataset:
    """The utterances that are in all the tables. `targets` has a table for each output.

    Labels that are names get their numbers from `label_names`, or else in sorted order.
    """

    def __init__(
        self,
        feats: Table,
        targets: Mapping[str, Table],
        ivectors: Table | None = None,
        label_names: Mapping[str, dict[str, int]] | None = None,
    ) -> None:
        self.feats, self.targets, self.ivectors = feats, targets, ivectors
        self.keys = self._paired_keys()
        self.lengths = self._lengths(feats)
        self.target_lengths = {output: self._lengths(table) for output, table in targets.items()}
        self.label_names = self._numbered_names() if label_names is None else label_names

    def _lengths(self, table: Table) -> np.ndarray:
        return np.array([table.rows(key) for key in self.keys])

    def _paired_keys(self) -> list[str]:
        keys = self.feats.keys()
        needs: list[tuple[str, Callable[[str], object]]] = []
        for output, table in self.targets.items():
            labelled = table.keys()
            are_sequences = all(isinstance(each, Arrays) and each.is_sequence for each in (self.feats, table))
            if are_sequences and len(keys) != len(labelled):
                raise ConfigError(f"there are {len(keys)} arrays of features, but targets for {len(labelled)}")
            _report(sorted(set(labelled) - set(keys)), table.name, "have no features")
            lack = "have no targets" if len(self.targets) == 1 else f"have no targets for '{output}'"
            needs.append((lack, table.__contains__))
        needs.append(("are empty", self.feats.rows))
        if self.ivectors is not None:
            needs.append(("have no i-vector", self.ivectors.__contains__))
        for lack, is_met in needs:
            _report([key for key in keys if not is_met(key)], self.feats.name, lack)
            keys = [key for key in keys if is_met(key)]
        if not keys:
            partners = " and ".join(table.name for table in self.targets.values())
            raise ConfigError(f"{self.feats.name}: no utterance is left to use with {partners}")
        return keys

    def _numbered_names(self) -> dict[str, dict[str, int]]:
        numbers = {}
        for output, table in self.targets.items():
            if isinstance(table[self.keys[0]], str):
                names = sorted({str(table[key]) for key in self.keys})
                numbers[output] = {name: number for number, name in enumerate(names)}
        return numbers

    def utterance(self, number: int) -> Labelled:
        key = self.keys[number]
        targets = {output: self._targets(output, key) for output in self.targets}
        ivector = None if self.ivectors is None else self.ivectors[key]
        return Labelled(np.atleast_2d(self.feats[key]), targets, ivector)

    def _targets(self, output: str, key: str) -> TargetRows:
        table = self.targets[output]
        value = table[key]
        if isinstance(value, SparseMatrix):
            return value
        if isinstance(value, str) or output in self.label_names:
            with located(f"{table.name}: key '{key}'"):
                value = _number_of(str(value), self.label_names.get(output, {}))
        array = np.asarray(value)
        if array.dtype.kind in "iub" and array.ndim <= 1:
            return np.atleast_1d(array).astype(np.int64)
        return np.atleast_2d(array)

    def digest(self) -> str:
        """A quick digest: of the keys and lengths, and of the first and last utterance."""
        digest = hashlib.sha256("\n".join(self.keys).encode(errors="surrogateescape"))
        arrays: list[TargetRows] = [self.lengths, *self.target_lengths.values()]
        for feats, targets, _ in (self.utterance(0), self.utterance(-1)):
            arrays += [feats, *targets.values()]
        for array in arrays:
            digest.update((array.columns if isinstance(array, SparseMatrix) else array).tobytes())
        return digest.hexdigest()

    def ivector_digest(self) -> str:
        """A quick digest of the first and last utterance's i-vectors. It is empty if there are none."""
        if self.ivectors is None:
            return ""
        return hashlib.sha256(b"".join(self.ivectors[self.keys[end]].tobytes() for end in (0, -1))).hexdigest()

    def contents(self) -> dict[str, str]:
        """Digests of all the features, all the targets and all the i-vectors. This reads every utterance."""
        digests = {name: hashlib.sha256() for name in ("features", "targets", "i-vectors")}
        for feats, targets, ivector in map(self.utterance, range(len(self.keys))):
            digests["features"].update(feats.tobytes())
            digests["i-vectors"].update(b"" if ivector is None else ivector.tobytes())
            for rows in targets.values():
                for array in (rows.starts, rows.columns, rows.values) if isinstance(rows, SparseMatrix) else [rows]:
                    digests["targets"].update(array.tobytes())
        return {name: digest.hexdigest() for name, digest in digests.items()}


def _number_of(name: str, numbers: Mapping[str, int]) -> int:
    if name not in numbers:
        raise ConfigError(f"no training utterance has the label '{name}'{suggest(name, numbers)}")
    return numbers[name]


def _report(keys: list[str], name: str, lack: str) -> None:
    if keys:
        shown = keys if len(keys) <= _KEYS_SHOWN else [*keys[:_KEYS_SHOWN], "..."]
        logging.getLogger("nnet").warning(
            "%s: leaving out %d keys that %s: %s", name, len(keys), lack, ", ".join(shown)
        )
