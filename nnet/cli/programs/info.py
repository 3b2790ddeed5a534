"""Print a network's context, nodes and components, or draw its graph. Of a model folder, say first what it holds.

nnet-info vosk-model/
nnet-info final.raw
nnet-info --dot final.raw | dot -Tsvg > final.svg
"""

from __future__ import annotations

from nnet.cli.parsing.flags import Flags
from nnet.tasks.describe import describe_model


def main(argv: list[str]) -> None:
    flags = Flags("nnet-info", __doc__)
    flags.argument("model", "a .raw or .mdl, or a model folder")
    flags.option("dot", False, "print the graph for Graphviz")
    args = flags.parse(argv)
    print(describe_model(args.model, dot=args.dot, singular_values=args.verbose >= 2), end="")
