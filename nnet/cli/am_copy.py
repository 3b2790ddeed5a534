"""Copy an acoustic model, to convert or edit it. Its transition model and priors are kept.

nnet-am-copy --raw=true final.mdl final.raw
nnet-am-copy --set-raw-nnet=trained.raw 0.mdl final.mdl
"""

from __future__ import annotations

import logging

import nnet
from nnet.cli.changes import add_change_options, apply_changes
from nnet.cli.flags import Flags
from nnet.formats.files import input_name, output_name
from nnet.graph.model_file import read_acoustic_model


def main(argv: list[str]) -> None:
    flags = Flags("nnet-am-copy", __doc__)
    flags.argument("mdl-in", "an acoustic model")
    flags.argument("model-out", "it may be the same file")
    flags.option("raw", False, "write only the network")
    flags.option("set-raw-nnet", "", "first replace the network by this one", metavar="FILE")
    flags.option("convert-repeated-to-block", False, "turn each RepeatedAffineComponent into a BlockAffineComponent")
    add_change_options(flags)
    args = flags.parse(argv)

    network = read_acoustic_model(args.mdl_in)
    if args.set_raw_nnet:
        other = nnet.read(args.set_raw_nnet)
        network.rebuild(other.nodes.values(), other.components)
    apply_changes(network, args)
    network.write(args.model_out, args.binary, args.raw)
    logging.getLogger("nnet").info(
        "Copied neural net from %s to %s", input_name(args.mdl_in), output_name(args.model_out)
    )
