"""Make a network from a config, or add a config to an existing one. The config may be written in xconfig layers.

nnet-init network.xconfig 0.raw
nnet-init final.raw new-output.config 0.raw
"""

from __future__ import annotations

import logging

import nnet
from nnet.cli.flags import Flags
from nnet.errors import ConfigError
from nnet.formats.config import read_config
from nnet.formats.files import input_name, output_name


def main(argv: list[str]) -> None:
    flags = Flags("nnet-init", __doc__)
    flags.argument("existing", "a .raw or .mdl to build on", "?")
    flags.argument("config-in", "config lines or xconfig layers")
    flags.argument("raw-out", "the network")
    flags.option("binary", True, "write in binary")
    flags.option("srand", 0, "the seed of the starting parameters")
    args = flags.parse(argv)

    if not (lines := read_config(args.config_in)) and not args.existing:
        raise ConfigError(f"{input_name(args.config_in)}: the config is empty")
    if args.existing:
        network = nnet.read(args.existing)
        network.add_config(lines, args.srand % 2**64)
    else:
        network = nnet.Network.from_config(lines, rng=args.srand % 2**64)
    network.write(args.raw_out, args.binary, raw=True)
    logging.getLogger("nnet").info("Initialized raw neural net and wrote it to %s", output_name(args.raw_out))
