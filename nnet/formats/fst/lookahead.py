"""An `olabel_lookahead` FST whole: a const FST, and for each state the output labels that can come first after it.

A decoder uses those labels to compose the FST with a language model on the fly. They are kept as intervals.
"""

from __future__ import annotations

import struct
from pathlib import Path
from typing import NamedTuple

import numpy as np

from nnet.errors import FormatError
from nnet.formats.fst import read_fst_body
from nnet.formats.fst.header import FstHeader, read_fst_header, write_fst_header
from nnet.formats.fst.layouts import ADD_ON_MAGIC, SORTED_BY_OUTPUT, write_const_layout
from nnet.formats.fst.transducer import Fst
from nnet.formats.io.files import open_input, open_output
from nnet.formats.io.stream import Array, Reader, Writer
from nnet.formats.ragged import offsets

_LAYOUT = "olabel_lookahead"
# Five booleans: there are tables; none for input labels; one for output labels; it is of outputs; no relabelling.
_TABLES_START = bytes([1, 0, 1, 0, 0])
_SIZES = struct.Struct("<iq")  # the label that stands for reaching a final state, and the number of states


class LookaheadFst(NamedTuple):
    fst: Fst  # each state's arcs are sorted by output label
    final_label: int  # a state has this among its labels if it can reach a final state with no output
    interval_counts: Array  # by state
    intervals: Array  # rows of [first label, end), in order, state after state


def read_lookahead_fst(path: Path) -> LookaheadFst:
    with open_input(path) as file:
        reader = Reader(file, str(path), binary=False)
        header = read_fst_header(reader)
        if header.layout != _LAYOUT:
            raise FormatError(f"{path}: expected an FST of type {_LAYOUT}, as mkgraph_lookahead.sh makes")
        fst = read_fst_body(reader, header)
        damaged = reader.error("the FST's tables for looking ahead are missing or damaged")
        if not reader.skip_prefix(_TABLES_START):
            raise damaged
        final_label, states = _SIZES.unpack(reader.take(_SIZES.size, "the tables for looking ahead"))
        numbers = reader.array("<i4", (path.stat().st_size - reader.offset) // 4, "the tables for looking ahead")
    counts = _interval_counts(numbers, fst.num_states)
    if states != fst.num_states or len(counts) != states or (2 * counts + 3).sum() != len(numbers):
        raise damaged
    return LookaheadFst(fst, final_label, counts, numbers[_are_bounds(counts)].reshape(-1, 2))


def _interval_counts(numbers: Array, states: int) -> Array:
    """A state's record is its number of intervals in 64 bits, their bounds, and its number of labels."""
    counts: list[int] = []
    place, words = 0, numbers.view(np.uint32).data
    while place < len(words) and len(counts) < states:
        counts.append(words[place])
        place += 2 * words[place] + 3
    return np.array(counts, np.int64)


def _are_bounds(counts: Array) -> Array:
    """Which numbers of the states' records are the bounds of intervals."""
    starts = offsets(2 * counts + 3)
    are_bounds = np.ones(starts[-1], bool)
    are_bounds[starts[:-1]] = are_bounds[starts[:-1] + 1] = are_bounds[starts[1:] - 1] = False
    return are_bounds


def write_lookahead_fst(path: Path, graph: LookaheadFst) -> None:
    fst, counts = graph.fst, graph.interval_counts
    starts = offsets(2 * counts + 3)
    numbers = np.zeros(starts[-1], "<i4")
    numbers[starts[:-1]] = counts
    numbers[_are_bounds(counts)] = graph.intervals.ravel()
    numbers[starts[1:] - 1] = np.diff(offsets(graph.intervals[:, 1] - graph.intervals[:, 0])[offsets(counts)])
    with open_output(path) as file:
        writer = Writer(file, binary=True)
        write_fst_header(writer, FstHeader(_LAYOUT, fst.start, fst.num_states, fst.num_arcs, SORTED_BY_OUTPUT))
        file.write(ADD_ON_MAGIC)
        write_const_layout(writer, fst, SORTED_BY_OUTPUT)
        file.write(_TABLES_START + _SIZES.pack(graph.final_label, fst.num_states))
        file.write(numbers.view(np.uint8).data)
