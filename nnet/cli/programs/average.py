"""Average the parameters and statistics of networks that have the same components.

nnet-average 1.1.raw 1.2.raw 1.3.raw 2.raw
"""

from __future__ import annotations

import logging

import nnet
from nnet.cli.parsing.flags import Flags
from nnet.errors import ConfigError, located
from nnet.formats.io.files import input_name, output_name
from nnet.scalars import to_float


def main(argv: list[str]) -> None:
    flags = Flags("nnet-average", __doc__)
    flags.argument("models-in", "each a .raw or .mdl", "+")
    flags.argument("raw-out", "the average")
    flags.option("binary", True, "write in binary")
    flags.option("weights", None, "one for each model, separated by colons; they are scaled to sum to 1", _to_weights)
    flags.ignore("num-threads")
    args = flags.parse(argv)

    weights = args.weights or [1.0] * len(args.models_in)
    if len(weights) != len(args.models_in) or not sum(weights):
        raise ConfigError(f"--weights needs {len(args.models_in)} numbers, whose sum is not zero")
    shares = [weight / sum(weights) for weight in weights]
    average = nnet.read(args.models_in[0])
    average.scale(shares[0])
    for path, share in zip(args.models_in[1:], shares[1:]):
        with located(input_name(path)):
            average.add(share, nnet.read(path))
    average.write(args.raw_out, args.binary, raw=True)
    log = logging.getLogger("nnet")
    log.info("Averaged parameters of %d neural nets, and wrote to %s", len(weights), output_name(args.raw_out))


def _to_weights(text: str) -> list[float]:
    return [to_float(word) for word in text.split(":") if word]
