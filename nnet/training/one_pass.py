"""One pass over Kaldi's merged egs, in which each example is a minibatch: to train, or to measure."""

from __future__ import annotations

import logging
from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING, Unpack

import numpy as np

from nnet.devices import Device
from nnet.errors import ConfigError, TrainingError
from nnet.formats.io.files import check_writable, input_name, output_name
from nnet.formats.io.jobs import job
from nnet.network import read
from nnet.objectives.base import Score, add_scores
from nnet.objectives.chain.options import ChainOptions
from nnet.objectives.framewise import ends_in_log_softmax
from nnet.options import split_keywords
from nnet.progress import Progress, track
from nnet.training import kaldi_log
from nnet.training.data.egs import read_egs
from nnet.training.data.formats import egs_format
from nnet.training.data.minibatch import Minibatch
from nnet.training.options import OnePassOptions, ProbOptions
from nnet.training.step.evaluation import Evaluation, evaluate, set_test_modes
from nnet.training.step.statistics import KeptStatistics
from nnet.training.step.stepper import Stepper

if TYPE_CHECKING:
    from nnet.keywords import ChainKeywords, OnePassKeywords, ProbKeywords

    class _TrainKeywords(OnePassKeywords, ChainKeywords): ...

    class _MeasureKeywords(ProbKeywords, ChainKeywords): ...


log = logging.getLogger("nnet")


@job()
def train_one_pass(
    model_in: str | Path,
    egs: str | Path,
    model_out: str | Path,
    *,
    den_fst: str | Path | None = None,
    device: str | Device = "cpu",
    profile: bool = False,
    allow_pipes: bool | None = None,
    **options: Unpack[_TrainKeywords],
) -> dict[str, Score]:
    """Train as nnet3-train does, or with `den_fst` as nnet3-chain-train does. It returns the objective's terms.

    A .mdl comes out as a .mdl. The other keywords are the flags of nnet-chain-train.
    """
    own, chain = split_keywords(options, OnePassOptions, ChainOptions)
    settings, is_chain = OnePassOptions(**own), den_fst is not None
    network = read(model_in, device)
    check_writable(model_out)
    reader = egs_format(network, input_name(model_in), den_fst, chain)
    stepper = Stepper(network, settings, settings.srand % 2**64, reader.objective)
    kept = KeptStatistics(network.components, frozen_layers=(), keep_all=settings.keep_batchnorm_stats)
    with closing(read_egs(egs, reader, allow_pipes)) as minibatches, network.profiled(profile), kept.in_use():
        totals = _logged_sums(_step_scores(stepper, minibatches), settings.print_interval, is_chain)
    kept.report(stepper.computed)
    if _lacks_weight(totals, is_chain):
        raise TrainingError(f"{egs}: the supervision has no weight")
    kaldi_log.warn_of_failures(totals)
    kaldi_log.log_training(stepper, totals, is_chain)
    has_priors = network.priors is not None and network.priors.size
    if has_priors and "output" in totals and ends_in_log_softmax(network, "output"):
        log.info("one pass keeps the old priors, as in Kaldi; a run from a conf, with --egs, re-estimates them")
    network.write(model_out, binary=settings.binary)
    log.info("Wrote model to %s", output_name(model_out))
    return totals


def _step_scores(stepper: Stepper, minibatches: Iterable[Minibatch]) -> Iterator[dict[str, Score]]:
    for minibatch in minibatches:
        yield from stepper.submit(minibatch)
    yield from stepper.drain()


def _logged_sums(steps: Iterable[dict[str, Score]], interval: int, is_chain: bool) -> dict[str, Score]:
    totals: dict[str, Score] = {}
    recent: dict[str, Score] = {}
    with Progress("training", "minibatches") as progress:
        for count, scores in enumerate(steps, 1):
            totals, recent = add_scores(totals, scores), add_scores(recent, scores)
            progress.advance(status=f"objective {next(iter(recent.values())).mean:.4g}")
            if count % interval == 0:
                kaldi_log.log_interval(recent, count - interval, count - 1, is_chain)
                recent = {}
    return totals


def _lacks_weight(scores: Mapping[str, Score], is_chain: bool) -> bool:
    return not any(scores[name].weight for name in kaldi_log.values_as_text(scores, is_chain))


def compute_prob(
    model: str | Path,
    egs: str | Path,
    *,
    den_fst: str | Path | None = None,
    device: str | Device = "cpu",
    profile: bool = False,
    allow_pipes: bool | None = None,
    **options: Unpack[_MeasureKeywords],
) -> Evaluation:
    """Measure and log as nnet3-compute-prob does, or with `den_fst` as nnet3-chain-compute-prob does.

    The result has the `scores` and the `accuracies`, by output. The other keywords are those programs' flags.
    """
    own, chain = split_keywords(options, ProbOptions, ChainOptions)
    settings, is_chain = ProbOptions(**own), den_fst is not None
    network = read(model, device)
    reader, rng = egs_format(network, input_name(model), den_fst, chain), None
    if not (settings.batchnorm_test_mode and settings.dropout_test_mode):
        set_test_modes(network, settings.batchnorm_test_mode, settings.dropout_test_mode)
        rng = np.random.default_rng(0)
    with closing(read_egs(egs, reader, allow_pipes)) as minibatches, network.profiled(profile):
        result = evaluate(network, track(minibatches, "evaluating", "minibatches"), reader.objective, rng)
    if _lacks_weight(result.scores, is_chain):
        raise ConfigError(f"{egs}: the supervision has no weight")
    kaldi_log.warn_of_failures(result.scores)
    kaldi_log.log_objectives(network, result.scores, is_chain)
    if settings.compute_accuracy and not is_chain:
        kaldi_log.log_accuracies(result.accuracies, settings.compute_per_dim_accuracy)
    return result
