"""Make a network from a config, or add a config to an existing one. The config may be written in xconfig layers.

nnet-init network.xconfig 0.raw
nnet-init final.raw new-output.config 0.raw
"""

from __future__ import annotations

from nnet.cli.parsing.flags import Flags, keywords
from nnet.tasks.models import init_model
from nnet.tasks.options import InitOptions


def main(argv: list[str]) -> None:
    flags = Flags("nnet-init", __doc__)
    flags.argument("existing", "a .raw or .mdl to build on", "?")
    flags.argument("config-in", "config lines or xconfig layers")
    flags.argument("raw-out", "the network")
    flags.options(InitOptions)
    args = flags.parse(argv)
    init_model(args.config_in, args.raw_out, existing=args.existing, **keywords(args, InitOptions))
