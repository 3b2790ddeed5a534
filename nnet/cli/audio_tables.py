"""The temporary tables of features and i-vectors that a run from audio trains on."""

from __future__ import annotations

from argparse import Namespace
from collections.abc import Iterable
from pathlib import Path

from nnet.cli.parsing import audio_flags
from nnet.cli.utterances import Outcomes
from nnet.errors import ConfigError
from nnet.formats.tables.table import TableWriter
from nnet.speech.audio.reading import Recording
from nnet.speech.audio.recordings import find_recordings, read_utt2spk
from nnet.speech.features.mel import Features
from nnet.speech.folders.folder import ModelFolder, read_folder, with_speakers
from nnet.speech.folders.front_end import FrontEnd
from nnet.speech.folders.layouts import read_extractor_conf
from nnet.speech.ivectors.extractor import IvectorExtractor, IvectorOptions, require_sizes

InputSource = ModelFolder | FrontEnd


def input_source(args: Namespace, folder: str | Path | None) -> InputSource:
    if folder:
        return read_folder(folder, **audio_flags.given_options(args, *audio_flags.FOLDER_KINDS))
    feature_type = "fbank" if args.fbank_config else "mfcc" if args.mfcc_config else args.feature_type
    if args.fbank_config and args.mfcc_config:
        raise ConfigError("--mfcc-config and --fbank-config cannot go together")
    if "feature-type" in args.given and args.feature_type != feature_type:
        raise ConfigError(f"--feature-type={args.feature_type} cannot go with --{feature_type}-config")
    options = audio_flags.feature_options(args, feature_type, args.fbank_config or args.mfcc_config)
    extractor = None
    if args.ivector_extraction_config:
        layout = read_extractor_conf(Path(args.ivector_extraction_config))
        settings = IvectorOptions.from_settings(layout.settings, audio_flags.given_options(args, IvectorOptions))
        extractor = IvectorExtractor(layout.files, settings)
        require_sizes(extractor.mismatches(options.dim))
    return FrontEnd(Features(options), extractor)


def write_tables(args: Namespace, source: InputSource, scratch: Path) -> None:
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
        args.given.add("online-ivector-period")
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
