"""One vector for an utterance, as nnet3-xvector-compute finds it."""

from __future__ import annotations

import numpy as np
from numpy.typing import ArrayLike

from nnet.components.contract.across_time import ReadsOffsets
from nnet.components.standalone import as_array
from nnet.errors import ConfigError
from nnet.graph.topology import Topology
from nnet.indexes import frames
from nnet.runtime.inputs import checked_array
from nnet.runtime.options import EmbedOptions
from nnet.runtime.runner import Computation, Runner


def embed(runner: Runner, feats: ArrayLike, options: EmbedOptions) -> np.ndarray:
    """The mean over chunks, weighted by length, of the output at frame 0."""
    network = runner.graph
    chunk_size, min_chunk_size = options.chunk_size, options.min_chunk_size
    if "input" not in network.input_dims:
        raise ConfigError("the network has no input node 'input'")
    feats = as_array(feats, "the features")
    check_pooling(runner, max([min_chunk_size, *feats.shape[:1]]))
    feats = checked_array(feats, "the features", 2, network.dim("input"))

    size = len(feats) if chunk_size < 0 else chunk_size
    chunks = [feats[start : start + size] for start in range(0, len(feats), size)]
    if not options.pad_input:
        chunks = [chunk for chunk in chunks if len(chunk) >= min_chunk_size]
    if not chunks:
        raise ConfigError(f"{min(size, len(feats))} frames are fewer than min-chunk-size={min_chunk_size}")
    outputs = [_embed_chunk(runner, _padded(chunk, min_chunk_size)) for chunk in chunks]
    if len(feats) < min_chunk_size:
        network.warn_once(
            "padding",
            f"an utterance of {len(feats)} frames is padded to min-chunk-size={min_chunk_size} by repeating its ends, "
            "which skews its embedding; so is any other that is too short",
        )
    return np.average(outputs, axis=0, weights=[len(chunk) for chunk in chunks]).astype(network.device.dtype)


def pools_over_time(topology: Topology) -> bool:
    """Whether `output` comes after a component that reads more of time than a few fixed offsets."""
    names = (name for stage in topology.stages(topology.nodes.keys() & {"output"}) for name in stage.names)
    return any(
        name in topology.across_frames
        and topology.reads[name]
        and not isinstance(topology.across_frames[name], ReadsOffsets)
        for name in names
    )


def check_pooling(runner: Runner, length: int) -> None:
    """Refuse an acoustic model. A backward recurrence passes, since its frame 0 has seen the whole utterance."""
    if pools_over_time(runner.graph.topology):
        return
    try:
        frames_read = len(first_frame(runner, length).plan.used_keys("input"))
        if frames_read < length:
            raise ConfigError(f"its first output reads only {frames_read} of {length} frames")
    except ConfigError as cause:
        problem = f"nothing in the network pools over time, so it gives no embedding ({cause})"
        raise ConfigError(f"{problem}; nnet-compute runs an acoustic model") from None


def _padded(chunk: np.ndarray, length: int) -> np.ndarray:
    missing = length - len(chunk)
    if missing <= 0:
        return chunk
    return np.pad(chunk, ((missing // 2, missing - missing // 2), (0, 0)), "edge")


def first_frame(runner: Runner, length: int) -> Computation:
    """The output at frame 0, from `length` frames of input."""
    return runner.computation({"input": frames(0, length)}, {"output": frames(0, 1)})


def _embed_chunk(runner: Runner, chunk: np.ndarray) -> np.ndarray:
    inputs = {"input": runner.device.matrix(chunk)}
    return first_frame(runner, len(chunk)).forward(inputs).outputs["output"].numpy()[0]
