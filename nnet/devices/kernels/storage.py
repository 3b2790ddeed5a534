"""The types in which a buffer can hold its numbers.

A kernel is written once for all of them: it computes in float32, a load widens, and a store rounds to the nearest.
"""

from __future__ import annotations

from typing import NamedTuple


class StorageType(NamedTuple):
    name: str
    size: int  # of a number, in bytes


FLOAT32 = StorageType("float32", 4)
BF16 = StorageType("bf16", 2)  # the upper half of a float32: the same range, with 8 significant bits
