"""Rows for components that read their input at fixed offsets in time, laid out so that each offset is a view."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from nnet import limits
from nnet.components.base import Component
from nnet.devices import Matrix
from nnet.errors import ConfigError
from nnet.indexes import Indexes, Keys, distinct, pack, time_of, x_of


class Taps(list[int]):
    """For each offset, the input row that goes with output row 0."""

    def views(self, x: Matrix, rows: int) -> list[Matrix]:
        """For each offset, the `rows` input rows that line up with the output."""
        return [x.row_range(start, rows) for start in self]


class TimeGridComponent(Component, registered=False):
    """Its outputs are padded to evenly spaced times, as Kaldi's are, and its `call.layout` is `Taps`.

    When only every third output is wanted, the inputs are grouped by t mod 3. A missing input is a row of zeros.
    """

    def offsets(self) -> Sequence[int]:
        raise NotImplementedError

    def check(self) -> None:
        super().check()
        offsets = self.offsets()
        self.require(len(set(offsets)) == len(offsets) > 0, "it needs one or more time offsets, without repeats")
        self.require(
            max(map(abs, offsets)) <= limits.MAX_CONTEXT, f"a time offset is past the limit of {limits.MAX_CONTEXT}"
        )

    def needs(self, outputs: Keys) -> Keys:
        return (pack(self.offsets())[:, None] + outputs).T

    def arrange(self, inputs: Keys, outputs: Keys) -> tuple[Keys, Keys]:
        times, xs = distinct(time_of(outputs)), distinct(x_of(outputs))
        step = int(np.gcd.reduce(np.diff(times)))

        def grid(first: int, last: int) -> Keys:
            if (times[-1] + last - times[0] - first) // (step or 1) * len(xs) > limits.MAX_PLAN_INDEXES:
                raise ConfigError(f"{self.type} would need more than the limit of {limits.MAX_PLAN_INDEXES} rows")
            return pack(np.arange(times[0] + first, times[-1] + last + 1, step or 1)[:, None], xs).ravel()

        phases: dict[int, list[int]] = {}
        for offset in sorted(self.offsets()):
            phases.setdefault(offset % step if step else offset, []).append(offset)
        return np.concatenate([grid(group[0], group[-1]) for group in phases.values()]), grid(0, 0)

    def layout(self, inputs: Indexes, outputs: Indexes) -> Taps:
        starts = (inputs.keys == self.needs(outputs.keys[:1]).T).argmax(axis=1)
        return Taps((starts * inputs.sequences).tolist())
