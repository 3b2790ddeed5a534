"""Train on Kaldi's chain egs, as nnet3-chain-train does. Each example is one minibatch, so merge them first.

  nnet-chain-train 1.raw den.fst 'ark:nnet3-chain-merge-egs ark:1.cegs ark:- |' 2.raw

A .mdl comes out as a .mdl. For a whole run of many epochs, give nnet-train a conf with --egs and --den-fst.
"""

from __future__ import annotations

import logging
from collections.abc import Mapping
from contextlib import closing

import nnet
from nnet.cli.chain_log import values_as_text, warn_of_failures
from nnet.cli.parsing.chain_flags import add_chain_options, chain_options
from nnet.cli.parsing.device_flags import open_device, profiled
from nnet.cli.parsing.flags import Flags
from nnet.cli.parsing.step_flags import step_options
from nnet.cli.programs.train_egs import add_pass_options, report_pass, run_pass
from nnet.errors import TrainingError
from nnet.formats.io.files import check_writable, input_name, output_name
from nnet.objectives.base import Score
from nnet.training.data.chain_egs import ChainEgs
from nnet.training.data.egs import read_egs
from nnet.training.step.stepper import Stepper

log = logging.getLogger("nnet")


def main(argv: list[str]) -> None:
    flags = Flags("nnet-chain-train", __doc__)
    flags.argument("model-in", "a .raw or .mdl")
    flags.argument("den-fst", "the denominator graph, from chain-make-den-fst")
    flags.argument("egs", "a table of chain examples, such as ark:1.cegs")
    flags.argument("model-out", "it is written only if training succeeds")
    add_pass_options(flags)
    add_chain_options(flags)
    args = flags.parse(argv)

    options, objective_options = step_options(args), chain_options(args)
    check_writable(args.model_out)
    network = nnet.read(args.model_in, device=open_device(args))
    egs = ChainEgs(network, args.den_fst, objective_options, input_name(args.model_in))
    stepper = Stepper(network, options, args.srand % 2**64, egs.objective)
    with closing(read_egs(args.egs, egs, args.allow_pipes)) as minibatches, profiled(network, args):
        totals = run_pass(stepper, minibatches, args, _describe)
    if not any(totals[name].weight for name in values_as_text(totals)):
        raise TrainingError(f"{args.egs}: the supervision has no weight")
    warn_of_failures(totals)
    report_pass(stepper, totals, _describe(totals))
    network.write(args.model_out, binary=args.binary)
    log.info("Wrote model to %s", output_name(args.model_out))


def _describe(scores: Mapping[str, Score]) -> dict[str, str]:
    return {name: f"is {text} over {scores[name].weight:g} frames." for name, text in values_as_text(scores).items()}
