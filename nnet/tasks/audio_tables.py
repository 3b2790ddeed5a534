"""`compute_table` and `embed_table` for a model folder and audio. A job on features never imports this."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from nnet.devices import Device
from nnet.formats.tables.table import TableWriter
from nnet.options import split_keywords
from nnet.outcomes import Outcomes
from nnet.overlap import writing_behind
from nnet.runtime.options import ComputeOptions
from nnet.speech.audio.options import RecordingOptions
from nnet.speech.audio.recordings import find_recordings, read_utt2spk
from nnet.speech.folders.folder import read_folder
from nnet.speech.folders.options import FRONT_END_OPTIONS, XVECTOR_OPTIONS
from nnet.tasks.preparing import for_inference


def compute_from_audio(
    model_dir: str | Path,
    audio: str | Path,
    output: str | Path,
    utt2spk: str | Path | None,
    device: str | Device,
    precision: str,
    profile: bool,
    allow_pipes: bool | None,
    options: dict[str, Any],
) -> None:
    recording, computing, front_end = split_keywords(options, RecordingOptions, ComputeOptions, FRONT_END_OPTIONS)
    recordings = find_recordings(audio, allow_pipes=allow_pipes, **vars(RecordingOptions(**recording)))
    speakers = read_utt2spk(utt2spk) if utt2spk else None
    folder = read_folder(model_dir, device, **front_end)
    node = computing.pop("node", "output")
    folder.network = for_inference(folder.network, str(folder.layout.network), node, precision)
    with (
        TableWriter(output, "matrix", allow_pipes) as writer,
        Outcomes(str(audio)) as outcomes,
        folder.network.profiled(profile),
        writing_behind(writer.write) as write,
    ):
        for key, rows in folder.compute_all(outcomes.counted(recordings), speakers, outcomes.skip, **computing):
            write(key, rows)


def embed_from_audio(
    model_dir: str | Path,
    audio: str | Path,
    output: str | Path,
    device: str | Device,
    precision: str,
    profile: bool,
    allow_pipes: bool | None,
    options: dict[str, Any],
) -> None:
    recording, overrides = split_keywords(options, RecordingOptions, (*FRONT_END_OPTIONS, *XVECTOR_OPTIONS))
    recordings = find_recordings(audio, allow_pipes=allow_pipes, **vars(RecordingOptions(**recording)))
    node = overrides.pop("node", "output")
    folder = read_folder(model_dir, device, **overrides)
    folder.network = for_inference(folder.network, str(folder.layout.network), node, precision)
    folder.check_embedding(folder.xvector_options)
    with (
        TableWriter(output, "vector", allow_pipes) as writer,
        Outcomes(str(audio)) as outcomes,
        folder.network.profiled(profile),
    ):
        for each in outcomes.counted(recordings):
            with outcomes.skipping():
                writer.write(each.key, folder.embed(each))
