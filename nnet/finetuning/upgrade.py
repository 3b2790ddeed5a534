"""Resuming a run that release 0151e52 stopped. It kept its records in `tuned/finetune/`, and had no run.json."""

from __future__ import annotations

import csv
import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from nnet.finetuning.examples import LONGEST
from nnet.finetuning.options import FinetuneOptions
from nnet.finetuning.records import RunRecords, is_stopped_without_record
from nnet.formats.io.files import reporting
from nnet.formats.io.jobs import allow_replacing
from nnet.training.run import checkpoint
from nnet.words.matched_corpus import Transcribed

log = logging.getLogger("nnet")


def move_records(out_dir: Path, records: RunRecords) -> None:
    old = out_dir / "finetune"
    if is_stopped_without_record(old) and not records.path.exists():
        with reporting(str(old), "move"):
            old.rename(records.path)
        log.info("moved the stopped run's records from %s to %s", old, records.path)


def held_back_keys(records: RunRecords) -> set[str]:
    path = records.path / "held-back.tsv"
    with reporting(str(path), "read"), path.open(encoding="utf-8", errors="surrogateescape", newline="") as file:
        return {row[0].removeprefix("'") for row in csv.reader(file, delimiter="\t") if row}


def as_it_began(options: FinetuneOptions) -> FinetuneOptions:
    """That release trained once and added no pauses, and its checkpoint has nothing for output-xent or dropout."""
    return replace(options, xent_regularize=0.0, dropout=0.0, pauses=0.0, repeats=1)


def is_taken_otherwise(utterances: Sequence[Transcribed]) -> bool:
    """Whether there are long recordings, words in pieces, or tags, all of which that release treated otherwise."""
    words = [word for utterance in utterances for word in utterance.words]
    return (
        any(utterance.seconds > LONGEST for utterance in utterances)
        or any(word.spelling not in ((), (word.text,)) for word in words)
        or any((word.before + word.after).strip() for word in words)
    )


def replace_settings(records: RunRecords, settings: Mapping[str, object]) -> None:
    """Change the checkpoint's. If the data's digest is then another, the current epoch begins again."""
    allow_replacing(records.checkpoint)
    state = checkpoint.load(records.checkpoint)
    if settings["data"] != state["settings"]["data"]:
        state["position"] = 0
    state["settings"] |= settings
    ranks = state.pop("ranks")
    del state["stepper"]
    steppers = [checkpoint.pack(checkpoint.load(records.checkpoint, rank)["stepper"]) for rank in range(ranks)]
    checkpoint.save(records.checkpoint, state, ranks, steppers)
