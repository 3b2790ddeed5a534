"""The unit that each phone has between its neighbours: a phonetic tree as a table, for looking up many at once."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from nnet.formats.io.stream import Array

NO_UNIT = -1


@dataclass(frozen=True, eq=False)
class ContextTable:
    """A triphone's unit is `rows[row_of[left, phone], right]`. Phone 0 stands for the edge of the utterance.

    A tree treats most left phones alike, so they share rows, and the table is far smaller than phones ** 3.
    If the tree does not look at the right phone, `rows` has a single column.
    """

    row_of: Array
    rows: Array  # NO_UNIT where the context cannot occur; row 0 has nothing else

    @classmethod
    def of_phones(cls, size: int, width: int, tables: Iterable[tuple[int, Array]]) -> ContextTable:
        """From each phone with its units by [left, right], which are `size` x `width`."""
        row_of = np.zeros((size, size), np.int32)
        numbers = {np.full(width, NO_UNIT, np.int64).tobytes(): 0}
        for phone, units in tables:
            row_of[:, phone] = [numbers.setdefault(row.tobytes(), len(numbers)) for row in units.astype(np.int64)]
        return cls(row_of, np.frombuffer(b"".join(numbers), np.int64).reshape(-1, width))

    @classmethod
    def of_triphones(cls, size: int, left: Array, phone: Array, right: Array, unit: Array) -> ContextTable:
        """From a list of the contexts that occur."""

        def table(chosen: Array) -> Array:
            units = np.full((size, size), NO_UNIT)
            units[left[chosen], right[chosen]] = unit[chosen]
            return units

        return cls.of_phones(size, size, ((each, table(phone == each)) for each in np.unique(phone).tolist()))

    @property
    def looks_right(self) -> bool:
        return self.rows.shape[1] > 1

    @property
    def pairs(self) -> Array:
        """For each [left, phone], whether the phone can follow the left one."""
        return self.row_of > 0

    def unit(self, left: Array, phone: Array, right: Array | int = 0) -> Array:
        return self.rows[self.row_of[left, phone], right if self.looks_right else 0]

    def only(self, pairs: Array) -> ContextTable:
        """The table in which a phone can follow another only where `pairs` says so."""
        return ContextTable(self.row_of * pairs, self.rows)

    @cached_property
    def choices(self) -> tuple[Array, Array]:
        """Each row's distinct units, laid end to end: the bounds of the rows, and the units."""
        ordered = np.sort(self.rows, axis=1)
        is_new = np.diff(ordered, axis=1, prepend=NO_UNIT) != 0
        return np.append(0, is_new.sum(axis=1).cumsum()), ordered[is_new]
