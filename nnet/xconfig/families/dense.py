"""Feed-forward layers: affine transforms followed by nonlinearities, factorized or not."""

from __future__ import annotations

import math

from nnet import limits
from nnet.xconfig.families.single import OUTPUT, add_output
from nnet.xconfig.layer import Defaults, Layer, layer_type, unset
from nnet.xconfig.parts import LayerStep, Settings, Signal, affine, batchnorm, keep, linear, resize, scaled, total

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


def activation(layer: Layer, word: str, source: Signal, *settings: Settings) -> LayerStep:
    kind, options = _ACTIVATIONS[word]
    return keep(kind, source, layer.pick(options), *settings)


def _dropout_per_dim(layer: Layer, source: Signal, continuous: bool) -> LayerStep:
    mode = {"continuous": True} if continuous else {}
    return keep("GeneralDropoutComponent", source, layer.pick("dropout-proportion"), mode)


def _dense_step(layer: Layer, word: str, source: Signal, dim: int) -> LayerStep:
    if word == "dropout" and (layer["dropout-per-dim"] or layer["dropout-per-dim-continuous"]):
        return _dropout_per_dim(layer, source, layer["dropout-per-dim-continuous"])
    if word == "so":
        return activation(layer, word, source, {"max-change": 0.5})
    if word == "renorm":
        return activation(layer, word, source)._replace(dim=dim)  # one more than its input's, with add-log-stddev
    return activation(layer, word, source)


@layer_type(
    "relu-layer relu-renorm-layer relu-dropout-layer relu-batchnorm-layer relu-batchnorm-dropout-layer "
    "relu-batchnorm-so-layer batchnorm-so-relu-layer batchnorm-layer sigmoid-layer tanh-layer",
    {
        "dim": -1,
        "bottleneck-dim": -1,
        "max-change": 0.75,
        "self-repair-scale": 1e-5,
        "target-rms": 1.0,
        "add-log-stddev": False,
        "dropout-proportion": 0.5,
        "dropout-per-dim": False,
        "dropout-per-dim-continuous": False,
        **unset("bias-stddev l2-regularize learning-rate-factor ng-affine-options ng-linear-options"),
    },
)
def dense(layer: Layer) -> Signal:
    """An affine transform, then the steps that the keyword names (`so` is a trained scale and offset)."""
    layer.between("self-repair-scale", 0, 1)
    layer.between("target-rms", 0, math.inf)
    dim = affine_dim = layer.width()
    if layer["add-log-stddev"]:
        layer.require(layer.words[-1] == "renorm" and dim > 1, "add-log-stddev needs a final renorm, and dim above 1")
        affine_dim = dim - 1
    signal = layer.input
    rates = layer.pick("max-change learning-rate-factor")
    if layer["bottleneck-dim"] >= 0:
        settings = {"orthonormal-constraint": 1.0}, layer.nested("ng-linear-options"), rates
        signal = layer.add("linear", linear(signal, layer.between("bottleneck-dim", 1, dim - 1), *settings))
    given = layer.nested("ng-affine-options"), rates, layer.pick("bias-stddev l2-regularize")
    signal = layer.add("affine", affine(signal, affine_dim, *given))
    for word in layer.words:
        signal = layer.add(word, _dense_step(layer, word, signal, dim))
    return signal


