"""The bodies of OpenFst's binary layouts, which follow the header."""

from __future__ import annotations

import struct
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import ArrayLike, NDArray

from nnet.errors import FormatError
from nnet.formats.fst.header import (
    NO_STATE,
    PLAIN_HEADER_END,
    FstHeader,
    plain_header_start,
    read_fst_header,
    skip_padding,
    write_fst_header,
)
from nnet.formats.fst.lists import FstList
from nnet.formats.fst.ngram import read_ngram_layout
from nnet.formats.fst.transducer import Fst
from nnet.formats.io.stream import Reader, Writer
from nnet.formats.ragged import offsets

_ARC = np.dtype([("ilabel", "<i4"), ("olabel", "<i4"), ("weight", "<f4"), ("nextstate", "<i4")])
_CONST_STATE = np.dtype([("final", "<f4"), ("first_arc", "<u4"), ("num_arcs", "<u4"), ("num_epsilons", "<u4", 2)])
_COMPACT_ENTRY = np.dtype([("label", "<i4"), ("weight", "<f4"), ("nextstate", "<i4")])
_VECTOR_STATE = np.dtype([("final", "<f4"), ("num_arcs", "<i8")])
ADD_ON_MAGIC = struct.pack("<i", 446681434)
_NO_LABEL = -1  # marks the compact entry that holds a state's final cost
_EXPANDED, _MUTABLE, _ACCEPTOR = 1, 2, 1 << 16  # properties; OpenFst works the others out when it needs them
SORTED_BY_INPUT, SORTED_BY_OUTPUT = _EXPANDED | 1 << 28, _EXPANDED | 1 << 30  # each state's arcs, by that label
_BLOCK = 1 << 20  # bytes of the vector layout that are taken apart at once
_COMPACT_START = plain_header_start("compact_acceptor")
_USUAL_ACCEPTOR, _MAX_LIST = 1 << 10, 1 << 26  # bytes


def _read_const(reader: Reader, header: FstHeader) -> Fst:
    """An array of states, then an array of arcs."""
    skip_padding(reader, header)
    states = reader.mapped(_CONST_STATE, header.num_states, f"an FST of {header.num_states} states")
    skip_padding(reader, header)
    arcs = reader.mapped(_ARC, header.num_arcs, f"an FST of {header.num_arcs} arcs")
    first_arc = offsets(states["num_arcs"])
    if first_arc[-1] != header.num_arcs or (first_arc[:-1] != states["first_arc"]).any():
        raise reader.error("the FST is damaged: its states do not share out its arcs")
    return _assembled(header, states["final"].copy(), first_arc, arcs)


def _assembled(header: FstHeader, final: NDArray[np.float32], first_arc: NDArray[np.int64], arcs: NDArray) -> Fst:
    columns = arcs["ilabel"], arcs["olabel"], arcs["weight"], arcs["nextstate"]
    return Fst(header.start, final, first_arc, *columns, header.input_symbols, header.output_symbols)


def _read_compact_acceptor(reader: Reader, header: FstHeader) -> Fst:
    """The offset of each state's entries, then the entries: its final cost, if it has one, and its arcs."""
    skip_padding(reader, header)
    first_entry = reader.array("<u4", header.num_states + 1, f"an FST of {header.num_states} states").astype(np.int64)
    if first_entry[0] or (first_entry[1:] < first_entry[:-1]).any():
        raise reader.error("the FST is damaged: its states do not share out its arcs")
    skip_padding(reader, header)
    entries = reader.array(_COMPACT_ENTRY, int(first_entry[-1]), f"an FST of {header.num_arcs} arcs")
    return Fst(header.start, *_from_compact_entries(first_entry, entries), header.input_symbols, header.output_symbols)


def _from_compact_entries(
    first_entry: NDArray, entries: NDArray
) -> tuple[NDArray, NDArray, NDArray, NDArray, NDArray, NDArray]:
    """The arrays of an `Fst`, in its order."""
    is_arc = entries["label"] != _NO_LABEL
    (final_entries,) = (~is_arc).nonzero()
    final = np.full(len(first_entry) - 1, np.inf, np.float32)
    final[first_entry.searchsorted(final_entries, "right") - 1] = entries["weight"][final_entries]
    first_arc = first_entry - final_entries.searchsorted(first_entry)
    label = entries["label"][is_arc]
    return final, first_arc, label, label, entries["weight"][is_arc], entries["nextstate"][is_arc]


