"""Layers that see a frame as a column of an image: `height` positions, each holding all of its filters."""

from __future__ import annotations

from itertools import accumulate, pairwise

from nnet import limits
from nnet.formats.config import to_ints
from nnet.limits import MAX_INLINE
from nnet.xconfig.dense import activation
from nnet.xconfig.layer import Layer, layer, unset
from nnet.xconfig.parts import Settings, Signal, Step, keep, resize, total

_TRAINING = {
    "max-change": 0.75,
    **unset("param-stddev bias-stddev l2-regularize use-natural-gradient rank-in rank-out alpha-in alpha-out"),
    **unset("num-minibatches-history"),
}
_BLOCK = {
    "height": -1,
    "num-filters": -1,
    "num-bottleneck-filters": -1,
    "time-period": 1,
    "allow-zero-padding": True,
    "self-repair-scale": 2e-5,
    **{f"self-repair-lower-threshold{n}": 0.05 for n in (1, 2, 3)},
    **_TRAINING,
}


def _input_filters(x: Layer, key: str) -> int:
    filters, rest = divmod(x.input.dim, x.positive(key))
    x.require(not rest, f"the input's dimension, {x.input.dim}, is not a multiple of {key}={x[key]}")
    return filters


def _convolve(x: Layer, source: Signal, height_in: int, height: int, filters: int, *settings: Settings) -> Step:
    shape = {"height-in": height_in, "height-out": height}
    shape |= {"num-filters-in": source.dim // height_in, "num-filters-out": filters}
    training = x.pick(" ".join(_TRAINING) + " learning-rate-factor")
    return Step("TimeHeightConvolutionComponent", source, height * filters, (shape, *settings, training))


def _per_filter(x: Layer, word: str, source: Signal, height: int, *settings: Settings) -> Step:
    """An activation whose statistics and parameters are shared by all heights."""
    return activation(x, word, source, {"block-dim": source.dim // height}, *settings)


def _given_kernel(x: Layer) -> Settings:
    keys = "height-offsets time-offsets required-time-offsets"
    for key in ("height-offsets", "time-offsets"):
        x.require(bool(x[key]), f"{x.line.first} needs {key}=")
    for key in x.pick(keys):
        x.require(all(a < b for a, b in pairwise(x.line.take(key, to_ints))), f"{key} must be in increasing order")
    span = x.positive("height-out") * x.positive("height-subsample-out")
    most, least = x["height-in"], x["height-in"] - len(to_ints(x["height-offsets"]))
    x.require(least <= span <= most, f"height-out * height-subsample-out is {span}, but must be from {least} to {most}")
    return x.pick(f"height-subsample-out {keys}")


@layer(
    "conv-layer conv-relu-layer conv-renorm-layer conv-relu-renorm-layer conv-relu-dropout-layer "
    "conv-relu-batchnorm-layer conv-relu-batchnorm-so-layer conv-relu-batchnorm-dropout-layer relu-conv-layer "
    "relu-conv-renorm-layer relu-batchnorm-conv-layer batchnorm-conv-layer batchnorm-conv-relu-layer "
    "relu-noconv-layer relu-batchnorm-noconv-layer",
    {"height-in": -1, "height-out": -1, "height-subsample-out": 1, "num-filters-out": -1}
    | {**unset("height-offsets time-offsets required-time-offsets"), "target-rms": 1.0, "dropout-proportion": 0.5}
    | {"self-repair-scale": 2e-5, "self-repair-lower-threshold": 0.05, **_TRAINING, "learning-rate-factor": ""},
)
def convolution(x: Layer) -> Signal:
    """The steps that the keyword names, around a convolution over time and height."""
    _input_filters(x, "height-in")
    x.positive("target-rms")
    signal, height = x.input, x["height-in"]
    for word in x.words:
        if word == "conv":
            step = _convolve(x, signal, height, x["height-out"], x.positive("num-filters-out"), _given_kernel(x))
            signal, height = x.add(word, step), x["height-out"]
        elif word in ("renorm", "dropout"):
            signal = x.add(word, activation(x, word, signal))
        elif word != "noconv":
            signal = x.add(word, _per_filter(x, word, signal, height))
    return signal


def _kernel(height_period: int, time_period: int) -> Settings:
    """3 by 3 with these spacings, or 1 by 1 where they are 0."""
    periods = {"height-offsets": height_period, "time-offsets": time_period}
    return {key: f"{-period},0,{period}" if period else "0" for key, period in periods.items()}


def _stages(x: Layer, filters: int, height_period: int, first_period: int) -> list[tuple[int, Settings]]:
    """The filters and kernel of each convolution in a block: two 3 by 3, or one between two 1 by 1."""
    full = _kernel(height_period, x.between("time-period", 1, limits.MAX_CONTEXT))
    narrow = x["num-bottleneck-filters"]
    if narrow > 0:
        stages = [(narrow, _kernel(0, 0)), (narrow, full), (filters, _kernel(0, 0))]
    else:
        stages = [(filters, _kernel(height_period, first_period)), (filters, full)]
    padding = {"required-time-offsets": 0} if x["allow-zero-padding"] else {}
    return [(count, {**kernel, **padding}) for count, kernel in stages]


def _relu(x: Layer, n: int, source: Signal, height: int) -> Signal:
    threshold = {"self-repair-lower-threshold": x[f"self-repair-lower-threshold{n}"]}
    return x.add(f"relu{n}", _per_filter(x, "relu", source, height, threshold))


@layer("res-block", {**_BLOCK, "height-period": 1, "bypass-source": "noop"})
def residual_block(x: Layer) -> Signal:
    """(ReLU, batch norm, convolution) twice or thrice, plus `bypass-source`: `noop`, `input`, `relu` or `batchnorm`."""
    filters, height, signal = _input_filters(x, "height"), x["height"], x.input
    x.require(x["num-filters"] in (-1, filters), f"num-filters={x['num-filters']}, but the input has {filters}")
    bypass = x.choice("bypass-source", "noop input relu batchnorm")
    for n, (count, kernel) in enumerate(_stages(x, filters, x.positive("height-period"), x["time-period"]), 1):
        signal = x.add(f"batchnorm{n}", _per_filter(x, "batchnorm", _relu(x, n, signal, height), height))
        signal = x.add(f"conv{n}", _convolve(x, signal, height, height, count, kernel))
    if bypass == "noop":
        return x.add("noop", keep("NoOpComponent", total(x.input, signal)))
    return total(signal, x.input if bypass == "input" else x.own(f"{bypass}1", signal.dim))


def _block_heights(x: Layer) -> tuple[int, int]:
    keys = ("height", "height") if x["height-in"] == x["height-out"] == -1 else ("height-in", "height-out")
    _input_filters(x, keys[0])
    height_in, height = map(x.positive, keys)
    if height != height_in:
        x.require(abs(height - height_in / 2) <= 1, f"height-out={height} must be height-in, or about half of it")
        even = x["num-bottleneck-filters"] > 0 or x["time-period"] % 2 == 0
        x.require(even, "time-period must be even where the height is halved")
    return height_in, height


@layer("res2-block", {**_BLOCK, "height-in": -1, "height-out": -1})
def residual_block_2(x: Layer) -> Signal:
    """(Convolution, batch norm, scale and offset, ReLU) twice or thrice, with a bypass. It can halve the height."""
    (height_in, height), filters, signal = _block_heights(x), x.positive("num-filters"), x.input
    stride = 1 if height == height_in else 2
    reshapes = stride > 1 or x.input.dim != height * filters
    stages = _stages(x, filters, 1, x["time-period"] // stride)
    for n, (count, kernel) in enumerate(stages, 1):
        subsample = {"height-subsample-out": stride if n == 1 else 1}
        signal = x.add(
            f"conv{n}", _convolve(x, signal, height_in if n == 1 else height, height, count, kernel, subsample)
        )
        signal = x.add(f"batchnorm{n}", _per_filter(x, "batchnorm", signal, height))
        signal = x.add(f"scaleoffset{n}", _per_filter(x, "so", signal, height))
        if n == len(stages):
            signal = total(signal, x.own("conv_bypass", signal.dim) if reshapes else x.input)
        signal = _relu(x, n, signal, height)
    if reshapes:
        subsample = {"height-subsample-out": stride}
        x.add("conv_bypass", _convolve(x, x.input, height_in, height, filters, _kernel(0, 0), subsample))
    return signal


@layer("channel-average-layer", {"dim": -1})
def channel_average(x: Layer) -> Signal:
    """Averages the input's columns down to `dim`."""
    scale = 1 / _input_filters(x, "dim")
    return x.add("", resize("SumBlockComponent", x.input, x["dim"], {"scale": scale}))


@layer("combine-feature-maps-layer", {"height": -1, "num-filters1": -1, "num-filters2": -1, "num-filters3": 0})
def combine_feature_maps(x: Layer) -> Signal:
    """Interleaves two or three appended images of the same height into one."""
    counts = x.positive("num-filters1"), x.positive("num-filters2"), x.between("num-filters3", 0, limits.MAX_DIM)
    height, dim = x.positive("height"), x.input.dim
    x.require(
        dim == height * sum(counts), f"height times the filters is {height * sum(counts)}, but the input has {dim}"
    )
    x.require(dim <= MAX_INLINE, f"the input's dimension, {dim}, is past this layer's limit of {MAX_INLINE}")
    images = list(zip(accumulate(counts, initial=0), counts))
    columns = (before * height + h * count + f for h in range(height) for before, count in images for f in range(count))
    return x.add("", Step("PermuteComponent", x.input, dim, ({"column-map": ",".join(map(str, columns))},)))
