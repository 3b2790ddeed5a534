"""A new model folder whose language model is adapted to a text."""

from __future__ import annotations

import logging
import os
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Unpack

from nnet.corpora.problems import Problems, listed
from nnet.errors import ConfigError, located
from nnet.finetuning.tuned_folder import copy_files, files_to_copy
from nnet.formats.io.files import numbered_lines, read_text, reporting
from nnet.formats.io.jobs import job
from nnet.words.adapting.graphs import LmReport, adapt_graphs, require_adaptable
from nnet.words.adapting.options import AdaptLmOptions
from nnet.words.matched_corpus import read_chain_model, vocabulary_of

if TYPE_CHECKING:
    from nnet.keywords import AdaptLmKeywords

log = logging.getLogger("nnet")


@job()
def adapt_lm(
    model_dir: str | Path,
    text: str | Path | Iterable[str],
    out_dir: str | Path,
    *,
    lexicon: str | Path | None = None,
    **options: Unpack[AdaptLmKeywords],
) -> LmReport:
    """Write a copy of a model folder whose decoder expects the phrases of a text, and can write its new words.

    `text` is a file with a sentence, a phrase or a word on each line; or a list of such lines. `lexicon` is a file that
    spells new words with words of the model. `out_dir` must be new or empty.
    """
    settings, out = AdaptLmOptions.from_keywords(options), Path(os.path.realpath(out_dir))
    if out.is_relative_to(os.path.realpath(model_dir)):
        raise ConfigError(f"{out_dir}: this is in the model's folder, which is never changed; choose another")
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise ConfigError(f"{out_dir}: it is there already, and would be lost; choose a new folder")
    lines = _lines_of(text)
    folder, language = read_chain_model(Path(model_dir), Problems())
    require_adaptable(folder.layout)
    vocabulary = vocabulary_of(language, lexicon)
    sentences = []
    for place, line in lines.items():
        with located(place):
            sentences.append(vocabulary.match(line))

    with reporting(str(out_dir), "write"):
        out.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".nnet-", dir=out.parent) as scratch:
            draft = Path(scratch, "model")
            copy_files(folder.layout, files_to_copy(folder.layout), draft)
            graphs = draft / language.graph_path.parent.relative_to(folder.layout.folder)
            terms = [sentence[0] for sentence in sentences if len(sentence) == 1]
            report = adapt_graphs(language, sentences, terms, graphs, settings)
            if out.exists():
                out.rmdir()
            draft.rename(out)
    log_report(report)
    return report


def _lines_of(text: str | Path | Iterable[str]) -> dict[str, str]:
    """The lines that have something on them, by their places."""
    if isinstance(text, str | Path):
        name, lines = str(text), list(numbered_lines(read_text(Path(text))))
    else:
        name, lines = "the text", list(enumerate(text, 1))
    if not all(isinstance(line, str) for _, line in lines):
        raise ConfigError("expected the name of one text file, or a list of lines")
    if not (kept := {f"{name}: line {number}": line for number, line in lines if line.strip()}):
        raise ConfigError(f"{name}: there are no words in it")
    return kept


def log_report(report: LmReport) -> None:
    log.info("mixed %d sentences into the language model", report.sentences)
    if report.new_words:
        log.info("added %d words: %s", len(report.new_words), listed(report.new_words))
    if report.left_out:
        log.warning("words that are left out until --lexicon spells them: %s", listed(report.left_out))
