"""Multiplying by a random mask in training."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache, cached_property, partial
from typing import Self

import numpy as np

from nnet import limits
from nnet.components.contract.base import Component
from nnet.components.contract.call import Call
from nnet.components.contract.flags import IN_PLACE, Property
from nnet.components.contract.protocols import HasDropout
from nnet.components.fields import BOOL, FLAG, FLOAT, INT, field
from nnet.components.options import Keywords
from nnet.components.summary import settings
from nnet.devices import Expr, Matrix, Selection, assign, fill, gather_columns, gather_rows, kernel, uniform, where
from nnet.devices.replay.recording import Number, from_host, on_host
from nnet.indexes import Indexes, Keys, time_of, widen

ApplyMask = Callable[[Matrix, Matrix], None]  # from a source to a destination

_MASKS = Property.RANDOM | Property.USES_MEMO | IN_PLACE
_MAX_REGIONS = 1000


@kernel
def _drop(x: Expr, seed: Expr, proportion: Expr) -> Expr:
    return x * (uniform(seed) >= proportion)


@kernel
def _drop_and_rescale(seed: Expr, proportion: Expr) -> Expr:
    """A mask whose mean is 1."""
    return where(uniform(seed) >= proportion, 1 / (1 - proportion), 0)


@kernel
def _around_one(seed: Expr, proportion: Expr) -> Expr:
    """Uniform between 1 - 2p and 1 + 2p."""
    return 1 + (4 * uniform(seed) - 2) * proportion


@kernel
def _never_both(seed: Expr, proportion: Expr) -> tuple[Expr, Expr]:
    """Two masks that are not zero together, if p is at most a half."""
    draw = uniform(seed)
    return draw >= proportion, draw < 1 - proportion


class Masking(Component, registered=False):
    """y = x * mask, so dx = dy * mask. Propagate leaves the function that multiplies by the mask as the memo."""

    test_mode: bool
    _varying = ("dropout_proportion",)

    def _draw_mask(self, rows: int, call: Call) -> ApplyMask | None:
        """A function that applies a new mask, or None if there is nothing to mask."""
        raise NotImplementedError

    @property
    def _mask_at_inference(self) -> float:
        return 1.0

    def propagate(self, x: Matrix, y: Matrix, call: Call) -> None:
        call.memo = self._draw_mask(y.rows, call) if call.training and not self.test_mode else None
        self._apply(x, y, call)

    def backprop(self, x: Matrix, y: Matrix, dy: Matrix, dx: Matrix | None, to_update: Self | None, call: Call) -> None:
        if dx is not None:
            self._apply(dy, dx, call)

    def _apply(self, source: Matrix, out: Matrix, call: Call) -> None:
        if call.memo:
            call.memo(source, out)
        else:
            assign(out, source, self._mask_at_inference)


def _multiply(mask: Matrix, source: Matrix, out: Matrix) -> None:
    assign(out, source, mask)


def _seed_and_proportion(component: HasDropout, call: Call) -> Sequence[Number]:
    draws = Call(call.training, call.rng)  # without the memo, which a recording must not keep
    return on_host(lambda: (draws.seed(), component.dropout_proportion))


def _check_proportion(component: Component, proportion: float, key: str = "dropout-proportion") -> None:
    component.require(0 <= proportion <= 1, f"{key} must be from 0 to 1, not {proportion:g}")


class DropoutComponent(Masking):
    """Zeroes each element, or each whole frame, with probability p in training; scales by 1 - p at inference."""

    properties = Property.SIMPLE | _MASKS
    dim: int = field("Dim", INT)
    dropout_proportion: float = field("DropoutProportion", FLOAT)
    dropout_per_frame: bool = field("DropoutPerFrame", BOOL, False, absent=False)
    test_mode: bool = field("TestMode", BOOL, False, absent=False)

    @property
    def _mask_at_inference(self) -> float:
        return 1 - self.dropout_proportion

    def check(self) -> None:
        _check_proportion(self, self.dropout_proportion)

    def details(self) -> list[str]:
        return self._info_of("dim", "dropout_proportion", "dropout_per_frame")

    def _draw_mask(self, rows: int, call: Call) -> ApplyMask | None:
        if not self.dropout_proportion:
            return None
        seed, proportion = _seed_and_proportion(self, call)
        if not self.dropout_per_frame:  # the seed gives the same mask again, so it is never stored
            return lambda source, out: _drop(source, seed, proportion, out=out)
        mask = self.device.empty(rows, 1)
        _drop(1.0, seed, proportion, out=mask)
        return partial(_multiply, mask)

    @classmethod
    def random_config(cls, rng: np.random.Generator) -> Keywords:
        return {
            "dim": rng.integers(1, 70),
            "dropout_proportion": rng.choice([0, 0.125, 0.25, 0.5]),
            "dropout_per_frame": rng.random() < 0.5,
            "test_mode": rng.random() < 0.2,
        }


class _SharedRows:
    """Which row of the mask goes with each row of the input. Inference never asks, so it is worked out on demand."""

    def __init__(self, indexes: Indexes, time_period: int) -> None:
        self.indexes = indexes
        self.time_period = time_period

    @cached_property
    def selection(self) -> Selection:
        keys, sequences = self.indexes
        periods = time_of(keys) // self.time_period if self.time_period else np.zeros_like(keys)
        found, numbers = np.unique(periods, return_inverse=True)
        return Selection.of(widen(numbers, sequences), len(found) * sequences)

    def multiply(self, mask: Matrix, source: Matrix, out: Matrix) -> None:
        if mask.rows == out.rows == self.indexes.sequences:
            assign(out, source, mask)
        elif mask.rows == self.indexes.sequences and source.is_contiguous and out.is_contiguous:
            # Seen with all the sequences of a frame in one row, the mask is a row vector.
            assign(out.blocks(mask.size), source.blocks(mask.size), mask.blocks(mask.size))
        else:
            whole = out.device.empty(*out.shape)
            gather_rows(whole, mask, self.selection)
            assign(out, source, whole)


@cache
def _tiling(width: int, dim: int) -> Selection:
    """A selection that repeats `width` columns to make `dim`."""
    return Selection.of(np.arange(dim) % width, width)


def _band_masks(rng: np.random.Generator, rows: int, bins: int, proportion: float, regions: int) -> np.ndarray:
    """Each row has one band of zeros, which may wrap around. Mirroring a random half of the circle may split it."""
    widths = rng.integers(int(bins * proportion + 0.5) + 1, size=(rows, 1))
    band_starts = rng.integers(bins, size=(rows, 1))
    mask = (np.arange(bins) - band_starts) % bins >= widths
    row, steps = np.arange(rows)[:, None], np.arange(bins // 4)
    for _ in range(regions - 1):
        start = rng.integers(bins, size=(rows, 1))
        left, right = (start + steps) % bins, (start + bins // 2 - steps) % bins
        mask[row, left], mask[row, right] = mask[row, right], mask[row, left]
    return mask.astype(np.float32)


class GeneralDropoutComponent(Masking):
    """Dropout with one mask for a whole sequence, or for each `time-period` of it; y = x at inference.

    The mask is 0 with probability p and otherwise 1 / (1 - p). With `continuous` it is uniform between 1 - 2p and
    1 + 2p, and with `specaugment-max-proportion` it zeroes bands of columns. Blocks of `block-dim` share it.
    """

    properties = _MASKS
    dim: int = field("Dim", INT)
    block_dim: int = field("BlockDim", INT, lambda self: self.dim, about="by default dim")
    time_period: int = field("TimePeriod", INT, 0)
    dropout_proportion: float = field("DropoutProportion", FLOAT, 0.5)
    specaugment_max_proportion: float = field("SpecAugmentMaxProportion", FLOAT, 0.0, omit=True)
    specaugment_max_regions: int = field(
        "SpecAugmentMaxRegions",
        INT,
        1,
        absent=1,
        when=lambda self: self.specaugment_max_proportion and self.specaugment_max_regions != 1,
    )
    test_mode: bool = field("TestMode", FLAG, False, omit=True)
    continuous: bool = field("Continuous", FLAG, False, omit=True)

    def check(self) -> None:
        self.require(self.block_dim > 0 and self.dim % self.block_dim == 0, "block-dim must divide dim")
        self.require(self.time_period >= 0, "time-period cannot be negative")
        _check_proportion(self, self.dropout_proportion)
        _check_proportion(self, self.specaugment_max_proportion, "specaugment-max-proportion")
        if self.specaugment_max_proportion:
            self.require(not self.continuous, "specaugment-max-proportion cannot go with continuous=true")
            regions = self.specaugment_max_regions
            self.require(0 < regions <= _MAX_REGIONS, f"specaugment-max-regions must be from 1 to {_MAX_REGIONS}")

    def details(self) -> list[str]:
        items = self._info_of("dim", "block_dim", "dropout_proportion", "continuous", "specaugment_max_proportion")
        if self.specaugment_max_proportion:
            items += settings(specaugment_max_regions=self.specaugment_max_regions)
        if self.time_period > 0:
            items += settings(time_period=self.time_period)
        return items

    def layout(self, inputs: Indexes, outputs: Indexes) -> _SharedRows:
        return _SharedRows(outputs, self.time_period)

    def _draw_mask(self, rows: int, call: Call) -> ApplyMask | None:
        if not (self.dropout_proportion or self.specaugment_max_proportion):
            return None
        mask = self._block_mask(call.layout.selection.sources, call)
        if self.block_dim != self.dim:
            block, mask = mask, self.device.empty(mask.rows, self.dim)
            gather_columns(mask, block, _tiling(self.block_dim, self.dim))
        return partial(call.layout.multiply, mask)

    def _block_mask(self, rows: int, call: Call) -> Matrix:
        shape = rows, self.block_dim
        if self.specaugment_max_proportion:
            draw = partial(_band_masks, call.rng, *shape, self.specaugment_max_proportion, self.specaugment_max_regions)
            return from_host(self.device, *shape, draw)
        mask = self.device.empty(*shape)
        draw_mask = _around_one if self.continuous else _drop_and_rescale
        draw_mask(*_seed_and_proportion(self, call), out=mask)
        return mask

    @classmethod
    def random_config(cls, rng: np.random.Generator) -> Keywords:
        block_dim = rng.integers(1, 40)
        config: Keywords = {
            "dim": block_dim * rng.integers(1, 4),
            "block_dim": block_dim,
            "time_period": rng.choice([0, 0, 1, 3]),
            "dropout_proportion": rng.choice([0, 0.125, 0.25, 0.5]),
            "test_mode": rng.random() < 0.2,
        }
        if rng.random() < 0.3:
            return config | {"specaugment_max_proportion": 0.4, "specaugment_max_regions": rng.integers(1, 4)}
        return config | {"continuous": rng.random() < 0.5}


class SpecAugmentTimeMaskComponent(Masking):
    """Zeroes runs of up to `time-mask-max-frames` frames, about `zeroed-proportion` of all; y = x at inference."""

    properties = _MASKS
    dim: int = field("Dim", INT)
    zeroed_proportion: float = field("ZeroedProportion", FLOAT, 0.25)
    time_mask_max_frames: int = field("TimeMaskMaxFrames", INT, 10)
    test_mode: bool = field("TestMode", FLAG, False, omit=True)

    def check(self) -> None:
        self.require(0 <= self.zeroed_proportion < 1, "zeroed-proportion must be at least 0 and less than 1")
        longest = limits.MAX_CONTEXT
        self.require(1 < self.time_mask_max_frames <= longest, f"time-mask-max-frames must be from 2 to {longest}")

    def details(self) -> list[str]:
        return self._info_of("dim", "zeroed_proportion", "time_mask_max_frames")

    def layout(self, inputs: Indexes, outputs: Indexes) -> int:
        return outputs.sequences

    def _draw_mask(self, rows: int, call: Call) -> ApplyMask | None:
        if not self.zeroed_proportion:
            return None
        sequences = call.layout
        draw = partial(self._kept_frames, call.rng, rows // sequences, sequences)
        return partial(_multiply, from_host(self.device, rows, 1, draw))

    def _kept_frames(self, rng: np.random.Generator, frames: int, sequences: int) -> np.ndarray:
        """[frames, sequences]: kept and zeroed runs of random lengths alternate."""
        zeroed, longest = self.zeroed_proportion, self.time_mask_max_frames
        longest_kept = int(np.clip(longest * (1 - zeroed) / zeroed + 1e-4, 1, 2**31))  # 1e-4 undoes float32 rounding
        shape = frames // 2 + 1, 2, sequences  # more than enough pairs of a kept and a zeroed run
        lengths = rng.integers(1, [[longest_kept], [longest]], shape, endpoint=True)
        lengths[0, 0] *= rng.random(sequences) < zeroed  # as in Kaldi, most sequences start with a zeroed run
        run_ends = np.minimum(lengths.reshape(-1, sequences).cumsum(axis=0), frames)
        is_switch = np.zeros((frames + 1, sequences), int)
        is_switch[run_ends, np.arange(sequences)] = 1
        return 1 - is_switch[:-1].cumsum(axis=0) % 2

    @classmethod
    def random_config(cls, rng: np.random.Generator) -> Keywords:
        return {
            "dim": rng.integers(1, 70),
            "zeroed_proportion": rng.choice([0, 0.25, 0.5]),
            "time_mask_max_frames": rng.integers(2, 5),
        }


class DropoutMaskComponent(Component):
    """Outputs a dropout mask, or at inference its mean, and reads no input.

    The mask is 0 with probability p and otherwise 1; with `continuous`, uniform between 1 - 2p and 1 + 2p. A mask of
    two or three columns is taken to be for an LSTM's gates, and its first two are not dropped together.
    """

    properties = Property.RANDOM
    dim: int = field("OutputDim", INT, key="output-dim")
    dropout_proportion: float = field("DropoutProportion", FLOAT, 0.5)
    test_mode: bool = field("TestMode", BOOL, False, absent=False)
    continuous: bool = field("Continuous", FLAG, False, omit=True)
    _varying = ("dropout_proportion",)

    def check(self) -> None:
        _check_proportion(self, self.dropout_proportion)

    def details(self) -> list[str]:
        return self._info_of("output_dim", "dropout_proportion", "continuous")

    def needs(self, outputs: Keys) -> Keys:
        return np.empty((len(outputs), 0), np.int64)

    def propagate(self, x: Matrix, y: Matrix, call: Call) -> None:
        proportion = self.dropout_proportion
        if self.test_mode or not call.training or not proportion:
            fill(y, 1.0 if self.continuous else 1 - proportion)
        elif self.continuous:
            _around_one(*_seed_and_proportion(self, call), out=y)
        else:
            _drop(1.0, *_seed_and_proportion(self, call), out=y)
            if self.dim in (2, 3):
                _never_both(*_seed_and_proportion(self, call), out=(y.columns(0, 1), y.columns(1, 1)))

    def backprop(self, x: Matrix, y: Matrix, dy: Matrix, dx: Matrix | None, to_update: Self | None, call: Call) -> None:
        if dx is not None:
            fill(dx, 0.0)

    @classmethod
    def random_config(cls, rng: np.random.Generator) -> Keywords:
        return {
            "output_dim": rng.choice([1, 2, 3, 20]),
            "dropout_proportion": rng.choice([0, 0.125, 0.25, 0.5]),
            "continuous": rng.random() < 0.4,
            "test_mode": rng.random() < 0.2,
        }
