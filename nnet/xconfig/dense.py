"""Feed-forward layers: affine transforms followed by nonlinearities, factorized or not."""

from __future__ import annotations

import math

from nnet import limits
from nnet.xconfig.layer import Layer, layer, unset
from nnet.xconfig.parts import Settings, Signal, Step, affine, batchnorm, keep, linear, resize, scaled, total
from nnet.xconfig.single import OUTPUT, add_output

# A word of a layer's keyword -> its component, and the options that the component takes if the layer has them.
_ACTIVATIONS = {
    "relu": ("RectifiedLinearComponent", "self-repair-scale self-repair-lower-threshold"),
    "sigmoid": ("SigmoidComponent", "self-repair-scale"),
    "tanh": ("TanhComponent", "self-repair-scale"),
    "renorm": ("NormalizeComponent", "target-rms add-log-stddev"),
    "batchnorm": ("BatchNormComponent", "target-rms"),
    "so": ("ScaleAndOffsetComponent", ""),
    "dropout": ("DropoutComponent", "dropout-proportion"),
}


def activation(x: Layer, word: str, source: Signal, *settings: Settings) -> Step:
    kind, options = _ACTIVATIONS[word]
    return keep(kind, source, x.pick(options), *settings)


def _dropout_per_dim(x: Layer, source: Signal, continuous: bool) -> Step:
    return keep(
        "GeneralDropoutComponent", source, x.pick("dropout-proportion"), {"continuous": True} if continuous else {}
    )


@layer(
    "relu-layer relu-renorm-layer relu-dropout-layer relu-batchnorm-layer relu-batchnorm-dropout-layer "
    "relu-batchnorm-so-layer batchnorm-so-relu-layer batchnorm-layer sigmoid-layer tanh-layer",
    {"dim": -1, "bottleneck-dim": -1, "max-change": 0.75, "self-repair-scale": 1e-5, "target-rms": 1.0}
    | {"add-log-stddev": False, "dropout-proportion": 0.5, "dropout-per-dim": False}
    | {"dropout-per-dim-continuous": False}
    | {**unset("bias-stddev l2-regularize learning-rate-factor ng-affine-options ng-linear-options")},
)
def dense(x: Layer) -> Signal:
    """An affine transform, then the steps that the keyword names (`so` is a trained scale and offset)."""
    x.between("self-repair-scale", 0, 1)
    x.between("target-rms", 0, math.inf)
    dim, extra, signal = x.width(), int(x["add-log-stddev"]), x.input
    x.require(
        not extra or (x.words[-1] == "renorm" and dim > 1), "add-log-stddev needs a final renorm, and dim above 1"
    )
    rates = x.pick("max-change learning-rate-factor")
    if x["bottleneck-dim"] >= 0:
        settings = {"orthonormal-constraint": 1.0}, x.nested("ng-linear-options"), rates
        signal = x.add("linear", linear(signal, x.between("bottleneck-dim", 1, dim - 1), *settings))
    given = x.nested("ng-affine-options"), rates, x.pick("bias-stddev l2-regularize")
    signal = x.add("affine", affine(signal, dim - extra, *given))
    for word in x.words:
        step = activation(x, word, signal, {"max-change": 0.5} if word == "so" else {})
        if word == "dropout" and (x["dropout-per-dim"] or x["dropout-per-dim-continuous"]):
            step = _dropout_per_dim(x, signal, x["dropout-per-dim-continuous"])
        signal = x.add(word, step._replace(dim=dim) if word == "renorm" else step)
    return signal


