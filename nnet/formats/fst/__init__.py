"""Reading and writing FSTs, in OpenFst's binary layouts and Kaldi's text form."""

from __future__ import annotations

import math

import numpy as np

from nnet.errors import FormatError
from nnet.formats.fst.header import NO_STATE, FstHeader, Symbols, read_fst_header
from nnet.formats.fst.layouts import BODY_READERS, write_compact_layout, write_vector_layout
from nnet.formats.fst.text import read_text_fst, write_text_fst
from nnet.formats.fst.transducer import Fst
from nnet.formats.io.files import FileOrName, input_name, open_input, open_output
from nnet.formats.io.stream import Reader, Writer
from nnet.formats.text.quoting import shown


def read_fst(rxfilename: FileOrName) -> Fst:
    """A file in the vector, const, compact-acceptor, olabel-lookahead or ngram layout."""
    with open_input(rxfilename) as file:
        return read_binary_fst(Reader(file, input_name(rxfilename), binary=False))


def read_fst_symbols(rxfilename: FileOrName) -> tuple[Symbols | None, Symbols | None]:
    """The input and output symbols in the header of an FST of any layout."""
    with open_input(rxfilename) as file:
        header = read_fst_header(Reader(file, input_name(rxfilename), binary=False))
    return header.input_symbols, header.output_symbols


def read_embedded_fst(reader: Reader) -> Fst:
    """An FST inside a Kaldi object, which is binary or text as the reader is."""
    return read_binary_fst(reader) if reader.binary else _checked(reader, read_text_fst(reader))


def read_binary_fst(reader: Reader) -> Fst:
    return read_fst_body(reader, read_fst_header(reader))


def read_fst_body(reader: Reader, header: FstHeader) -> Fst:
    """The states and arcs that follow `header`."""
    if header.layout not in BODY_READERS:
        known = ", ".join(BODY_READERS)
        raise FormatError(f"{reader.name}: this is an FST of type {shown(header.layout)}; expected one of {known}")
    return _checked(reader, BODY_READERS[header.layout](reader, header))


def _checked(reader: Reader, fst: Fst) -> Fst:
    """Refuse what would send a walk over the FST outside its arrays."""
    if not NO_STATE <= fst.start < fst.num_states:
        raise reader.error(f"the FST is damaged: it starts in state {fst.start}, but has {fst.num_states} states")
    if fst.num_arcs and fst.nextstate.view(np.uint32).max() >= fst.num_states:  # unsigned, so negative is large
        raise reader.error(f"the FST is damaged: an arc leads outside its {fst.num_states} states")
    if fst.ilabel.min(initial=0) < 0 or (fst.olabel is not fst.ilabel and fst.olabel.min(initial=0) < 0):
        raise reader.error("the FST is damaged: an arc has a negative label")
    with np.errstate(invalid="ignore"):
        if not (fst.weight.min(initial=0) > -math.inf and fst.final.min(initial=0) > -math.inf):
            raise reader.error("the FST is damaged: a cost is NaN or minus infinity")
    return fst


def write_fst(wxfilename: FileOrName, fst: Fst) -> None:
    """A file in the vector layout, which every program of Kaldi and OpenFst reads."""
    with open_output(wxfilename) as file:
        write_embedded_fst(Writer(file, binary=True), fst)


def write_embedded_fst(writer: Writer, fst: Fst, compact: bool = False) -> None:
    """`compact` gives a binary acceptor the compact layout, as in chain egs. Text leaves symbol tables out."""
    if not writer.binary:
        write_text_fst(writer, fst)
    elif compact:
        write_compact_layout(writer, fst)
    else:
        write_vector_layout(writer, fst)
