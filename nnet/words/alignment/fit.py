"""Judging whether transcripts belong to their audio.

A score above `CLEAR_SCORE` settles it. A lower score may be a wrong text's, or a right text's on a channel that the
model finds hard. The two are told apart by a decoy, which is another utterance's text of the same length: a right text
mostly beats it, and a wrong one does so half of the time.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from nnet.words.alignment.alignment import Alignment

CLEAR_SCORE = -0.45
LOWEST_SCORE = -0.9  # of a transcript that fits, even on a hard channel

_PLAUSIBLE_SCORE = -0.7  # a hard channel's median is above this, and that of wrong texts is below
_FEWEST_WINS = 2 / 3  # the share of a hard channel's transcripts that are clear, or beat their decoys
_SUSPECT_SPREADS, _SUSPECT_GAP = 5, 0.2  # a suspect is below the median by so many median deviations, and by so much


def suspects(alignments: Sequence[Alignment]) -> list[str]:
    """The keys of the transcripts that do not fit, or that fit far worse than most; the worst first."""
    scores = np.array([each.score for each in alignments if each.fits] or [0.0])
    median = np.median(scores)
    threshold = median - max(_SUSPECT_SPREADS * np.median(np.abs(scores - median)), _SUSPECT_GAP)
    doubtful = [each for each in alignments if not each.fits or each.score < threshold]
    return [each.key for each in sorted(doubtful, key=lambda each: each.score)]


def mismatch(alignments: Sequence[Alignment]) -> str:
    """Why most of the transcripts cannot belong to their audio; or nothing if they may. Long ones count for more."""
    judged = [each for each in alignments if each.words]
    seconds = np.array([each.seconds for each in judged])
    if not seconds.sum():
        return ""
    if np.average([_is_plausible(each) for each in judged], weights=seconds) >= 1 / 2:
        return ""
    if np.average([_beats_decoy(each) for each in judged], weights=seconds) >= _FEWEST_WINS:
        return ""
    return (
        f"most transcripts do not fit their audio: {sum(not each.fits for each in judged)} of {len(judged)} fail, and "
        "together they fit no better than other text would; check that each transcript belongs to its recording, and "
        "that the model is of this language"
    )


def _is_plausible(alignment: Alignment) -> bool:
    """A text that is right in part belongs to its recording, though it does not fit as a whole."""
    is_partly_right = alignment.is_much_covered and bool(alignment.unspoken or alignment.unwritten)
    return is_partly_right or (alignment.fits and alignment.score >= _PLAUSIBLE_SCORE)


def _beats_decoy(alignment: Alignment) -> bool:
    return _is_plausible(alignment) if alignment.decoy_score is None else alignment.score > alignment.decoy_score
