"""Train on Kaldi's egs, as nnet3-train does. Each example is one minibatch, so merge them first.

  nnet-train 1.raw 'ark:nnet3-merge-egs ark:1.egs ark:- |' 2.raw

A .mdl comes out as a .mdl.
"""

from __future__ import annotations

from nnet.cli.parsing.device_flags import add_job_options, job_keywords
from nnet.cli.parsing.flags import Flags, keywords
from nnet.cli.parsing.kaldi_flags import CACHE_FLAGS
from nnet.training.one_pass import train_one_pass
from nnet.training.options import OnePassOptions


def main(argv: list[str]) -> None:
    flags = Flags("nnet-train", __doc__)
    flags.argument("model-in", "a .raw or .mdl")
    flags.argument("egs", "a table of examples, such as ark:1.egs")
    flags.argument("model-out", "it is written only if training succeeds")
    flags.options(OnePassOptions)
    add_job_options(flags)
    flags.ignore(*CACHE_FLAGS)
    args = flags.parse(argv)
    train_one_pass(args.model_in, args.egs, args.model_out, **keywords(args, OnePassOptions), **job_keywords(args))
