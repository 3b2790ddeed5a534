"""A network's context, found as Kaldi finds it: by asking which outputs a window of input can give."""

from __future__ import annotations

import numpy as np

from nnet import limits
from nnet.errors import ConfigError
from nnet.graph.computable import Computable
from nnet.graph.nodes import InputNode
from nnet.graph.topology import Topology
from nnet.indexes import find, frames


def find_context(topology: Topology, modulus: int) -> tuple[int, int]:
    """The most, on each side, over every shift of the window."""
    if modulus > limits.MAX_MODULUS:
        raise ConfigError(f"the network's modulus, {modulus}, is past the limit of {limits.MAX_MODULUS}")
    window = 40
    while window < 4 * limits.MAX_CONTEXT:
        found: list[tuple[int, int]] = []
        while len(found) <= modulus and (context := _at_shift(topology, len(found), window, modulus)):
            found.append(context)
        if len(found) > modulus:
            return max(left for left, _ in found), max(right for _, right in found)
        window *= 2
    raise ConfigError(f"'output' cannot be computed from any input with up to {limits.MAX_CONTEXT} frames of context")


def _at_shift(topology: Topology, start: int, window: int, modulus: int) -> tuple[int, int] | None:
    keys = frames(start, start + window)
    inputs = {"input": keys}
    if isinstance(topology.nodes.get("ivector"), InputNode):
        inputs["ivector"] = frames(start - modulus, start + window)
    ok = find(Computable(topology, inputs, {"output": keys}).keys["output"], keys) >= 0
    if not ok.any():
        return None
    first = int(ok.argmax())
    return first, window - first - int(np.append(ok[first:], False).argmin())
