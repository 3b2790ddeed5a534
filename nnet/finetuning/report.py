"""What fine-tuning tells its user at the end: the error rates before and after, and what the new model is good for."""

from __future__ import annotations

import importlib.util
import logging
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from nnet.errors import NnetError
from nnet.finetuning.inputs import RunInputs
from nnet.finetuning.options import FinetuneOptions
from nnet.finetuning.records import RunRecord, RunRecords
from nnet.words.matched_corpus import MatchedCorpus, Transcribed
from nnet.words.recognition.scoring import score_corpus
from nnet.words.recognition.word_errors import Score, WordErrors

log = logging.getLogger("nnet")

_HELD_BACK = "the held-back part"
_COLUMNS = ["model", "percent", "words", "substitutions", "deletions", "insertions", "character percent", "data"]


@dataclass
class FinetuneReport:
    """Under MPI, only the first rank's has `forgetting`, `before`, `after` and `tests`."""

    best_epoch: int | None  # the first repeat's: 0 if none beat the original; None if a full disk lost it
    unknown_words: dict[str, int]  # those that the model lacks, with their counts
    dropped: dict[str, str]  # the reason for each utterance
    suspects: list[str]  # utterances whose transcripts seem wrong, the worst first
    forgetting: float | None  # with `general`: the divergence from the original on its held-back part, per frame
    before: Score | None = None  # on the held-back part, if Vosk decoded it
    after: Score | None = None
    tests: dict[str, tuple[Score, Score]] = field(default_factory=dict)  # before and after, for each `test`

    @classmethod
    def of(cls, record: RunRecord) -> FinetuneReport:
        return cls(record.best_epoch, record.unknown_words, record.dropped, record.suspects or [], record.forgetting)


def measure_errors(
    report: FinetuneReport, inputs: RunInputs, record: RunRecord, tuned: Path, records: RunRecords
) -> None:
    """Decode with both models, and put the results in the report, the log and word-errors.tsv."""

    def compared(name: str, corpus: MatchedCorpus, utterances: Sequence[Transcribed]) -> tuple[Score, Score]:
        folders = corpus.folder.layout.folder, tuned
        before, after = (score_corpus(folder, corpus, utterances, inputs.grammar) for folder in folders)
        for model, each in (("before", before), ("after", after)):
            log.info(
                "word error rate on %s, %-7s %s; %.1f%% of characters", name, f"{model}:", each, each.characters.rate
            )
            counts = each.words, each.substitutions, each.deletions, each.insertions
            rows.append((model, round(each.rate, 2), *counts, round(each.characters.rate, 2), name))
        return before, after

    rows: list[tuple[str | float, ...]] = []
    if inputs.options.score and importlib.util.find_spec("vosk") is None:
        log.info("the word error rate is not measured: that needs the vosk extra")
    elif inputs.options.score:
        held_back = [piece.cut_from(inputs.corpus.utterances) for piece in record.held_back]
        try:
            report.before, report.after = compared(_HELD_BACK, inputs.corpus, held_back)
        except NnetError as error:  # the model is written, and may be for a decoder other than Vosk
            log.warning("the word error rate is not measured: %s", error)
    report.tests = {name: compared(name, test, test.utterances) for name, test in inputs.tests.items()}
    trained_on = {inputs.corpus.corpus.entries[piece.utterance].digest for piece in record.training}
    for name, test in inputs.tests.items():
        if shared := sum(entry.digest in trained_on for entry in test.corpus.entries):
            share = f"{shared} of its {len(test.utterances)} utterances"
            log.warning("the score on %s is too good: %s were trained on", name, share)
    records.write_table("word-errors.tsv", _COLUMNS, rows)


def log_closing_words(report: FinetuneReport, options: FinetuneOptions) -> None:
    if report.before and report.after and (warning := bad_news(report.before, report.after)):
        log.warning("%s", warning)
    if report.best_epoch == 0 or options.trained_share == 0:
        return
    if report.forgetting is not None:
        log.info("forgetting: on held-back general audio, it diverges from the original by %.3f", report.forgetting)
    elif not options.general:
        log.info(
            "the new model is a specialist: on other speakers and channels it may be worse than the original. To keep "
            "it general, give --general=AUDIO, ten minutes of other people's speech with no transcripts. "
            "--test=DATA measures the loss, and a lower --interpolation trades gain for it in seconds"
        )


def bad_news(before: WordErrors, after: WordErrors) -> str:
    advice = "check the transcripts, or try a lower --learning-rate"
    if after.is_silent and not before.is_silent:
        return f"the new model has collapsed to silence: it gives almost no words; do not use it; {advice}"
    if after.is_silent:
        return "the new model, like the original, hears almost nothing but silence in this audio"
    if after.errors > before.errors:
        return f"the new model is worse than the original, with {after.errors} errors against {before.errors}; {advice}"
    return ""
