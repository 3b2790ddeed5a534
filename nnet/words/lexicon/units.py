"""A chain model's units: each is a phone, the pdf of its first frame, and the pdf of any later frames."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from nnet.errors import ConfigError
from nnet.formats.io.stream import Array
from nnet.formats.transitions import TransitionModel
from nnet.formats.tree import Tree

NO_UNIT = -1


@dataclass(frozen=True, eq=False)
class Units:
    """What Kaldi calls transition states. The chain topology has one state, so a phone in context is one unit."""

    phone: Array
    first_pdf: Array
    loop_pdf: Array
    of_transition: Array  # the unit of each transition id; NO_UNIT for 0, which is epsilon
    is_self_loop: Array  # likewise

    @classmethod
    def of(cls, transitions: TransitionModel) -> Units:
        topology, tuples = transitions.topology, transitions.tuples.astype(np.int32)
        for phone, place in topology.entry_of.items():
            states = topology.entries[place]
            if len(states) != 2 or sorted(target for target, _ in states[0].transitions) != [0, 1]:
                raise ConfigError(
                    f"this is not a chain model: the HMM of phone {phone} has {len(states) - 1} states that emit, "
                    "and a chain model's has one, with a self-loop"
                )
        of_transition = np.concatenate([[NO_UNIT], transitions.ids.transition_state[1:]]).astype(np.int32)
        return cls(tuples[:, 0], tuples[:, 2], tuples[:, -1], of_transition, transitions.ids.is_self_loop)

    @property
    def num_phones(self) -> int:
        """The highest phone. They count from 1."""
        return int(self.phone.max())

    @property
    def num_pdfs(self) -> int:
        return int(max(self.first_pdf.max(), self.loop_pdf.max())) + 1

    def tabulate(self, tree: Tree, transitions: TransitionModel) -> Array:
        """The unit of each [left phone, phone], by Kaldi's tree. Left of an utterance's first phone is 0."""
        if tree.width > 2 or tree.centre != tree.width - 1:
            raise ConfigError(
                f"the tree has a context of {tree.width} phones around number {tree.centre}; "
                "only monophones and left biphones are supported"
            )
        rows = zip(self.phone.tolist(), self.first_pdf.tolist(), self.loop_pdf.tolist())
        numbers = {row: number for number, row in enumerate(rows)}
        table = np.full((self.num_phones + 1, self.num_phones + 1), NO_UNIT, np.int32)
        phones = np.unique(self.phone).tolist()
        for phone in phones:
            state = transitions.topology.entries[transitions.topology.entry_of[phone]][0]
            for left in [0, *phones]:
                context = (left, phone)[-tree.width :]
                row = (phone, tree.pdf(context, state.forward_class), tree.pdf(context, state.self_loop_class))
                if row not in numbers:
                    raise ConfigError(f"the tree is another model's: this one lacks its pdfs for phone {phone}")
                table[left, phone] = numbers[row]
        return table

    def as_tree(self, table: Array, transitions: TransitionModel) -> Tree:
        """The reverse of `tabulate`.

        Kaldi wants an answer for every pair, and counts the pdfs by the highest. So a pair that `table` lacks gets the
        phone's unit with the highest pdf.
        """
        pdfs, highest_pdf = {}, np.maximum(self.first_pdf, self.loop_pdf)
        for phone in np.unique(self.phone).tolist():
            any_unit = np.where(self.phone == phone, highest_pdf, -1).argmax()
            state = transitions.topology.entries[transitions.topology.entry_of[phone]][0]
            units = np.where(table[:, phone] == NO_UNIT, any_unit, table[:, phone])
            by_class = {state.forward_class: self.first_pdf[units], state.self_loop_class: self.loop_pdf[units]}
            pdfs[phone] = np.column_stack([by_class[number] for number in sorted(by_class)]).tolist()
        return Tree.of_biphones(pdfs)
