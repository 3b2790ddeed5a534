"""Training from audio. The features are computed once, into temporary tables that the trainer reads like any others."""

from __future__ import annotations

import inspect
import shutil
import tempfile
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from nnet.errors import ConfigError, NnetError
from nnet.formats.io.jobs import allow_replacing, job
from nnet.formats.tables.table import TableWriter
from nnet.network import Network
from nnet.options import split_keywords
from nnet.outcomes import Outcomes
from nnet.speech import Features
from nnet.speech.audio.options import RecordingOptions
from nnet.speech.audio.reading import Recording
from nnet.speech.audio.recordings import find_recordings, read_utt2spk
from nnet.speech.features.options import FEATURE_TYPES, MfccOptions
from nnet.speech.folders.folder import ModelFolder, read_folder
from nnet.speech.folders.front_end import FrontEnd, front_end_of, read_front_end
from nnet.speech.folders.layouts import find_layout
from nnet.speech.folders.options import FRONT_END_OPTIONS, FileOptions
from nnet.speech.folders.speakers import with_speakers
from nnet.speech.resample import ONLINE_BANDWIDTH
from nnet.training.data.dataset import Data
from nnet.training.options import TrainOptions
from nnet.training.ranks import Ranks, join_job
from nnet.training.run.folder import CONF_HEADING, is_from_a_run
from nnet.training.run.metrics import Metrics
from nnet.training.trainer import train

_SETTINGS_FILES = ("*.conf", "*.stats", "cmvn_opts", "conf/*.conf")  # all in a folder that can shape its features


@job()
def train_from_audio(
    network: Network,
    audio: str | Path,
    targets: Data,
    *,
    model_dir: str | Path | None = None,
    feature_type: str | None = None,
    valid_audio: str | Path | None = None,
    valid_segments: str | Path | None = None,
    utt2spk: str | Path | None = None,
    out: str | Path | None = None,
    mpi: bool = False,
    allow_pipes: bool | None = None,
    **options: Any,
) -> list[Metrics]:
    """`nnet.train` on recordings. Where features are all that the network takes, `out` becomes a model folder.

    Args:
        audio, valid_audio: a sound file, a folder of them, a Kaldi data folder, or a table such as `scp:wav.scp`.
        model_dir: a model folder, which gives the features, the i-vectors and the subsampling factor.
        feature_type: without such a folder, `mfcc` (the default), `fbank` or `plp`.
        utt2spk: each utterance's speaker, whose i-vector is carried from one utterance to the next.
        **options: the keywords of `nnet.train`, and nnet-compute's flags for audio, such as `sample_frequency=8000`.
    """
    ranks = join_job() if mpi else Ranks()
    keywords = {name: options.pop(name) for name in inspect.signature(train).parameters if name in options}
    with ExitStack() as stack:
        with ranks.starting():
            recording, overrides, run = split_keywords(options, RecordingOptions, FRONT_END_OPTIONS, TrainOptions)
            source = _source(network, model_dir, feature_type, overrides)
            front_end = _front_end(source)
            if isinstance(source, ModelFolder):
                run.setdefault("frame_subsampling_factor", source.frame_subsampling_factor)
            if keywords.get("ivectors") is not None:  # the caller's come before the front end's own
                front_end.extractor = None
                if not run.get("online_ivector_period"):
                    keywords["utt2spk"], utt2spk = utt2spk, None
            keywords["recomputed"] = bool(front_end.extractor) or front_end.features.bandwidth == ONLINE_BANDWIDTH
            subsampling = TrainOptions(**run).frame_subsampling_factor
            if out is not None:
                keywords["files"] = _model_files(Path(out), network, source, subsampling) | keywords.get("files", {})

            # Both lists are read first, so that a fault in the second shows before the long work.
            chosen = RecordingOptions(**recording)
            recordings = find_recordings(audio, chosen.segments, chosen.channel, allow_pipes)
            valid = find_recordings(valid_audio, valid_segments, chosen.channel, allow_pipes) if valid_audio else None
            speakers = read_utt2spk(utt2spk) if utt2spk else None
            scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="nnet-feats-")))
            keywords |= _write_inputs(source, str(audio), recordings, speakers, scratch, "")
            if valid is not None:
                keywords |= _write_inputs(source, str(valid_audio), valid, speakers, scratch, "valid_")
            if "ivectors" in keywords and front_end.extractor:
                run["online_ivector_period"] = front_end.ivector_period
        return train(network, targets=targets, out=out, mpi=mpi, allow_pipes=allow_pipes, **keywords, **run)


