"""LSTM layers with peepholes. The fast ones fuse the cell into one component.

i, f, o = sigmoid(W [x, r'] + w c)    where ' marks the previous step, and i and f see c'
c = f c' + i tanh(W [x, r'])
m = o tanh(c)                         r is m, or the first columns of its projection
"""

from __future__ import annotations

from nnet.xconfig.layer import Layer, Options, layer
from nnet.xconfig.parts import Signal, Step, append, batchnorm, keep, linear, product, total
from nnet.xconfig.recurrent import (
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

_LSTM: Options = {"l2-regularize": 0.0, "decay-time": -1.0}
_FAST: Options = {
    **RECURRENT,
    **_LSTM,
    "ng-affine-options": "max-change=1.5",
    "lstm-nonlinearity-options": "max-change=0.75",
}


def _output(x: Layer, suffix: str, signal: Signal) -> Signal:
    return x.add(f"{suffix}_batchnorm", batchnorm(signal)) if "batchnorm" in x.words else signal


def _cell(x: Layer, cell: int, back: int) -> Signal:
    """The unfused cell, as far as m."""
    seen, old = append(x.input, past(x, "r_t", back)), past(x, "c_t", cell)
    c = x.add("c_t", truncation(x, total(x.own("c1_t", cell), x.own("c2_t", cell))), "c")

    def gate(name: str, peephole: Signal) -> Signal:
        full = x.add(f"{name}1_t", weights(x, seen, cell), f"W_{name}.xr")
        peeped = x.add(f"{name}2_t", diagonal(x, peephole, regularized=True), f"w_{name}.c")
        return sigmoid_gate(x, name, total(full, peeped), f"{name}_t_predrop", "dropout")

    i, f, o = gate("i", old), gate("f", old), gate("o", c)
    h = x.add("h_t", squash(x, "TanhComponent", c), "h")
    g = x.add("g_t", squash(x, "TanhComponent", x.add("g1_t", weights(x, seen, cell), "W_c.xr")), "g")
    x.add("c1_t", product(f, old), "c1")
    x.add("c2_t", product(i, g), "c2")
    m = x.add("m_t", product(o, h), "m")
    x.list_first("W_i.xr w_i.c W_f.xr w_f.c W_o.xr w_o.c W_c.xr i f o g h dropout c1 c2 m c")
    return m


@layer("lstm-layer", {**GATED, **_LSTM})
def lstm(x: Layer) -> Signal:
    """An LSTM built from small components. Its cell is `NAME.c_t`."""
    cell = x.width("cell-dim")
    m = _cell(x, cell, cell)
    x.add("r_t", truncation(x, m), "r")
    return m


@layer(
    "lstmp-layer lstmp-batchnorm-layer",
    {**GATED, **PROJECTED, **_LSTM, "dropout-proportion": -1.0, "dropout-per-frame": False},
)
def lstmp(x: Layer) -> Signal:
    """A projected LSTM built from small components. Its cell is `NAME.c_t`."""
    cell, back, dim = dims(x)
    projected = x.add("rp_t", weights(x, _cell(x, cell, back), dim), "W_rp.m")
    x.add("r_t", truncation(x, x.columns("r_t_preclip", projected, 0, back)), "r")
    return _output(x, "rp_t", projected)


def _fused_cell(x: Layer, gates: Signal) -> Signal:
    """The node that holds [c, m], given the four gates before their nonlinearities."""
    cell = gates.dim // 4
    sources = [gates, past(x, "c_trunc", cell)]
    if has_dropout(x):  # the mask has no input, which Kaldi writes as a node that reads itself
        mask = {"output-dim": 3}, x.pick("dropout-proportion")
        sources.append(x.add("dropout_mask", Step("DropoutMaskComponent", x.own("dropout_mask", 3), 3, mask)))
    dropout = {"use-dropout": has_dropout(x)} if "dropout-proportion" in x.options else {}
    settings = {"cell-dim": cell}, dropout, x.nested("lstm-nonlinearity-options"), x.l2()
    return x.add("lstm_nonlin", Step("LstmNonlinearityComponent", append(*sources), 2 * cell, settings))


def _feed_back(x: Layer, name: str, state: Signal, cell: int) -> None:
    """Truncate `state`, which is [c, `name`], and split it for the next step."""
    both = x.add(f"c{name}_trunc", truncation(x, state))
    x.columns("c_trunc", both, 0, cell)
    x.columns(f"{name}_trunc", both, cell, both.dim - cell)


def _unprojected(x: Layer, gates: Signal) -> Signal:
    cell, state = gates.dim // 4, _fused_cell(x, gates)
    x.columns("c", state, 0, cell, spare=True)
    m = x.columns("m", state, cell, cell)
    _feed_back(x, "m", state, cell)
    return m


@layer("fast-lstm-layer fast-lstm-batchnorm-layer", _FAST)
def fast_lstm(x: Layer) -> Signal:
    """An LSTM with a fused cell, `NAME.c`."""
    cell = x.width("cell-dim")
    gates = x.add("W_all", weights(x, append(x.input, past(x, "m_trunc", cell)), 4 * cell))
    return _output(x, "m", _unprojected(x, gates))


@layer("lstmb-layer", {**_FAST, "bottleneck-dim": -1, "orthonormal-constraint": 1.0, "self-scale": 1.0})
def bottleneck_lstm(x: Layer) -> Signal:
    """A fast LSTM whose matrix is factorized through `bottleneck-dim`, then batch norm."""
    cell, given = x.width("cell-dim"), x.nested("ng-affine-options")
    seen = append(x.input, past(x, "m_trunc", cell, x["self-scale"]))
    signal = x.add("W_all_a", linear(seen, x.positive("bottleneck-dim"), x.pick("orthonormal-constraint"), given))
    signal = x.add("W_all_b", linear(signal, 4 * cell, given, x.l2()))
    gates = x.add("W_all_b_so", keep("ScaleAndOffsetComponent", signal, {"max-change": 0.75}))
    return x.add("m_batchnorm", batchnorm(_unprojected(x, gates)))


@layer("fast-lstmp-layer fast-lstmp-batchnorm-layer", {**_FAST, **PROJECTED, "dropout-proportion": -1.0})
def fast_lstmp(x: Layer) -> Signal:
    """A projected LSTM with a fused cell, `NAME.c` or `NAME.c_t`."""
    cell, back, dim = dims(x)
    state = _fused_cell(x, x.add("W_all", weights(x, append(x.input, past(x, "r_trunc", back)), 4 * cell)))
    x.columns("c_t", state, 0, cell, spare=True)
    c, m = x.columns("c", state, 0, cell), x.columns("m", state, cell, cell)
    projected = x.add("rp", weights(x, m, dim), "W_rp")
    _feed_back(x, "r", append(c, x.columns("r", projected, 0, back)), cell)
    x.list_first("W_all lstm_nonlin cr_trunc dropout_mask")
    return _output(x, "rp", projected)
