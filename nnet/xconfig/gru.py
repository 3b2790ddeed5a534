"""GRU layers. The fast ones fuse h and the cell into one component.

z, r, o = sigmoid(W [x, s'])    where ' marks the previous step
h = tanh(W [x, r s'])           or, with an output gate, tanh(W x + w y')
y = (1 - z) h + z y'            s is y, or the first columns of the projection of y or of o y

The `norm` layers normalize s, and apply batch norm to the output.
"""

from __future__ import annotations

from nnet.xconfig.layer import Layer, Options, layer
from nnet.xconfig.parts import Signal, Step, append, batchnorm, keep, product, scaled, total
from nnet.xconfig.recurrent import GATED, PROJECTED, diagonal, dims, past, sigmoid_gate, squash, truncation, weights

_PROJECTED: Options = {**GATED, **PROJECTED}
_NORM: Options = {**_PROJECTED, "dropout-proportion": -1.0, "dropout-per-frame": True}
_FAST: Options = {"gru-nonlinearity-options": "max-change=0.75"}
_UNIT = {"target-rms": 1.0}


def _gate(x: Layer, name: str, matrix: str, state: Signal, dim: int) -> Signal:
    signal = x.add(f"{name}_t_pre", weights(x, append(x.input, state), dim), matrix)
    undropped = f"{name}_t_predrop" if "fast" in x.words else f"{name}_predrop_t"
    return sigmoid_gate(x, name, signal, undropped, "dropout" if "opgru" in x.words else f"dropout_{name}")


def _blend(x: Layer, z: Signal, candidate: Signal, old: Signal) -> Signal:
    """y, from h before its tanh."""
    h = x.add("h_t", squash(x, "TanhComponent", candidate), "h")
    rest = total(scaled(-1, z), Signal(f"Const(1, {z.dim})", z.dim))
    terms = x.add("y1_t", product(h, rest), "y1"), x.add("y2_t", product(old, z), "y2")
    return x.add("y_t", keep("NoOpComponent", total(*terms)), "y")


def _reset_cell(x: Layer, state: Signal, old: Signal) -> Signal:
    z, r = _gate(x, "z", "W_z.xs_z", state, old.dim), _gate(x, "r", "W_z.xs_r", state, state.dim)
    reset = x.add("h1_t", product(r, state), "h1")
    y = _blend(x, z, x.add("h_t_pre", weights(x, append(x.input, reset), old.dim), "W_h.UW"), old)
    x.list_first("W_z.xs_z W_z.xs_r W_h.UW dropout_z dropout_r z r h")
    return y


def _feed_back(x: Layer, signal: Signal, renorm: str = "") -> Signal:
    """The node s. In a `norm` layer it comes through the node `renorm`."""
    if "norm" in x.words:
        signal = x.add(renorm, keep("NormalizeComponent", signal, _UNIT), "renorm")
    return x.add("s_t", truncation(x, signal), "s_r")


def _project(x: Layer, source: Signal, matrix: str, output: str, unnormalized: str) -> Signal:
    return x.add(unnormalized if "norm" in x.words else output, weights(x, source, dims(x)[2]), matrix)


def _output(x: Layer, output: str, projected: Signal) -> Signal:
    return x.add(output, batchnorm(projected, _UNIT), "batchnorm") if "norm" in x.words else projected


@layer("gru-layer", GATED)
def gru(x: Layer) -> Signal:
    """A GRU built from small components."""
    state = past(x, "s_t", x.width("cell-dim"))
    return _feed_back(x, _reset_cell(x, state, state))


@layer("norm-pgru-layer", _NORM)
@layer("pgru-layer", _PROJECTED)
def pgru(x: Layer) -> Signal:
    """A projected GRU built from small components."""
    cell, back, _ = dims(x)
    y = _reset_cell(x, past(x, "s_t", back), past(x, "y_t", cell))
    projected = _project(x, y, "W_s.ys", "sn_t", "sn_nobatchnorm_t")
    state = x.columns("s_t_preclip", projected, 0, back)
    output = _output(x, "sn_t", projected)
    _feed_back(x, state, "s_renorm_t")
    x.list_first("W_z.xs_z W_z.xs_r W_h.UW dropout_z dropout_r z r h h1 y1 y2 y W_s.ys s_r")
    return output


