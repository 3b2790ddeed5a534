"""Print an acoustic model's dimensions and priors, and then its network.

nnet-am-info final.mdl
nnet-am-info --verbose=2 final.mdl     # with the singular values of the weights
"""

from __future__ import annotations

from nnet.cli.parsing.flags import Flags
from nnet.tasks.describe import describe_acoustic_model


def main(argv: list[str]) -> None:
    flags = Flags("nnet-am-info", __doc__)
    flags.argument("mdl", "an acoustic model")
    args = flags.parse(argv)
    print(describe_acoustic_model(args.mdl, singular_values=args.verbose >= 2), end="")
