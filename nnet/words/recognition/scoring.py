"""The word error rate of a model folder, as Vosk decodes with it."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from pathlib import Path

from nnet.corpora.problems import Problems, listed
from nnet.errors import ConfigError, import_extra
from nnet.formats.io.files import numbered_lines, read_text
from nnet.progress import track
from nnet.words.matched_corpus import MatchedCorpus, Transcribed, open_material
from nnet.words.recognition.recogniser import Recogniser
from nnet.words.recognition.word_errors import WordErrors

log = logging.getLogger("nnet")


def score(
    model_dir: str | Path,
    data: str | Path,
    *,
    grammar: str | Path | None = None,
    lexicon: str | Path | None = None,
    hypotheses: dict[str, str] | None = None,
    channel: int = -1,
    allow_pipes: bool | None = None,
) -> WordErrors:
    """Decode `data` with Vosk. `hypotheses` is filled with what it heard. The other keywords are nnet-score's flags."""
    problems = Problems()
    with problems.noted():
        import_extra("vosk", "vosk")
    with open_material(
        Path(model_dir), Path(data), problems, lexicon=lexicon, channel=channel, allow_pipes=allow_pipes, any_model=True
    ) as material:
        material.warn_of_unknown_words()
        if material.untranscribed:
            log.warning("recordings without a transcript: %s", listed(material.untranscribed))
        recogniser = Recogniser(Path(model_dir), material.folder.sample_rate, read_grammar(grammar, material))
        return count_errors(recogniser, material.utterances, hypotheses)


def count_errors(
    recogniser: Recogniser, utterances: Sequence[Transcribed], hypotheses: dict[str, str] | None = None
) -> WordErrors:
    errors = WordErrors()
    for utterance in track(utterances, "decoding", "utterances", len(utterances)):
        said = [part for word in utterance.words for part in word.spelling or [word.text]]
        heard = recogniser.hear(utterance.recording)
        errors += WordErrors.between(said, heard)
        if hypotheses is not None:
            hypotheses[utterance.key] = " ".join(heard)
    return errors


def read_grammar(path: str | Path | None, material: MatchedCorpus) -> list[str]:
    """The phrase on each line, in the model's words."""
    if not path:
        return []
    if material.language.graph_path.name == "HCLG.fst":
        raise ConfigError(f"{path}: Vosk takes a grammar only for a model with HCLr.fst, and this one has HCLG.fst")
    phrases = []
    for number, line in numbered_lines(read_text(Path(path))):
        words = material.vocabulary.match(line)
        if unknown := [word.text for word in words if not word.spelling]:
            log.warning("%s: line %d is left out, as the model lacks %s", path, number, listed(unknown))
        elif words:
            phrases.append(" ".join(part for word in words for part in word.spelling))
    if not phrases:
        raise ConfigError(f"{path}: there are no phrases of the model's words in it")
    return phrases
