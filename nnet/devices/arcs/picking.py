"""Taking a few columns from each sequence's rows, and adding them back.

Unlike a gather's selection, the table of columns is a matrix, so a recorded command may get a new table at each replay.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from nnet.devices.device import Device, Matrix


class Pick(NamedTuple):
    """narrow[r, i] = scale * wide[r, columns[r % sequences, i]], where `columns` has a row for each sequence.

    A column of -1 gives 0. With `put_back`, scale * narrow is added to those places of `wide` instead, so no row of
    `columns` may name a column twice.
    """

    narrow: Matrix
    wide: Matrix
    columns: Matrix
    scale: float = 1.0
    put_back: bool = False

    def reads(self) -> list[Matrix]:
        return [self.wide, self.columns, self.narrow] if self.put_back else [self.wide, self.columns]

    def writes(self) -> list[Matrix]:
        return [self.wide if self.put_back else self.narrow]

    def mapped(self, replace: Callable[[Matrix], Matrix]) -> Pick:
        return self._replace(narrow=replace(self.narrow), wide=replace(self.wide), columns=replace(self.columns))

    def issue(self, device: Device) -> None:
        device.pick(*self)
