"""The terms of the chain objective, in the words that Kaldi's scripts search for."""

from __future__ import annotations

import logging
from collections.abc import Mapping

from nnet.objectives.base import FAILURES, Score
from nnet.objectives.chain.objective import FAILED_VALUE, L2
from nnet.training.step.stepper import BACKSTITCH


def values_as_text(scores: Mapping[str, Score]) -> dict[str, str]:
    """For each output, `-0.3`, or with an L2 term `-0.3 + -0.01 = -0.31`."""
    texts = {}
    for term, score in scores.items():
        name = term.removesuffix(BACKSTITCH)
        if not name.endswith((L2, FAILURES)):
            l2 = scores.get(name + L2 + term.removeprefix(name), Score())
            texts[term] = f"{score.mean:g}"
            if l2.total:
                texts[term] += f" + {l2.mean:g} = {score.mean + l2.mean:g}"
    return texts


def warn_of_failures(scores: Mapping[str, Score]) -> None:
    for term, score in scores.items():
        if term.endswith(FAILURES) and score.total:
            logging.getLogger("nnet").warning(
                f"'{term.removesuffix(FAILURES)}': the forward-backward failed on {score.total:g} of {score.weight:g} "
                f"minibatches, which count as {FAILED_VALUE:g} per frame; a sequence is too short for its graph, "
                "or the output is not finite"
            )
