"""Voice activity detection by energy, as compute-vad does it."""

from __future__ import annotations

import numpy as np

from nnet.options import Options, option


class VadOptions(Options):
    vad_energy_threshold: float = option(5.0, "a frame is loud if its log energy is over this plus a share of the mean")
    vad_energy_mean_scale: float = option(0.5, "that share of the utterance's mean log energy", at_least=0)
    vad_frames_context: int = option(0, "a frame is judged with this many on each side", at_least=0)
    vad_proportion_threshold: float = option(
        0.6, "a frame is voiced if this share of those frames is loud", at_least=0, at_most=1
    )


def voiced_frames(feats: np.ndarray, options: VadOptions) -> np.ndarray:
    """A boolean for each frame. The first column of `feats` is the log energy, or C0."""
    energy = feats[:, 0]
    if not len(energy):
        return np.zeros(0, bool)
    threshold = options.vad_energy_threshold + options.vad_energy_mean_scale * energy.mean(dtype=np.float64)
    loud_before = np.concatenate([[0], np.cumsum(energy > threshold)])
    frames = np.arange(len(energy))
    starts = np.maximum(frames - options.vad_frames_context, 0)
    stops = np.minimum(frames + options.vad_frames_context + 1, len(energy))
    needed = (stops - starts).astype(np.float32) * np.float32(options.vad_proportion_threshold)
    return loud_before[stops] - loud_before[starts] >= needed