@layer_type(
    "output-layer",
    {
        **OUTPUT,
        "include-log-softmax": True,
        "bottleneck-dim": -1,
        "orthonormal-constraint": 1.0,
        "max-change": 1.5,
        "param-stddev": 0.0,
        "bias-stddev": 0.0,
        **unset("learning-rate-factor l2-regularize ng-affine-options ng-linear-options"),
    },
)
def output_layer(layer: Layer) -> None:
    """An affine transform, a log-softmax and an output. Later layers may read `NAME.affine` and `NAME.log-softmax`."""
    dim, scale, signal = layer.width(), layer.positive("orthonormal-constraint"), layer.input
    rates = layer.pick("learning-rate-factor l2-regularize max-change")
    if layer["bottleneck-dim"] >= 0:
        narrow = layer.between("bottleneck-dim", 1, min(dim, signal.dim) - 1)
        own = {"orthonormal-constraint": scale, "param-stddev": scale / math.sqrt(signal.dim), "max-change": 0.75}
        signal = layer.add("linear", linear(signal, narrow, own, layer.nested("ng-linear-options"), rates))
    spread = layer.pick("param-stddev bias-stddev")
    signal = layer.add("affine", affine(signal, dim, layer.nested("ng-affine-options"), rates, spread))
    if layer["include-log-softmax"]:
        signal = layer.add("log-softmax", keep("LogSoftmaxComponent", signal))
    add_output(layer, signal)


_FACTORIZED: Defaults = {"l2-regularize": 0.0, "max-change": 0.75, "self-repair-scale": 1e-5}
_FLOATING = {"orthonormal-constraint": -1.0}  # semi-orthogonal, at whatever scale training finds


def _time_offsets(layer: Layer) -> tuple[Settings, Settings]:
    """The time offsets of the two factors of a TDNN-F layer."""
    context = layer.choice("context", "default left-only shift-left none")
    stride = 0 if context == "none" else layer.between("time-stride", -limits.MAX_CONTEXT, limits.MAX_CONTEXT)
    back, ahead = (f"{-stride},0", f"0,{stride}") if stride else ("0", "0")
    second = {"default": ahead, "shift-left": back, "left-only": "0", "none": "0"}[context]
    return {"time-offsets": back}, {"time-offsets": second}


@layer_type(
    "tdnnf-layer",
    {
        "dim": -1,
        "bottleneck-dim": -1,
        "time-stride": 1,
        "context": "default",
        "bypass-scale": 0.66,
        "dropout-proportion": -1.0,
        **_FACTORIZED,
    },
)
def tdnnf(layer: Layer) -> Signal:
    """A factorized TDNN layer with a bypass. `context` is `default`, `left-only`, `shift-left` or `none`."""
    dim, bypass = layer.positive("dim"), layer.between("bypass-scale", -1, 1)
    layer.require(
        not bypass or dim == layer.input.dim, f"dim={dim} and the input's {layer.input.dim} differ: set bypass-scale=0"
    )
    narrow, rates = layer.between("bottleneck-dim", 1, dim - 1), layer.pick("l2-regularize max-change")
    first, second = _time_offsets(layer)
    narrowing = resize("TdnnComponent", layer.input, narrow, rates, {"use-bias": False}, first, _FLOATING)
    signal = layer.add("linear", narrowing)
    signal = layer.add("affine", resize("TdnnComponent", signal, dim, rates, second))
    signal = layer.add("relu", activation(layer, "relu", signal))
    signal = layer.add("batchnorm", batchnorm(signal))
    if layer["dropout-proportion"] != -1:
        layer.require(0 <= layer["dropout-proportion"] < 1, "dropout-proportion must be -1, or at least 0 and below 1")
        signal = layer.add("dropout", _dropout_per_dim(layer, signal, continuous=True))
    if bypass:
        signal = layer.add("noop", keep("NoOpComponent", total(scaled(bypass, layer.input), signal)))
    return signal


@layer_type("prefinal-layer", {"big-dim": -1, "small-dim": -1, **_FACTORIZED})
def prefinal(layer: Layer) -> Signal:
    """Affine to `big-dim`, ReLU, batch norm, semi-orthogonal to `small-dim`, batch norm."""
    big, rates = layer.positive("big-dim"), layer.pick("l2-regularize max-change")
    signal = layer.add("affine", affine(layer.input, big, rates))
    signal = layer.add("relu", activation(layer, "relu", signal))
    signal = layer.add("batchnorm1", batchnorm(signal))
    signal = layer.add("linear", linear(signal, layer.between("small-dim", 1, big - 1), rates, _FLOATING))
    return layer.add("batchnorm2", batchnorm(signal))
