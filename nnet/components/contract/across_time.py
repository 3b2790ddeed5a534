"""Components that read other frames than the one that they compute. They name the frames; the rest is done here."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from nnet import limits
from nnet.components.contract.base import Component
from nnet.devices import Matrix, Selection, assign, gather_rows
from nnet.errors import ConfigError
from nnet.indexes import Indexes, Keys, Mask, distinct, frames, locate, pack, time_of, x_of


class Taps(NamedTuple):
    """For each offset, the input row that goes with the first of the `rows` output rows."""

    starts: list[int]
    rows: int

    def views(self, x: Matrix) -> list[Matrix]:
        return [x.row_range(start, self.rows) for start in self.starts]


class ReadsOffsets(Component, registered=False):
    """Output frame t comes from the input frames t + offset, for each of its `time_offsets`.

    Its `function` gets x as a tuple with the input at each offset. Its own propagate and backprop get those views
    from `call.at_offsets`; they overlap, so backprop adds to dx. At an offset that is not among
    `required_time_offsets`, a missing frame is zeros.
    """

    time_offsets: Sequence[int]

    @property
    def required_time_offsets(self) -> Sequence[int]:
        return self.time_offsets

    @property
    def has_optional_input(self) -> bool:
        return not set(self.time_offsets) <= set(self.required_time_offsets)

    def _validate(self) -> None:
        self.check()  # first, as the offsets may follow from other fields
        offsets, most = self.time_offsets, limits.MAX_CONTEXT
        self.require(len(set(offsets)) == len(offsets) > 0, "it needs one or more time offsets, without repeats")
        self.require(max(map(abs, offsets)) <= most, f"a time offset is past the limit of {most}")
        super()._validate()

    @cached_property
    def _num_offsets(self) -> int:  # type: ignore[override]
        return len(self.time_offsets)

    def needs(self, outputs: Keys) -> Keys:
        return (pack(self.time_offsets)[:, None] + outputs).T

    def computable(self, outputs: Keys, present: Mask) -> Mask:
        if self.has_optional_input:
            present = present[:, np.isin(self.time_offsets, self.required_time_offsets)]
        return np.asarray(present.all(axis=1))

    def arrange(self, inputs: Keys, outputs: Keys) -> tuple[Keys, Keys]:
        """Outputs are padded to evenly spaced times, as Kaldi's are, and inputs so that each offset is a view.

        For outputs at t = 0, 3, 6 and offsets -3, 0, 1, the inputs are t = -3, 0, 3, 6 and then t = 1, 4, 7.
        """
        times, xs = distinct(time_of(outputs)), distinct(x_of(outputs))
        step = int(np.gcd.reduce(np.diff(times)))  # 0 for a single frame

        def grid(first_offset: int, last_offset: int) -> Keys:
            span = range(times[0] + first_offset, times[-1] + last_offset + 1, step or 1)
            if len(span) * len(xs) > limits.MAX_PLAN_INDEXES:
                raise ConfigError(f"{self.type} would need more than the limit of {limits.MAX_PLAN_INDEXES} rows")
            return pack(np.arange(span.start, span.stop, span.step)[:, None], xs).ravel()

        # Offsets that differ by a multiple of the step read the same grid of frames.
        by_phase: dict[int, list[int]] = {}
        for offset in sorted(self.time_offsets):
            phase = offset % step if step else offset
            by_phase.setdefault(phase, []).append(offset)
        input_grids = [grid(offsets[0], offsets[-1]) for offsets in by_phase.values()]
        return np.concatenate(input_grids), grid(0, 0)

    def layout(self, inputs: Indexes, outputs: Indexes) -> Taps:
        read_by_first_output = self.needs(outputs.keys[:1]).T  # [offset, 1]
        starts = (inputs.keys == read_by_first_output).argmax(axis=1)
        return Taps((starts * inputs.sequences).tolist(), outputs.rows)


class Windows(NamedTuple):
    """The input rows that each output row sums. None when that is just its own row."""

    selection: Selection | None

    def sum(self, out: Matrix, rows: Matrix) -> None:
        if self.selection:
            gather_rows(out, rows, self.selection)
        else:
            assign(out, rows)

    def spread(self, out: Matrix, rows: Matrix, add: bool = False) -> None:
        """The transpose of `sum`, for derivatives."""
        if self.selection:
            gather_rows(out, rows, self.selection.T, add=add)
        else:
            assign(out, rows, add=add)


class ReadsWindow(Component, registered=False):
    """An output sums whichever frames of its window exist, and needs at least one. Its layout is `Windows`."""

    input_period: int  # the step in time between the frames of a window
    output_period: int = 1  # a window starts from the output's time, rounded down to a multiple of this

    def window(self) -> range:
        """The offsets in time of the window's frames."""
        raise NotImplementedError

    def needs(self, outputs: Keys) -> Keys:
        window = self.window()
        if len(outputs) * len(window) > limits.MAX_PLAN_INDEXES:
            raise ConfigError(f"{self.type} would look at more than the limit of {limits.MAX_PLAN_INDEXES} frames")
        origins = outputs - pack(time_of(outputs) % self.output_period)
        return origins[:, None] + frames(window.start, window.stop, window.step)

    def computable(self, outputs: Keys, present: Mask) -> Mask:
        return np.asarray(present.any(axis=1))

    def layout(self, inputs: Indexes, outputs: Indexes) -> Windows:
        positions = locate(inputs.keys, self.needs(outputs.keys))
        if np.array_equal(positions, np.arange(len(inputs.keys))[:, None]):
            return Windows(None)
        is_used = (positions >= 0).any(axis=0)
        positions = positions[:, None, is_used]  # [output, sequence, offset]
        rows = np.where(positions < 0, -1, positions * inputs.sequences + np.arange(inputs.sequences)[:, None])
        return Windows(Selection.of(rows.reshape(outputs.rows, -1), inputs.rows))
