"""Options and parts that LSTM and GRU layers share."""

from __future__ import annotations

from nnet import limits
from nnet.xconfig.layer import Defaults, Layer
from nnet.xconfig.parts import LayerStep, Signal, affine, keep, scaled

RECURRENT: Defaults = {
    "cell-dim": -1,
    "delay": -1,
    "clipping-threshold": 30.0,
    "zeroing-threshold": 15.0,
    "zeroing-interval": 20,
}
GATED: Defaults = {  # layers whose gates are components of their own
    **RECURRENT,
    "ng-affine-options": "max-change=0.75",
    "ng-per-element-scale-options": "max-change=0.75",
    "self-repair-scale-nonlinearity": 1e-5,
}
PROJECTED: Defaults = {"recurrent-projection-dim": -1, "non-recurrent-projection-dim": -1}


def dims(layer: Layer) -> tuple[int, int, int]:
    """The dimensions of the cell, the recurrent state and the output. With no projection, all three are equal."""
    if "recurrent-projection-dim" not in layer.options:
        cell = layer.width("cell-dim")
        return cell, cell, cell
    cell = layer.positive("cell-dim")
    recurrent = layer["recurrent-projection-dim"] if layer["recurrent-projection-dim"] > 0 else cell // 4
    rest = layer["non-recurrent-projection-dim"] if layer["non-recurrent-projection-dim"] > 0 else recurrent
    output = recurrent + rest
    layer.require(
        recurrent > 0, f"cell-dim={cell} is too small for the default recurrent-projection-dim, a quarter of it"
    )
    layer.require(output <= cell, f"the two projections add up to {output}, which is more than cell-dim={cell}")
    return cell, recurrent, output


def past(layer: Layer, suffix: str, dim: int, scale: float = 1.0) -> Signal:
    """One of the layer's nodes `delay` frames away, and zero beyond the edge of the input."""
    layer.require(layer.between("delay", -limits.MAX_CONTEXT, limits.MAX_CONTEXT) != 0, "delay cannot be 0")
    node = layer.own(suffix, dim) if scale == 1 else scaled(scale, layer.own(suffix, dim))
    return Signal(f"IfDefined(Offset({node.text}, {layer['delay']}))", dim)


def truncation(layer: Layer, source: Signal) -> LayerStep:
    """Bounds the gradient that flows back in time, and lets the state fade over `decay-time` frames."""
    interval, decay = abs(layer["delay"]), layer.options.get("decay-time")
    settings: dict[str, float] = {"recurrence-interval": interval}
    if decay is not None:
        layer.require(decay < 0 or decay > interval, f"decay-time={decay} must be longer than the delay, {interval}")
        settings["scale"] = 1 - interval / decay if decay > 0 else 1.0
    bounds = layer.pick("clipping-threshold zeroing-threshold zeroing-interval")
    return keep("BackpropTruncationComponent", source, bounds, settings)


def weights(layer: Layer, source: Signal, dim: int) -> LayerStep:
    """An affine transform with the layer's options."""
    return affine(source, dim, layer.nested("ng-affine-options"), layer.l2())


def diagonal(layer: Layer, source: Signal, regularized: bool) -> LayerStep:
    """A trained scale for each column, drawn from N(0, 1) unless the options give a mean or a deviation."""
    given = layer.nested("ng-per-element-scale-options")
    start = {} if given.keys() & {"param-mean", "param-stddev"} else {"param-mean": 0.0, "param-stddev": 1.0}
    return keep("NaturalGradientPerElementScaleComponent", source, given, start, layer.l2() if regularized else {})


def squash(layer: Layer, kind: str, source: Signal) -> LayerStep:
    """A sigmoid or tanh component, with the layer's self-repair."""
    scale = layer.between("self-repair-scale-nonlinearity", 0, 1)
    return keep(kind, source, {"self-repair-scale": round(scale, 10)})  # Kaldi's script prints ten decimals


def has_dropout(layer: Layer) -> bool:
    if layer.options.get("dropout-proportion", -1) == -1:
        return False
    layer.between("dropout-proportion", 0, 1)
    return True


def sigmoid_gate(layer: Layer, gate: str, source: Signal, undropped: str, dropout: str) -> Signal:
    """Add the node `GATE_t`. With dropout, the sigmoid's node is `undropped`, and the component `dropout` is next."""
    step = squash(layer, "SigmoidComponent", source)
    if not has_dropout(layer):
        return layer.add(f"{gate}_t", step, component=gate)
    settings = layer.pick("dropout-proportion dropout-per-frame")
    signal = layer.add(undropped, step, component=gate)
    return layer.add(f"{gate}_t", keep("DropoutComponent", signal, settings), component=dropout)
