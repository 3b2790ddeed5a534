"""A network's context, found as Kaldi finds it: by asking which outputs a window of input can give."""

from __future__ import annotations

import numpy as np

from nnet import limits
from nnet.errors import ConfigError
from nnet.graph.computable import Computable
from nnet.graph.nodes import InputNode
from nnet.graph.topology import Topology
from nnet.indexes import frames

_FIRST_WINDOW = 40  # frames


def find_context(topology: Topology, modulus: int) -> tuple[int, int]:
    """The largest left and right context over every shift of a window, which doubles until it gives some output."""
    if modulus > limits.MAX_MODULUS:
        raise ConfigError(f"the network's modulus, {modulus}, is past the limit of {limits.MAX_MODULUS}")
    length = _FIRST_WINDOW
    while length < 4 * limits.MAX_CONTEXT:
        contexts = []
        for start in range(modulus + 1):
            context = _context_in_window(topology, start, length, modulus)
            if context is None:
                break
            contexts.append(context)
        else:
            return max(left for left, _ in contexts), max(right for _, right in contexts)
        length *= 2
    raise ConfigError(f"'output' cannot be computed from any input with up to {limits.MAX_CONTEXT} frames of context")


def _context_in_window(topology: Topology, start: int, length: int, modulus: int) -> tuple[int, int] | None:
    """If input at frames 0 to 39 gives output at frames 2 to 36, the context is (2, 3). None if it gives no output."""
    keys = frames(start, start + length)
    inputs = {"input": keys}
    if isinstance(topology.nodes.get("ivector"), InputNode):
        inputs["ivector"] = frames(start - modulus, start + length)
    has_output = Computable(topology, inputs, {"output": keys}).has("output", keys)
    if not has_output.any():
        return None
    left = int(has_output.argmax())
    unbroken_run = int(np.append(has_output[left:], False).argmin())
    return left, length - left - unbroken_run
