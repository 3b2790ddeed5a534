"""Layers of a single node, which takes the layer's own name."""

from __future__ import annotations

import math

from nnet import limits
from nnet.xconfig.layer import Defaults, Layer, layer_type, unset
from nnet.xconfig.parts import Signal, affine, batchnorm, keep, linear, offset

OUTPUT: Defaults = {"dim": -1, "objective-type": "linear", "output-delay": 0}


@layer_type("input", {"dim": -1}, reads_input=False)
def input_node(layer: Layer) -> Signal:
    """An input of the network."""
    return layer.add_node("input-node", layer.name, layer.positive("dim"), layer.pick("dim"))


@layer_type("existing", {"dim": -1}, reads_input=False)
def existing(layer: Layer) -> Signal:
    """Declares a node of the model that is being built upon."""
    return Signal(layer.name, layer.between("dim", 1, limits.MAX_DIM))


def add_output(layer: Layer, source: Signal) -> None:
    delayed = offset(source, layer.between("output-delay", -limits.MAX_CONTEXT, limits.MAX_CONTEXT))
    objective = layer.choice("objective-type", "linear quadratic")
    layer.add_node("output-node", layer.name, source.dim, {"input": delayed.text, "objective": objective})


@layer_type("output", OUTPUT)
def output(layer: Layer) -> None:
    """An output of the network, with no component."""
    add_output(layer, layer.input)


@layer_type("no-op-component", {})
def no_op(layer: Layer) -> Signal:
    """Gives a name to a descriptor."""
    return layer.add("", keep("NoOpComponent", layer.input))


@layer_type("dim-range-component", {"dim": -1, "dim-offset": 0})
def dim_range(layer: Layer) -> Signal:
    """A range of the columns of one node."""
    start, dim = layer.between("dim-offset", 0, layer.input.dim - 1), layer.width()
    layer.require(
        start + dim <= layer.input.dim,
        f"dim-offset + dim is {start + dim}, but the input has {layer.input.dim} columns",
    )
    return layer.columns("", layer.input, start, dim)


@layer_type("renorm-component", {"target-rms": 1.0})
def renorm(layer: Layer) -> Signal:
    """Scales each frame to a fixed root mean square."""
    return layer.add("", keep("NormalizeComponent", layer.input, {"target-rms": layer.positive("target-rms")}))


@layer_type("batchnorm-component", {"target-rms": 1.0, "include-in-init": False})
def batch_norm(layer: Layer) -> Signal:
    """Batch normalization."""
    return layer.add("", batchnorm(layer.input, {"target-rms": layer.positive("target-rms")}))


_MATRIX: Defaults = {"max-change": 0.75, **unset("orthonormal-constraint l2-regularize param-stddev")}


@layer_type("linear-component", {"dim": -1, **_MATRIX, **unset("learning-rate-factor")})
@layer_type("affine-component", {"dim": -1, **_MATRIX, **unset("bias-stddev")})
def matrix(layer: Layer) -> Signal:
    """A trained matrix, with a bias if affine."""
    step = affine if "affine" in layer.words else linear
    return layer.add("", step(layer.input, layer.width(), layer.pick(*_MATRIX, "learning-rate-factor", "bias-stddev")))


_PER_ELEMENT: Defaults = {"max-change": 0.75, **unset("l2-regularize param-mean param-stddev learning-rate-factor")}


@layer_type("scale-component offset-component", _PER_ELEMENT)
def per_element(layer: Layer) -> Signal:
    """A trained scale or offset for each column."""
    kind = "NaturalGradientPerElementScaleComponent" if "scale" in layer.words else "PerElementOffsetComponent"
    return layer.add("", keep(kind, layer.input, layer.pick(*_PER_ELEMENT)))


@layer_type(
    "affine-layer",
    {
        "dim": -1,
        "param-stddev": -1.0,
        "bias-stddev": 1.0,
        "bias-mean": 0.0,
        "max-change": 0.75,
        "l2-regularize": 0.0,
        "learning-rate-factor": 1.0,
        "ng-affine-options": "",
    },
)
def affine_layer(layer: Layer) -> Signal:
    """A trained affine transform. `param-stddev` defaults to 1/sqrt(input dimension)."""
    stddev = layer["param-stddev"] if layer["param-stddev"] >= 0 else 1 / math.sqrt(layer.input.dim)
    # Kaldi's script accepts a factor and then drops it, so that a layer which the user froze would be trained.
    factor = layer.pick("learning-rate-factor") if layer["learning-rate-factor"] != 1 else {}
    settings = layer.pick("bias-stddev bias-mean max-change l2-regularize"), layer.nested("ng-affine-options"), factor
    return layer.add("", affine(layer.input, layer.width(), {"param-stddev": stddev}, *settings))
