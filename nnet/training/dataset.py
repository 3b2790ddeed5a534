"""Utterances with their targets, in tables or arrays. Only their keys and lengths stay in memory."""

from __future__ import annotations

import hashlib
import logging
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from nnet.errors import ConfigError, located
from nnet.formats.sparse import SparseMatrix
from nnet.formats.tables import RandomAccessTable

Source: TypeAlias = Any  # a table's specifier or Path, a RandomAccessTable, a mapping, or a sequence of arrays


class Example(NamedTuple):
    feats: np.ndarray
    targets: np.ndarray | SparseMatrix  # integer labels, or rows
    ivector: np.ndarray | None


class _Arrays:
    """Arrays with a table's methods. A sequence is keyed by position."""

    def __init__(self, values: Any, name: str) -> None:
        self.name = name
        self._values = {str(k): v for k, v in (values.items() if isinstance(values, Mapping) else enumerate(values))}

    def keys(self) -> list[str]:
        return list(self._values)

    def __contains__(self, key: str) -> bool:
        return key in self._values

    def __getitem__(self, key: str) -> Any:
        value = self._values[key]
        return value if isinstance(value, SparseMatrix) else np.asarray(value)

    def rows(self, key: str) -> int:
        value = self[key]
        is_frame = isinstance(value, np.ndarray) and value.ndim <= (value.dtype.kind == "f" or self.name == "feats")
        return 1 if is_frame else len(value)


class Dataset:
    """`lengths` are those of the features, and `target_lengths` those of the targets."""

    def __init__(
        self, stack: ExitStack, feats: Source, targets: Source, ivectors: Source, online: bool, allow_pipes: bool | None
    ) -> None:
        def opened(source: Source, name: str, kind: str) -> Any:
            if isinstance(source, str | Path):
                return stack.enter_context(RandomAccessTable(source, kind, allow_pipes=allow_pipes))
            return source if source is None or isinstance(source, RandomAccessTable) else _Arrays(source, name)

        self.feats, self.targets = opened(feats, "feats", "matrix"), opened(targets, "targets", "auto")
        self.ivectors = opened(ivectors, "ivectors", "matrix" if online else "vector")
        self.keys = self._paired_keys()
        self.lengths = np.array([self.feats.rows(key) for key in self.keys])
        self.target_lengths = np.array([self.targets.rows(key) for key in self.keys])

    def _paired_keys(self) -> list[str]:
        keys, labelled = self.feats.keys(), self.targets.keys()
        if isinstance(self.feats, _Arrays) and len(keys) != len(labelled) and keys[:1] == labelled[:1] == ["0"]:
            raise ConfigError(f"there are {len(keys)} arrays of features, but targets for {len(labelled)}")
        _report(sorted(set(labelled) - set(keys)), self.targets.name, "have no features")
        tests = [("have no targets", self.targets.__contains__), ("are empty", self.feats.rows)]
        if self.ivectors is not None:
            tests.append(("have no i-vector", self.ivectors.__contains__))
        for lack, test in tests:
            _report([key for key in keys if not test(key)], self.feats.name, lack)
            keys = [key for key in keys if test(key)]
        if not keys:
            raise ConfigError(f"{self.feats.name}: no utterance is left to use with {self.targets.name}")
        return keys

    def example(self, number: int) -> Example:
        key = self.keys[number]
        with located(f"key '{key}'" if isinstance(self.feats, _Arrays) else ""):
            targets = self.targets[key]
            if not isinstance(targets, SparseMatrix):
                targets = np.asarray(targets)
                is_labels = targets.dtype.kind in "iub" and targets.ndim <= 1
                targets = np.atleast_1d(targets).astype(np.int64) if is_labels else np.atleast_2d(targets)
            return Example(
                np.atleast_2d(self.feats[key]), targets, None if self.ivectors is None else self.ivectors[key]
            )

    def digest(self) -> str:
        """Of the keys and lengths, and of the first and last utterance."""
        digest = hashlib.sha256("\n".join(self.keys).encode(errors="surrogateescape"))
        for array in (self.lengths, self.target_lengths, *self.example(0)[:2], *self.example(-1)[:2]):
            digest.update((array.columns if isinstance(array, SparseMatrix) else array).tobytes())
        return digest.hexdigest()


def _report(keys: list[str], name: str, lack: str) -> None:
    if keys:
        listed = ", ".join(keys[:3]) + ", ..." * (len(keys) > 3)
        logging.getLogger("nnet").warning("%s: leaving out %d keys that %s: %s", name, len(keys), lack, listed)