def _source(
    network: Network, model_dir: str | Path | None, feature_type: str | None, overrides: Mapping[str, Any]
) -> ModelFolder | FrontEnd:
    if model_dir:
        return read_folder(model_dir, **overrides)
    front_end = read_front_end(feature_type, **overrides)
    if network.transitions and isinstance(front_end.features.options, MfccOptions):
        # A final.mdl beside an mfcc.conf is a Vosk folder, whose audio is resampled as Vosk does it.
        front_end.features.bandwidth = ONLINE_BANDWIDTH
    return front_end


def _front_end(source: ModelFolder | FrontEnd) -> FrontEnd:
    return source.front_end if isinstance(source, ModelFolder) else source


def _write_inputs(
    source: ModelFolder | FrontEnd,
    name: str,
    recordings: Iterable[Recording],
    speakers: Mapping[str, str] | None,
    scratch: Path,
    prefix: str,
) -> dict[str, Path]:
    """Write archives of the network's inputs. It returns them as keywords of `train`, which start with `prefix`."""
    feats, ivectors = scratch / f"{prefix}feats.ark", scratch / f"{prefix}ivectors.ark"
    written = {f"{prefix}feats": feats}
    with TableWriter(feats) as feats_writer, TableWriter(ivectors) as ivectors_writer, Outcomes(name) as outcomes:
        for recording, speaker in with_speakers(outcomes.counted(recordings), speakers, _front_end(source)):
            with outcomes.skipping():
                inputs = source.inputs(recording, speaker=speaker)
                feats_writer.write(recording.key, inputs.feats)
                if inputs.ivectors is not None:
                    ivectors_writer.write(recording.key, inputs.ivectors)
                    written[f"{prefix}ivectors"] = ivectors
    return written


def _model_files(out: Path, network: Network, source: ModelFolder | FrontEnd, subsampling: int) -> dict[str, str]:
    """The files that make `out` a model folder. What it holds already must not give the new model other features."""
    if network.transitions is None and (out / "final.mdl").exists():
        raise ConfigError(f"{out}: its final.mdl would be run in place of the new final.raw; move it, or change --out")
    front_end = _front_end(source)
    is_speaker_model = isinstance(source, ModelFolder) and source.layout.is_speaker_model
    confs = {} if front_end.extractor or front_end.cmvn or is_speaker_model else _confs(front_end.features)
    users = [path for name in _SETTINGS_FILES for path in out.glob(name) if path.is_file() and not is_from_a_run(path)]
    files = {name: text for name, text in confs.items() if out / name not in users}
    files["frame_subsampling_factor"] = f"{subsampling}\n"
    for name in files:
        allow_replacing(out / name)  # it describes the model that is being replaced
    if users:
        _refuse_other_features(out, users, files, network, front_end)
    return files


def _confs(features: Features) -> dict[str, str]:
    feature_type = next(name for name, kind in FEATURE_TYPES.items() if type(features.options) is kind)
    parts = {feature_type: features.options, "pitch": features.pitch}
    return {f"{name}.conf": CONF_HEADING + options.as_conf() for name, options in parts.items() if options}


def _refuse_other_features(
    out: Path, users: list[Path], files: Mapping[str, str], network: Network, trained: FrontEnd
) -> None:
    """Read a mock-up of the finished folder, with the user's files of settings and the run's, as nnet-compute would."""
    with tempfile.TemporaryDirectory() as name:
        mock = Path(name)
        (mock / "conf").mkdir()
        (mock / ("final.mdl" if network.transitions else "final.raw")).touch()
        for path in users:
            shutil.copyfile(path, mock / path.relative_to(out))
        for file, text in files.items():
            (mock / file).write_text(text, "utf-8")
        try:
            layout = find_layout(mock, FileOptions())
            found = front_end_of(layout, False, {}, network.input_dims.get("input"))
        except NnetError:
            return  # nnet-compute will refuse such a folder too, so it gives no wrong result
    if _essentials(found) != _essentials(trained):
        used = filter(None, (layout.feature_conf, layout.pitch_conf, layout.cmvn_conf, layout.cmvn_stats))
        names = ", ".join(layout.shown(path) for path in used if layout.shown(path) not in files)
        raise ConfigError(
            f"{out}: its settings ({names}) would give the new model other features than it is trained on; "
            "move them, or change --out"
        )


def _essentials(front_end: FrontEnd) -> tuple[object, ...]:
    """What decides the features, apart from dither's noise and whether audio may be resampled."""
    options = vars(front_end.features.options) | {"dither": 0, "allow_downsample": True, "allow_upsample": True}
    return options, front_end.features.pitch, type(front_end.cmvn)
