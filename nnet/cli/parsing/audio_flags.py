"""The flags of the programs that take audio."""

from __future__ import annotations

from argparse import Namespace
from collections.abc import Iterator
from dataclasses import fields
from typing import TYPE_CHECKING, Any

from nnet.cli.parsing.flags import Flags, at_least, to_input
from nnet.errors import ConfigError
from nnet.speech.features.options import FEATURE_TYPES, FbankOptions, FeatureOptions, MfccOptions
from nnet.speech.folders.options import FileOptions, IvectorOptions
from nnet.speech.options import FlagSet, flag_name

if TYPE_CHECKING:
    from nnet.speech.audio.reading import Recording

AUDIO_HELP = "a sound file, a folder of them, a Kaldi data folder, or a table such as scp:wav.scp"
FEATURE_KINDS = (MfccOptions, FbankOptions)
FOLDER_KINDS = (*FEATURE_KINDS, IvectorOptions, FileOptions)


def add_options(flags: Flags, title: str, *kinds: type[FlagSet]) -> None:
    """A flag for each field of these classes. Of fields with one name, the first is shown."""
    added = set()
    with flags.group(title):
        for kind in kinds:
            for entry in fields(kind):
                if entry.name not in added:
                    convert = to_input if kind is FileOptions else None
                    flags.option(entry.name.replace("_", "-"), entry.default, entry.metadata["help"], convert)
                    added.add(entry.name)


def ignore_options(flags: Flags, kind: type[FlagSet]) -> None:
    flags.ignore(*(name.replace("_", "-") for name in kind.IGNORED))


def given_options(args: Namespace, *kinds: type[FlagSet]) -> dict[str, Any]:
    """Those of these classes' flags that were set, which alone override a file."""
    names = (name for kind in kinds for name in kind.names())
    return {name: getattr(args, name) for name in names if name.replace("_", "-") in args.given}


def feature_options(args: Namespace, feature_type: str, conf: str = "") -> FeatureOptions:
    """From the flags that were set, over the file `conf` if there is one."""
    kind, given = FEATURE_TYPES[feature_type], given_options(args, *FEATURE_KINDS)
    for name in given:
        if name not in kind.names():
            raise ConfigError(f"{flag_name(name)} is no option of {feature_type} features")
    return kind.from_conf(conf, given)


def add_recording_options(flags: Flags) -> None:
    with flags.group("audio"):
        flags.option("segments", "", "a file of lines: utterance, recording, start and end in seconds", to_input)
        flags.option("channel", -1, "the channel to take, from 0; -1 is the first, with a warning", at_least(-1))


def add_folder_options(flags: Flags) -> None:
    add_recording_options(flags)
    add_front_end_options(flags)


def add_front_end_options(flags: Flags) -> None:
    add_options(flags, "features (a folder's own settings replace these defaults)", *FEATURE_KINDS)
    add_options(flags, "i-vectors (likewise)", IvectorOptions)
    add_options(flags, "files of a folder", FileOptions)


def recordings_of(audio: str, args: Namespace) -> Iterator[Recording]:
    from nnet.speech.audio.recordings import find_recordings  # soundfile is slow to import

    return find_recordings(audio, args.segments, args.channel, args.allow_pipes)
