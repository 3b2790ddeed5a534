"""What fine-tuning tells its user, before and after training."""

from __future__ import annotations

import importlib.util
import logging
from collections import Counter
from dataclasses import dataclass, field

from nnet.errors import NnetError
from nnet.speech.finetuning.alignment import Aligner, suspects
from nnet.speech.finetuning.examples import Dropped
from nnet.speech.finetuning.material import Material, Transcribed
from nnet.speech.finetuning.out_folder import OutFolder
from nnet.speech.finetuning.problems import listed
from nnet.speech.finetuning.recogniser import Recogniser
from nnet.speech.finetuning.scoring import count_errors
from nnet.speech.finetuning.word_errors import WordErrors

log = logging.getLogger("nnet")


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
    material: Material,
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


def report_fit(out: OutFolder, material: Material, utterances: list[Transcribed]) -> list[str]:
    """Find wrong transcripts with the new model: on audio that is new to it, the original finds them all wrong."""
    scores = {alignment.key: alignment.score for alignment in Aligner(material).align_all(utterances)}
    doubtful = suspects(scores)
    worst_first = sorted(utterances, key=lambda each: scores[each.key])
    rows = (
        (each.key, round(scores[each.key], 3), "yes" if place < len(doubtful) else "no", each.text)
        for place, each in enumerate(worst_first)
    )
    path = out.write_table("scores.tsv", ["utterance", "score", "suspect", "text"], rows)
    if doubtful:
        log.warning(
            "%d of %d transcripts fit their audio far worse than most, and may be wrong: %s; see %s",
            *(len(doubtful), len(scores), listed(doubtful), path),
        )
    return doubtful


def report_errors(
    out: OutFolder, material: Material, held_back: list[Transcribed], grammar: list[str]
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
