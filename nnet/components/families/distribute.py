"""Spreading blocks of columns over the index x."""

from __future__ import annotations

from typing import Self

import numpy as np

from nnet.components.contract.call import Call
from nnet.components.contract.flags import Property
from nnet.components.families.columns import Reduction
from nnet.devices import Matrix, Selection, gather_rows
from nnet.indexes import Indexes, Keys, locate, pack, time_of, widen, x_of


class DistributeComponent(Reduction):
    """With B blocks of `output-dim` columns, the output at index x is block x mod B of the input at x div B."""

    properties = Property(0)

    def needs(self, outputs: Keys) -> Keys:
        return pack(time_of(outputs), x_of(outputs) // self.group_size)[:, None]

    def layout(self, inputs: Indexes, outputs: Indexes) -> list[Selection]:
        """For each block, the input row of each output row that takes that block."""
        sources = locate(inputs.keys, self.needs(outputs.keys)[:, 0])
        blocks = x_of(outputs.keys) % self.group_size
        tables = (np.where(blocks == block, sources, -1) for block in range(self.group_size))
        return [Selection.of(widen(table, inputs.sequences), inputs.rows) for table in tables]

    def propagate(self, x: Matrix, y: Matrix, call: Call) -> None:
        for number, (block, selection) in enumerate(zip(x.split(self.group_size), call.layout)):
            gather_rows(y, block, selection, add=number > 0)

    def backprop(self, x: Matrix, y: Matrix, dy: Matrix, dx: Matrix | None, to_update: Self | None, call: Call) -> None:
        if dx is None:
            return
        for block, selection in zip(dx.split(self.group_size), call.layout):
            gather_rows(block, dy, selection.T)
