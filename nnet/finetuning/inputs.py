"""All that a fine-tuning run reads, opened and checked before any work begins."""

from __future__ import annotations

import hashlib
import tempfile
from collections.abc import Iterable
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

from nnet.corpora.corpus import Corpus
from nnet.corpora.problems import Problems
from nnet.corpora.source import GivenUtterance
from nnet.devices import Device
from nnet.errors import ConfigError, import_extra
from nnet.finetuning.examples import general_chunks
from nnet.finetuning.options import FinetuneOptions
from nnet.finetuning.tuned_folder import file_digest, files_to_copy
from nnet.formats.io.stream import encode
from nnet.speech.audio.recordings import find_recordings
from nnet.words.adapting.graphs import require_adaptable
from nnet.words.matched_corpus import MatchedCorpus, Transcribed, open_corpus
from nnet.words.recognition.decoder import Grammar
from nnet.words.recognition.scoring import read_grammar

_LEAST_GENERAL = 10.0  # seconds


@dataclass
class RunInputs:
    options: FinetuneOptions
    corpus: MatchedCorpus
    general: list[Transcribed]  # chunks without words
    tests: dict[str, MatchedCorpus]  # by the names that the user gave
    grammar: Grammar | None
    model_files: list[Path]  # those for the new folder, relative to the model's
    settings: dict[str, object]  # all that shapes the training: the options, and digests of the model and the data


def open_inputs(
    model_dir: Path, data: Path, options: FinetuneOptions, device: str | Device, problems: Problems, stack: ExitStack
) -> RunInputs:
    """The inputs stay usable until `stack` closes. An error lists what `problems` holds already, too."""
    general = Corpus()
    if options.general:
        with problems.noted():
            recordings = find_recordings(options.general, channel=options.channel, allow_pipes=options.allow_pipes)
            general = Corpus([GivenUtterance(recording, "") for recording in recordings])
            general.find_audio(problems)
    if options.test:
        with problems.noted():
            import_extra("vosk", "vosk")
    corpus = stack.enter_context(open_corpus(model_dir, data, problems, options, device))
    if options.adapt_lm:
        require_adaptable(corpus.folder.layout)
    tests = {str(path): stack.enter_context(corpus.with_data(path, problems)) for path in options.test}
    general.check_audio(problems, Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="nnet-audio-"))))
    problems.raise_if_any()

    chunks = general_chunks(general.entries)
    if options.general and (seconds := sum(chunk.seconds for chunk in chunks)) < _LEAST_GENERAL:
        raise ConfigError(f"{options.general}: it lasts {seconds:.1f} s; --general needs some minutes of speech")
    files = files_to_copy(corpus.folder.layout)
    grammar = read_grammar(options.grammar, corpus)
    return RunInputs(options, corpus, chunks, tests, grammar, files, _settings(options, corpus, general))


def _settings(options: FinetuneOptions, corpus: MatchedCorpus, general: Corpus) -> dict[str, object]:
    """Files count by what they hold, so they may move. The channel and the lexicon show in the audio and the words."""
    layout = corpus.folder.layout
    values = options.shaping_result()
    del values["channel"], values["lexicon"]
    words = ((each.key, [(word.text, word.spelling) for word in each.words]) for each in corpus.utterances)
    return values | {
        "audio": _digest(entry.digest for entry in corpus.corpus.entries),
        "transcripts": _digest(words),
        "general": _digest(entry.digest for entry in general.entries),
        **{f"the model's {layout.shown(path)}": file_digest(path) for path in layout.decoder_files()},
    }


def _digest(values: Iterable[object]) -> str:
    digest = hashlib.sha256()
    for value in values:
        digest.update(encode(repr(value)))
    return digest.hexdigest()
