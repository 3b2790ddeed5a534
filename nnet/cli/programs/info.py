"""Print a network's context, nodes and components, or draw its graph. Of a model folder, say first what it holds.

nnet-info vosk-model/
nnet-info final.raw
nnet-info --dot final.raw | dot -Tsvg > final.svg
"""

from __future__ import annotations

import os

import nnet
from nnet.cli.parsing.flags import Flags
from nnet.errors import located
from nnet.formats.io.files import input_name
from nnet.graph.describe import dot, info


def main(argv: list[str]) -> None:
    flags = Flags("nnet-info", __doc__)
    flags.argument("model", "a .raw or .mdl, or a model folder")
    flags.option("dot", False, "print the graph for Graphviz")
    args = flags.parse(argv)

    with located(input_name(args.model)):
        if os.path.isdir(args.model):
            from nnet.speech import read_folder
            from nnet.speech.folders.describe import describe_folder

            folder = read_folder(args.model)
            network, preface = folder.network, describe_folder(folder) + "# The network's info follows.\n"
        else:
            network, preface = nnet.read(args.model), ""
        print(dot(network) if args.dot else preface + info(network, singular_values=args.verbose >= 2), end="")
