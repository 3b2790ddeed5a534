"""Copy a raw network, to convert or edit it. Of a .mdl, only the network is written, unless it is edited in place.

nnet-copy --binary=false final.raw final.txt
nnet-copy --edits='set-learning-rate-factor name=tdnn* learning-rate-factor=0' in.raw out.raw
"""

from __future__ import annotations

from nnet.cli.parsing.flags import Flags, keywords
from nnet.tasks.models import copy_model
from nnet.tasks.options import CopyOptions


def main(argv: list[str]) -> None:
    flags = Flags("nnet-copy", __doc__)
    flags.argument("model-in", "a .raw or .mdl")
    flags.argument("raw-out", "it may be the same file, and a .mdl then stays a .mdl")
    flags.options(CopyOptions)
    args = flags.parse(argv)
    copy_model(args.model_in, args.raw_out, **keywords(args, CopyOptions))
