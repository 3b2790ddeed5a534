"""Copy an acoustic model, to convert or edit it. Its transition model and priors are kept.

nnet-am-copy --raw=true final.mdl final.raw
nnet-am-copy --set-raw-nnet=trained.raw 0.mdl final.mdl
"""

from __future__ import annotations

import logging

import nnet
from nnet.cli import changes
from nnet.cli.parsing.flags import Flags, to_input
from nnet.formats.io.files import input_name, output_name
from nnet.formats.io.jobs import allow_replacing
from nnet.network import read_acoustic_model

log = logging.getLogger("nnet")


def main(argv: list[str]) -> None:
    flags = Flags("nnet-am-copy", __doc__)
    flags.argument("mdl-in", "an acoustic model")
    flags.argument("model-out", "it may be the same file")
    flags.option("raw", False, "write only the network")
    flags.option("set-raw-nnet", "", "first replace the network by this one", to_input)
    flags.option("convert-repeated-to-block", False, "turn each RepeatedAffineComponent into a BlockAffineComponent")
    changes.add_change_options(flags)
    args = flags.parse(argv)

    allow_replacing(args.mdl_in)
    network = read_acoustic_model(args.mdl_in)
    if args.set_raw_nnet:
        other = nnet.read(args.set_raw_nnet)
        network.rebuild(other.nodes.values(), other.components)
    changes.apply_config(network, args)
    if args.convert_repeated_to_block:
        from nnet.graph.edits.collapse import convert_repeated_to_block

        convert_repeated_to_block(network)
    changes.apply_learning_rate(network, args)
    changes.apply_edits(network, args)
    changes.apply_scale(network, args)  # after the edits, unlike in nnet-copy: Kaldi's two programs differ so
    changes.apply_test_mode(network, args)
    network.write(args.model_out, args.binary, args.raw)
    log.info("Copied neural net from %s to %s", input_name(args.mdl_in), output_name(args.model_out))
