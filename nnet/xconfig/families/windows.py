"""Layers that summarize a window of frames: statistics pooling and attention."""

from __future__ import annotations

import math
import re

from nnet import limits
from nnet.errors import ConfigError
from nnet.xconfig.families.dense import activation
from nnet.xconfig.layer import Defaults, Layer, layer_type
from nnet.xconfig.parts import LayerStep, Signal, affine

_NUMBER = "(-?[0-9]{1,9})"
_STATISTICS = re.compile(rf"mean(\+stddev)?(\+count)?\({_NUMBER}:{_NUMBER}:{_NUMBER}:{_NUMBER}\)")


@layer_type("stats-layer", {"config": "", "dim": -1})
def statistics(layer: Layer) -> Signal:
    """Moments over a window: `config=mean+stddev+count(-99:3:9:99)` reads every 3rd frame and updates every 9th."""
    match = _STATISTICS.fullmatch(layer["config"])
    if not match:
        raise ConfigError(
            f"config={layer['config'][:80]} is not of the form mean[+stddev][+count](-LEFT:STEP:PERIOD:RIGHT)"
        )
    stddev = bool(match[1])
    count = 1 if match[2] else 0  # columns for the log of the number of frames
    left, step, period, right = -int(match[3]), int(match[4]), int(match[5]), int(match[6])
    layer.require(min(left, right) >= 0, f"the window of config={match[0]} must include frame 0")
    regular = min(step, period) > 0 and period % step == 0 and left % period == 0 and right % period == 0
    layer.require(regular, f"in config={match[0]}, the step must divide the period, and the period both contexts")
    moments = 2 * layer.input.dim if stddev else layer.input.dim
    layer.require(
        layer["dim"] <= 0 or layer["dim"] == moments + count,
        f"dim={layer['dim']}, but the output has {moments + count}",
    )

    sums = {"input-dim": layer.input.dim, "input-period": step, "output-period": period, "include-variance": stddev}
    window = {"input-dim": 1 + moments, "input-period": period, "left-context": left, "right-context": right}
    outputs = {"num-log-count-features": count, "output-stddevs": stddev}
    extraction = LayerStep("StatisticsExtractionComponent", layer.input, 1 + moments, (sums,))
    signal = layer.add_named(f"{layer.name}-extraction-{left}-{right}", extraction)
    pooling = LayerStep("StatisticsPoolingComponent", signal, moments + count, (window, outputs))
    signal = layer.add_named(f"{layer.name}-pooling-{left}-{right}", pooling)
    return Signal(f"Round({signal.text}, {period})", signal.dim)


_HEADS: Defaults = {
    "num-heads": 1,
    "key-dim": -1,
    "value-dim": -1,
    "num-left-inputs": -1,
    "num-right-inputs": -1,
    "num-left-inputs-required": -1,
    "num-right-inputs-required": -1,
    "time-stride": 1,
    "output-context": True,
}


@layer_type(
    "attention-renorm-layer attention-relu-renorm-layer attention-relu-batchnorm-layer relu-renorm-attention-layer",
    {
        **_HEADS,
        "key-scale": 0.0,
        "max-change": 0.75,
        "learning-rate-factor": 1.0,
        "l2-regularize": 0.0,
        "ng-affine-options": "",
        "self-repair-scale": 1e-5,
        "target-rms": 1.0,
        "dropout-proportion": 0.5,
        "dim": -1,
    },
)
def attention(layer: Layer) -> Signal:
    """An affine transform, then the steps that the keyword names. `key-scale` defaults to 1/sqrt(`key-dim`)."""
    layer.between("self-repair-scale", 0, 1)
    layer.between("target-rms", 0, math.inf)
    heads, key, value = layer.positive("num-heads"), layer.positive("key-dim"), layer.positive("value-dim")
    left = layer.between("num-left-inputs", 0, limits.MAX_CONTEXT)
    right = layer.between("num-right-inputs", 0, limits.MAX_CONTEXT)
    frames = left + 1 + right
    factor = layer.pick("learning-rate-factor") if layer.positive("learning-rate-factor") != 1 else {}
    given = layer.pick("max-change"), layer.nested("ng-affine-options"), factor, layer.l2()
    query = key + frames  # a query also scores each position in the window
    signal = layer.add("affine", affine(layer.input, heads * (key + value + query), *given))
    settings = layer.pick(*_HEADS), {"key-scale": layer["key-scale"] or 1 / math.sqrt(key)}
    head_dim = value + frames if layer["output-context"] else value
    for word in layer.words:
        if word == "attention":
            signal = layer.add(word, LayerStep("RestrictedAttentionComponent", signal, heads * head_dim, settings))
        else:
            signal = layer.add(word, activation(layer, word, signal))
    return signal