@layer("norm-opgru-layer", {**_NORM, "l2-regularize": 0.0})
@layer("opgru-layer", _PROJECTED)
def opgru(x: Layer) -> Signal:
    """A projected GRU with an output gate in place of the reset gate, built from small components."""
    cell, back, _ = dims(x)
    state, old = past(x, "s_t", back), past(x, "y_t", cell)
    z, o = _gate(x, "z", "W_z.xs_z", state, cell), _gate(x, "o", "W_z.xs_o", state, cell)
    new = x.add("h_t_pre", weights(x, x.input, cell), "W_h.UW")
    kept = x.add("h_t_pre2", diagonal(x, old, regularized=False), "W_h.UW_elementwise")
    gated = x.add("y_o_t", product(o, _blend(x, z, total(new, kept), old)), "o1")
    projected = _project(x, gated, "W_s.ys", "sn_t", "sn_nobatchnorm_t")
    output = _output(x, "sn_t", projected)
    _feed_back(x, x.columns("s_t_preclip", projected, 0, back), "s_t_preclip_renorm")
    x.list_first("W_z.xs_z W_z.xs_o W_h.UW W_h.UW_elementwise z o h o1 y1 y2 y dropout W_s.ys s_r")
    return output


def _fast_gates(x: Layer, second: str, ending: str, state: Signal, dim: int) -> tuple[Signal, Signal, Signal]:
    """z, the `second` gate with `dim` columns, and the input's share of h."""
    cell = dims(x)[0]
    z, other = _gate(x, "z", f"W_z.{ending}", state, cell), _gate(x, second, f"W_{second}.{ending}", state, dim)
    share = x.add("hpart_t", weights(x, x.input, cell), "W_hpart.x")
    x.list_first(f"W_z.{ending} W_{second}.{ending} W_hpart.x z {second}")
    return z, other, share


def _fused_cell(x: Layer, suffix: str, kind: str, source: Signal, shape: dict[str, int]) -> Signal:
    """The component gives [h, y]; the node `suffix` is y."""
    cell = shape["cell-dim"]
    step = Step(kind, source, 2 * cell, (shape, x.nested("gru-nonlinearity-options")))
    return x.columns(suffix, x.add("gru_nonlin_t", step, "gru_nonlin"), cell, cell)


@layer("fast-gru-layer", {**GATED, **_FAST})
def fast_gru(x: Layer) -> Signal:
    """A GRU with a fused cell."""
    cell = x.width("cell-dim")
    state = past(x, "s_t", cell)
    source = append(*_fast_gates(x, "r", "xh", state, cell), state)
    y = _fused_cell(x, "y_t", "GruNonlinearityComponent", source, {"cell-dim": cell})
    _feed_back(x, y)
    return y


@layer("fast-norm-pgru-layer", {**_NORM, **_FAST})
@layer("fast-pgru-layer", {**_PROJECTED, **_FAST})
def fast_pgru(x: Layer) -> Signal:
    """A projected GRU with a fused cell, `NAME.c_t`."""
    cell, back, _ = dims(x)
    state = past(x, "s_t", back)
    source = append(*_fast_gates(x, "r", "xs", state, back), past(x, "c_t", cell), state)
    c = _fused_cell(x, "c_t", "GruNonlinearityComponent", source, {"cell-dim": cell, "recurrent-dim": back})
    projected = _project(x, c, "W_y.c", "y_t", "y_t_tmp")
    _feed_back(x, x.columns("s_t_pre", projected, 0, back), "s_t_renorm")
    return _output(x, "y_t", projected)


@layer("fast-norm-opgru-layer", {**_NORM, **_FAST})
@layer("fast-opgru-layer", {**_PROJECTED, **_FAST})
def fast_opgru(x: Layer) -> Signal:
    """A projected GRU with an output gate and a fused cell, `NAME.c_t`."""
    cell, back, _ = dims(x)
    z, o, share = _fast_gates(x, "o", "xs", past(x, "s_t", back), cell)
    source = append(z, share, past(x, "c_t", cell))
    c = _fused_cell(x, "c_t", "OutputGruNonlinearityComponent", source, {"cell-dim": cell})
    projected = _project(x, x.add("cdoto", product(c, o)), "W_y.cdoto", "y_t", "y_t_tmp")
    _feed_back(x, x.columns("s_t_pre" if "norm" in x.words else "s_t_preclip", projected, 0, back), "s_t_renorm")
    return _output(x, "y_t", projected)
