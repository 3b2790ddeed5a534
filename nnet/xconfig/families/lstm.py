"""LSTM layers with peepholes. The fast ones fuse the cell into one component.

i, f, o = sigmoid(W [x, r'] + w c)    where ' marks the previous step, and i and f see c'
c = f c' + i tanh(W [x, r'])
m = o tanh(c)                         r is m, or the first columns of its projection

Nodes and components have the names that Kaldi gives them, as in `layer.add(NODE, step, COMPONENT)`.
"""

from __future__ import annotations

from nnet.xconfig.families.recurrent import (
    GATED,
    PROJECTED,
    RECURRENT,
    diagonal,
    dims,
    has_dropout,
    past,
    sigmoid_gate,
    squash,
    truncation,
    weights,
)
from nnet.xconfig.layer import Defaults, Layer, layer_type
from nnet.xconfig.parts import LayerStep, Signal, append, batchnorm, keep, linear, product, total

_LSTM: Defaults = {"l2-regularize": 0.0, "decay-time": -1.0}
_FAST: Defaults = {
    **RECURRENT,
    **_LSTM,
    "ng-affine-options": "max-change=1.5",
    "lstm-nonlinearity-options": "max-change=0.75",
}


def _output(layer: Layer, suffix: str, signal: Signal) -> Signal:
    return layer.add(f"{suffix}_batchnorm", batchnorm(signal)) if "batchnorm" in layer.words else signal


def _cell(layer: Layer, cell: int, recurrent: int) -> Signal:
    """Add a cell that is built from small components, and return its m."""
    inputs = append(layer.input, past(layer, "r_t", recurrent))
    old_c = past(layer, "c_t", cell)
    c = layer.add("c_t", truncation(layer, total(layer.own("c1_t", cell), layer.own("c2_t", cell))), "c")

    def gate(name: str, peephole: Signal) -> Signal:
        full = layer.add(f"{name}1_t", weights(layer, inputs, cell), f"W_{name}.xr")
        peeped = layer.add(f"{name}2_t", diagonal(layer, peephole, regularized=True), f"w_{name}.c")
        return sigmoid_gate(layer, name, total(full, peeped), f"{name}_t_predrop", "dropout")

    i, f, o = gate("i", old_c), gate("f", old_c), gate("o", c)
    h = layer.add("h_t", squash(layer, "TanhComponent", c), "h")
    candidate = layer.add("g1_t", weights(layer, inputs, cell), "W_c.xr")
    g = layer.add("g_t", squash(layer, "TanhComponent", candidate), "g")
    layer.add("c1_t", product(f, old_c), "c1")
    layer.add("c2_t", product(i, g), "c2")
    m = layer.add("m_t", product(o, h), "m")
    layer.list_first("W_i.xr w_i.c W_f.xr w_f.c W_o.xr w_o.c W_c.xr i f o g h dropout c1 c2 m c")
    return m


@layer_type("lstm-layer", {**GATED, **_LSTM})
def lstm(layer: Layer) -> Signal:
    """An LSTM built from small components. Its cell is `NAME.c_t`."""
    cell = layer.width("cell-dim")
    m = _cell(layer, cell, cell)
    layer.add("r_t", truncation(layer, m), "r")
    return m


@layer_type(
    "lstmp-layer lstmp-batchnorm-layer",
    {**GATED, **PROJECTED, **_LSTM, "dropout-proportion": -1.0, "dropout-per-frame": False},
)
def lstmp(layer: Layer) -> Signal:
    """A projected LSTM built from small components. Its cell is `NAME.c_t`."""
    cell, recurrent, dim = dims(layer)
    m = _cell(layer, cell, recurrent)
    projected = layer.add("rp_t", weights(layer, m, dim), "W_rp.m")
    r = layer.columns("r_t_preclip", projected, 0, recurrent)
    layer.add("r_t", truncation(layer, r), "r")
    return _output(layer, "rp_t", projected)


