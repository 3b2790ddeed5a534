"""Make a network from a config, or add a config to an existing one. The config may be written in xconfig layers.

nnet-init network.xconfig 0.raw
nnet-init final.raw new-output.config 0.raw
"""

from __future__ import annotations

import logging

import nnet
from nnet import limits
from nnet.cli.parsing.flags import Flags
from nnet.errors import ConfigError, located
from nnet.formats.io.files import input_name, output_name
from nnet.formats.text.config import read_config
from nnet.graph.descriptor import Offset, Part, ReplaceIndex, Source


def main(argv: list[str]) -> None:
    flags = Flags("nnet-init", __doc__)
    flags.argument("existing", "a .raw or .mdl to build on", "?")
    flags.argument("config-in", "config lines or xconfig layers")
    flags.argument("raw-out", "the network")
    flags.option("binary", True, "write in binary")
    flags.option("srand", 0, "the seed of the starting parameters")
    args = flags.parse(argv)

    lines = read_config(args.config_in)
    if not lines and not args.existing:
        raise ConfigError(f"{input_name(args.config_in)}: the config is empty")
    if args.existing:
        network = nnet.read(args.existing)
        network.add_config(lines, args.srand % 2**64)
    else:
        network = nnet.Network.from_config(lines, rng=args.srand % 2**64)
    with located(input_name(args.config_in)):
        require_within_limits(network)
    network.write(args.raw_out, args.binary, raw=True)
    logging.getLogger("nnet").info("Initialized raw neural net and wrote it to %s", output_name(args.raw_out))


def require_within_limits(network: nnet.Network) -> None:
    """Refuse now what nnet-info and nnet-compute would refuse later. They begin by finding the context."""
    if not network.is_simple:
        return
    try:
        network.context()
    except ConfigError as error:
        parts = (each for name in network.nodes for part in network.topology.parts(name) for each in part.walk())
        if network.modulus() > limits.MAX_MODULUS or not any(map(_may_need_egs, parts)):
            raise
        logging.getLogger("nnet").warning("this network can run only on egs, for %s", error)


def _may_need_egs(part: Part) -> bool:
    """Whether it reads another x or a fixed t, which an example can hold but a window of features may not."""
    if isinstance(part, ReplaceIndex):
        return not any(isinstance(each, Source) and each.node == "ivector" for each in part.walk())
    return isinstance(part, Offset) and part.x != 0