def read_compact_list(reader: Reader, count: int) -> FstList | None:
    """`count` compact acceptors in a row, taken apart all at once, as Kaldi writes them in chain egs.

    If any is unusual, damaged or empty, it gives None and consumes nothing: reading them one by one names the fault.
    """
    if not (pieces := _peek_compact_pieces(reader, count)):
        return None
    starts, state_counts = np.array(pieces.starts), np.array(pieces.state_counts)
    entry_counts = np.frombuffer(b"".join(pieces.entry_ends), "<u4").astype(np.int64)
    entry_counts -= np.frombuffer(b"".join(pieces.entry_starts), "<u4")
    if entry_counts.min() < 0:
        return None
    entries = np.frombuffer(b"".join(pieces.entries), _COMPACT_ENTRY)
    final, first_arc, label, _, weight, nextstate = _from_compact_entries(offsets(entry_counts), entries)
    arcs_in_each = np.diff(first_arc[offsets(state_counts)])
    with np.errstate(invalid="ignore"):
        is_sound = (
            arcs_in_each.min() > 0
            and label.min() >= 0
            and (nextstate.view(np.uint32) < state_counts.repeat(arcs_in_each)).all()  # unsigned: negative is large
            and entries["weight"].min() > -np.inf
        )
    if not is_sound:
        return None
    reader.advance(pieces.size)
    return FstList(starts, state_counts, final, np.diff(first_arc), label, label, weight, nextstate)


@dataclass
class _CompactPieces:
    """Each list has an item for each acceptor."""

    starts: list[int] = field(default_factory=list)
    state_counts: list[int] = field(default_factory=list)
    entry_starts: list[bytes] = field(default_factory=list)  # for each state, the offset of its first entry
    entry_ends: list[bytes] = field(default_factory=list)
    entries: list[bytes] = field(default_factory=list)
    size: int = 0  # of all the acceptors, in bytes


def _peek_compact_pieces(reader: Reader, count: int) -> _CompactPieces | None:
    pieces, data = _CompactPieces(), b""

    def reaches(end: int) -> bool:
        """It waits on a pipe only for the bytes that are needed."""
        nonlocal data
        if len(data) < end <= _MAX_LIST and len(reader.peek(end)) == end:
            data = reader.available(2 * end + _USUAL_ACCEPTOR * count)
        return len(data) >= end

    for _ in range(count):
        table = pieces.size + len(_COMPACT_START) + PLAIN_HEADER_END.size
        if not reaches(table) or not data.startswith(_COMPACT_START, pieces.size):
            return None
        start, states, arcs = PLAIN_HEADER_END.unpack_from(data, table - PLAIN_HEADER_END.size)
        entries = table + 4 * (states + 1)
        if not 0 <= start < states or arcs < 0 or not reaches(entries) or not data.startswith(bytes(4), table):
            return None
        pieces.size = entries + _COMPACT_ENTRY.itemsize * int.from_bytes(data[entries - 4 : entries], "little")
        if not reaches(pieces.size):
            return None
        pieces.starts.append(start)
        pieces.state_counts.append(states)
        pieces.entry_starts.append(data[table : entries - 4])
        pieces.entry_ends.append(data[table + 4 : entries])
        pieces.entries.append(data[entries : pieces.size])
    return pieces


def _read_vector(reader: Reader, header: FstHeader) -> Fst:
    """Each state's final cost and number of arcs, followed by those arcs."""
    state_data, arc_data = bytearray(), bytearray()
    counted = header.num_states != NO_STATE
    left = header.num_states if counted else 1 << 31
    while left and (counted or reader.peek(1)):
        block, counts = _take_states(reader, left)
        words = np.frombuffer(block, "<i4")
        in_state = _state_words(counts)
        state_data += words[in_state].data
        arc_data += words[~in_state].data
        left -= len(counts)
    states = np.frombuffer(state_data, _VECTOR_STATE)
    return _assembled(header, states["final"].copy(), offsets(states["num_arcs"]), np.frombuffer(arc_data, _ARC))


