"""The text form that an FST has inside Kaldi's text tables and egs."""

from __future__ import annotations

import math
import struct

import numpy as np

from nnet.formats.fst.header import NO_STATE
from nnet.formats.fst.transducer import Fst
from nnet.formats.io.stream import Reader, Writer
from nnet.formats.text.quoting import shown

_SPARE_STATES = 1 << 16  # state numbers that a text may leave unused


def read_text_fst(reader: Reader) -> Fst:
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
        return Fst.from_arcs(start, final, source, ilabel, olabel, weight, nextstate)


def _parse_line(reader: Reader, words: list[bytes]) -> tuple[list[int], float]:
    """The integers of an arc or a final state, and its cost."""
    if len(words) not in (1, 2, 4, 5):
        raise reader.error(f"expected an arc or a final state of an FST, found {shown(b' '.join(words))}")
    count = 1 if len(words) <= 2 else 4
    numbers = reader.parse_ints(words[:count])
    if min(numbers) < 0:
        raise reader.error("the FST is damaged: a state or label is negative")
    return numbers, reader.parse_float(words[count]) if len(words) > count else 0.0


def write_text_fst(writer: Writer, fst: Fst) -> None:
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
