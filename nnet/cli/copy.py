"""Copy a raw network, to convert or edit it. Of a .mdl, only the network is written.

nnet-copy --binary=false final.raw final.txt
nnet-copy --edits='set-learning-rate-factor name=tdnn* learning-rate-factor=0' in.raw out.raw
"""

from __future__ import annotations

import logging

import nnet
from nnet.cli.changes import add_change_options, apply_changes
from nnet.cli.flags import Flags, boolean
from nnet.formats.files import input_name, output_name


def main(argv: list[str]) -> None:
    flags = Flags("nnet-copy", __doc__)
    flags.argument("model-in", "a .raw or .mdl")
    flags.argument("raw-out", "it may be the same file")
    add_change_options(flags)
    flags.option("batchnorm-test-mode", None, "set or clear the test mode of every batch-norm", boolean)
    args = flags.parse(argv)

    network = nnet.read(args.model_in)
    apply_changes(network, args)
    if args.batchnorm_test_mode is not None and not args.prepare_for_test:
        for component in network.components.values():
            if component.type == "BatchNormComponent":
                component.test_mode = args.batchnorm_test_mode  # type: ignore[attr-defined]
    network.write(args.raw_out, args.binary, raw=True)
    log = logging.getLogger("nnet")
    log.info("Copied raw neural net from %s to %s", input_name(args.model_in), output_name(args.raw_out))
