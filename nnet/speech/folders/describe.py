"""What nnet-info says of a model folder."""

from __future__ import annotations

from pathlib import Path

from nnet.speech.features.options import FeatureOptions
from nnet.speech.folders.folder import ModelFolder


def describe_folder(folder: ModelFolder) -> str:
    """Lines of `name: value`, for what it holds and what it expects."""
    layout = folder.layout
    lines = {"folder": f"{layout.folder} ({layout.kind})", "network": layout.shown(layout.network)}
    lines |= _audio(folder)
    lines |= _speaker_model(folder) if layout.is_speaker_model else _acoustic_model(folder)
    return "".join(f"{name}: {value}\n" for name, value in lines.items())


def _audio(folder: ModelFolder) -> dict[str, str]:
    layout, options = folder.layout, folder.front_end.features.options
    assert isinstance(options, FeatureOptions)
    pitch = folder.front_end.features.pitch
    band = f"{options.num_mel_bins} mel bins from {options.low_freq:g} to {options.top_freq:g} Hz"
    frames = f"{options.frame_length:g} ms every {options.frame_shift:g} ms"
    source = layout.shown(layout.feature_conf) if layout.feature_conf else "Kaldi's defaults"
    return {
        "sample-rate": f"{options.rate} Hz (other rates are resampled)",
        "features": f"{options.dim} {layout.feature_type} of {band}, {frames}, dither {options.dither:g} ({source})",
        "pitch": f"{pitch.dim} features ({_listed(folder, layout.pitch_conf)})" if pitch else "none",
    }


def _acoustic_model(folder: ModelFolder) -> dict[str, str]:
    layout, extractor = folder.layout, folder.front_end.extractor
    ivectors = "none"
    if extractor:
        options = extractor.options
        ivectors = (
            f"{extractor.dim} dimensions every {options.ivector_period} frames, from {extractor.gmm.num_gaussians} "
            f"Gaussians, max-count {options.max_count:g} ({layout.shown(extractor.files.ivector_extractor)})"
        )
    milliseconds = 1000 * folder.frame_shift * folder.frame_subsampling_factor
    return {
        "online-cmvn": _listed(folder, layout.cmvn_stats),
        "cmvn": _listed(folder, layout.cmvn_conf if folder.front_end.needs_whole_utterances else None),
        "i-vectors": ivectors,
        "frame-subsampling-factor": str(folder.frame_subsampling_factor),
        "output": f"{folder.network.output_dims.get('output', 'no')} dimensions every {milliseconds:g} ms",
        "graph": _listed(folder, *layout.graph_files()),
    }


def _speaker_model(folder: ModelFolder) -> dict[str, str]:
    layout, options = folder.layout, folder.xvector_options
    return {
        "sliding-mean": f"{options.cmn_window} frames",
        "vad": layout.shown(layout.vad_conf)
        if layout.vad_conf
        else " ".join(folder.vad_options.as_conf().split()) or "defaults",
        "chunks": f"{options.min_chunk_size} to {options.chunk_size} frames",
        "output": f"an x-vector of {folder.network.output_dims.get('output', 'no')} dimensions",
        "whitening": _listed(folder, layout.mean, layout.transform),
    }


def _listed(folder: ModelFolder, *paths: Path | None) -> str:
    return " ".join(folder.layout.shown(path) for path in paths if path and path.exists()) or "none"
