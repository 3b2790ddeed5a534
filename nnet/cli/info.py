"""Print a network's context, nodes and components, or draw its graph.

nnet-info final.raw
nnet-info --dot final.raw | dot -Tsvg > final.svg
"""

from __future__ import annotations

import nnet
from nnet.cli.flags import Flags
from nnet.errors import located
from nnet.formats.files import input_name
from nnet.graph.describe import dot, info


def main(argv: list[str]) -> None:
    flags = Flags("nnet-info", __doc__)
    flags.argument("model", "a .raw or .mdl")
    flags.option("dot", False, "print the graph for Graphviz")
    args = flags.parse(argv)

    with located(input_name(args.model)):
        print((dot if args.dot else info)(nnet.read(args.model)), end="")
