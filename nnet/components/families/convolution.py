"""Convolution over time and height. On a CPU it is products of views, and on a GPU one product of gathered patches."""

from __future__ import annotations

from collections.abc import Iterator
from functools import cached_property
from itertools import pairwise, product
from typing import NamedTuple, Self

import numpy as np

from nnet import limits
from nnet.components.config_keys import config_key
from nnet.components.contract.across_time import ReadsOffsets
from nnet.components.contract.call import Call
from nnet.components.contract.flags import Property
from nnet.components.contract.protocols import ExportsItself, OnnxGraph
from nnet.components.contract.updatable import UpdatableComponent
from nnet.components.families.block_affine import joint_gradient
from nnet.components.families.gathered_patches import GatheredPatches
from nnet.components.families.height_windows import HeightWindows
from nnet.components.fields import BOOL, FLOAT, INT, INT_PAIRS, INTS, VECTOR, field, marker, parameter
from nnet.components.options import Keywords, Options
from nnet.components.summary import parameter_stats, settings
from nnet.devices import Matrix, Repeat, assign, matmul
from nnet.formats.text.config import to_ints
from nnet.integers import ceil_div
from nnet.optim.gradients import Fisher, Summed


class _Strip(NamedTuple):
    """A range of output heights that each read the same neighbouring offsets, and so make one repeated product."""

    tap: int  # which of the time offsets
    num_heights: int
    x_start: int  # the first columns, for the lowest of those heights
    y_start: int
    weights_start: int
    width: int  # the columns that it reads, of x and of the weights


def _to_pairs(text: str) -> list[tuple[int, int]]:
    pairs = sorted(to_ints(pair) for pair in text.split(";"))
    if any(len(pair) != 2 for pair in pairs):
        raise ValueError("expected time,height pairs separated by semicolons")
    return [(time, height) for time, height in pairs]


def _runs(pairs: list[tuple[int, int]]) -> list[list[int]]:
    """The places of the offsets, in groups that have one time and consecutive heights."""
    runs: list[list[int]] = []
    for number, (time, height) in enumerate(pairs):
        if runs and pairs[number - 1] == (time, height - 1):
            runs[-1].append(number)
        else:
            runs.append([number])
    return runs


