"""The values of a table that have parts: egs, chain egs and FSTs. Only a table that holds them imports this."""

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
    """Those whose numbers are not checked as they are read, as supervision and arcs are."""
    if isinstance(value, ChainExample):
        return value.inputs
    return value if isinstance(value, list) else []


def write(writer: Writer, kind: str, value: Any, compress: bool) -> None:
    """`value` is of the type that goes with `kind`."""
    if kind == "fst":
        write_embedded_fst(writer, value)
    elif kind == "example":
        write_example(writer, value, compress)
    else:
        write_chain_example(writer, value, compress)
