"""How Python passes arguments to compiled code: as a named tuple, with 8 bytes for each field.

One class serves both sides, so they cannot disagree on the order:

    task(function, rows, pack(SumArguments(cols=96, ...)))      # in the caller, the fields are numbers
    args = read_arguments(e, SumArguments)                      # in the code's writer, they are registers

A field may be a record of plain fields, such as `Strided`. The products' records stand beside their code.
"""

from __future__ import annotations

import struct
from functools import cache
from typing import Annotated, Any, NamedTuple, TypeAlias, TypeVar, get_args, get_type_hints

from nnet.devices.cpu.codegen.emitter import Emitter

Integer: TypeAlias = Annotated[Any, "i64"]
Address: TypeAlias = Annotated[Any, "ptr"]
Real: TypeAlias = Annotated[Any, "double"]  # the code gets it as a float

Record = TypeVar("Record", bound=tuple[Any, ...])


class Strided(NamedTuple):
    address: Address
    stride: Integer  # floats from one row to the next


class RepeatedMatrix(NamedTuple):
    """One matrix of a repeated product."""

    address: Address
    stride: Integer
    step: Integer  # floats from one repeat to the next


class SumArguments(NamedTuple):
    """Of `kernel_code.sum_source`."""

    cols: Integer
    add: Integer
    out: Address
    partial_sums: Strided


class GatherArguments(NamedTuple):
    """Of `gather_code.gather_source`. The three tables are those of a `Selection`."""

    cols: Integer
    add: Integer
    starts: Address
    indices: Address
    owners: Address
    out: Strided
    source: Strided
    scale: Real


class ArcTableAddresses(NamedTuple):
    starts: Address
    left: Address
    right: Address
    weights: Address
    shares: Address
    leaks: Address


class ArcArguments(NamedTuple):
    """Of `arc_code.arc_source`. Each matrix has a row for each frame."""

    frames: Integer
    sequences: Integer
    targets: Integer
    tables: ArcTableAddresses
    out: Strided
    left: Strided
    right: Strided
    totals: Strided


def pack(record: tuple[Any, ...]) -> bytes:
    values: list[float] = []
    for field in record:
        if isinstance(field, tuple):
            values += field
        else:
            values.append(field)
    return _layout(type(record)).pack(*values)


def read_arguments(e: Emitter, record: type[Record]) -> Record:
    """Write the code that loads a task's arguments. Returns the record of their registers."""
    return record(*(e.argument(kind) if isinstance(kind, str) else read_arguments(e, kind) for kind in _kinds(record)))


@cache
def _kinds(record: type) -> list[Any]:
    """For each field, its type in LLVM, or the class of the record that it is."""
    hints = get_type_hints(record, include_extras=True).values()
    return [hint if isinstance(hint, type) else get_args(hint)[1] for hint in hints]


@cache
def _layout(record: type) -> struct.Struct:
    codes = {"i64": "q", "ptr": "q", "double": "d"}
    return struct.Struct("".join(codes.get(kind) or _layout(kind).format for kind in _kinds(record)))
