"""A chain model's units. A unit is what a phone sounds like in one context: the pdf of its first frame, and the pdf
of any later frames. It is kept as one number, first_pdf * num_pdfs + loop_pdf.

Kaldi's chain recipes write that HMM in two ways. Since 2016 it has one state, whose self-loop has a pdf of its own.
The earliest recipes have a state for the first frame, and an optional second state with a self-loop.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from nnet.errors import ConfigError
from nnet.formats.io.stream import Array
from nnet.formats.transitions import State, TransitionModel
from nnet.formats.tree import Tree
from nnet.words.lexicon.contexts import NO_UNIT, ContextTable

# Where each state of a chain HMM leads. The last state is final.
_ONE_STATE, _TWO_STATES = [[0, 1], []], [[1, 2], [1, 2], []]


@dataclass(frozen=True, eq=False)
class Units:
    transitions: TransitionModel
    has_two_states: bool

    @classmethod
    def of(cls, transitions: TransitionModel) -> Units:
        """Any other model than a chain model is refused."""
        topology = transitions.topology
        shapes = {phone: _shape(topology.entries[place]) for phone, place in topology.entry_of.items()}
        has_two_states = _TWO_STATES in shapes.values()
        for phone, shape in shapes.items():
            if shape != (_TWO_STATES if has_two_states else _ONE_STATE):
                raise ConfigError(
                    f"this is not a chain model: the HMM of phone {phone} has {len(shape) - 1} states that emit, "
                    "where a chain model's has a pdf for the first frame, and one that repeats"
                )
        return cls(transitions, has_two_states)

    @cached_property
    def phones(self) -> list[int]:
        return np.unique(self.transitions.tuples[:, 0]).tolist()

    @property
    def num_phones(self) -> int:
        """The highest phone. They count from 1."""
        return self.phones[-1]

    @cached_property
    def num_pdfs(self) -> int:
        return self.transitions.num_pdfs

    def of_pdfs(self, first_pdf: Array, loop_pdf: Array) -> Array:
        return first_pdf.astype(np.int64) * self.num_pdfs + loop_pdf

    def pdfs(self, units: Array) -> tuple[Array, Array]:
        """The first pdf and the loop pdf of each unit."""
        return np.divmod(units, self.num_pdfs)

    @cached_property
    def loop_pdf_of_transition(self) -> Array:
        """By transition id: the pdf of the self-loop of the state that it leaves."""
        return self.transitions.tuples[self.transitions.ids.transition_state, -1]

    def _pdf_classes(self, phone: int) -> tuple[int, int]:
        """What the tree calls the first frame of a phone, and its later frames."""
        states = self.transitions.topology.entries[self.transitions.topology.entry_of[phone]]
        return states[0].forward_class, states[-2].self_loop_class

    def _own_pdfs(self, phone: int) -> tuple[Array, Array]:
        """The first pdfs that the transition model allows a phone, and the loop pdfs."""
        rows = self.transitions.tuples[self.transitions.tuples[:, 0] == phone]
        return rows[rows[:, 1] == 0, 2], rows[rows[:, 1] == self.has_two_states, -1]

    def tabulate(self, tree: Tree) -> ContextTable:
        if tree.centre > 1 or tree.width - tree.centre > 2:
            raise ConfigError(f"the tree has a context of {tree.width} phones; a triphone is the widest that is read")
        size = self.num_phones + 1
        width = size if tree.width - tree.centre == 2 else 1
        neighbours = [0, *self.phones]

        def units_of(phone: int) -> Array:
            rights = neighbours[:width]
            first, loop = (tree.pdfs(neighbours, phone, rights, pdf_class) for pdf_class in self._pdf_classes(phone))
            if not all(np.isin(pdfs, own).all() for pdfs, own in zip((first, loop), self._own_pdfs(phone))):
                raise ConfigError(f"the tree is another model's: this one lacks its pdfs for phone {phone}")
            units = np.full((size, width), NO_UNIT)
            units[np.ix_(neighbours, rights)] = self.of_pdfs(first, loop)
            return units

        return ContextTable.of_phones(size, width, ((phone, units_of(phone)) for phone in self.phones))

    def as_tree(self, table: ContextTable) -> Tree:
        """The reverse of `tabulate`.

        Kaldi wants an answer for every context, and counts the pdfs by the highest. So a context that `table` lacks
        gets the phone's unit with the highest pdf.
        """
        pdfs = {}
        for phone in self.phones:
            units = table.rows[table.row_of[:, phone]]
            first, loop = self.pdfs(np.where(units == NO_UNIT, self._highest_unit(phone), units))
            pdfs[phone] = dict(zip(self._pdf_classes(phone), (first, loop)))
        return Tree.of_tables(pdfs)

    def _highest_unit(self, phone: int) -> Array:
        first, loop = self._own_pdfs(phone)
        if self.has_two_states:
            return self.of_pdfs(first.max(), loop.max())
        return self.of_pdfs(first, loop)[np.maximum(first, loop).argmax()]  # one state's pdfs come only in pairs


def _shape(hmm: list[State]) -> list[list[int]]:
    return [sorted(target for target, _ in state.transitions) for state in hmm]
