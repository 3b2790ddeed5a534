"""The further flags of a program whose model may be a folder, and whose input is then audio."""

from __future__ import annotations

import os

from nnet.cli.parsing.flags import Flags, split
from nnet.formats.io.files import is_input_command
from nnet.options import Options

FEATS_HELP = "a table of matrices, such as scp:feats.scp; for a folder, audio: a file, a folder or scp:wav.scp"


def may_be_folder(argv: list[str]) -> bool:
    """Whether the program needs these flags. They are slow to import, and a network's file takes none.

    A model that does not exist may be a misspelt folder, and should be reported before any such flag is.
    """
    arguments = split(argv)[1]
    if not arguments:  # as with --help
        return True
    model = arguments[0]
    return not (os.path.isfile(model) or model == "-" or is_input_command(model))


def add_folder_options(flags: Flags, with_xvectors: bool = False) -> list[type[Options]]:
    """It returns the classes of the options that it added."""
    from nnet.speech.audio.options import RecordingOptions
    from nnet.speech.folders.options import FRONT_END_OPTIONS, XVECTOR_OPTIONS

    classes = [RecordingOptions, *FRONT_END_OPTIONS, *(XVECTOR_OPTIONS if with_xvectors else ())]
    with flags.group("for a model folder, whose own settings replace these defaults"):
        flags.options(*classes)
    return classes
