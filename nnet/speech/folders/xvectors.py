"""Speaker embeddings from sound, by the steps of Kaldi's extract_xvectors.sh."""

from __future__ import annotations

from pathlib import Path

import numpy as np

from nnet.errors import ConfigError, located
from nnet.formats.io.files import is_input_command, read_matrix, read_vector
from nnet.formats.tables.values import read_finite, require_finite
from nnet.formats.text.config import read_config
from nnet.network import Network
from nnet.speech.features.cmvn import subtract_sliding_mean
from nnet.speech.features.vad import VadOptions, voiced_frames
from nnet.speech.folders.options import XvectorOptions
from nnet.speech.forks import fork_waits
from nnet.speech.ivectors.extractor import require_sizes
from nnet.speech.rows import keep_rows


def with_extract_config(network: Network, path: Path) -> Network:
    """extract.config moves the output to the layer whose activations are the embedding."""
    lines = read_config(path)
    if not lines:  # the network's own output would pass for the embedding
        raise ConfigError(f"{path}: it is empty; expected a line such as 'output-node name=output input=tdnn6.affine'")
    for line in lines:
        if any(map(is_input_command, line.values.values())):
            raise line.error("it names a command, and a model folder is never trusted to run one")
    if len(lines) == 1 and lines[0].first == "output-node" and lines[0].values.get("name") == "output":
        node = lines[0].values.get("input", "")
        if node in network.nodes:  # the usual case, in which unused layers are expected and need no warning
            return network.with_output(node)
    network.add_config(lines)
    return network


def speech_frames(feats: np.ndarray, options: XvectorOptions, vad: VadOptions) -> np.ndarray:
    """The mean is taken over all frames, and then the quiet ones are dropped. `feats` is overwritten."""
    kept = voiced_frames(feats, vad) if options.vad else np.ones(len(feats), bool)
    if not kept.any():
        raise ConfigError("no frame is loud enough to be speech; --vad=false uses them all")
    if options.cmn_window:
        subtract_sliding_mean(feats, options.cmn_window)
    return keep_rows(feats, kept)


class Whitener:
    """What ivector-subtract-global-mean, transform-vec and ivector-normalize-length do, and Vosk likewise."""

    def __init__(self, mean_file: Path, transform_file: Path) -> None:
        self._files = mean_file, transform_file
        self._mean, self._transform = read_finite(read_vector, mean_file), read_finite(read_matrix, transform_file)

    @fork_waits()
    def apply(self, xvector: np.ndarray, normalize_length: bool) -> np.ndarray:
        dim, columns = len(xvector), self._transform.shape[1]
        mismatches = []
        if len(self._mean) != dim:
            mismatches.append(f"the network gives {dim} dimensions, but {self._files[0]} has {len(self._mean)}")
        if columns not in (dim, dim + 1):
            mismatches.append(f"the network gives {dim} dimensions, but {self._files[1]} has {columns} columns")
        require_sizes(mismatches)
        centred = np.concatenate([xvector - self._mean, [1]])  # an extra column of the transform is an offset
        result = self._transform @ centred[:columns]
        if normalize_length and result.any():
            result *= np.sqrt(len(result)) / np.linalg.norm(result)
        with located(f"{self._files[0]} or {self._files[1]} is damaged: the whitened x-vector"):
            require_finite(result)
        return result.astype(xvector.dtype)
