"""Copy an acoustic model, to convert or edit it. Its transition model and priors are kept.

nnet-am-copy --raw=true final.mdl final.raw
nnet-am-copy --set-raw-nnet=trained.raw 0.mdl final.mdl
"""

from __future__ import annotations

from nnet.cli.parsing.flags import Flags, keywords
from nnet.tasks.models import copy_acoustic_model
from nnet.tasks.options import AmCopyOptions


def main(argv: list[str]) -> None:
    flags = Flags("nnet-am-copy", __doc__)
    flags.argument("mdl-in", "an acoustic model")
    flags.argument("model-out", "it may be the same file")
    flags.options(AmCopyOptions)
    args = flags.parse(argv)
    copy_acoustic_model(args.mdl_in, args.model_out, **keywords(args, AmCopyOptions))
