"""Layers of a single node, which takes the layer's own name."""

from __future__ import annotations

import logging
import math

from nnet import limits
from nnet.xconfig.layer import Layer, layer, unset
from nnet.xconfig.parts import Signal, affine, batchnorm, keep, linear, offset

OUTPUT: dict[str, object] = {"dim": -1, "objective-type": "linear", "output-delay": 0}


@layer("input", {"dim": -1}, reads_input=False)
def input_node(x: Layer) -> Signal:
    """An input of the network."""
    return x.add_node("input-node", x.name, x.positive("dim"), x.pick("dim"))


@layer("existing", {"dim": -1}, reads_input=False)
def existing(x: Layer) -> Signal:
    """Declares a node of the model that is being built upon."""
    return Signal(x.name, x.between("dim", 1, limits.MAX_DIM))


def add_output(x: Layer, source: Signal) -> None:
    delayed = offset(source, x.between("output-delay", -limits.MAX_CONTEXT, limits.MAX_CONTEXT))
    objective = x.choice("objective-type", "linear quadratic")
    x.add_node("output-node", x.name, source.dim, {"input": delayed.text, "objective": objective})


@layer("output", OUTPUT)
def output(x: Layer) -> None:
    """An output of the network, with no component."""
    add_output(x, x.input)


@layer("no-op-component", {})
def no_op(x: Layer) -> Signal:
    """Gives a name to a descriptor."""
    return x.add("", keep("NoOpComponent", x.input))


@layer("dim-range-component", {"dim": -1, "dim-offset": 0})
def dim_range(x: Layer) -> Signal:
    """A range of the columns of one node."""
    start, dim = x.between("dim-offset", 0, x.input.dim - 1), x.width()
    x.require(start + dim <= x.input.dim, f"dim-offset + dim is {start + dim}, but the input has {x.input.dim} columns")
    return x.columns("", x.input, start, dim)


@layer("renorm-component", {"target-rms": 1.0})
def renorm(x: Layer) -> Signal:
    """Scales each frame to a fixed root mean square."""
    return x.add("", keep("NormalizeComponent", x.input, {"target-rms": x.positive("target-rms")}))


@layer("batchnorm-component", {"target-rms": 1.0, "include-in-init": False})
def batch_norm(x: Layer) -> Signal:
    """Batch normalization."""
    return x.add("", batchnorm(x.input, {"target-rms": x.positive("target-rms")}))


_MATRIX = {"max-change": 0.75, **unset("orthonormal-constraint l2-regularize param-stddev")}


@layer("linear-component", {"dim": -1, **_MATRIX, **unset("learning-rate-factor")})
@layer("affine-component", {"dim": -1, **_MATRIX, **unset("bias-stddev")})
def matrix(x: Layer) -> Signal:
    """A trained matrix, with a bias if affine."""
    step = affine if "affine" in x.words else linear
    return x.add("", step(x.input, x.width(), x.pick(" ".join(_MATRIX) + " learning-rate-factor bias-stddev")))


_PER_ELEMENT = {"max-change": 0.75, **unset("l2-regularize param-mean param-stddev learning-rate-factor")}


@layer("scale-component offset-component", _PER_ELEMENT)
def per_element(x: Layer) -> Signal:
    """A trained scale or offset for each column."""
    kind = "NaturalGradientPerElementScaleComponent" if "scale" in x.words else "PerElementOffsetComponent"
    return x.add("", keep(kind, x.input, x.pick(" ".join(_PER_ELEMENT))))


@layer(
    "affine-layer",
    {"dim": -1, "param-stddev": -1.0, "bias-stddev": 1.0, "bias-mean": 0.0, "max-change": 0.75}
    | {"l2-regularize": 0.0, "learning-rate-factor": 1.0, "ng-affine-options": ""},
)
def affine_layer(x: Layer) -> Signal:
    """A trained affine transform. `param-stddev` defaults to 1/sqrt(input dimension)."""
    if x["learning-rate-factor"] != 1:
        message = "%s: as in Kaldi, affine-layer ignores learning-rate-factor; give it inside ng-affine-options"
        logging.getLogger("nnet").warning(message, x.line.place)
    spread = {"param-stddev": x["param-stddev"] if x["param-stddev"] >= 0 else 1 / math.sqrt(x.input.dim)}
    settings = x.pick("bias-stddev bias-mean max-change l2-regularize")
    return x.add("", affine(x.input, x.width(), spread, settings, x.nested("ng-affine-options")))
