"""Options and parts that LSTM and GRU layers share."""

from __future__ import annotations

from nnet import limits
from nnet.xconfig.layer import Layer, Options
from nnet.xconfig.parts import Signal, Step, affine, keep, scaled

RECURRENT: Options = {
    "cell-dim": -1,
    "delay": -1,
    "clipping-threshold": 30.0,
    "zeroing-threshold": 15.0,
    "zeroing-interval": 20,
}
GATED: Options = {  # layers whose gates are components of their own
    **RECURRENT,
    "ng-affine-options": "max-change=0.75",
    "ng-per-element-scale-options": "max-change=0.75",
    "self-repair-scale-nonlinearity": 1e-5,
}
PROJECTED: Options = {"recurrent-projection-dim": -1, "non-recurrent-projection-dim": -1}


def dims(x: Layer) -> tuple[int, int, int]:
    """Of the cell, of what is fed back, and of the output. With no projection all three are the cell's."""
    if "recurrent-projection-dim" not in x.options:
        return (x.width("cell-dim"),) * 3
    cell, back, rest = x.positive("cell-dim"), x["recurrent-projection-dim"], x["non-recurrent-projection-dim"]
    back = back if back > 0 else cell // 4
    output = back + (rest if rest > 0 else back)
    x.require(back > 0, f"cell-dim={cell} is too small for the default recurrent-projection-dim, a quarter of it")
    x.require(output <= cell, f"the two projections add up to {output}, which is more than cell-dim={cell}")
    return cell, back, output


def past(x: Layer, suffix: str, dim: int, scale: float = 1.0) -> Signal:
    """One of the layer's nodes `delay` frames away, and zero beyond the edge of the input."""
    x.require(x.between("delay", -limits.MAX_CONTEXT, limits.MAX_CONTEXT) != 0, "delay cannot be 0")
    node = x.own(suffix, dim) if scale == 1 else scaled(scale, x.own(suffix, dim))
    return Signal(f"IfDefined(Offset({node.text}, {x['delay']}))", dim)


def truncation(x: Layer, source: Signal) -> Step:
    """Bounds the gradient that flows back in time, and lets the state fade over `decay-time` frames."""
    interval, decay = abs(x["delay"]), x.options.get("decay-time")
    settings: dict[str, float] = {"recurrence-interval": interval}
    if decay is not None:
        x.require(decay < 0 or decay > interval, f"decay-time={decay} must be longer than the delay, {interval}")
        settings["scale"] = 1 - interval / decay if decay > 0 else 1.0
    bounds = x.pick("clipping-threshold zeroing-threshold zeroing-interval")
    return keep("BackpropTruncationComponent", source, bounds, settings)


def weights(x: Layer, source: Signal, dim: int) -> Step:
    return affine(source, dim, x.nested("ng-affine-options"), x.l2())


def diagonal(x: Layer, source: Signal, regularized: bool) -> Step:
    """A trained scale for each column, drawn from N(0, 1) unless the options say anything about how."""
    given = x.nested("ng-per-element-scale-options")
    start = {} if given.keys() & {"param-mean", "param-stddev"} else {"param-mean": 0.0, "param-stddev": 1.0}
    return keep("NaturalGradientPerElementScaleComponent", source, given, start, x.l2() if regularized else {})


def squash(x: Layer, kind: str, source: Signal) -> Step:
    return keep(kind, source, {"self-repair-scale": round(x.between("self-repair-scale-nonlinearity", 0, 1), 10)})


def has_dropout(x: Layer) -> bool:
    if x.options.get("dropout-proportion", -1) == -1:
        return False
    x.between("dropout-proportion", 0, 1)
    return True


def sigmoid_gate(x: Layer, gate: str, source: Signal, undropped: str, dropout: str) -> Signal:
    """The node `GATE_t`. With dropout, the sigmoid's node is `undropped`, and the component `dropout` follows it."""
    step = squash(x, "SigmoidComponent", source)
    if not has_dropout(x):
        return x.add(f"{gate}_t", step, gate)
    settings = x.pick("dropout-proportion dropout-per-frame")
    return x.add(f"{gate}_t", keep("DropoutComponent", x.add(undropped, step, gate), settings), dropout)
