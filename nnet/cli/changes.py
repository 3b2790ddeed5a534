"""What nnet-copy and nnet-am-copy can change in a network."""

from __future__ import annotations

from argparse import Namespace

from nnet.cli.parsing.flags import Flags, boolean, to_input
from nnet.cli.programs.init import require_within_limits
from nnet.components import RunningStatistics
from nnet.errors import located
from nnet.formats.io.files import input_name
from nnet.formats.text.config import read_config
from nnet.network import Network


def add_change_options(flags: Flags) -> None:
    flags.option("binary", True, "write in binary")
    flags.option("nnet-config", "", "config lines or xconfig layers to add first", to_input)
    flags.option("srand", 0, "the seed of any parameters that those add")
    flags.option("learning-rate", -1.0, "if not negative, set every learning rate to this times its factor")
    flags.option("edits-config", "", "a file of edit directives; see docs/programs.md", to_input)
    flags.option("edits", "", "edit directives, separated by semicolons", metavar="TEXT")
    flags.option("scale", 1.0, "multiply the parameters by this")
    flags.option("batchnorm-test-mode", None, "set or clear the test mode of every batch-norm", boolean)
    flags.option("prepare-for-test", False, "put dropout and batch-norm in test mode, and merge affine components")


def apply_config(network: Network, args: Namespace) -> None:
    if args.nnet_config:
        network.add_config(read_config(args.nnet_config), args.srand % 2**64)
        with located(input_name(args.nnet_config)):
            require_within_limits(network)


def apply_learning_rate(network: Network, args: Namespace) -> None:
    if args.learning_rate >= 0:
        network.set_learning_rate(args.learning_rate)


def apply_scale(network: Network, args: Namespace) -> None:
    if args.scale != 1:
        network.scale(args.scale)


def apply_edits(network: Network, args: Namespace) -> None:
    if args.edits_config:
        from nnet.graph.edits.directives import read_edits

        network.edit(read_edits(args.edits_config))
    if args.edits:
        network.edit(args.edits)


def apply_test_mode(network: Network, args: Namespace) -> None:
    if args.prepare_for_test:
        from nnet.graph.edits.collapse import collapse, set_test_mode

        set_test_mode(network)
        collapse(network)
    elif args.batchnorm_test_mode is not None:
        for component in network.components.values():
            if isinstance(component, RunningStatistics):
                component.test_mode = args.batchnorm_test_mode
