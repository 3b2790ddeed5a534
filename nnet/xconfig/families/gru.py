"""GRU layers. The fast ones fuse h and the cell into one component.

z, r, o = sigmoid(W [x, s'])    where ' marks the previous step
h = tanh(W [x, r s'])           or, with an output gate, tanh(W x + w y')
y = (1 - z) h + z y'            s is y, or the first columns of the projection of y or of o y

The `norm` layers normalize s, and apply batch norm to the output.
Nodes and components have the names that Kaldi gives them, as in `layer.add(NODE, step, COMPONENT)`.
"""

from __future__ import annotations

from nnet.xconfig.families.recurrent import (
    GATED,
    PROJECTED,
    diagonal,
    dims,
    past,
    sigmoid_gate,
    squash,
    truncation,
    weights,
)
from nnet.xconfig.layer import Defaults, Layer, layer_type
from nnet.xconfig.parts import LayerStep, Signal, append, batchnorm, keep, product, scaled, total

_PROJECTED: Defaults = {**GATED, **PROJECTED}
_NORM: Defaults = {**_PROJECTED, "dropout-proportion": -1.0, "dropout-per-frame": True}
_FAST: Defaults = {"gru-nonlinearity-options": "max-change=0.75"}
_UNIT_RMS = {"target-rms": 1.0}


def _gate(layer: Layer, name: str, matrix: str, state: Signal, dim: int) -> Signal:
    signal = layer.add(f"{name}_t_pre", weights(layer, append(layer.input, state), dim), matrix)
    undropped = f"{name}_t_predrop" if "fast" in layer.words else f"{name}_predrop_t"
    dropout = "dropout" if "opgru" in layer.words else f"dropout_{name}"
    return sigmoid_gate(layer, name, signal, undropped, dropout)


def _blend(layer: Layer, z: Signal, candidate: Signal, old: Signal) -> Signal:
    """Add y = (1 - z) h + z y'. `candidate` is h before its tanh, and `old` is y'."""
    h = layer.add("h_t", squash(layer, "TanhComponent", candidate), "h")
    one_minus_z = total(scaled(-1, z), Signal(f"Const(1, {z.dim})", z.dim))
    terms = layer.add("y1_t", product(h, one_minus_z), "y1"), layer.add("y2_t", product(old, z), "y2")
    return layer.add("y_t", keep("NoOpComponent", total(*terms)), "y")


def _reset_cell(layer: Layer, state: Signal, old: Signal) -> Signal:
    """Add a cell with a reset gate, and return its y. `state` is s', and `old` is y'."""
    z = _gate(layer, "z", "W_z.xs_z", state, old.dim)
    r = _gate(layer, "r", "W_z.xs_r", state, state.dim)
    reset = layer.add("h1_t", product(r, state), "h1")
    candidate = layer.add("h_t_pre", weights(layer, append(layer.input, reset), old.dim), "W_h.UW")
    y = _blend(layer, z, candidate, old)
    layer.list_first("W_z.xs_z W_z.xs_r W_h.UW dropout_z dropout_r z r h")
    return y


def _feed_back(layer: Layer, signal: Signal, renorm: str = "") -> Signal:
    """Add the recurrent state s. A `norm` layer normalizes it first, in the node that `renorm` names."""
    if "norm" in layer.words:
        signal = layer.add(renorm, keep("NormalizeComponent", signal, _UNIT_RMS), "renorm")
    return layer.add("s_t", truncation(layer, signal), "s_r")


def _project(layer: Layer, source: Signal, matrix: str, output: str, unnormalized: str) -> Signal:
    """Add the projection. Its node is `output`, unless batch norm follows and takes that name."""
    _, _, dim = dims(layer)
    node = unnormalized if "norm" in layer.words else output
    return layer.add(node, weights(layer, source, dim), matrix)


def _output(layer: Layer, output: str, projected: Signal) -> Signal:
    return layer.add(output, batchnorm(projected, _UNIT_RMS), "batchnorm") if "norm" in layer.words else projected


@layer_type("gru-layer", GATED)
def gru(layer: Layer) -> Signal:
    """A GRU built from small components."""
    state = past(layer, "s_t", layer.width("cell-dim"))
    return _feed_back(layer, _reset_cell(layer, state, state))


@layer_type("norm-pgru-layer", _NORM)
@layer_type("pgru-layer", _PROJECTED)
def pgru(layer: Layer) -> Signal:
    """A projected GRU built from small components."""
    cell, recurrent, _ = dims(layer)
    y = _reset_cell(layer, past(layer, "s_t", recurrent), past(layer, "y_t", cell))
    projected = _project(layer, y, "W_s.ys", output="sn_t", unnormalized="sn_nobatchnorm_t")
    state = layer.columns("s_t_preclip", projected, 0, recurrent)
    output = _output(layer, "sn_t", projected)
    _feed_back(layer, state, renorm="s_renorm_t")
    layer.list_first("W_z.xs_z W_z.xs_r W_h.UW dropout_z dropout_r z r h h1 y1 y2 y W_s.ys s_r")
    return output


