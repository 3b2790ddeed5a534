"""Average the parameters and statistics of networks that have the same components.

nnet-average 1.1.raw 1.2.raw 1.3.raw 2.raw
"""

from __future__ import annotations

from nnet.cli.parsing.flags import Flags
from nnet.scalars import to_float
from nnet.tasks.models import average_models


def main(argv: list[str]) -> None:
    flags = Flags("nnet-average", __doc__)
    flags.argument("models-in", "each a .raw or .mdl", "+")
    flags.argument("raw-out", "the average")
    flags.option("binary", True, "write in binary")
    flags.option("weights", None, "one for each model, separated by colons; they are scaled to sum to 1", _to_weights)
    flags.ignore("num-threads")
    args = flags.parse(argv)
    average_models(args.models_in, args.raw_out, weights=args.weights or None, binary=args.binary)


def _to_weights(text: str) -> list[float]:
    return [to_float(word) for word in text.split(":") if word]
