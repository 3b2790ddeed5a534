"""Which part of each recording a program takes."""

from __future__ import annotations

from nnet.options import InputName, Options, option

AUDIO_HELP = "a sound file, a folder of them, a Kaldi data folder, or a table such as scp:wav.scp"


class RecordingOptions(Options):
    segments: InputName = option("", "a file of lines: utterance, recording, start and end in seconds", group="audio")
    channel: int = option(-1, "the channel, from 0; -1 is the first, with a warning", at_least=-1, group="audio")
