"""Train on Kaldi's egs, as nnet3-train does. Each example is one minibatch, so merge them first.

  nnet-train 1.raw 'ark:nnet3-merge-egs ark:1.egs ark:- |' 2.raw

A .mdl comes out as a .mdl.
"""

from __future__ import annotations

import logging
from argparse import Namespace
from collections.abc import Callable, Iterable, Mapping
from contextlib import closing

import nnet
from nnet.cli.parsing.device_flags import add_device_options, open_device, profiled
from nnet.cli.parsing.flags import CACHE_FLAGS, COMPUTATION_FLAGS, Flags, at_least
from nnet.cli.parsing.step_flags import add_step_options, step_options
from nnet.errors import TrainingError, located
from nnet.formats.io.files import check_writable, output_name
from nnet.objectives.base import Score, add_scores
from nnet.objectives.framewise import ends_in_log_softmax
from nnet.progress import Progress
from nnet.training.data.egs import OrdinaryEgs, read_egs
from nnet.training.data.minibatch import Minibatch
from nnet.training.step.statistics import KeptStatistics
from nnet.training.step.stepper import WHOLE_MODEL, Stepper

log = logging.getLogger("nnet")


def main(argv: list[str]) -> None:
    flags = Flags("nnet-train", __doc__)
    flags.argument("model-in", "a .raw or .mdl")
    flags.argument("egs", "a table of examples, such as ark:1.egs")
    flags.argument("model-out", "it is written only if training succeeds")
    add_pass_options(flags)
    args = flags.parse(argv)

    options = step_options(args)
    check_writable(args.model_out)
    network = nnet.read(args.model_in, device=open_device(args))
    egs = OrdinaryEgs(network)
    stepper = Stepper(network, options, args.srand % 2**64, egs.objective)
    with closing(read_egs(args.egs, egs, args.allow_pipes)) as minibatches, profiled(network, args):
        totals = run_pass(stepper, minibatches, args)
    if not any(score.weight for score in totals.values()):
        raise TrainingError(f"{args.egs}: the targets have no weight")
    report_pass(stepper, totals, _describe(totals))
    has_priors = network.priors is not None and network.priors.size
    if has_priors and "output" in totals and ends_in_log_softmax(network, "output"):
        log.info("one pass keeps the old priors, as in Kaldi; a run from a conf, with --egs, re-estimates them")
    network.write(args.model_out, binary=args.binary)
    log.info("Wrote model to %s", output_name(args.model_out))


def add_pass_options(flags: Flags) -> None:
    """Those of any program that makes one pass over egs."""
    add_output_options(flags)
    flags.option("srand", 0, "the seed of all that is random")
    flags.option("keep-batchnorm-stats", False, "every batch-norm that has statistics keeps them")
    add_step_options(flags)
    add_device_options(flags)
    flags.table_options()
    flags.ignore(*CACHE_FLAGS, *COMPUTATION_FLAGS)


def add_output_options(flags: Flags) -> None:
    """Those that a conf lacks."""
    flags.option("binary", True, "write the model in binary")
    flags.option("print-interval", 100, "minibatches between the lines of the log", at_least(1))


def _describe(scores: Mapping[str, Score]) -> dict[str, str]:
    return {name: f"is {score.mean:g} over {score.weight:g} frames." for name, score in scores.items()}


def run_pass(
    stepper: Stepper,
    minibatches: Iterable[Minibatch],
    args: Namespace,
    describe: Callable[[Mapping[str, Score]], Mapping[str, str]] = _describe,
) -> dict[str, Score]:
    """The sums of the objective's terms. `describe` gives the ends of the lines that are logged at each interval."""
    totals: dict[str, Score] = {}
    recent: dict[str, Score] = {}
    interval = args.print_interval
    kept = KeptStatistics(stepper.network.components, frozen_layers=(), keep_all=args.keep_batchnorm_stats)
    with kept.in_use(), Progress("training", "minibatches") as progress:
        for minibatch in minibatches:
            with located(minibatch.place):
                scores = stepper.step(minibatch)
            totals, recent = add_scores(totals, scores), add_scores(recent, scores)
            progress.advance(status=f"objective {next(iter(recent.values())).mean:.4g}")
            if stepper.steps % interval == 0:
                span = f"minibatches {stepper.steps - interval}-{stepper.steps - 1}"
                for name, text in describe(recent).items():
                    log.info("Average objective function for '%s' for %s %s", name, span, text)
                recent = {}
    kept.report(stepper.computed)
    return totals


def report_pass(stepper: Stepper, totals: Mapping[str, Score], descriptions: Mapping[str, str]) -> None:
    """The objectives, in the words that Kaldi's scripts search for, and how often max-change acted."""
    for name, text in sorted(descriptions.items()):
        log.info("Overall average objective function for '%s' %s", name, text)
        log.info("[this line is to be parsed by a script:] log-prob-per-frame=%g", totals[name].mean)
    for name in (*stepper.network.components, WHOLE_MODEL):
        if count := stepper.limited[name]:
            limit = "The global" if name == WHOLE_MODEL else f"For {name}, per-component"
            log.info("%s max-change was enforced %g %% of the time.", limit, 100 * count / stepper.updates)
