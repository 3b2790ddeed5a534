"""One vector for an utterance, as nnet3-xvector-compute finds it."""

from __future__ import annotations

import numpy as np
from numpy.typing import ArrayLike

from nnet import limits
from nnet.errors import ConfigError
from nnet.indexes import frames
from nnet.runtime.inference import checked_array
from nnet.runtime.runnable import RunnableGraph


def embed(
    network: RunnableGraph, feats: ArrayLike, chunk_size: int = -1, min_chunk_size: int = 100, pad_input: bool = True
) -> np.ndarray:
    """The mean over chunks, weighted by length, of the output at frame 0. A `chunk_size` of -1 is the whole."""
    if chunk_size == 0 or chunk_size < -1 or not 0 < min_chunk_size <= limits.MAX_CONTEXT:
        raise ConfigError(f"chunk-size must be positive or -1, and min-chunk-size from 1 to {limits.MAX_CONTEXT}")
    if "input" not in network.input_dims:
        raise ConfigError("the network has no input node 'input'")
    feats = checked_array(feats, "the features", 2, network.dim("input"))
    size = len(feats) if chunk_size < 0 else chunk_size
    chunks = [feats[start : start + size] for start in range(0, len(feats), size)]
    if not (chunks := [chunk for chunk in chunks if pad_input or len(chunk) >= min_chunk_size]):
        raise ConfigError(f"{min(size, len(feats))} frames are fewer than min-chunk-size={min_chunk_size}")
    weights = [len(chunk) for chunk in chunks]
    outputs = [_first_frame(network, chunk, min_chunk_size) for chunk in chunks]
    return np.average(outputs, axis=0, weights=weights).astype(network.device.dtype)


def _first_frame(network: RunnableGraph, chunk: np.ndarray, least: int) -> np.ndarray:
    if (missing := least - len(chunk)) > 0:
        chunk = np.pad(chunk, ((missing // 2, missing - missing // 2), (0, 0)), "edge")
    computation = network.computation({"input": frames(0, len(chunk))}, {"output": frames(0, 1)})
    return computation.forward({"input": network.device.matrix(chunk)}).outputs["output"].numpy()[0]