def _fused_cell(layer: Layer, gates: Signal) -> Signal:
    """Add the fused component, whose output is [c, m]. `gates` are the four gates before their nonlinearities."""
    cell = gates.dim // 4
    sources = [gates, past(layer, "c_trunc", cell)]
    if has_dropout(layer):  # the mask has no input, which Kaldi writes as a node that reads itself
        mask = {"output-dim": 3}, layer.pick("dropout-proportion")
        step = LayerStep("DropoutMaskComponent", layer.own("dropout_mask", 3), 3, mask)
        sources.append(layer.add("dropout_mask", step))
    dropout = {"use-dropout": has_dropout(layer)} if "dropout-proportion" in layer.options else {}
    settings = {"cell-dim": cell}, dropout, layer.nested("lstm-nonlinearity-options"), layer.l2()
    return layer.add("lstm_nonlin", LayerStep("LstmNonlinearityComponent", append(*sources), 2 * cell, settings))


def _feed_back(layer: Layer, name: str, state: Signal, cell: int) -> None:
    """Pass `state`, which is [c, m] or [c, r], through gradient truncation, and split it for the next time step."""
    both = layer.add(f"c{name}_trunc", truncation(layer, state))
    layer.columns("c_trunc", both, 0, cell)
    layer.columns(f"{name}_trunc", both, cell, both.dim - cell)


def _unprojected(layer: Layer, gates: Signal) -> Signal:
    """Add a fused cell with no projection, so that m itself is fed back, and return m."""
    cell, state = gates.dim // 4, _fused_cell(layer, gates)
    layer.columns("c", state, 0, cell, spare=True)
    m = layer.columns("m", state, cell, cell)
    _feed_back(layer, "m", state, cell)
    return m


@layer_type("fast-lstm-layer fast-lstm-batchnorm-layer", _FAST)
def fast_lstm(layer: Layer) -> Signal:
    """An LSTM with a fused cell, `NAME.c`."""
    cell = layer.width("cell-dim")
    gates = layer.add("W_all", weights(layer, append(layer.input, past(layer, "m_trunc", cell)), 4 * cell))
    return _output(layer, "m", _unprojected(layer, gates))


@layer_type("lstmb-layer", {**_FAST, "bottleneck-dim": -1, "orthonormal-constraint": 1.0, "self-scale": 1.0})
def bottleneck_lstm(layer: Layer) -> Signal:
    """A fast LSTM whose matrix is factorized through `bottleneck-dim`, then batch norm."""
    cell, given = layer.width("cell-dim"), layer.nested("ng-affine-options")
    inputs = append(layer.input, past(layer, "m_trunc", cell, layer["self-scale"]))
    narrowing = linear(inputs, layer.positive("bottleneck-dim"), layer.pick("orthonormal-constraint"), given)
    signal = layer.add("W_all_a", narrowing)
    signal = layer.add("W_all_b", linear(signal, 4 * cell, given, layer.l2()))
    gates = layer.add("W_all_b_so", keep("ScaleAndOffsetComponent", signal, {"max-change": 0.75}))
    return layer.add("m_batchnorm", batchnorm(_unprojected(layer, gates)))


@layer_type("fast-lstmp-layer fast-lstmp-batchnorm-layer", {**_FAST, **PROJECTED, "dropout-proportion": -1.0})
def fast_lstmp(layer: Layer) -> Signal:
    """A projected LSTM with a fused cell, `NAME.c` or `NAME.c_t`."""
    cell, recurrent, dim = dims(layer)
    inputs = append(layer.input, past(layer, "r_trunc", recurrent))
    gates = layer.add("W_all", weights(layer, inputs, 4 * cell))
    state = _fused_cell(layer, gates)
    layer.columns("c_t", state, 0, cell, spare=True)
    c, m = layer.columns("c", state, 0, cell), layer.columns("m", state, cell, cell)
    projected = layer.add("rp", weights(layer, m, dim), "W_rp")
    r = layer.columns("r", projected, 0, recurrent)
    _feed_back(layer, "r", append(c, r), cell)
    layer.list_first("W_all lstm_nonlin cr_trunc dropout_mask")
    return _output(layer, "rp", projected)