@layer_type("norm-opgru-layer", {**_NORM, "l2-regularize": 0.0})
@layer_type("opgru-layer", _PROJECTED)
def opgru(layer: Layer) -> Signal:
    """A projected GRU with an output gate in place of the reset gate, built from small components."""
    cell, recurrent, _ = dims(layer)
    state, old = past(layer, "s_t", recurrent), past(layer, "y_t", cell)
    z, o = _gate(layer, "z", "W_z.xs_z", state, cell), _gate(layer, "o", "W_z.xs_o", state, cell)
    new = layer.add("h_t_pre", weights(layer, layer.input, cell), "W_h.UW")
    kept = layer.add("h_t_pre2", diagonal(layer, old, regularized=False), "W_h.UW_elementwise")
    y = _blend(layer, z, total(new, kept), old)
    gated = layer.add("y_o_t", product(o, y), "o1")
    projected = _project(layer, gated, "W_s.ys", output="sn_t", unnormalized="sn_nobatchnorm_t")
    output = _output(layer, "sn_t", projected)
    _feed_back(layer, layer.columns("s_t_preclip", projected, 0, recurrent), renorm="s_t_preclip_renorm")
    layer.list_first("W_z.xs_z W_z.xs_o W_h.UW W_h.UW_elementwise z o h o1 y1 y2 y dropout W_s.ys s_r")
    return output


def _fast_gates(layer: Layer, second: str, ending: str, state: Signal, dim: int) -> tuple[Signal, Signal, Signal]:
    """Add the three inputs of a fused cell: z, the `second` gate (r or o) of `dim` columns, and the term W x of h."""
    cell, _, _ = dims(layer)
    z = _gate(layer, "z", f"W_z.{ending}", state, cell)
    other = _gate(layer, second, f"W_{second}.{ending}", state, dim)
    share = layer.add("hpart_t", weights(layer, layer.input, cell), "W_hpart.x")
    layer.list_first(f"W_z.{ending} W_{second}.{ending} W_hpart.x z {second}")
    return z, other, share


def _fused_cell(layer: Layer, suffix: str, kind: str, source: Signal, shape: dict[str, int]) -> Signal:
    """Add the fused component, whose output is [h, y], and return y as the node `suffix`."""
    cell = shape["cell-dim"]
    step = LayerStep(kind, source, 2 * cell, (shape, layer.nested("gru-nonlinearity-options")))
    return layer.columns(suffix, layer.add("gru_nonlin_t", step, "gru_nonlin"), cell, cell)


@layer_type("fast-gru-layer", {**GATED, **_FAST})
def fast_gru(layer: Layer) -> Signal:
    """A GRU with a fused cell."""
    cell = layer.width("cell-dim")
    state = past(layer, "s_t", cell)
    source = append(*_fast_gates(layer, "r", "xh", state, cell), state)
    y = _fused_cell(layer, "y_t", "GruNonlinearityComponent", source, {"cell-dim": cell})
    _feed_back(layer, y)
    return y


@layer_type("fast-norm-pgru-layer", {**_NORM, **_FAST})
@layer_type("fast-pgru-layer", {**_PROJECTED, **_FAST})
def fast_pgru(layer: Layer) -> Signal:
    """A projected GRU with a fused cell, `NAME.c_t`."""
    cell, recurrent, _ = dims(layer)
    state = past(layer, "s_t", recurrent)
    source = append(*_fast_gates(layer, "r", "xs", state, recurrent), past(layer, "c_t", cell), state)
    c = _fused_cell(layer, "c_t", "GruNonlinearityComponent", source, {"cell-dim": cell, "recurrent-dim": recurrent})
    projected = _project(layer, c, "W_y.c", output="y_t", unnormalized="y_t_tmp")
    _feed_back(layer, layer.columns("s_t_pre", projected, 0, recurrent), renorm="s_t_renorm")
    return _output(layer, "y_t", projected)


@layer_type("fast-norm-opgru-layer", {**_NORM, **_FAST})
@layer_type("fast-opgru-layer", {**_PROJECTED, **_FAST})
def fast_opgru(layer: Layer) -> Signal:
    """A projected GRU with an output gate and a fused cell, `NAME.c_t`."""
    cell, recurrent, _ = dims(layer)
    z, o, share = _fast_gates(layer, "o", "xs", past(layer, "s_t", recurrent), cell)
    source = append(z, share, past(layer, "c_t", cell))
    c = _fused_cell(layer, "c_t", "OutputGruNonlinearityComponent", source, {"cell-dim": cell})
    gated = layer.add("cdoto", product(c, o))
    projected = _project(layer, gated, "W_y.cdoto", output="y_t", unnormalized="y_t_tmp")
    node = "s_t_pre" if "norm" in layer.words else "s_t_preclip"
    _feed_back(layer, layer.columns(node, projected, 0, recurrent), renorm="s_t_renorm")
    return _output(layer, "y_t", projected)
