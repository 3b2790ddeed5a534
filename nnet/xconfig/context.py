"""Layers that summarize a window of frames: statistics and attention."""

from __future__ import annotations

import math
import re

from nnet import limits
from nnet.errors import ConfigError
from nnet.xconfig.dense import activation
from nnet.xconfig.layer import Layer, layer
from nnet.xconfig.parts import Signal, Step, affine

_NUMBER = "(-?[0-9]{1,9})"
_STATISTICS = re.compile(rf"mean(\+stddev)?(\+count)?\({_NUMBER}:{_NUMBER}:{_NUMBER}:{_NUMBER}\)")


@layer("stats-layer", {"config": "", "dim": -1})
def statistics(x: Layer) -> Signal:
    """Moments over a window: `config=mean+stddev+count(-99:3:9:99)` reads every 3rd frame and updates every 9th."""
    match = _STATISTICS.fullmatch(x["config"])
    if not match:
        raise ConfigError(
            f"config={x['config'][:80]} is not of the form mean[+stddev][+count](-LEFT:STEP:PERIOD:RIGHT)"
        )
    stddev, count = bool(match[1]), int(bool(match[2]))
    left, step, period, right = -int(match[3]), int(match[4]), int(match[5]), int(match[6])
    x.require(min(left, right) >= 0, f"the window of config={match[0]} must include frame 0")
    regular = min(step, period) > 0 and not (period % step or left % period or right % period)
    x.require(regular, f"in config={match[0]}, the step must divide the period, and the period both contexts")
    moments = x.input.dim * (1 + stddev)
    x.require(x["dim"] <= 0 or x["dim"] == moments + count, f"dim={x['dim']}, but the output has {moments + count}")

    sums = {"input-dim": x.input.dim, "input-period": step, "output-period": period, "include-variance": stddev}
    window = {"input-dim": 1 + moments, "input-period": period, "left-context": left, "right-context": right}
    outputs = {"num-log-count-features": count, "output-stddevs": stddev}
    extraction = Step("StatisticsExtractionComponent", x.input, 1 + moments, (sums,))
    signal = x.add_named(f"{x.name}-extraction-{left}-{right}", extraction)
    pooling = Step("StatisticsPoolingComponent", signal, moments + count, (window, outputs))
    signal = x.add_named(f"{x.name}-pooling-{left}-{right}", pooling)
    return Signal(f"Round({signal.text}, {period})", signal.dim)


_HEADS = {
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


@layer(
    "attention-renorm-layer attention-relu-renorm-layer attention-relu-batchnorm-layer relu-renorm-attention-layer",
    {**_HEADS, "key-scale": 0.0, "max-change": 0.75, "learning-rate-factor": 1.0, "l2-regularize": 0.0}
    | {"ng-affine-options": "", "self-repair-scale": 1e-5, "target-rms": 1.0, "dropout-proportion": 0.5, "dim": -1},
)
def attention(x: Layer) -> Signal:
    """An affine transform, then the steps that the keyword names. `key-scale` defaults to 1/sqrt(`key-dim`)."""
    x.between("self-repair-scale", 0, 1)
    x.between("target-rms", 0, math.inf)
    heads, key, value = x.positive("num-heads"), x.positive("key-dim"), x.positive("value-dim")
    frames = 1 + sum(x.between(f"num-{side}-inputs", 0, limits.MAX_CONTEXT) for side in ("left", "right"))
    factor = x.pick("learning-rate-factor") if x.positive("learning-rate-factor") != 1 else {}
    given = x.pick("max-change"), x.nested("ng-affine-options"), factor, x.l2()
    query = key + frames  # a query also scores each position in the window
    signal = x.add("affine", affine(x.input, heads * (key + value + query), *given))
    settings = x.pick(" ".join(_HEADS)), {"key-scale": x["key-scale"] or 1 / math.sqrt(key)}
    dim = heads * (value + frames * x["output-context"])
    for word in x.words:
        attend = Step("RestrictedAttentionComponent", signal, dim, settings)
        signal = x.add(word, attend if word == "attention" else activation(x, word, signal))
    return signal
