"""Weighted finite-state transducers as arrays, in OpenFst's binary layouts and Kaldi's text form."""

from __future__ import annotations

import math
import struct
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike, NDArray

from nnet.errors import FormatError
from nnet.formats.files import FileOrName, input_name, open_input, open_output
from nnet.formats.openfst import NO_STATE, FstHeader, Symbols, read_fst_header, skip_padding, write_fst_header
from nnet.formats.quoting import shown
from nnet.formats.stream import Reader, Writer

_ARC = np.dtype([("ilabel", "<i4"), ("olabel", "<i4"), ("weight", "<f4"), ("nextstate", "<i4")])
_CONST_STATE = np.dtype([("final", "<f4"), ("first_arc", "<u4"), ("num_arcs", "<u4"), ("num_epsilons", "<u4", 2)])
_COMPACT_ENTRY = np.dtype([("label", "<i4"), ("weight", "<f4"), ("nextstate", "<i4")])
_VECTOR_STATE = np.dtype([("final", "<f4"), ("num_arcs", "<i8")])
_ADD_ON_MAGIC = struct.pack("<i", 446681434)
_NO_LABEL = -1  # marks the compact entry that holds a state's final cost
_EXPANDED, _MUTABLE, _ACCEPTOR = 1, 2, 1 << 16  # properties; OpenFst works the others out when it needs them
_BLOCK = 1 << 20  # bytes of the vector layout that are taken apart at once
_SPARE_STATES = 1 << 16  # state numbers that a text may leave unused


@dataclass(frozen=True, eq=False)
class Fst:
    """The arcs that leave state s are those in `range(first_arc[s], first_arc[s + 1])`.

    Weights are costs: negated log-probabilities. Label 0 is epsilon. Do not change the arrays: an acceptor's two
    arrays of labels may be one, and those of a large const FST are strided views of the file, mapped into memory.
    """

    start: int  # -1 if there are no states
    final: NDArray[np.float32]  # each state's cost of ending there; infinity if it is not final
    first_arc: NDArray[np.int64]
    ilabel: NDArray[np.int32]
    olabel: NDArray[np.int32]
    weight: NDArray[np.float32]
    nextstate: NDArray[np.int32]
    input_symbols: Symbols | None = None
    output_symbols: Symbols | None = None

    @classmethod
    def from_arcs(
        cls,
        start: int,
        final: ArrayLike,
        source: ArrayLike,
        ilabel: ArrayLike,
        olabel: ArrayLike,
        weight: ArrayLike,
        nextstate: ArrayLike,
    ) -> Fst:
        """From arcs in any order, each with the state that it leaves. A state's own arcs keep their order."""
        costs, sources = np.asarray(final, np.float32), np.asarray(source, np.int64)
        order = sources.argsort(kind="stable")
        return cls(
            int(start),
            costs,
            _offsets(np.bincount(sources, minlength=len(costs))),
            np.asarray(ilabel, np.int32)[order],
            np.asarray(olabel, np.int32)[order],
            np.asarray(weight, np.float32)[order],
            np.asarray(nextstate, np.int32)[order],
        )

    @property
    def num_states(self) -> int:
        return len(self.final)

    @property
    def num_arcs(self) -> int:
        return len(self.nextstate)

    @property
    def source(self) -> NDArray[np.int32]:
        """The state that each arc leaves."""
        return np.arange(self.num_states, dtype=np.int32).repeat(np.diff(self.first_arc))

    @property
    def is_acceptor(self) -> bool:
        return self.ilabel is self.olabel or np.array_equal(self.ilabel, self.olabel)


def _offsets(counts: ArrayLike) -> NDArray[np.int64]:
    return np.concatenate([[0], np.cumsum(counts, dtype=np.int64)])


def read_fst(rxfilename: FileOrName) -> Fst:
    """A file in the vector, const, compact-acceptor or olabel-lookahead layout."""
    with open_input(rxfilename) as file:
        return read_binary_fst(Reader(file, input_name(rxfilename), binary=False))


def read_fst_symbols(rxfilename: FileOrName) -> tuple[Symbols | None, Symbols | None]:
    """The input and output symbols in the header of an FST of any layout, such as ngram."""
    with open_input(rxfilename) as file:
        header = read_fst_header(Reader(file, input_name(rxfilename), binary=False))
    return header.input_symbols, header.output_symbols


