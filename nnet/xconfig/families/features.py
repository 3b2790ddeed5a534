"""Layers that prepare features and have nothing to train."""

from __future__ import annotations

import os

import numpy as np

from nnet.formats.io.files import is_input_command, split_offset
from nnet.limits import MAX_INLINE
from nnet.xconfig.layer import Layer, layer_type
from nnet.xconfig.parts import LayerStep, Signal, append, batchnorm, keep, offset, scaled, total


def _is_missing(layer: Layer, file: str) -> bool:
    if file == "-" or file.startswith("[") or is_input_command(file):
        return False
    path, _ = split_offset(os.path.join(layer.line.folder or "", file))
    return not os.path.exists(path)


@layer_type("fixed-affine-layer", {"dim": -1, "affine-transform-file": "", "delay": 0, "write-init-config": True})
def fixed_affine(layer: Layer) -> Signal:
    """A transform that is read from a file, usually LDA."""
    file = layer["affine-transform-file"]
    layer.require(bool(file), "fixed-affine-layer needs affine-transform-file=")
    layer.require(
        not _is_missing(layer, file),
        f"the transform '{file}' does not exist. nnet does not estimate LDA: make the file with Kaldi, or normalize "
        f"the input instead, with 'batchnorm-component name={layer.name} input={layer['input']}'",
    )
    return layer.add("", LayerStep("FixedAffineComponent", layer.input, layer.width(), ({"matrix": file},)))


@layer_type("idct-layer", {"dim": -1, "cepstral-lifter": 22.0, "affine-transform-file": "", "include-in-init": False})
def idct(layer: Layer) -> Signal:
    """Turns MFCCs back into log filterbank energies. The matrix is computed, and no file is read or written."""
    bins, lifter = layer.width(), layer["cepstral-lifter"]
    layer.require(bins * layer.input.dim <= MAX_INLINE, f"the matrix has more elements than the limit of {MAX_INLINE}")
    k = np.arange(layer.input.dim)  # the number of each cepstral coefficient
    weights = np.sqrt(np.where(k == 0, 1, 2) / bins) * np.cos(np.pi / bins * np.outer(np.arange(bins) + 0.5, k))
    if lifter:
        with np.errstate(all="ignore"):
            weights /= 1 + lifter / 2 * np.sin(np.pi * k / lifter)
        layer.require(bool(np.isfinite(weights).all()), f"cepstral-lifter={lifter} cannot be undone")
    rows = " ; ".join(" ".join(f"{value:.9g}" for value in row) + " 0" for row in weights.tolist())  # 0 is the bias
    return layer.add("", LayerStep("FixedAffineComponent", layer.input, bins, ({"matrix": f"[ {rows} ]"},)))


@layer_type("delta-layer", {})
def delta(layer: Layer) -> Signal:
    """Appends first and second differences to one node, then batch norm."""
    # Kaldi allows a node only one scale in a Sum, so the negative terms read copies. All are named after the input.
    source = layer.input
    copy1, copy2 = (layer.columns_named(f"{source.text}_copy{n}", source, 0, source.dim) for n in (1, 2))
    first = total(offset(scaled(-1, copy1), -1), offset(source, 1))
    second = total(offset(source, -2), offset(source, 2), scaled(-2, copy2))
    appended = layer.add_named(f"{source.text}_2", keep("NoOpComponent", append(source, first, second)))
    return layer.add("", batchnorm(appended))


@layer_type(
    "spec-augment-layer",
    {"freq-max-proportion": 0.5, "time-zeroed-proportion": 0.2, "time-mask-max-frames": 20, "include-in-init": False},
)
def spec_augment(layer: Layer) -> Signal:
    """Zeroes random bands of frequency and of time during training."""
    for key in ("freq-max-proportion", "time-zeroed-proportion"):
        layer.require(0 < layer[key] < 1, f"{key}={layer[key]} must be above 0 and below 1")
    bands = {"specaugment-max-proportion": layer["freq-max-proportion"]}
    spans = {
        "zeroed-proportion": layer["time-zeroed-proportion"],
        "time-mask-max-frames": layer.positive("time-mask-max-frames"),
    }
    signal = layer.add("freq-mask", keep("GeneralDropoutComponent", layer.input, bands))
    return layer.add("time-mask", keep("SpecAugmentTimeMaskComponent", signal, spans))
