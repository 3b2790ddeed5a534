"""What fine-tuning tells its user, before and after training."""

from __future__ import annotations

import importlib.util
import logging
from collections import Counter
from dataclasses import dataclass, field

from nnet.corpora.problems import listed
from nnet.errors import NnetError
from nnet.finetuning.examples import Dropped
from nnet.finetuning.out_folder import OutFolder
from nnet.integers import ceil_div
from nnet.training.run.metrics import Metrics
from nnet.words.alignment.aligner import Aligner, suspects
from nnet.words.matched_corpus import MatchedCorpus, Transcribed
from nnet.words.recognition.recogniser import Recogniser
from nnet.words.recognition.scoring import count_errors
from nnet.words.recognition.word_errors import WordErrors

log = logging.getLogger("nnet")

_SCORE_COLUMNS = ["utterance", "score", "suspect", "text"]

_STEPS_BEFORE_CHECK = 100


@dataclass
class FinetuneReport:
    """Under MPI, only the first rank's has `suspects`, `before` and `after`."""

    best_epoch: int  # 0 if none was better than the original
    unknown_words: dict[str, int]  # those that the model lacks, with their counts
    dropped: dict[str, str]  # the reason for each utterance
    suspects: list[str] = field(default_factory=list)  # utterances whose transcripts seem wrong, the worst first
    before: WordErrors | None = None  # on the held-back part, if Vosk decoded it
    after: WordErrors | None = None


def report_data(
    out: OutFolder,
    material: MatchedCorpus,
    training: list[Transcribed],
    held_back: list[Transcribed],
    dropped: list[Dropped],
) -> None:
    material.warn_of_unknown_words()
    out.write_table("unknown-words.tsv", ["word", "count"], material.unknown_words().most_common())
    out.write_table("held-back.tsv", ["utterance", "text"], ((each.key, each.text) for each in held_back))
    path = out.write_table("dropped.tsv", ["utterance", "reason", "detail"], dropped)
    if dropped:
        log.warning("dropped %s; they are listed in %s", count_reasons(dropped), path)
    log.info("training on %s, and holding back %s", _amount(training), _amount(held_back))


def count_reasons(dropped: list[Dropped]) -> str:
    reasons = Counter(each.reason for each in dropped)
    return f"{len(dropped)} utterances ({'; '.join(f'{reason}: {count}' for reason, count in reasons.most_common())})"


def _amount(utterances: list[Transcribed]) -> str:
    return f"{len(utterances)} utterances ({sum(each.seconds for each in utterances) / 60:.1f} minutes)"


class TranscriptCheck:
    """Finds wrong transcripts early in training, when the model has learnt the new audio, but not yet them by heart."""

    def __init__(self, out: OutFolder, aligner: Aligner, utterances: list[Transcribed], steps_in_epoch: int) -> None:
        self._out, self._aligner, self._utterances = out, aligner, utterances
        self._epoch = ceil_div(_STEPS_BEFORE_CHECK, steps_in_epoch)
        self._path = out.run / "scores.tsv"  # the result is kept here, as the run may be stopped and resumed

    def after_epoch(self, metrics: Metrics) -> None:
        if metrics.epoch < self._epoch:
            self._path.unlink(missing_ok=True)  # an earlier run's
        elif metrics.epoch == self._epoch:
            self._write_scores()

    def report(self) -> list[str]:
        """The suspects, once training is over."""
        if not self._path.exists():
            self._write_scores()
        rows = self._out.read_table(self._path.name, _SCORE_COLUMNS)
        doubtful = [key for key, _, is_suspect, _ in rows if is_suspect == "yes"]
        if doubtful:
            share = f"{len(doubtful)} of {len(rows)} transcripts"
            log.warning("%s fit their audio badly, and may be wrong: %s; see %s", share, listed(doubtful), self._path)
        return doubtful

    def _write_scores(self) -> None:
        scores = {each.key: each.score for each in self._aligner.align_all(self._utterances)}
        doubtful = set(suspects(scores))
        rows = (
            (each.key, round(scores[each.key], 2), "yes" if each.key in doubtful else "no", each.text)
            for each in sorted(self._utterances, key=lambda each: scores[each.key])
        )
        self._out.write_table(self._path.name, _SCORE_COLUMNS, rows)


def report_errors(
    out: OutFolder, material: MatchedCorpus, held_back: list[Transcribed], grammar: list[str]
) -> tuple[WordErrors, WordErrors] | tuple[None, None]:
    """Before and after. The model is written already, so a failure here is only a warning."""
    if importlib.util.find_spec("vosk") is None:
        log.info("the word error rate is not measured: that needs the vosk extra")
        return None, None
    folders, rate = (material.folder.layout.folder, out.path), material.folder.sample_rate
    try:
        before, after = (count_errors(Recogniser(folder, rate, grammar), held_back) for folder in folders)
    except NnetError as error:
        log.warning("the word error rate is not measured: %s", error)
        return None, None
    log.info("word error rate on the held-back part, before: %s", before)
    log.info("word error rate on the held-back part, after:  %s", after)
    rows = [
        (name, round(each.rate, 2), each.words, each.substitutions, each.deletions, each.insertions)
        for name, each in (("before", before), ("after", after))
    ]
    out.write_table("word-errors.tsv", ["model", "percent", "words", "substitutions", "deletions", "insertions"], rows)
    if verdict := bad_news(before, after):
        log.warning("%s", verdict)
    return before, after


def bad_news(before: WordErrors, after: WordErrors) -> str:
    advice = "check the transcripts, or try a lower --learning-rate"
    if after.is_silent and not before.is_silent:
        return f"the new model has collapsed to silence: it gives almost no words; do not use it; {advice}"
    if after.is_silent:
        return "the new model, like the original, hears almost nothing but silence in this audio"
    if after.errors > before.errors:
        return f"the new model is worse than the original, with {after.errors} errors against {before.errors}; {advice}"
    return ""
