"""Log the chain objective of a network on Kaldi's chain egs, as nnet3-chain-compute-prob does.

nnet-chain-compute-prob final.mdl den.fst 'ark:nnet3-chain-merge-egs ark:valid.cegs ark:- |'
"""

from __future__ import annotations

from nnet.cli.parsing.device_flags import add_job_options, job_keywords
from nnet.cli.parsing.flags import Flags, keywords
from nnet.objectives.chain.options import ChainOptions
from nnet.training.one_pass import compute_prob
from nnet.training.options import ProbOptions


def main(argv: list[str]) -> None:
    flags = Flags("nnet-chain-compute-prob", __doc__)
    flags.argument("model", "a .raw or .mdl")
    flags.argument("den-fst", "the denominator graph, from chain-make-den-fst")
    flags.argument("egs", "a table of chain examples, such as ark:valid.cegs")
    flags.options(ProbOptions, ChainOptions)
    add_job_options(flags)
    args = flags.parse(argv)
    options = keywords(args, ProbOptions, ChainOptions) | job_keywords(args)
    compute_prob(args.model, args.egs, den_fst=args.den_fst, **options)
