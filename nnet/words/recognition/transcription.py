"""`nnet.transcribe`, which is what nnet-transcribe does."""

from __future__ import annotations

import os
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Unpack

from nnet.corpora.problems import Problems
from nnet.errors import ConfigError, import_extra
from nnet.formats.io.files import is_input_command
from nnet.formats.io.jobs import job
from nnet.speech.audio.reading import Recording
from nnet.speech.audio.recordings import find_recordings
from nnet.speech.folders.folder import read_folder
from nnet.words.matched_corpus import read_chain_model, vocabulary_of
from nnet.words.options import TranscribeOptions
from nnet.words.recognition.decoder import Decoder
from nnet.words.recognition.grammar import grammar_of
from nnet.words.timed.text import TimedText
from nnet.words.timed.writers import TimedOutput

if TYPE_CHECKING:
    from nnet.keywords import TranscribeKeywords


@job()
def transcribe(
    model_dir: str | Path,
    audio: str | Path | Iterable[str | Path],
    out: str | Path | None = None,
    **options: Unpack[TranscribeKeywords],
) -> list[TimedText]:
    """Decode audio of any length with Vosk. Each recording's result has its `key`, `text`, and `words` with times.

    Args:
        model_dir: a model folder, with its decoding graph.
        audio: a sound file, a folder of them, a Kaldi data folder or a wav.scp; or several of those.
        out: a file to write, whose suffix is .txt, .json, .srt, .vtt, .ctm or .TextGrid.
        **options: nnet-transcribe's flags, with underscores.
    """
    settings = TranscribeOptions.from_keywords(options)
    import_extra("vosk", "vosk")
    sources = [audio] if isinstance(audio, str | os.PathLike) else list(audio)
    if not all(isinstance(source, str | os.PathLike) for source in sources):
        raise ConfigError("expected the names of audio files or folders; write samples to a file first")
    recordings = _recordings(sources, settings)
    output = TimedOutput(out, recordings, ".txt") if out else None
    recordings, seconds = _measured(recordings)
    texts = list(_decoder(Path(model_dir), settings).decode_all(recordings, seconds))
    if output:
        output.write(texts)
    return texts


def _recordings(sources: list[str | Path], options: TranscribeOptions) -> list[Recording]:
    recordings: dict[str, Recording] = {}
    for source in sources:
        for recording in find_recordings(source, channel=options.channel, allow_pipes=options.allow_pipes):
            if (other := recordings.setdefault(recording.key, recording)) is not recording:
                remedy = "name a folder that holds both, or transcribe them apart"
                raise ConfigError(f"{recording.name}: '{recording.key}' is also the key of {other.name}; {remedy}")
    if not recordings:
        raise ConfigError("there is no audio to transcribe")
    return list(recordings.values())


def _measured(recordings: list[Recording]) -> tuple[list[Recording], float | None]:
    """Read them through, so that damage is found before the long work. A command or a pipe can be read only once."""
    sources = (each.source for each in recordings if not isinstance(each.source, bytes))
    if any(source == "-" or is_input_command(source) or Path(source).is_fifo() for source in sources):
        return recordings, None
    problems, seconds = Problems(), 0.0
    for recording in recordings:
        with problems.noted("audio"):
            seconds += recording.duration()
    problems.raise_if_any()
    return [replace(each, channel=max(each.channel, 0)) for each in recordings], seconds  # any warning has been given


def _decoder(model_dir: Path, options: TranscribeOptions) -> Decoder:
    """The model's words are read only for a grammar."""
    if not options.grammar:
        if options.lexicon:
            raise ConfigError("--lexicon spells the words of --grammar; to teach a model new words, use nnet-adapt-lm")
        return Decoder(read_folder(model_dir), threads=options.num_threads)
    folder, language = read_chain_model(model_dir, Problems(), any_model=True)
    grammar = grammar_of(options.grammar, language, vocabulary_of(language, options.lexicon))
    return Decoder(folder, grammar, options.num_threads)
