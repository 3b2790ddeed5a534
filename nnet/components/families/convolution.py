"""Convolution over time and height, as products of views: nothing is copied into patches."""

from __future__ import annotations

from functools import cached_property
from itertools import groupby, pairwise, product
from typing import Any, NamedTuple, Self

import numpy as np

from nnet import limits
from nnet.components.across_time import ReadsOffsets
from nnet.components.call import Call
from nnet.components.families.block_affine import joint_gradient
from nnet.components.fields import BOOL, FLOAT, INT, INT_PAIRS, INTS, VECTOR, field, marker, parameter
from nnet.components.flags import Property
from nnet.components.options import Options
from nnet.components.protocols import ExportsItself, OnnxGraph
from nnet.components.summary import parameter_stats
from nnet.components.updatable import UpdatableComponent
from nnet.devices import Matrix, Repeat, assign, matmul
from nnet.formats.config import to_ints
from nnet.optim.gradients import Fisher, Summed


class _Span(NamedTuple):
    """Output heights that each read the same neighbouring filters at one time offset. All but `tap` count columns."""

    tap: int
    x: int
    y: int
    weights: int
    width: int
    heights: int


def _to_pairs(text: str) -> list[tuple[int, ...]]:
    pairs = sorted(tuple(to_ints(pair)) for pair in text.split(";"))
    if any(len(pair) != 2 for pair in pairs):
        raise ValueError("expected time,height pairs separated by semicolons")
    return pairs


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
    pairs: list[Any] = field("Offsets", INT_PAIRS)  # (time, height)
    required_time_offsets: list[int] = field("RequiredTimeOffsets", INTS, key=False)
    _closing = marker("/ConvolutionModel")
    linear_params: Matrix = parameter("LinearParams")
    bias_params: Matrix = parameter("BiasParams", VECTOR)
    max_memory_mb: float = field("MaxMemoryMb", FLOAT, 200.0)
    use_natural_gradient: bool = field("UseNaturalGradient", BOOL, True)
    num_minibatches_history: float = field("NumMinibatchesHistory", FLOAT, 4.0)
    alpha_in: float = field("AlphaInOut", FLOAT, 4.0)
    alpha_out: float = field(None, FLOAT, 4.0)
    rank_in: int = field("RankInOut", INT, -1)
    rank_out: int = field(None, INT, -1)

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
        shape = options.dim("num-filters-out"), options.dim("num-filters-in") * len(self.pairs)
        stddev = options.number("param-stddev", -1.0)
        weights = options.normal(shape, stddev if stddev >= 0 else shape[1] ** -0.5)
        if options.boolean("init-unit", False):
            square = self.num_filters_in == self.num_filters_out
            self.require(square and (0, 0) in self.pairs, "init-unit needs the offset 0,0 and equal numbers of filters")
            weights = np.eye(*shape, self.pairs.index((0, 0)) * self.num_filters_in)
        self.linear_params = self.device.matrix(weights)
        self.bias_params = self.device.matrix(options.normal(shape[:1], options.number("bias-stddev", 0.0)))
        self.rank_in = self.rank_in if self.rank_in >= 0 else min(80, shape[1] // 2 + 1)
        self.rank_out = self.rank_out if self.rank_out >= 0 else min(80, (shape[0] + 1) // 2)

    def check(self) -> None:
        super().check()
        sizes = self.num_filters_in, self.num_filters_out, self.height_in, self.height_out, self.height_subsample_out
        self.require(min(*sizes, self.rank_in, self.rank_out) > 0, "filters, heights and ranks must be positive")
        self.require(self.pairs == sorted(set(self.pairs)), "the offsets must be in increasing order")
        required = self.required_time_offsets
        self.require(
            required and set(required) <= set(self.time_offsets), "required-time-offsets must be some of the offsets"
        )
        shape = self.num_filters_out, self.num_filters_in * len(self.pairs)
        self.require(
            self.linear_params.shape == shape and self.bias_params.cols == shape[0], "the parameters do not fit"
        )
        for _, height in self.pairs:
            self.require(self._heights_reading(height), f"no output can use the height offset {height}")
        self.require(min(self.alpha_in, self.alpha_out) >= 0, "alpha cannot be negative")

    def details(self) -> list[str]:
        names = "num_filters_in", "num_filters_out", "height_in", "height_out", "height_subsample_out"
        model = [f"{name.replace('_', '-')}={getattr(self, name)}" for name in names]
        model.append(f"{{time,height}}-offsets=[{' '.join(f'{time},{height}' for time, height in self.pairs)}]")
        model.append(f"required-time-offsets=[{','.join(map(str, self.required_time_offsets))}]")
        *items, last = super().details()
        items += [f"{last} {model[0]}", *model[1:], *items[:2], *parameter_stats("filter-params", self.linear_params)]
        items += [*parameter_stats("bias-params", self.bias_params, mean=True), f"num-params={self.num_parameters}"]
        items += [f"max-memory-mb={self.max_memory_mb:g}", f"use-natural-gradient={self.use_natural_gradient:d}"]
        natural = [f"num-minibatches-history={self.num_minibatches_history:g}", f"rank-in={self.rank_in}"]
        return items + [*natural, f"rank-out={self.rank_out}", f"alpha={self.alpha_in:g}"] * self.use_natural_gradient

    def _heights_reading(self, offset: int) -> range:
        step = self.height_subsample_out
        return range(max(0, -(offset // step)), min(self.height_out, -((offset - self.height_in) // step)))

    @cached_property
    def _spans(self) -> list[_Span]:
        """Neighbouring height offsets are neighbours in the input too, so they share a product."""
        spans, filters, step = [], self.num_filters_in, self.height_subsample_out
        for (time, _), group in groupby(enumerate(self.pairs), lambda entry: (entry[1][0], entry[1][1] - entry[0])):
            run = [(number, height, self._heights_reading(height)) for number, (_, height) in group]
            edges = sorted({edge for *_, heights in run for edge in (heights.start, heights.stop)})
            for low, high in pairwise(edges):
                if used := [entry for entry in run if low in entry[2]]:
                    starts = (low * step + used[0][1]) * filters, low * self.num_filters_out, used[0][0] * filters
                    spans.append(_Span(self.time_offsets.index(time), *starts, len(used) * filters, high - low))
        return spans

    def propagate(self, x: Matrix, y: Matrix, call: Call) -> None:
        taps, filters = call.at_offsets(x), self.num_filters_out
        assign(y.blocks(filters), self.bias_params)
        for span in self._spans:
            out, weights = y.columns(span.y, filters), self.linear_params.columns(span.weights, span.width)
            repeat = Repeat(span.heights, a=self._x_step, c=filters)
            matmul(out, taps[span.tap].columns(span.x, span.width), weights.T, plus=out, repeat=repeat)

    @property
    def _x_step(self) -> int:
        return self.height_subsample_out * self.num_filters_in

    def backprop(self, x: Matrix, y: Matrix, dy: Matrix, dx: Matrix | None, to_update: Self | None, call: Call) -> None:
        filters = self.num_filters_out
        d_taps = call.at_offsets(dx) if dx else []
        for span in self._spans if dx else ():
            out = d_taps[span.tap].columns(span.x, span.width)
            weights = self.linear_params.columns(span.weights, span.width)
            repeat = Repeat(span.heights, filters, 0, self._x_step)
            matmul(out, dy.columns(span.y, filters), weights, plus=out, repeat=repeat)
        if to_update and to_update.learning_rate:
            taps = call.at_offsets(x)
            gradient, linear = joint_gradient(self.linear_params, dy.blocks(filters))
            for span in self._spans:
                out, repeat = linear.columns(span.weights, span.width), Repeat(span.heights, filters, self._x_step)
                matmul(
                    out,
                    dy.columns(span.y, filters).T,
                    taps[span.tap].columns(span.x, span.width),
                    plus=out,
                    repeat=repeat,
                )
            to_update.add_gradient(Summed(to_update.linear_params, to_update.bias_params, gradient, *self._fishers()))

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
    def random_config(cls, rng: np.random.Generator) -> dict[str, Any]:
        height, step = rng.integers(3, 9), rng.integers(1, 3)
        pairs = [(0, 0)] + [(t, h) for t in (-2, 0, 1) for h in (-1, 0, 1) if (t or h) and rng.random() < 0.6]
        return {
            "num_filters_in": rng.integers(1, 7),
            "num_filters_out": rng.integers(1, 20),
            "height_in": height,
            "height_out": -(-height // step),
            "height_subsample_out": step,
            "offsets": ";".join(f"{t},{h}" for t, h in pairs),
            "required_time_offsets": 0 if rng.random() < 0.5 else None,
            "bias_stddev": 0.5,
            "use_natural_gradient": rng.random() < 0.7,
        }
