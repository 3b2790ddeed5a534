"""The values of a table that have parts: egs, chain egs and FSTs. Imported late, as few tables hold them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from nnet.formats.chain_egs import ChainExample, read_chain_example, write_chain_example
from nnet.formats.egs import Example, NnetIo, read_example, write_example
from nnet.formats.fst import Fst, read_embedded_fst, write_embedded_fst
from nnet.formats.io.stream import Reader, Writer

Structure = Example | ChainExample | Fst

READERS: dict[str, Callable[[Reader], Structure]] = {
    "example": read_example,
    "chain": read_chain_example,
    "fst": read_embedded_fst,
}


def kind_of(value: object) -> str | None:
    match value:
        case list([NnetIo(), *_]):
            return "example"
        case ChainExample():
            return "chain"
        case Fst():
            return "fst"
    return None


def matrices_of(value: Structure) -> list[NnetIo]:
    """The matrices of an example, to be checked for NaN. Supervision and arcs are checked as they are read."""
    if isinstance(value, ChainExample):
        return value.inputs
    return value if isinstance(value, list) else []


def write(writer: Writer, kind: str, value: Any, compress: bool) -> None:
    """Write an FST, an example or a chain example, as `kind` says."""
    if kind == "fst":
        write_embedded_fst(writer, value)
    elif kind == "example":
        write_example(writer, value, compress)
    else:
        write_chain_example(writer, value, compress)