class TimeHeightConvolutionComponent(ReadsOffsets, ExportsItself, UpdatableComponent):
    """A convolution over time and height. A row holds all the filters of height 0, then of height 1, and so on.

    Heights outside the input, and missing frames at offsets that are not required, are zero.
    """

    properties = (
        Property.UPDATABLE
        | Property.REORDERS_INDEXES
        | Property.BACKPROP_ADDS
        | Property.BACKPROP_NEEDS_INPUT
        | Property.INPUT_CONTIGUOUS
        | Property.OUTPUT_CONTIGUOUS
    )
    _model = marker("Model")
    _opening = marker("ConvolutionModel")
    num_filters_in: int = field("NumFiltersIn", INT)
    num_filters_out: int = field("NumFiltersOut", INT)
    height_in: int = field("HeightIn", INT)
    height_out: int = field("HeightOut", INT)
    height_subsample_out: int = field("HeightSubsampleOut", INT, 1)
    pairs: list[tuple[int, int]] = field("Offsets", INT_PAIRS)  # (time, height)
    required_time_offsets: list[int] = field("RequiredTimeOffsets", INTS, key=False)
    _closing = marker("/ConvolutionModel")
    linear_params: Matrix = parameter("LinearParams")
    bias_params: Matrix = parameter("BiasParams", VECTOR)
    max_memory_mb: float = field("MaxMemoryMb", FLOAT, 200.0)
    use_natural_gradient: bool = field("UseNaturalGradient", BOOL, True)
    num_minibatches_history: float = field("NumMinibatchesHistory", FLOAT, 4.0)
    alpha_in: float = field("AlphaInOut", FLOAT, 4.0)
    alpha_out: float = field(None, FLOAT, 4.0)
    rank_in: int = field("RankInOut", INT, -1, about="which means half of the size of a filter, up to 80")
    rank_out: int = field(None, INT, -1, about="which means half of num-filters-out, up to 80")
    _time_offsets = config_key(about="required, unless there are offsets")
    _height_offsets = config_key(about="likewise; each goes with each time offset")
    _offsets = config_key(about="time,height pairs separated by semicolons")
    _required_time_offsets = config_key(about="by default all")
    _param_stddev = config_key(about="by default 1 / sqrt(the size of a filter)")
    _bias_stddev = config_key(0.0)
    _init_unit = config_key(False, about="whether to start as the identity")

    @property
    def input_dim(self) -> int:
        return self.height_in * self.num_filters_in

    @property
    def output_dim(self) -> int:
        return self.height_out * self.num_filters_out

    @property
    def time_offsets(self) -> list[int]:  # type: ignore[override]
        return sorted({time for time, _ in self.pairs})

    def initialize(self, options: Options) -> None:
        if "offsets" in options:
            self.pairs = options.take("offsets", _to_pairs)
        else:
            times, heights = options.integers("time-offsets"), options.integers("height-offsets")
            self.require(len(times) * len(heights) <= limits.MAX_TERMS, f"more offsets than {limits.MAX_TERMS}")
            self.pairs = list(product(times, heights))
        self.require(self.pairs, "it needs one or more offsets")
        self.required_time_offsets = options.integers("required-time-offsets", self.time_offsets)
        num_filters, filter_size = options.dim("num-filters-out"), options.dim("num-filters-in") * len(self.pairs)
        stddev = options.number("param-stddev", -1.0)
        weights = options.normal((num_filters, filter_size), stddev if stddev >= 0 else filter_size**-0.5)
        if options.boolean("init-unit"):
            square = self.num_filters_in == self.num_filters_out
            self.require(square and (0, 0) in self.pairs, "init-unit needs the offset 0,0 and equal numbers of filters")
            weights = np.eye(num_filters, filter_size, self.pairs.index((0, 0)) * self.num_filters_in)
        self.linear_params = self.device.matrix(weights)
        self.bias_params = self.device.matrix(options.normal((num_filters,), options.number("bias-stddev")))
        if self.rank_in < 0:
            self.rank_in = min(80, filter_size // 2 + 1)
        if self.rank_out < 0:
            self.rank_out = min(80, (num_filters + 1) // 2)

    def check(self) -> None:
        super().check()
        sizes = self.num_filters_in, self.num_filters_out, self.height_in, self.height_out, self.height_subsample_out
        self.require(min(*sizes, self.rank_in, self.rank_out) > 0, "filters, heights and ranks must be positive")
        self.require(self.pairs == sorted(set(self.pairs)), "the offsets must be in increasing order")
        required = set(self.required_time_offsets)
        are_offsets = required and required <= set(self.time_offsets)
        self.require(are_offsets, "required-time-offsets must be some of the offsets")
        shape = self.num_filters_out, self.num_filters_in * len(self.pairs)
        fit = self.linear_params.shape == shape and self.bias_params.cols == self.num_filters_out
        self.require(fit, "the parameters do not fit")
        for _, height in self.pairs:
            self.require(self._heights_reading(height), f"no output can use the height offset {height}")
        self.require(min(self.alpha_in, self.alpha_out) >= 0, "alpha cannot be negative")

    def details(self) -> list[str]:
        items = super().details()
        items[-1] += f" num-filters-in={self.num_filters_in}"  # Kaldi prints no comma here
        items += settings(num_filters_out=self.num_filters_out, height_in=self.height_in, height_out=self.height_out)
        items += settings(height_subsample_out=self.height_subsample_out)
        offsets = " ".join(f"{time},{height}" for time, height in self.pairs)
        required = ",".join(map(str, self.required_time_offsets))
        items += [f"{{time,height}}-offsets=[{offsets}]", f"required-time-offsets=[{required}]"]
        items += settings(input_dim=self.input_dim, output_dim=self.output_dim)
        items += parameter_stats("filter-params", self.linear_params)
        items += parameter_stats("bias-params", self.bias_params, mean=True)
        items += settings(num_params=self.num_parameters, max_memory_mb=self.max_memory_mb)
        items += settings(use_natural_gradient=int(self.use_natural_gradient))
        if self.use_natural_gradient:
            items += settings(num_minibatches_history=self.num_minibatches_history)
            items += settings(rank_in=self.rank_in, rank_out=self.rank_out, alpha=self.alpha_in)
        return items

    def _heights_reading(self, offset: int) -> range:
        """The output heights h for which the input has the height h * step + offset."""
        step = self.height_subsample_out
        return range(max(0, ceil_div(-offset, step)), min(self.height_out, ceil_div(self.height_in - offset, step)))

    @cached_property
    def _strips(self) -> list[_Strip]:
        return [strip for run in _runs(self.pairs) for strip in self._strips_of(run)]

    def _strips_of(self, run: list[int]) -> Iterator[_Strip]:
        """Height offsets -1, 0 and 1 give three strips: the lowest height, which lacks -1; the middle; and the top."""
        readers = {number: self._heights_reading(self.pairs[number][1]) for number in run}
        edges = sorted({edge for heights in readers.values() for edge in (heights.start, heights.stop)})
        for low, high in pairwise(edges):
            if used := [number for number in run if low in readers[number]]:
                time, lowest_offset = self.pairs[used[0]]
                yield _Strip(
                    tap=self.time_offsets.index(time),
                    num_heights=high - low,
                    x_start=(low * self.height_subsample_out + lowest_offset) * self.num_filters_in,
                    y_start=low * self.num_filters_out,
                    weights_start=used[0] * self.num_filters_in,
                    width=len(used) * self.num_filters_in,
                )

    @cached_property
    def _x_step(self) -> int:
        """The columns of x from one output height to the next."""
        return self.height_subsample_out * self.num_filters_in

    @cached_property
    def _windows(self) -> HeightWindows | None:
        """The faster way on a CPU, for the usual shape of convolution. Strips serve for any shape."""
        heights = range(self.pairs[0][1], self.pairs[-1][1] + 1)
        is_grid = len(self.time_offsets) > 1 and self.pairs == list(product(self.time_offsets, heights))
        step = self.height_subsample_out
        if not is_grid or 0 not in heights or self.height_in != step * self.height_out:
            return None
        windows = HeightWindows(self.num_filters_in, self.num_filters_out, self.height_out, step, heights)
        return windows if windows.suits() else None

    @cached_property
    def _patches(self) -> GatheredPatches:
        offsets = tuple((self.time_offsets.index(time), height) for time, height in self.pairs)
        return GatheredPatches(self.num_filters_in, self.height_in, self.height_out, self.height_subsample_out, offsets)

    def propagate(self, x: Matrix, y: Matrix, call: Call) -> None:
        taps, filters = call.at_offsets(x), self.num_filters_out
        if y.device.prefers_large_products:
            self._patches.propagate(taps, y, self.linear_params, self.bias_params)
            return
        if self._windows and x.is_contiguous:
            self._windows.propagate(taps, y, self.linear_params, self.bias_params)
            return
        assign(y.blocks(filters), self.bias_params)
        for strip in self._strips:
            x_strip = taps[strip.tap].columns(strip.x_start, strip.width)
            y_strip = y.columns(strip.y_start, filters)
            weights = self.linear_params.columns(strip.weights_start, strip.width)
            repeat = Repeat(strip.num_heights, a=self._x_step, c=filters)
            matmul(y_strip, x_strip, weights.T, plus=y_strip, repeat=repeat)

    def backprop(self, x: Matrix, y: Matrix, dy: Matrix, dx: Matrix | None, to_update: Self | None, call: Call) -> None:
        is_contiguous = all(matrix.is_contiguous for matrix in (x, dx) if matrix)
        patches = self._patches if dy.device.prefers_large_products else None
        windows = self._windows if is_contiguous and not patches else None
        shares = windows.split_derivative(dy) if windows else []
        if dx and patches:
            patches.add_input_derivative(call.at_offsets(dx), dy, self.linear_params)
        elif dx and windows:
            windows.add_input_derivative(call.at_offsets(dx), shares, self.linear_params)
        elif dx:
            self._add_input_derivative(dy, call.at_offsets(dx))
        if to_update and to_update.learning_rate:
            gradient, d_weights = joint_gradient(self.linear_params, dy.blocks(self.num_filters_out))
            if patches:
                patches.add_gradient(d_weights, dy, call.at_offsets(x))
            elif windows:
                windows.add_gradient(d_weights, shares, call.at_offsets(x))
            else:
                self._add_weight_gradient(d_weights, dy, call.at_offsets(x))
            to_update.add_gradient(Summed(to_update.linear_params, to_update.bias_params, gradient, *self._fishers()))

    def _add_input_derivative(self, dy: Matrix, d_taps: list[Matrix]) -> None:
        filters = self.num_filters_out
        for strip in self._strips:
            dx_strip = d_taps[strip.tap].columns(strip.x_start, strip.width)
            weights = self.linear_params.columns(strip.weights_start, strip.width)
            repeat = Repeat(strip.num_heights, a=filters, c=self._x_step)
            matmul(dx_strip, dy.columns(strip.y_start, filters), weights, plus=dx_strip, repeat=repeat)

    def _add_weight_gradient(self, d_weights: Matrix, dy: Matrix, taps: list[Matrix]) -> None:
        filters = self.num_filters_out
        for strip in self._strips:
            x_strip = taps[strip.tap].columns(strip.x_start, strip.width)
            d_strip = d_weights.columns(strip.weights_start, strip.width)
            repeat = Repeat(strip.num_heights, a=filters, b=self._x_step)
            matmul(d_strip, dy.columns(strip.y_start, filters).T, x_strip, plus=d_strip, repeat=repeat)

    def _fishers(self) -> tuple[Fisher | None, Fisher | None]:
        if not self.use_natural_gradient:
            return None, None
        return (
            Fisher("in", self.rank_in, alpha=self.alpha_in, num_minibatches_history=self.num_minibatches_history),
            Fisher("out", self.rank_out, alpha=self.alpha_out, num_minibatches_history=self.num_minibatches_history),
        )

    def export(self, graph: OnnxGraph, inputs: list[str]) -> str:
        """A convolution over height, whose channels are the filters at each time offset."""
        heights = [height for _, height in self.pairs]
        lowest = min(0, *heights)
        size = max(heights) - lowest + 1
        weights = np.zeros((self.num_filters_out, len(inputs), self.num_filters_in, size))
        for (time, height), block in zip(self.pairs, self.linear_params.split(len(self.pairs))):
            weights[:, self.time_offsets.index(time), :, height - lowest] = block.numpy()
        images = [graph("Reshape", tap, [-1, self.height_in, self.num_filters_in]) for tap in inputs]
        channels_first = graph("Transpose", graph("Concat", *images, axis=2), perm=[0, 2, 1])
        step = self.height_subsample_out
        pads = [-lowest, max(0, (self.height_out - 1) * step + lowest + size - self.height_in)]
        parameters = weights.reshape(self.num_filters_out, -1, size), self.bias_params.numpy()[0]
        out = graph("Conv", channels_first, *parameters, pads=pads, strides=[step])
        return graph("Transpose", graph("Slice", out, [0], [self.height_out], [2]), perm=[0, 2, 1])

    @classmethod
    def random_config(cls, rng: np.random.Generator) -> Keywords:
        height, step = int(rng.integers(3, 9)), int(rng.integers(1, 3))
        pairs = [(0, 0)] + [(t, h) for t in (-2, 0, 1) for h in (-1, 0, 1) if (t or h) and rng.random() < 0.6]
        return {
            "num_filters_in": rng.integers(1, 7),
            "num_filters_out": rng.integers(1, 20),
            "height_in": height,
            "height_out": ceil_div(height, step),
            "height_subsample_out": step,
            "offsets": ";".join(f"{t},{h}" for t, h in pairs),
            "required_time_offsets": 0 if rng.random() < 0.5 else None,
            "bias_stddev": 0.5,
            "use_natural_gradient": rng.random() < 0.7,
        }