def read_embedded_fst(reader: Reader) -> Fst:
    """An FST inside a Kaldi object, which is binary or text as the reader is."""
    return read_binary_fst(reader) if reader.binary else _read_text(reader)


def read_binary_fst(reader: Reader) -> Fst:
    return read_fst_body(reader, read_fst_header(reader))


def read_fst_body(reader: Reader, header: FstHeader) -> Fst:
    """What follows `header`."""
    if header.layout not in _BODY_READERS:
        known = ", ".join(_BODY_READERS)
        raise FormatError(f"{reader.name}: this is an FST of type {shown(header.layout)}; expected one of {known}")
    return _checked(reader, _BODY_READERS[header.layout](reader, header))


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


def _read_const(reader: Reader, header: FstHeader) -> Fst:
    """An array of states, then an array of arcs."""
    skip_padding(reader, header)
    states = reader.mapped(_CONST_STATE, header.num_states, f"an FST of {header.num_states} states")
    skip_padding(reader, header)
    arcs = reader.mapped(_ARC, header.num_arcs, f"an FST of {header.num_arcs} arcs")
    first_arc = _offsets(states["num_arcs"])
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
    is_arc = entries["label"] != _NO_LABEL
    (final_entries,) = (~is_arc).nonzero()
    final = np.full(header.num_states, np.inf, np.float32)
    final[first_entry.searchsorted(final_entries, "right") - 1] = entries["weight"][final_entries]
    first_arc = first_entry - final_entries.searchsorted(first_entry)
    label = entries["label"][is_arc]
    columns = label, label, entries["weight"][is_arc], entries["nextstate"][is_arc]
    return Fst(header.start, final, first_arc, *columns, header.input_symbols, header.output_symbols)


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
    return _assembled(header, states["final"].copy(), _offsets(states["num_arcs"]), np.frombuffer(arc_data, _ARC))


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
    starts = _offsets(3 + 4 * np.asarray(counts))
    in_state = np.zeros(starts[-1], bool)
    in_state[starts[:-1, None] + np.arange(3)] = True
    return in_state


def _read_lookahead(reader: Reader, header: FstHeader) -> Fst:
    """A whole const FST, with a header of its own. The tables for looking ahead, which follow it, are left unread."""
    if not reader.skip_prefix(_ADD_ON_MAGIC) or (inner := read_fst_header(reader)).layout != "const":
        raise reader.error("the lookahead FST is truncated or damaged")
    return _read_const(reader, inner)


_BODY_READERS = {
    "vector": _read_vector,
    "const": _read_const,
    "compact_acceptor": _read_compact_acceptor,
    "olabel_lookahead": _read_lookahead,
}


def _read_text(reader: Reader) -> Fst:
    """A line break, then lines of `from to ilabel olabel [cost]` or `state [cost]`, up to an empty line."""
    if reader.peek_line().strip():
        raise reader.unexpected("an FST, which starts on a new line")
    reader.line()
    start = NO_STATE
    finals: dict[int, float] = {}
    arcs = bytearray()  # of source, nextstate, ilabel, olabel and cost, as doubles
    while words := (line := reader.peek_line()).split():
        numbers, cost = _parse_line(reader, words)
        if start == NO_STATE:
            start = numbers[0]
        if len(numbers) == 1:
            finals[numbers[0]] = cost
        else:
            arcs += struct.pack("5d", *numbers, cost)
        reader.advance(len(line))
    reader.advance(len(line))
    source, nextstate, ilabel, olabel, weight = np.frombuffer(arcs).reshape(-1, 5).T
    num_states = 1 + int(max(source.max(initial=-1), nextstate.max(initial=-1), max(finals, default=-1)))
    if num_states > 2 * len(source) + len(finals) + _SPARE_STATES:
        raise reader.error(f"the FST is damaged: it has {len(source)} arcs, and a state numbered {num_states - 1}")
    final = np.full(num_states, np.inf)
    final[list(finals)] = list(finals.values())
    with np.errstate(over="ignore"):
        return _checked(reader, Fst.from_arcs(start, final, source, ilabel, olabel, weight, nextstate))


