"""Log the objective and accuracy of a network on Kaldi's egs, as nnet3-compute-prob does.

nnet-compute-prob final.raw 'ark:nnet3-merge-egs ark:valid.egs ark:- |'
"""

from __future__ import annotations

from nnet.cli.parsing.device_flags import add_job_options, job_keywords
from nnet.cli.parsing.flags import Flags, keywords
from nnet.training.one_pass import compute_prob
from nnet.training.options import ProbOptions


def main(argv: list[str]) -> None:
    flags = Flags("nnet-compute-prob", __doc__)
    flags.argument("model", "a .raw or .mdl")
    flags.argument("egs", "a table of examples, such as ark:valid.egs")
    flags.options(ProbOptions)
    add_job_options(flags)
    flags.ignore("collapse-model")
    args = flags.parse(argv)
    compute_prob(args.model, args.egs, **keywords(args, ProbOptions), **job_keywords(args))
