"""Train on Kaldi's chain egs, as nnet3-chain-train does. Each example is one minibatch, so merge them first.

  nnet-chain-train 1.raw den.fst 'ark:nnet3-chain-merge-egs ark:1.cegs ark:- |' 2.raw

A .mdl comes out as a .mdl. For a whole run of many epochs, give nnet-train a conf with --egs and --den-fst.
"""

from __future__ import annotations

from nnet.cli.parsing.device_flags import add_job_options, job_keywords
from nnet.cli.parsing.flags import Flags, keywords
from nnet.cli.parsing.kaldi_flags import CACHE_FLAGS
from nnet.objectives.chain.options import ChainOptions
from nnet.training.one_pass import train_one_pass
from nnet.training.options import OnePassOptions


def main(argv: list[str]) -> None:
    flags = Flags("nnet-chain-train", __doc__)
    flags.argument("model-in", "a .raw or .mdl")
    flags.argument("den-fst", "the denominator graph, from chain-make-den-fst")
    flags.argument("egs", "a table of chain examples, such as ark:1.cegs")
    flags.argument("model-out", "it is written only if training succeeds")
    flags.options(OnePassOptions, ChainOptions)
    add_job_options(flags)
    flags.ignore(*CACHE_FLAGS)
    args = flags.parse(argv)
    options = keywords(args, OnePassOptions, ChainOptions) | job_keywords(args)
    train_one_pass(args.model_in, args.egs, args.model_out, den_fst=args.den_fst, **options)