def _parse_line(reader: Reader, words: list[bytes]) -> tuple[list[int], float]:
    """The integers of an arc or a final state, and its cost."""
    if len(words) not in (1, 2, 4, 5):
        raise reader.error(f"expected an arc or a final state of an FST, found {shown(b' '.join(words))}")
    count = 1 if len(words) <= 2 else 4
    numbers = reader.parse_ints(words[:count])
    if min(numbers) < 0:
        raise reader.error("the FST is damaged: a state or label is negative")
    return numbers, reader.parse_float(words[count]) if len(words) > count else 0.0


def write_fst(wxfilename: FileOrName, fst: Fst) -> None:
    """A file in the vector layout, which every program of Kaldi and OpenFst reads."""
    with open_output(wxfilename) as file:
        write_embedded_fst(Writer(file, binary=True), fst)


def write_embedded_fst(writer: Writer, fst: Fst, compact: bool = False) -> None:
    """`compact` gives a binary acceptor the compact layout, as in chain egs. Text leaves symbol tables out."""
    if not writer.binary:
        _write_text(writer, fst)
    elif compact:
        _write_compact_acceptor(writer, fst)
    else:
        _write_vector(writer, fst)


def _write_header(writer: Writer, fst: Fst, layout: str, properties: int) -> None:
    symbols = fst.input_symbols, fst.output_symbols
    write_fst_header(writer, FstHeader(layout, fst.start, fst.num_states, fst.num_arcs, properties, False, *symbols))


def _write_vector(writer: Writer, fst: Fst) -> None:
    states, arcs = np.empty(fst.num_states, _VECTOR_STATE), np.empty(fst.num_arcs, _ARC)
    states["final"], states["num_arcs"] = fst.final, np.diff(fst.first_arc)
    arcs["ilabel"], arcs["olabel"] = fst.ilabel, fst.olabel
    arcs["weight"], arcs["nextstate"] = fst.weight, fst.nextstate
    in_state = _state_words(states["num_arcs"])
    words = np.empty(len(in_state), "<i4")
    words[in_state], words[~in_state] = states.view("<i4"), arcs.view("<i4")
    _write_header(writer, fst, "vector", _EXPANDED | _MUTABLE)
    writer.file.write(words.view(np.uint8).data)


def _write_compact_acceptor(writer: Writer, fst: Fst) -> None:
    if not fst.is_acceptor:
        raise FormatError("the FST must be an acceptor, but its input and output labels differ")
    is_final = fst.final != np.inf
    arcs, finals = np.empty(fst.num_arcs, _COMPACT_ENTRY), np.empty(is_final.sum(), _COMPACT_ENTRY)
    arcs["label"], arcs["weight"], arcs["nextstate"] = fst.ilabel, fst.weight, fst.nextstate
    finals["label"], finals["weight"], finals["nextstate"] = _NO_LABEL, fst.final[is_final], NO_STATE
    first_entry = fst.first_arc + _offsets(is_final)
    _write_header(writer, fst, "compact_acceptor", _EXPANDED | _ACCEPTOR)
    writer.file.write(first_entry.astype("<u4").tobytes())
    writer.file.write(np.insert(arcs, fst.first_arc[:-1][is_final], finals).tobytes())


def _write_text(writer: Writer, fst: Fst) -> None:
    writer.raw("\n")
    if fst.start != NO_STATE:
        writer.raw(_state_as_text(fst, fst.start))  # the first line says where the FST starts
        for state in range(fst.num_states):
            if state != fst.start:
                writer.raw(_state_as_text(fst, state))
    writer.raw("\n")


def _state_as_text(fst: Fst, state: int) -> str:
    arcs = slice(fst.first_arc[state], fst.first_arc[state + 1])
    columns = (column[arcs].tolist() for column in (fst.nextstate, fst.ilabel, fst.olabel, fst.weight))
    lines = [f"{state}\t{to}\t{ilabel}\t{olabel}{_cost_as_text(cost)}\n" for to, ilabel, olabel, cost in zip(*columns)]
    if fst.final[state] != np.inf or not lines:
        lines.append(f"{state}{_cost_as_text(float(fst.final[state]))}\n")
    return "".join(lines)


def _cost_as_text(cost: float) -> str:
    if cost == 0:
        return ""
    return "\tInfinity" if cost == math.inf else f"\t{cost:.7g}"
