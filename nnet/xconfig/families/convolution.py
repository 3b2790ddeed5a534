"""Layers that see a frame as a column of an image: `height` positions, each holding all of its filters."""

from __future__ import annotations

from itertools import pairwise

import numpy as np

from nnet import limits
from nnet.formats.text.config import to_ints
from nnet.xconfig.families.dense import activation
from nnet.xconfig.layer import Defaults, Layer, layer_type, unset
from nnet.xconfig.parts import LayerStep, Settings, Signal, keep, resize, total

_TRAINING: Defaults = {
    "max-change": 0.75,
    **unset("param-stddev bias-stddev l2-regularize use-natural-gradient rank-in rank-out alpha-in alpha-out"),
    **unset("num-minibatches-history"),
}
_BLOCK: Defaults = {
    "height": -1,
    "num-filters": -1,
    "num-bottleneck-filters": -1,
    "time-period": 1,
    "allow-zero-padding": True,
    "self-repair-scale": 2e-5,
    **{f"self-repair-lower-threshold{n}": 0.05 for n in (1, 2, 3)},
    **_TRAINING,
}


def _input_filters(layer: Layer, key: str) -> int:
    """How many filters the input has, if the option `key` is its height."""
    filters, rest = divmod(layer.input.dim, layer.positive(key))
    layer.require(not rest, f"the input's dimension, {layer.input.dim}, is not a multiple of {key}={layer[key]}")
    return filters


