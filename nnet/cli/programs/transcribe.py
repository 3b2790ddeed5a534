"""Write the words that are spoken in audio of any length. Vosk decodes, so this needs the vosk extra.

nnet-transcribe vosk-model-small-en-us talk.m4a
nnet-transcribe vosk-model-small-en-us talk.m4a talk.srt
nnet-transcribe tuned recordings/ more/*.mp3 words.json

A last name that ends in .txt, .json, .srt, .vtt, .ctm or .TextGrid is the output. Without one, the text is printed.
"""

from __future__ import annotations

import os
from pathlib import Path

from nnet.cli.parsing.corpus_flags import MODEL_HELP
from nnet.cli.parsing.flags import Flags, keywords
from nnet.errors import ConfigError
from nnet.formats.io.kinds import SOUND_SUFFIXES
from nnet.speech.audio.recordings import is_table
from nnet.words.options import TranscribeOptions
from nnet.words.recognition.transcription import transcribe
from nnet.words.timed.writers import FORMATS


def main(argv: list[str]) -> None:
    flags = Flags("nnet-transcribe", __doc__)
    flags.argument("model-dir", MODEL_HELP)
    flags.argument("audio", "sound files, folders of them, or wav.scp files; and perhaps the output", "+")
    flags.options(TranscribeOptions)
    args = flags.parse(argv)
    *audio, last = args.audio
    has_output = bool(audio) and (last == "-" or Path(last).suffix.lower() in FORMATS)
    could_be_audio = os.path.lexists(last) or is_table(last) or Path(last).suffix.lower() in ("", *SOUND_SUFFIXES)
    if audio and not has_output and not could_be_audio:
        raise ConfigError(f"{last}: there is no such audio, and an output must end in one of {', '.join(FORMATS)}")
    audio, out = (audio, last) if has_output else (args.audio, "-")
    transcribe(args.model_dir, audio, out, **keywords(args, TranscribeOptions))
