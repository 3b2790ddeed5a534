"""The results of one pass over egs, in the words that Kaldi's scripts search for."""

from __future__ import annotations

import logging
from collections.abc import Mapping

from nnet.network import Network
from nnet.objectives.accuracy import Accuracy
from nnet.objectives.base import FAILURES, Score
from nnet.progress import write_line
from nnet.training.step.stepper import BACKSTITCH, WHOLE_MODEL, Stepper

# Kaldi's log_parse.py skips any line that does not name nnet3, this function and this source file.
_PROB = "LOG (nnet3-style nnet-compute-prob:PrintTotalStats():nnet-diagnostics.cc:0)"
_CHAIN_PROB = "LOG (nnet3-style nnet-chain-compute-prob:PrintTotalStats():nnet-chain-diagnostics.cc:0)"

log = logging.getLogger("nnet")


def values_as_text(scores: Mapping[str, Score], is_chain: bool) -> dict[str, str]:
    """For each output, its mean objective: `-0.3`, or with the chain objective's L2 term, `-0.3 + -0.01 = -0.31`."""
    if not is_chain:
        return {name: f"{score.mean:g}" for name, score in scores.items()}
    from nnet.objectives.chain.objective import L2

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
            from nnet.objectives.chain.objective import FAILED_VALUE

            log.warning(
                f"'{term.removesuffix(FAILURES)}': the forward-backward failed on {score.total:g} of {score.weight:g} "
                f"minibatches, which count as {FAILED_VALUE:g} per frame; a sequence is too short for its graph, "
                "or the output is not finite"
            )


def log_interval(scores: Mapping[str, Score], first: int, last: int, is_chain: bool) -> None:
    """The objectives of the minibatches from `first` to `last`."""
    for name, value in values_as_text(scores, is_chain).items():
        result = f"is {value} over {scores[name].weight:g} frames."
        log.info("Average objective function for '%s' for minibatches %d-%d %s", name, first, last, result)


def log_training(stepper: Stepper, totals: Mapping[str, Score], is_chain: bool) -> None:
    """The objectives of the whole pass, and how often max-change acted."""
    for name, value in sorted(values_as_text(totals, is_chain).items()):
        log.info("Overall average objective function for '%s' is %s over %g frames.", name, value, totals[name].weight)
        log.info("[this line is to be parsed by a script:] log-prob-per-frame=%g", totals[name].mean)
    for name in (*stepper.network.components, WHOLE_MODEL):
        if count := stepper.limited[name]:
            limit = "The global" if name == WHOLE_MODEL else f"For {name}, per-component"
            log.info("%s max-change was enforced %g %% of the time.", limit, 100 * count / stepper.updates)


def log_objectives(network: Network, scores: Mapping[str, Score], is_chain: bool) -> None:
    for name, value in values_as_text(scores, is_chain).items():
        if is_chain:
            _log_overall(_CHAIN_PROB, "log-probability", name, value, scores[name].weight)
        else:
            measure = "log-likelihood" if network.objectives[name] == "linear" else "objective"
            _log_overall(_PROB, measure, name, value, scores[name].weight)


def log_accuracies(accuracies: Mapping[str, Accuracy], per_class: bool) -> None:
    for name, accuracy in accuracies.items():
        _log_overall(_PROB, "accuracy", name, f"{accuracy.score.mean:g}", accuracy.score.weight)
        if per_class:
            shares = [right / weight if weight else -1 for right, weight in zip(accuracy.correct, accuracy.weights)]
            vector = " ".join(f"{share:g}" for share in shares)
            _log_overall(_PROB, "per-dim accuracy vector", name, f"[ {vector} ]", accuracy.score.weight)


def _log_overall(prefix: str, measure: str, output: str, value: str, frames: float) -> None:
    write_line(f"{prefix} Overall {measure} for '{output}' is {value} per frame, over {frames:g} frames.")
