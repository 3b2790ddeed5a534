"""The transition model at the head of a `.mdl`: each phone's HMM, and what each transition id stands for."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from nnet.formats.io.stream import Array, Reader, Writer
from nnet.limits import MAX_DIM

NO_PDF = -1


class State(NamedTuple):
    forward_class: int
    self_loop_class: int
    transitions: list[tuple[int, float]]  # (next state, probability)


@dataclass
class HmmTopology:
    """The HMM of each phone. It is `plain` if each state has one pdf class, for its self-loop and its other arcs."""

    entries: list[list[State]]
    entry_of: dict[int, int]  # phone -> its index in `entries`

    @property
    def plain(self) -> bool:
        return all(state.forward_class == state.self_loop_class for entry in self.entries for state in entry)

    @classmethod
    def read(cls, reader: Reader) -> HmmTopology:
        reader.expect("<Topology>")
        topology = cls._read_binary(reader) if reader.binary else cls._read_text(reader)
        if not topology.entry_of:
            raise reader.error("the topology has no phones")
        for phone, entry in topology.entry_of.items():
            if not 0 < phone <= MAX_DIM or not 0 <= entry < len(topology.entries):
                raise reader.error(f"the topology of phone {phone} is damaged")
        return topology

    @classmethod
    def _read_binary(cls, reader: Reader) -> HmmTopology:
        phones = reader.read_ints()
        entry_of = {phone: entry for phone, entry in enumerate(reader.read_ints()) if entry != -1}
        if phones != list(entry_of):
            raise reader.error("the topology's two lists of phones disagree")
        plain = not reader.skip_prefix(b"\4\xff\xff\xff\xff")  # -1 announces two classes per state

        def state() -> State:
            forward = reader.read_int()
            self_loop = forward if plain else reader.read_int()
            count = reader.read_count("transitions", 10)
            return State(forward, self_loop, [(reader.read_int(), reader.read_float()) for _ in range(count)])

        count = reader.read_count("topology entries", 5)
        entries = [[state() for _ in range(reader.read_count("states", 10))] for _ in range(count)]
        reader.expect("</Topology>")
        return cls(entries, entry_of)

    @classmethod
    def _read_text(cls, reader: Reader) -> HmmTopology:
        topology = cls([], {})
        while not reader.accept("</Topology>"):
            reader.expect("<TopologyEntry>")
            reader.expect("<ForPhones>")
            while not reader.accept("</ForPhones>"):
                if (phone := reader.read_int()) in topology.entry_of:
                    raise reader.error(f"phone {phone} is in the topology twice")
                topology.entry_of[phone] = len(topology.entries)
            states: list[State] = []
            while not reader.accept("</TopologyEntry>"):
                states.append(_read_text_state(reader, len(states)))
            topology.entries.append(states)
        return topology

    def write(self, writer: Writer) -> None:
        writer.token("<Topology>")
        if writer.binary:
            self._write_binary(writer)
        else:
            self._write_text(writer)
        writer.token("</Topology>")
        writer.newline()

    def _write_binary(self, writer: Writer) -> None:
        writer.write_ints(sorted(self.entry_of))
        writer.write_ints(self.entry_of.get(phone, -1) for phone in range(max(self.entry_of) + 1))
        if not (plain := self.plain):
            writer.write_int(-1)
        writer.write_int(len(self.entries))
        for entry in self.entries:
            writer.write_int(len(entry))
            for state in entry:
                writer.write_int(state.forward_class)
                if not plain:
                    writer.write_int(state.self_loop_class)
                writer.write_int(len(state.transitions))
                for target, probability in state.transitions:
                    writer.write_int(target)
                    writer.write_float(probability)

    def _write_text(self, writer: Writer) -> None:
        classes = "<PdfClass> {} " if self.plain else "<ForwardPdfClass> {} <SelfLoopPdfClass> {} "
        writer.newline()
        for place, entry in enumerate(self.entries):
            phones = "".join(f"{phone} " for phone in sorted(self.entry_of) if self.entry_of[phone] == place)
            writer.raw(f"<TopologyEntry> \n<ForPhones> \n{phones}\n</ForPhones> \n")
            for number, state in enumerate(entry):
                writer.raw(f"<State> {number} ")
                if state.forward_class != NO_PDF:
                    writer.raw(classes.format(state.forward_class, state.self_loop_class))
                for target, probability in state.transitions:
                    writer.raw(f"<Transition> {target} ")
                    writer.write_float(probability)
                writer.raw("</State> \n")
            writer.raw("</TopologyEntry> \n")


def _read_text_state(reader: Reader, number: int) -> State:
    reader.expect("<State>")
    if reader.read_int() != number:
        raise reader.error(f"expected state {number}: states are numbered in order")
    forward = self_loop = NO_PDF
    if reader.accept("<PdfClass>"):
        forward = self_loop = reader.read_int()
    elif reader.accept("<ForwardPdfClass>"):
        forward = reader.read_int()
        reader.expect("<SelfLoopPdfClass>")
        self_loop = reader.read_int()
    transitions = []
    while reader.accept("<Transition>"):
        transitions.append((reader.read_int(), reader.read_float()))
    reader.expect("</State>")
    return State(forward, self_loop, transitions)


class TransitionIds(NamedTuple):
    """Arrays by transition id. Ids count from 1; entry 0 stands for epsilon, and holds -1, phone 0 or False."""

    pdf: NDArray[np.int32]
    phone: NDArray[np.int32]
    hmm_state: NDArray[np.int32]  # the state of the phone's HMM that the transition leaves
    next_hmm_state: NDArray[np.int32]
    transition_state: NDArray[np.int32]  # the row of the model's `tuples`
    is_self_loop: NDArray[np.bool_]
    is_final: NDArray[np.bool_]  # whether it enters the HMM's last state, and so ends the phone


@dataclass(eq=False)
class TransitionModel:
    topology: HmmTopology
    tuples: Array  # rows of (phone, state, pdf), or of (phone, state, forward pdf, self-loop pdf)
    log_probs: Array  # by transition id, which counts from 1

    @property
    def num_pdfs(self) -> int:
        return int(self.tuples[:, 2:].max(initial=-1)) + 1

    @property
    def num_transition_ids(self) -> int:
        return len(self.log_probs) - 1

    @cached_property
    def ids(self) -> TransitionIds:
        """What each transition id stands for: `model.ids.pdf[alignment]` gives an alignment's pdfs."""
        rows = [(NO_PDF, 0, -1, -1, -1, False, False)]
        for number, (phone, state, *pdfs) in enumerate(self.tuples.tolist()):
            hmm = self.topology.entries[self.topology.entry_of[phone]]
            forward_pdf, self_loop_pdf = pdfs[0], pdfs[-1]
            for next_state, _ in hmm[state].transitions:
                is_self_loop = next_state == state
                pdf = self_loop_pdf if is_self_loop else forward_pdf
                rows.append((pdf, phone, state, next_state, number, is_self_loop, next_state == len(hmm) - 1))
        columns = np.array(rows, np.int32).T.copy()
        return TransitionIds._make([*columns[:5], *columns[5:].astype(bool)])

    @classmethod
    def read(cls, reader: Reader) -> TransitionModel:
        reader.expect("<TransitionModel>")
        topology = HmmTopology.read(reader)
        tuples = _read_tuples(reader)
        reader.expect("<LogProbs>")
        with np.errstate(all="ignore"):
            model = cls(topology, tuples, reader.read_vector().astype(np.float32))
        model._check(reader)
        reader.expect("</LogProbs>")
        reader.expect("</TransitionModel>")
        return model

    def _check(self, reader: Reader) -> None:
        entries = {phone: self.topology.entries[place] for phone, place in self.topology.entry_of.items()}
        count = 1
        uses = Counter(zip(self.tuples[:, 0].tolist(), self.tuples[:, 1].tolist()))  # a state has a row for each pdf
        for (phone, state), times in uses.items():
            if not 0 <= state < len(entries.get(phone, ())):
                raise reader.error(f"the transition model uses state {state} of phone {phone}, which has no topology")
            count += times * len(entries[phone][state].transitions)
        if count != len(self.log_probs):
            raise reader.error(f"the transition model has {len(self.log_probs)} log-probabilities, and needs {count}")
        if not np.isfinite(self.log_probs).all():
            raise reader.error("the transition model's log-probabilities hold NaN or infinity")

    def write(self, writer: Writer) -> None:
        def line(token: str) -> None:
            writer.token(token)
            writer.newline()

        line("<TransitionModel>")
        self.topology.write(writer)
        count, width = self.tuples.shape
        name = "Triples" if width == 3 else "Tuples"
        writer.token(f"<{name}>")
        writer.write_int(count)
        writer.newline()
        for row in [self.tuples] if writer.binary else self.tuples:
            writer.write_sized_ints(row)
            writer.newline()
        line(f"</{name}>")
        line("<LogProbs>")
        writer.write_vector(self.log_probs)
        line("</LogProbs>")
        line("</TransitionModel>")


def _read_tuples(reader: Reader) -> Array:
    name, width = ("Tuples", 4) if reader.peek_token() == "<Tuples>" else ("Triples", 3)
    reader.expect(f"<{name}>")
    count = reader.read_count("transition states", 5 * width)
    tuples = reader.read_sized_ints(count * width).reshape(count, width)
    reader.expect(f"</{name}>")
    return tuples