def _convolve(
    layer: Layer, source: Signal, height_in: int, height: int, filters: int, *settings: Settings
) -> LayerStep:
    shape = {"height-in": height_in, "height-out": height}
    shape |= {"num-filters-in": source.dim // height_in, "num-filters-out": filters}
    training = layer.pick(*_TRAINING, "learning-rate-factor")
    return LayerStep("TimeHeightConvolutionComponent", source, height * filters, (shape, *settings, training))


def _per_filter(layer: Layer, word: str, source: Signal, height: int, *settings: Settings) -> LayerStep:
    """An activation whose statistics and parameters are shared by all heights."""
    return activation(layer, word, source, {"block-dim": source.dim // height}, *settings)


def _given_kernel(layer: Layer) -> Settings:
    keys = "height-offsets time-offsets required-time-offsets"
    for key in ("height-offsets", "time-offsets"):
        layer.require(bool(layer[key]), f"{layer.line.first} needs {key}=")
    for key in layer.pick(keys):
        offsets = layer.line.take(key, to_ints)
        layer.require(all(a < b for a, b in pairwise(offsets)), f"{key} must be in increasing order")
    span = layer.positive("height-out") * layer.positive("height-subsample-out")
    most, least = layer["height-in"], layer["height-in"] - len(to_ints(layer["height-offsets"]))
    layer.require(
        least <= span <= most, f"height-out * height-subsample-out is {span}, but must be from {least} to {most}"
    )
    return layer.pick(f"height-subsample-out {keys}")


@layer_type(
    "conv-layer conv-relu-layer conv-renorm-layer conv-relu-renorm-layer conv-relu-dropout-layer "
    "conv-relu-batchnorm-layer conv-relu-batchnorm-so-layer conv-relu-batchnorm-dropout-layer relu-conv-layer "
    "relu-conv-renorm-layer relu-batchnorm-conv-layer batchnorm-conv-layer batchnorm-conv-relu-layer "
    "relu-noconv-layer relu-batchnorm-noconv-layer",
    {
        "height-in": -1,
        "height-out": -1,
        "height-subsample-out": 1,
        "num-filters-out": -1,
        **unset("height-offsets time-offsets required-time-offsets"),
        "target-rms": 1.0,
        "dropout-proportion": 0.5,
        "self-repair-scale": 2e-5,
        "self-repair-lower-threshold": 0.05,
        **_TRAINING,
        "learning-rate-factor": "",
    },
)
def convolution(layer: Layer) -> Signal:
    """The steps that the keyword names, around a convolution over time and height."""
    _input_filters(layer, "height-in")
    layer.positive("target-rms")
    signal, height = layer.input, layer["height-in"]
    for word in layer.words:
        if word == "conv":
            filters = layer.positive("num-filters-out")
            step = _convolve(layer, signal, height, layer["height-out"], filters, _given_kernel(layer))
            signal, height = layer.add(word, step), layer["height-out"]
        elif word in ("renorm", "dropout"):
            signal = layer.add(word, activation(layer, word, signal))
        elif word != "noconv":
            signal = layer.add(word, _per_filter(layer, word, signal, height))
    return signal


def _kernel(height_period: int, time_period: int) -> Settings:
    """The offsets of a 3 by 3 kernel with these spacings, or of a 1 by 1 kernel if both are 0."""
    periods = {"height-offsets": height_period, "time-offsets": time_period}
    return {key: f"{-period},0,{period}" if period else "0" for key, period in periods.items()}


def _stages(layer: Layer, filters: int, height_period: int, first_period: int) -> list[tuple[int, Settings]]:
    """The filters and kernel of each convolution in a block: two 3 by 3, or one between two 1 by 1."""
    full = _kernel(height_period, layer.between("time-period", 1, limits.MAX_CONTEXT))
    narrow = layer["num-bottleneck-filters"]
    if narrow > 0:
        stages = [(narrow, _kernel(0, 0)), (narrow, full), (filters, _kernel(0, 0))]
    else:
        stages = [(filters, _kernel(height_period, first_period)), (filters, full)]
    padding = {"required-time-offsets": 0} if layer["allow-zero-padding"] else {}
    return [(count, {**kernel, **padding}) for count, kernel in stages]


def _relu(layer: Layer, n: int, source: Signal, height: int) -> Signal:
    threshold = {"self-repair-lower-threshold": layer[f"self-repair-lower-threshold{n}"]}
    return layer.add(f"relu{n}", _per_filter(layer, "relu", source, height, threshold))


@layer_type("res-block", {**_BLOCK, "height-period": 1, "bypass-source": "noop"})
def residual_block(layer: Layer) -> Signal:
    """(ReLU, batch norm, convolution) twice or thrice, plus `bypass-source`: `noop`, `input`, `relu` or `batchnorm`."""
    filters, height, signal = _input_filters(layer, "height"), layer["height"], layer.input
    layer.require(
        layer["num-filters"] in (-1, filters), f"num-filters={layer['num-filters']}, but the input has {filters}"
    )
    bypass = layer.choice("bypass-source", "noop input relu batchnorm")
    stages = _stages(layer, filters, layer.positive("height-period"), layer["time-period"])
    for n, (count, kernel) in enumerate(stages, 1):
        signal = _relu(layer, n, signal, height)
        signal = layer.add(f"batchnorm{n}", _per_filter(layer, "batchnorm", signal, height))
        signal = layer.add(f"conv{n}", _convolve(layer, signal, height, height, count, kernel))
    if bypass == "noop":
        return layer.add("noop", keep("NoOpComponent", total(layer.input, signal)))
    if bypass == "input":
        return total(signal, layer.input)
    return total(signal, layer.own(f"{bypass}1", signal.dim))  # the first ReLU or batch norm


def _block_heights(layer: Layer) -> tuple[int, int]:
    """The heights of a block's input and output. The option `height` gives both."""
    if layer["height-in"] == layer["height-out"] == -1:
        _input_filters(layer, "height")
        return layer["height"], layer["height"]
    _input_filters(layer, "height-in")
    height_in, height = layer["height-in"], layer.positive("height-out")
    if height != height_in:
        layer.require(abs(height - height_in / 2) <= 1, f"height-out={height} must be height-in, or about half of it")
        even = layer["num-bottleneck-filters"] > 0 or layer["time-period"] % 2 == 0
        layer.require(even, "time-period must be even where the height is halved")
    return height_in, height


@layer_type("res2-block", {**_BLOCK, "height-in": -1, "height-out": -1})
def residual_block_2(layer: Layer) -> Signal:
    """(Convolution, batch norm, scale and offset, ReLU) twice or thrice, with a bypass. It can halve the height."""
    height_in, height = _block_heights(layer)
    filters, signal = layer.positive("num-filters"), layer.input
    stride = 1 if height == height_in else 2
    reshapes = stride > 1 or layer.input.dim != height * filters
    stages = _stages(layer, filters, 1, layer["time-period"] // stride)
    for n, (count, kernel) in enumerate(stages, 1):
        stage_height, stage_stride = (height_in, stride) if n == 1 else (height, 1)  # only the first subsamples
        subsample = {"height-subsample-out": stage_stride}
        signal = layer.add(f"conv{n}", _convolve(layer, signal, stage_height, height, count, kernel, subsample))
        signal = layer.add(f"batchnorm{n}", _per_filter(layer, "batchnorm", signal, height))
        signal = layer.add(f"scaleoffset{n}", _per_filter(layer, "so", signal, height))
        if n == len(stages):
            signal = total(signal, layer.own("conv_bypass", signal.dim) if reshapes else layer.input)
        signal = _relu(layer, n, signal, height)
    if reshapes:
        subsample = {"height-subsample-out": stride}
        layer.add("conv_bypass", _convolve(layer, layer.input, height_in, height, filters, _kernel(0, 0), subsample))
    return signal


@layer_type("channel-average-layer", {"dim": -1})
def channel_average(layer: Layer) -> Signal:
    """Averages the input's columns down to `dim`."""
    scale = 1 / _input_filters(layer, "dim")
    return layer.add("", resize("SumBlockComponent", layer.input, layer["dim"], {"scale": scale}))


@layer_type("combine-feature-maps-layer", {"height": -1, "num-filters1": -1, "num-filters2": -1, "num-filters3": 0})
def combine_feature_maps(layer: Layer) -> Signal:
    """Interleaves two or three appended images of the same height into one."""
    counts = (
        layer.positive("num-filters1"),
        layer.positive("num-filters2"),
        layer.between("num-filters3", 0, limits.MAX_DIM),
    )
    height, dim = layer.positive("height"), layer.input.dim
    layer.require(
        dim == height * sum(counts), f"height times the filters is {height * sum(counts)}, but the input has {dim}"
    )
    layer.require(
        dim <= limits.MAX_INLINE, f"the input's dimension, {dim}, is past this layer's limit of {limits.MAX_INLINE}"
    )
    # Each image's columns as [height, filters]. Side by side, they give the output's columns in order.
    images = np.split(np.arange(dim), height * np.cumsum(counts[:-1]))
    columns = np.hstack([image.reshape(height, count) for image, count in zip(images, counts)]).ravel().tolist()
    column_map = {"column-map": ",".join(map(str, columns))}
    return layer.add("", LayerStep("PermuteComponent", layer.input, dim, (column_map,)))
