"""nnet-train has two forms:

nnet-train [options] <conf>                            trains for some epochs, as the conf says
nnet-train [options] <model-in> <egs> <model-out>      makes one pass over merged egs, as nnet3-train does

A conf holds --option=value lines and the network's lines. The command line overrides it, and a path in it is
relative to the conf. With --audio, it also takes the flags for features and i-vectors that nnet-compute --help lists.
The second takes --srand, --keep-batchnorm-stats, --allow-pipes, and the groups "one pass", "the step" and "device".

nnet-train conf/xor.conf
nnet-train --num-epochs=2 --model=final.mdl --out=exp/tuned tuning.conf
mpiexec -n 4 nnet-train conf/digits.conf
nnet-train 1.raw 'ark:nnet3-merge-egs ark:1.egs ark:- |' 2.raw
"""

from __future__ import annotations

from nnet.cli.parsing.flags import Flags, split
from nnet.cli.parsing.kaldi_flags import CACHE_FLAGS, COMPUTATION_FLAGS


def main(argv: list[str]) -> None:
    """Each form is imported only if it runs, which saves start-up time."""
    settings, arguments = split(argv)
    if any(setting.name == "help" for setting in settings):
        print(_help(), end="")
    elif len(arguments) == 3:
        from nnet.cli.programs import train_egs

        train_egs.main(argv)
    else:
        from nnet.cli.programs import train_conf

        train_conf.main(argv)


def _help() -> str:
    from nnet.cli.programs import train_conf
    from nnet.training.options import OnePassOptions

    flags = Flags("nnet-train", __doc__)
    flags.argument("conf", "options and the network; or else the three arguments of the second form")
    train_conf.add_options(flags)
    with flags.group("one pass"):
        flags.options(OnePassOptions)
    flags.ignore(*CACHE_FLAGS, *COMPUTATION_FLAGS)
    return flags.format_help()
