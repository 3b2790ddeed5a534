"""Train on Kaldi's egs, as nnet3-train does. Each example is one minibatch, so merge them first.

  nnet-train 1.raw 'ark:nnet3-merge-egs ark:1.egs ark:- |' 2.raw

A .mdl comes out as a .mdl.
"""

from __future__ import annotations

import logging
from collections import defaultdict
from collections.abc import Iterable
from contextlib import closing

import nnet
from nnet.cli.device_flags import add_device_options, open_device, profiled
from nnet.cli.flags import CACHE_FLAGS, COMPUTATION_FLAGS, Flags, at_least
from nnet.cli.step_flags import add_step_options, step_options
from nnet.errors import TrainingError, located
from nnet.formats.files import check_writable, output_name
from nnet.progress import Progress
from nnet.training.egs import read_egs
from nnet.training.step import Minibatch, Score, Stepper

log = logging.getLogger("nnet")


def main(argv: list[str]) -> None:
    flags = Flags("nnet-train", __doc__)
    flags.argument("model-in", "a .raw or .mdl")
    flags.argument("egs", "a table of examples, such as ark:1.egs")
    flags.argument("model-out", "it is written only if training succeeds")
    flags.option("binary", True, "write the model in binary")
    flags.option("srand", 0, "the seed of all that is random")
    flags.option("print-interval", 100, "minibatches between the lines of the log", at_least(1))
    add_step_options(flags)
    add_device_options(flags)
    flags.table_options()
    flags.ignore(*CACHE_FLAGS, *COMPUTATION_FLAGS)
    args = flags.parse(argv)

    options = step_options(args)
    check_writable(args.model_out)
    network = nnet.read(args.model_in, device=open_device(args))
    stepper = Stepper(network, options, args.srand % 2**64)
    with closing(read_egs(args.egs, network, args.allow_pipes)) as minibatches, profiled(network, args):
        totals = _train(stepper, minibatches, args.print_interval)
    if not any(score.weight for score in totals.values()):
        raise TrainingError(f"{args.egs}: the targets have no weight")
    _report(stepper, totals)
    network.write(args.model_out, binary=args.binary)
    log.info("Wrote model to %s", output_name(args.model_out))


def _train(stepper: Stepper, minibatches: Iterable[Minibatch], interval: int) -> dict[str, Score]:
    totals: dict[str, Score] = defaultdict(Score)
    recent: dict[str, Score] = defaultdict(Score)
    with Progress("training", "minibatches") as progress:
        for minibatch in minibatches:
            with located(minibatch.place):
                scores = stepper.step(minibatch)
            for name, score in scores.items():
                totals[name] += score
                recent[name] += score
            progress.advance(status=f"objective {next(iter(recent.values())).mean:.4g}")
            if stepper.steps % interval == 0:
                span = f"minibatches {stepper.steps - interval}-{stepper.steps - 1}"
                for name, score in recent.items():
                    log.info("Average objective function for '%s' for %s %s", name, span, _is_over(score))
                recent.clear()
    return totals


def _is_over(score: Score) -> str:
    return f"is {score.mean:g} over {score.weight:g} frames."


def _report(stepper: Stepper, totals: dict[str, Score]) -> None:
    """Kaldi's scripts search for these words."""
    for name, score in sorted(totals.items()):
        log.info("Overall average objective function for '%s' %s", name, _is_over(score))
        log.info("[this line is to be parsed by a script:] log-prob-per-frame=%g", score.mean)
    for name in (*stepper.network.components, ""):
        if count := stepper.limited[name]:
            limit = f"For {name}, per-component" if name else "The global"
            log.info("%s max-change was enforced %g %% of the time.", limit, 100 * count / stepper.updates)
