"""Training from audio: the features are computed once, into temporary tables that the trainer reads like any others."""

from __future__ import annotations

import os
from argparse import Namespace
from contextlib import ExitStack
from pathlib import Path

from nnet.cli.parsing import audio_flags
from nnet.cli.parsing.flags import Flags, one_of, to_input
from nnet.errors import ConfigError
from nnet.formats.io.files import open_output
from nnet.formats.io.jobs import allow_replacing
from nnet.speech.features.options import FEATURE_TYPES, FeatureOptions
from nnet.speech.folders.options import FileOptions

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
        import tempfile  # a run from features needs none of this

        from nnet.cli.audio_tables import input_source, write_tables
        from nnet.speech.folders.front_end import FrontEnd

        _check_flags(args)
        source = input_source(args, folder)
        write_tables(args, source, Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="nnet-feats-"))))
        if isinstance(source, FrontEnd) and not source.extractor:
            features = source.features.options
    if folder:
        from nnet.speech.folders.layouts import find_layout

        layout = find_layout(Path(folder), FileOptions())
        args.model = str(layout.network)
        if "frame-subsampling-factor" not in args.given:
            args.frame_subsampling_factor = layout.frame_subsampling_factor
            args.given.add("frame-subsampling-factor")
    return features


def save_feature_conf(features: FeatureOptions | None, subsampling: int, out: Path) -> None:
    """Make a run's folder one that nnet-compute takes. An earlier run's conf is removed, but never a user's own."""
    for name, kind in FEATURE_TYPES.items():
        conf = out / f"{name}.conf"
        if conf.is_file() and conf.read_text().startswith(_CONF_HEADING):
            conf.unlink()
        if isinstance(features, kind) and not conf.exists():
            with open_output(conf) as file:
                file.write((_CONF_HEADING + features.as_conf()).encode())
    if features:
        allow_replacing(out / "frame_subsampling_factor")
        with open_output(out / "frame_subsampling_factor") as file:
            file.write(f"{subsampling}\n".encode())


def _check_flags(args: Namespace) -> None:
    if not args.audio or args.feats or args.valid_feats:
        raise ConfigError("give either --audio and perhaps --valid-audio, or --feats and perhaps --valid-feats")
