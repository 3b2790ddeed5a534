"""Copy a raw network, to convert or edit it. Of a .mdl, only the network is written.

nnet-copy --binary=false final.raw final.txt
nnet-copy --edits='set-learning-rate-factor name=tdnn* learning-rate-factor=0' in.raw out.raw
"""

from __future__ import annotations

import logging

import nnet
from nnet.cli import changes
from nnet.cli.parsing.flags import Flags
from nnet.formats.io.files import input_name, output_name
from nnet.formats.io.jobs import allow_replacing


def main(argv: list[str]) -> None:
    flags = Flags("nnet-copy", __doc__)
    flags.argument("model-in", "a .raw or .mdl")
    flags.argument("raw-out", "it may be the same file")
    changes.add_change_options(flags)
    args = flags.parse(argv)

    allow_replacing(args.model_in)
    network = nnet.read(args.model_in)
    changes.apply_config(network, args)
    changes.apply_learning_rate(network, args)
    changes.apply_scale(network, args)
    changes.apply_edits(network, args)
    changes.apply_test_mode(network, args)
    network.write(args.raw_out, args.binary, raw=True)
    log = logging.getLogger("nnet")
    log.info("Copied raw neural net from %s to %s", input_name(args.model_in), output_name(args.raw_out))
