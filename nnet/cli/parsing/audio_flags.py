"""The flags of the programs that take audio."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from nnet.cli.parsing.flags import Arguments, Flags
from nnet.cli.parsing.flags import keywords as given_options
from nnet.speech.audio.options import AUDIO_HELP as AUDIO_HELP
from nnet.speech.audio.options import RecordingOptions
from nnet.speech.confs import read_options, refuse_other_types
from nnet.speech.features.options import FEATURE_TYPES, FeatureOptions
from nnet.speech.folders.options import FRONT_END_OPTIONS as FOLDER_KINDS

if TYPE_CHECKING:
    from nnet.speech.audio.reading import Recording


def feature_options(args: Arguments, feature_type: str, conf: Path | None) -> FeatureOptions:
    """From the flags that were set, over the file `conf` if there is one."""
    refuse_other_types(given := given_options(args, *FOLDER_KINDS), feature_type, FEATURE_TYPES)
    return read_options(FEATURE_TYPES[feature_type], conf, given)


def add_recording_options(flags: Flags) -> None:
    flags.options(RecordingOptions)


def add_folder_options(flags: Flags) -> None:
    add_recording_options(flags)
    add_front_end_options(flags)


def add_front_end_options(flags: Flags) -> None:
    with flags.group("features and i-vectors (a folder's own settings replace these defaults)"):
        flags.options(*FOLDER_KINDS)


def recordings_of(audio: str, args: Arguments) -> Iterator[Recording]:
    from nnet.speech.audio.recordings import find_recordings

    return find_recordings(audio, args.segments, args.channel, args.allow_pipes)
