"""The inputs `input` and `ivector`, as inference, streams and gradients all take them: their keys and their checks."""

from __future__ import annotations

from collections.abc import Collection

import numpy as np
from numpy.typing import ArrayLike

from nnet.components.standalone import as_array
from nnet.errors import ConfigError
from nnet.graph.nodes import InputNode
from nnet.graph.topology import Topology
from nnet.indexes import Keys, frames

_FLOAT32_MAX = float(np.finfo(np.float32).max)


def takes_ivector(topology: Topology) -> bool:
    return isinstance(topology.nodes.get("ivector"), InputNode)


def input_keys(topology: Topology, start: int, stop: int) -> dict[str, Keys]:
    """These frames of `input`, if there are any, and the one `ivector`, if the network takes it."""
    keys = {"input": frames(start, stop)} if start < stop else {}
    if takes_ivector(topology):
        keys["ivector"] = frames(0, 1)
    return keys


def checked_array(values: ArrayLike, what: str, ndim: int, dim: int) -> np.ndarray:
    """Finite numbers of shape [frames, dim] or [dim]. The result may be the caller's own array."""
    array = as_array(values, what)
    if array.ndim != ndim or array.dtype.kind not in "fiub" or not len(array):
        form = "[frames, dim]" if ndim == 2 else "[dim]"
        raise ConfigError(f"{what} must be numbers of shape {form}, not {array.dtype} of shape {list(array.shape)}")
    if array.shape[-1] != dim:
        raise ConfigError(f"the dimension of {what} is {array.shape[-1]}, but the network takes {dim}")
    if not (float(array.min()) >= -_FLOAT32_MAX and float(array.max()) <= _FLOAT32_MAX):  # a NaN fails both
        raise ConfigError(f"NaN or infinity in {what}")
    return array


def check_ivector_use(input_nodes: Collection[str], is_given: bool) -> None:
    """An i-vector must be given if the network has that input, and only then."""
    if is_given and "ivector" not in input_nodes:
        raise ConfigError("the network takes no i-vector")
    if not is_given and "ivector" in input_nodes:
        raise ConfigError("the network needs an i-vector")


def ivectors_of_batch(ivectors: ArrayLike, sequences: int) -> np.ndarray:
    """The i-vectors as an array with an entry for each sequence."""
    array = np.atleast_2d(as_array(ivectors, "the i-vectors"))
    if len(array) != sequences:
        raise ConfigError(f"there are {len(array)} i-vectors for a batch of {sequences}")
    return array
