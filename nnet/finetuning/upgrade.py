"""Resuming a run that release 0151e52 stopped. It kept its records in `tuned/finetune/`, and had no run.json."""

from __future__ import annotations

import csv
import logging
from collections.abc import Mapping
from pathlib import Path

from nnet.finetuning.records import RunRecords, is_stopped_without_record
from nnet.formats.io.files import reporting
from nnet.formats.io.jobs import allow_replacing
from nnet.training.run import checkpoint

log = logging.getLogger("nnet")

OLD_TRAINING = {"xent_regularize": 0.0, "dropout": 0.0, "pauses": 0.0}  # such a run goes on as it began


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


def upgrade_checkpoint(records: RunRecords, added: Mapping[str, object], replaced: Mapping[str, object]) -> None:
    """Give the checkpoint the settings that it lacks, and those that this release chooses otherwise.

    The trainer compares the rest. If the data's digest is replaced by another, the current epoch begins again.
    """
    allow_replacing(records.checkpoint)
    state = checkpoint.load(records.checkpoint)
    saved = state["settings"]
    if replaced.get("data", saved["data"]) != saved["data"]:
        state["position"] = 0
    state["settings"] = {**added, **saved, **replaced}
    ranks = state.pop("ranks")
    del state["stepper"]
    steppers = [checkpoint.pack(checkpoint.load(records.checkpoint, rank)["stepper"]) for rank in range(ranks)]
    checkpoint.save(records.checkpoint, state, ranks, steppers)
