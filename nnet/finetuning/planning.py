"""Deciding what a run trains on, or taking up what an earlier run in its folder decided."""

from __future__ import annotations

import logging
from collections import Counter

from nnet.errors import ConfigError
from nnet.finetuning import upgrade
from nnet.finetuning.examples import Dropped, Piece, Selection, choose_held_back, select_examples
from nnet.finetuning.inputs import RunInputs
from nnet.finetuning.records import RunRecord, RunRecords
from nnet.finetuning.training import briefly_tuned
from nnet.training.run.identity import differences

log = logging.getLogger("nnet")

_MOST_LOST = 0.2  # the share of the words that may go unfound without a second alignment


def plan_run(inputs: RunInputs, records: RunRecords) -> RunRecord:
    """The run's record. Afterwards, a checkpoint or a trained network in its folder is one that this run can use."""
    record, restart = records.read(), inputs.options.restart
    is_stopped = records.is_stopped() and not restart
    changed = differences(inputs.settings, record.settings)
    if not changed and (is_stopped or (records.trained_network.exists() and not restart)):
        return record
    if is_stopped and record.settings:
        raise ConfigError(f"{records.path} holds an unfinished run that differs in: {changed}; --restart discards it")

    inputs.corpus.pronounce()
    inputs.corpus.warn_of_unknown_words()
    selection = _select(inputs)
    if len(selection.usable) < 2:
        raise ConfigError(
            f"fine-tuning needs two utterances or more, and {len(selection.usable)} can be used; "
            f"it dropped {_count_reasons(selection.dropped)}"
        )
    record = RunRecord(
        dropped={each.key: each.reason for each in selection.dropped},
        unknown_words=dict(inputs.corpus.unknown_words().most_common()),
        is_upgraded=is_stopped,
        published=record.published,
    )
    held_before = upgrade.held_back_keys(records) if is_stopped else set()
    record.training, record.held_back = _divided(selection.usable, inputs, held_before)
    if not is_stopped:  # an older release's run gets its settings once the trainer has accepted its checkpoint
        records.discard_training()
        record.settings = inputs.settings
    _write_tables(record, selection.dropped, inputs, records)
    records.write(record)
    return record


def _select(inputs: RunInputs) -> Selection:
    """On a hard channel, the original finds only part of a long recording's text. Tuned on that part, it finds more."""
    corpus = inputs.corpus
    first = select_examples(corpus)
    if not first.usable or first.words_not_found <= _MOST_LOST * sum(len(each.words) for each in corpus.utterances):
        return first
    log.info("%d words were not found; aligning again, after a short training on the rest", first.words_not_found)
    with briefly_tuned(inputs, [piece.cut_from(corpus.utterances) for piece in first.usable]):
        second = select_examples(corpus)
    return min(first, second, key=lambda selection: selection.words_not_found)


def _divided(usable: list[Piece], inputs: RunInputs, held_before: set[str]) -> tuple[list[Piece], list[Piece]]:
    """The pieces to train on, and those to hold back."""
    utterances = [piece.cut_from(inputs.corpus.utterances) for piece in usable]
    held = {number for number, utterance in enumerate(utterances) if utterance.key in held_before}
    if not 0 < len(held) < len(usable):
        held = choose_held_back(utterances, inputs.options.held_back, inputs.options.srand)
    training = [piece for number, piece in enumerate(usable) if number not in held]
    return training, [usable[number] for number in sorted(held)]


def _write_tables(record: RunRecord, dropped: list[Dropped], inputs: RunInputs, records: RunRecords) -> None:
    held_back = [piece.cut_from(inputs.corpus.utterances) for piece in record.held_back]
    records.write_table("unknown-words.tsv", ["word", "count"], record.unknown_words.items())
    records.write_table("held-back.tsv", ["utterance", "text"], ((each.key, each.text) for each in held_back))
    path = records.write_table("dropped.tsv", ["utterance", "reason", "detail"], dropped)
    if dropped:
        log.warning("dropped %s; they are listed in %s", _count_reasons(dropped), path)
    log.info("training on %s, and holding back %s", _amount(record.training), _amount(record.held_back))


def _count_reasons(dropped: list[Dropped]) -> str:
    reasons = Counter(each.reason for each in dropped)
    return f"{len(dropped)} utterances ({'; '.join(f'{reason}: {count}' for reason, count in reasons.most_common())})"


def _amount(pieces: list[Piece]) -> str:
    return f"{len(pieces)} utterances ({sum(piece.end - piece.start for piece in pieces) / 60:.1f} minutes)"