def _take_states(reader: Reader, most: int) -> tuple[bytes, list[int]]:
    """The bytes of one or more whole states of the vector layout, and the number of arcs in each."""
    state_size, arc_size = _VECTOR_STATE.itemsize, _ARC.itemsize
    unpack_count = struct.Struct("<4xQ").unpack_from
    if len(first_state := reader.peek(state_size)) < state_size:
        raise reader.cut_short("an FST")
    counts = list(unpack_count(first_state))
    end = state_size + arc_size * counts[0]
    reader.require(end, f"an FST state with {counts[0]} arcs")
    block = reader.available(min(_BLOCK, 256 * most))
    while len(counts) < most and end + state_size <= len(block):
        (count,) = unpack_count(block, end)
        size = state_size + arc_size * count
        if end + size > len(block):
            break
        counts.append(count)
        end += size
    return reader.take(end, "an FST"), counts


def _state_words(counts: ArrayLike) -> NDArray[np.bool_]:
    """Which 4-byte words of the vector layout belong to a state (three each) and not to an arc (four each)."""
    starts = offsets(3 + 4 * np.asarray(counts))
    in_state = np.zeros(starts[-1], bool)
    in_state[starts[:-1, None] + np.arange(3)] = True
    return in_state


def _read_lookahead(reader: Reader, header: FstHeader) -> Fst:
    """A whole const FST, with a header of its own. The tables for looking ahead, which follow it, are left unread."""
    if not reader.skip_prefix(ADD_ON_MAGIC) or (inner := read_fst_header(reader)).layout != "const":
        raise reader.error("the lookahead FST is truncated or damaged")
    return _read_const(reader, inner)


BODY_READERS = {
    "vector": _read_vector,
    "const": _read_const,
    "compact_acceptor": _read_compact_acceptor,
    "olabel_lookahead": _read_lookahead,
    "ngram": read_ngram_layout,
}


def _write_header(writer: Writer, fst: Fst, layout: str, properties: int) -> None:
    symbols = fst.input_symbols, fst.output_symbols
    write_fst_header(writer, FstHeader(layout, fst.start, fst.num_states, fst.num_arcs, properties, False, *symbols))


def _arc_records(fst: Fst) -> NDArray:
    arcs = np.empty(fst.num_arcs, _ARC)
    arcs["ilabel"], arcs["olabel"] = fst.ilabel, fst.olabel
    arcs["weight"], arcs["nextstate"] = fst.weight, fst.nextstate
    return arcs


def write_const_layout(writer: Writer, fst: Fst, properties: int) -> None:
    states = np.empty(fst.num_states, _CONST_STATE)
    states["final"], states["first_arc"], states["num_arcs"] = fst.final, fst.first_arc[:-1], np.diff(fst.first_arc)
    for side, labels in enumerate((fst.ilabel, fst.olabel)):
        states["num_epsilons"][:, side] = np.diff(offsets(labels == 0)[fst.first_arc])
    _write_header(writer, fst, "const", properties)
    writer.file.write(states.view(np.uint8).data)
    writer.file.write(_arc_records(fst).view(np.uint8).data)


def write_vector_layout(writer: Writer, fst: Fst) -> None:
    states, arcs = np.empty(fst.num_states, _VECTOR_STATE), _arc_records(fst)
    states["final"], states["num_arcs"] = fst.final, np.diff(fst.first_arc)
    in_state = _state_words(states["num_arcs"])
    words = np.empty(len(in_state), "<i4")
    words[in_state], words[~in_state] = states.view("<i4"), arcs.view("<i4")
    _write_header(writer, fst, "vector", _EXPANDED | _MUTABLE)
    writer.file.write(words.view(np.uint8).data)


def write_compact_layout(writer: Writer, fst: Fst) -> None:
    if not fst.is_acceptor:
        raise FormatError("the FST must be an acceptor, but its input and output labels differ")
    is_final = fst.final != np.inf
    arcs, finals = np.empty(fst.num_arcs, _COMPACT_ENTRY), np.empty(is_final.sum(), _COMPACT_ENTRY)
    arcs["label"], arcs["weight"], arcs["nextstate"] = fst.ilabel, fst.weight, fst.nextstate
    finals["label"], finals["weight"], finals["nextstate"] = _NO_LABEL, fst.final[is_final], NO_STATE
    first_entry = fst.first_arc + offsets(is_final)
    _write_header(writer, fst, "compact_acceptor", _EXPANDED | _ACCEPTOR)
    writer.file.write(first_entry.astype("<u4").tobytes())
    writer.file.write(np.insert(arcs, fst.first_arc[:-1][is_final], finals).tobytes())