@layer(
    "output-layer",
    OUTPUT
    | {"include-log-softmax": True, "bottleneck-dim": -1, "orthonormal-constraint": 1.0, "max-change": 1.5}
    | {"param-stddev": 0.0, "bias-stddev": 0.0}
    | {**unset("learning-rate-factor l2-regularize ng-affine-options ng-linear-options")},
)
def output_layer(x: Layer) -> None:
    """An affine transform, a log-softmax and an output. Later layers may read `NAME.affine` and `NAME.log-softmax`."""
    dim, scale, signal = x.width(), x.positive("orthonormal-constraint"), x.input
    rates = x.pick("learning-rate-factor l2-regularize max-change")
    if x["bottleneck-dim"] >= 0:
        narrow = x.between("bottleneck-dim", 1, min(dim, signal.dim) - 1)
        own = {"orthonormal-constraint": scale, "param-stddev": scale / math.sqrt(signal.dim), "max-change": 0.75}
        signal = x.add("linear", linear(signal, narrow, own, x.nested("ng-linear-options"), rates))
    spread = x.pick("param-stddev bias-stddev")
    signal = x.add("affine", affine(signal, dim, x.nested("ng-affine-options"), rates, spread))
    if x["include-log-softmax"]:
        signal = x.add("log-softmax", keep("LogSoftmaxComponent", signal))
    add_output(x, signal)


_FACTORIZED = {"l2-regularize": 0.0, "max-change": 0.75, "self-repair-scale": 1e-5}
_FLOATING = {"orthonormal-constraint": -1.0}  # semi-orthogonal, at whatever scale training finds


def _time_offsets(x: Layer) -> tuple[Settings, Settings]:
    """Of the two factors of a TDNN-F layer."""
    context = x.choice("context", "default left-only shift-left none")
    stride = 0 if context == "none" else x.between("time-stride", -limits.MAX_CONTEXT, limits.MAX_CONTEXT)
    back, ahead = (f"{-stride},0", f"0,{stride}") if stride else ("0", "0")
    return {"time-offsets": back}, {"time-offsets": {"default": ahead, "shift-left": back}.get(context, "0")}


@layer(
    "tdnnf-layer",
    {"dim": -1, "bottleneck-dim": -1, "time-stride": 1, "context": "default", "bypass-scale": 0.66}
    | {"dropout-proportion": -1.0, **_FACTORIZED},
)
def tdnnf(x: Layer) -> Signal:
    """A factorized TDNN layer with a bypass. `context` is `default`, `left-only`, `shift-left` or `none`."""
    dim, bypass = x.positive("dim"), x.between("bypass-scale", -1, 1)
    x.require(not bypass or dim == x.input.dim, f"dim={dim} and the input's {x.input.dim} differ: set bypass-scale=0")
    narrow, rates = x.between("bottleneck-dim", 1, dim - 1), x.pick("l2-regularize max-change")
    first, second = _time_offsets(x)
    signal = x.add("linear", resize("TdnnComponent", x.input, narrow, rates, {"use-bias": False}, first, _FLOATING))
    signal = x.add("affine", resize("TdnnComponent", signal, dim, rates, second))
    signal = x.add("batchnorm", batchnorm(x.add("relu", activation(x, "relu", signal))))
    if x["dropout-proportion"] != -1:
        x.require(0 <= x["dropout-proportion"] < 1, "dropout-proportion must be -1, or at least 0 and below 1")
        signal = x.add("dropout", _dropout_per_dim(x, signal, continuous=True))
    return x.add("noop", keep("NoOpComponent", total(scaled(bypass, x.input), signal))) if bypass else signal


@layer("prefinal-layer", {"big-dim": -1, "small-dim": -1, **_FACTORIZED})
def prefinal(x: Layer) -> Signal:
    """Affine to `big-dim`, ReLU, batch norm, semi-orthogonal to `small-dim`, batch norm."""
    big, rates = x.positive("big-dim"), x.pick("l2-regularize max-change")
    signal = x.add("affine", affine(x.input, big, rates))
    signal = x.add("batchnorm1", batchnorm(x.add("relu", activation(x, "relu", signal))))
    signal = x.add("linear", linear(signal, x.between("small-dim", 1, big - 1), rates, _FLOATING))
    return x.add("batchnorm2", batchnorm(signal))
