"""The flags that nnet-copy and nnet-am-copy share."""

from __future__ import annotations

from argparse import Namespace

from nnet.cli.flags import Flags
from nnet.formats.config import read_config
from nnet.network import Network


def add_change_options(flags: Flags) -> None:
    flags.option("binary", True, "write in binary")
    flags.option("nnet-config", "", "config lines or xconfig layers to add first", metavar="FILE")
    flags.option("srand", 0, "the seed of any parameters that those add")
    flags.option("learning-rate", -1.0, "if not negative, set every learning rate to this times its factor")
    flags.option("edits-config", "", "a file of edit directives; see docs/programs.md", metavar="FILE")
    flags.option("edits", "", "edit directives, separated by semicolons", metavar="TEXT")
    flags.option("scale", 1.0, "multiply the parameters by this")
    flags.option("prepare-for-test", False, "put dropout and batch-norm in test mode, and merge affine components")


def apply_changes(network: Network, args: Namespace) -> None:
    if args.nnet_config:
        network.add_config(read_config(args.nnet_config), args.srand % 2**64)
    if getattr(args, "convert_repeated_to_block", False):
        from nnet.graph.collapse import convert_repeated_to_block

        convert_repeated_to_block(network)
    if args.learning_rate >= 0:
        network.set_learning_rate(args.learning_rate)
    scale_last = hasattr(args, "raw")  # Kaldi's two programs differ, which shows after convert-to-fixed-affine
    if args.scale != 1 and not scale_last:
        network.scale(args.scale)
    for edits in (args.edits_config and read_config(args.edits_config), args.edits):
        if edits:
            network.edit(edits)
    if args.scale != 1 and scale_last:
        network.scale(args.scale)
    if args.prepare_for_test:
        from nnet.graph.collapse import collapse, set_test_mode

        set_test_mode(network)
        collapse(network)
