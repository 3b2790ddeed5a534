"""Weights stored as integers, which makes the file smaller.

A matrix W [inputs, outputs] becomes input_scale * levels * output_scale. The scales of the inputs even out its rows,
so that the small weights of a large input keep their digits. The graph multiplies the three together, which a runtime
does once, when it folds constants. So the arithmetic is float32, and the activations are not rounded.
"""

from __future__ import annotations

import logging
from typing import NamedTuple, TypeAlias

import numpy as np

from nnet.graph.graph import Graph
from nnet.runtime.precision.calibration import Probe
from nnet.runtime.precision.precisions import input_layers, layers

WeightTypes: TypeAlias = dict[str, type[np.signedinteger]]  # by component; any other keeps float32

_FEWEST_LINES = 16  # rows or columns; with fewer, the scales would take much of what the integers save


class IntegerWeights(NamedTuple):
    input_scale: np.ndarray  # a column
    levels: np.ndarray
    output_scale: np.ndarray  # a row

    @classmethod
    def of(cls, weights: np.ndarray, kind: type[np.signedinteger]) -> IntegerWeights:
        input_scale = _nonzero(np.abs(weights).mean(axis=1, keepdims=True))
        evened = weights / input_scale
        output_scale = _nonzero(np.abs(evened).max(axis=0, keepdims=True) / np.iinfo(kind).max)
        return cls(input_scale, np.rint(evened / output_scale).astype(kind), output_scale)

    def floats(self) -> np.ndarray:
        return self.levels * self.output_scale * self.input_scale


def can_be_integers(weights: np.ndarray) -> bool:
    return weights.ndim == 2 and min(weights.shape) >= _FEWEST_LINES and bool(np.isfinite(weights).all())


def integer_types(network: Graph) -> WeightTypes:
    """By layer: int8 for those that save most bytes for their error, within the budget, and int16 for the rest."""
    network = network.copy("cpu")  # its weights are changed for each trial
    candidates = layers(network) - input_layers(network)
    exact = {
        name: {field: array for field, array in arrays.items() if can_be_integers(array)}
        for name, arrays in network.weights().items()
        if name in candidates
    }
    rounded = {
        name: {field: IntegerWeights.of(array.T, np.int8).floats().T for field, array in arrays.items()}
        for name, arrays in exact.items()
    }
    sizes = {name: sum(array.size for array in arrays.values()) for name, arrays in exact.items() if arrays}
    probe = Probe(network)

    def outputs_if_rounded(names: frozenset[str]) -> np.ndarray:
        network.set_weights({name: rounded[name] for name in names})
        outputs = probe.outputs()
        network.set_weights({name: exact[name] for name in names})
        return outputs

    chosen = probe.choose(sizes, "int8", probe.outputs(), outputs_if_rounded)
    message = "%d layers have their weights in int8; the others use int16, to err less"
    logging.getLogger("nnet").info(message, len(chosen))
    return {name: np.int8 if name in chosen else np.int16 for name in layers(network)}


def _nonzero(scale: np.ndarray) -> np.ndarray:
    return np.where(scale > 0, scale, 1)
