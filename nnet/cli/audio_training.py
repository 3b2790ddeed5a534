"""Training from audio: the features are computed once, into temporary tables that the trainer reads like any others."""

from __future__ import annotations

import os
import tempfile
from argparse import Namespace
from collections.abc import Iterable
from contextlib import ExitStack
from pathlib import Path

from nnet.cli import audio_flags
from nnet.cli.flags import Flags, one_of, to_input
from nnet.cli.utterances import Outcomes
from nnet.errors import ConfigError
from nnet.formats.files import open_output, read_text
from nnet.formats.tables import TableWriter
from nnet.speech.audio import Recording
from nnet.speech.extractor import IvectorExtractor, IvectorOptions, require_sizes
from nnet.speech.feature_options import FEATURE_TYPES, FeatureOptions
from nnet.speech.features import Features
from nnet.speech.folder import ModelFolder, read_folder, with_speakers
from nnet.speech.front_end import FrontEnd
from nnet.speech.layouts import FileOptions, find_layout, read_extractor_conf
from nnet.speech.recordings import find_recordings, read_utt2spk

InputSource = ModelFolder | FrontEnd

_CONF_HEADING = "# The features that nnet-train made for this network.\n"


def add_audio_options(flags: Flags) -> None:
    with flags.group("audio"):
        flags.option("audio", "", f"in place of --feats: {audio_flags.AUDIO_HELP}", to_input)
        flags.option("valid-audio", "", "in place of --valid-feats, likewise", to_input)
        flags.option("valid-segments", "", "the --segments of --valid-audio", to_input)
        flags.option("feature-type", "mfcc", "mfcc or fbank, unless --model is a folder", one_of(*FEATURE_TYPES))
    audio_flags.add_recording_options(flags)


def tables_from_audio(args: Namespace, stack: ExitStack) -> FeatureOptions | None:
    """Set the flags that name tables and the model, as if they had been typed. The tables last as long as `stack`.

    The result is the options of the features, if they were made here and are all that the front end consists of.
    """
    features = None
    folder = args.model if args.model and os.path.isdir(args.model) else None
    if args.audio or args.valid_audio:
        _check_flags(args)
        source = _source(args, folder)
        _write_tables(args, source, Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="nnet-feats-"))))
        if isinstance(source, FrontEnd) and not source.extractor:
            features = source.features.options
    if folder:
        layout = find_layout(Path(folder), FileOptions())
        args.model = str(layout.network)
        if "frame-subsampling-factor" not in args.given:
            args.frame_subsampling_factor = layout.frame_subsampling_factor
    return features


def save_feature_conf(features: FeatureOptions | None, subsampling: int, out: Path) -> None:
    """Make a run's folder one that nnet-compute takes. An earlier run's conf is removed, but never a user's own."""
    for name, kind in FEATURE_TYPES.items():
        conf = out / f"{name}.conf"
        if conf.is_file() and read_text(conf).startswith(_CONF_HEADING):
            conf.unlink()
        if isinstance(features, kind) and not conf.exists():
            with open_output(conf) as file:
                file.write((_CONF_HEADING + features.as_conf()).encode())
    if features:
        with open_output(out / "frame_subsampling_factor") as file:
            file.write(f"{subsampling}\n".encode())


def _check_flags(args: Namespace) -> None:
    if not args.audio or args.feats or args.valid_feats:
        raise ConfigError("give either --audio and perhaps --valid-audio, or --feats and perhaps --valid-feats")


def _source(args: Namespace, folder: str | Path | None) -> InputSource:
    if folder:
        return read_folder(folder, **audio_flags.given_options(args, *audio_flags.FOLDER_KINDS))
    feature_type = "fbank" if args.fbank_config else "mfcc" if args.mfcc_config else args.feature_type
    options = audio_flags.feature_options(args, feature_type, args.fbank_config or args.mfcc_config)
    extractor = None
    if args.ivector_extraction_config:
        layout = read_extractor_conf(Path(args.ivector_extraction_config))
        settings = IvectorOptions.from_settings(layout.settings, audio_flags.given_options(args, IvectorOptions))
        extractor = IvectorExtractor(layout.files, settings)
        require_sizes(extractor.mismatches(options.dim))
    return FrontEnd(Features(options), extractor)


def _write_tables(args: Namespace, source: InputSource, scratch: Path) -> None:
    front_end = source.front_end if isinstance(source, ModelFolder) else source
    if args.ivectors or args.online_ivectors:  # these come before the front end's own
        front_end.extractor = None
    utt2spk = read_utt2spk(args.utt2spk) if args.utt2spk and not args.ivectors else None
    # Both lists are read first, so that a fault in the second shows before the long work.
    train = audio_flags.recordings_of(args.audio, args)
    valid = None
    if args.valid_audio:
        valid = find_recordings(args.valid_audio, args.valid_segments, args.channel, args.allow_pipes)

    args.feats, ivectors = _write(source, args.audio, train, utt2spk, scratch / "train")
    if ivectors:
        args.online_ivectors, args.online_ivector_period = ivectors, front_end.ivector_period
    if valid is not None:
        args.valid_feats, ivectors = _write(source, args.valid_audio, valid, utt2spk, scratch / "valid")
        args.valid_ivectors = ivectors or args.valid_ivectors


def _write(
    source: InputSource, name: str, recordings: Iterable[Recording], utt2spk: dict[str, str] | None, stem: Path
) -> tuple[str, str]:
    """The specifiers of the features, and of the i-vectors if there are any."""
    feats, ivectors = f"ark:{stem}-feats.ark", f"ark:{stem}-ivectors.ark"
    has_ivectors = False
    with TableWriter(feats) as feats_writer, TableWriter(ivectors) as ivectors_writer, Outcomes(name) as outcomes:
        for recording, speaker in with_speakers(outcomes.counted(recordings), utt2spk):
            with outcomes.skipping():
                inputs = source.inputs(recording, speaker=speaker)
                feats_writer.write(recording.key, inputs.feats)
                if inputs.ivectors is not None:
                    ivectors_writer.write(recording.key, inputs.ivectors)
                    has_ivectors = True
    return feats, ivectors if has_ivectors else ""
