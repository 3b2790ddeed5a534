"""Finding the transcripts that do not fit their audio, so that training goes on without them."""

from __future__ import annotations

import logging
from collections.abc import Sequence

from nnet.corpora.problems import listed
from nnet.finetuning.records import RunRecords
from nnet.integers import ceil_div
from nnet.words.alignment.aligner import Aligner
from nnet.words.alignment.fit import suspects
from nnet.words.matched_corpus import MatchedCorpus, Transcribed

log = logging.getLogger("nnet")

_STEPS_BEFORE_CHECK = 100


def epoch_of_check(steps_in_epoch: int) -> int:
    """By the end of this epoch the model has learnt the new channel, but not yet wrong transcripts by heart."""
    return ceil_div(_STEPS_BEFORE_CHECK, steps_in_epoch)


def find_suspects(corpus: MatchedCorpus, utterances: Sequence[Transcribed], records: RunRecords) -> list[str]:
    """Their keys, the worst first, by the network as it now is. All the scores go to scores.tsv."""
    alignments = list(Aligner(corpus).align_all(utterances))
    scores, doubtful = {each.key: each.score for each in alignments}, suspects(alignments)
    marked = set(doubtful)
    rows = (
        (each.key, round(scores[each.key], 2), "yes" if each.key in marked else "no", each.text)
        for each in sorted(utterances, key=lambda each: scores[each.key])
    )
    path = records.write_table("scores.tsv", ["utterance", "score", "suspect", "text"], rows)
    if doubtful:
        share = f"{len(doubtful)} of {len(utterances)} transcripts"
        log.warning(
            "%s fit their audio badly, and are left out of any further epoch: %s; see %s", share, listed(doubtful), path
        )
    return doubtful
