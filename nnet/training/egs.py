"""Kaldi's egs as minibatches."""

from __future__ import annotations

from collections.abc import Generator
from pathlib import Path
from typing import TYPE_CHECKING

from nnet.errors import located
from nnet.formats.files import input_name
from nnet.formats.specifiers import parse_rspecifier
from nnet.formats.tables import read_table
from nnet.overlap import read_ahead
from nnet.training.minibatch import Minibatch

if TYPE_CHECKING:
    from nnet.network import Network


def read_egs(
    rspecifier: str | Path, network: Network, allow_pipes: bool | None = None
) -> Generator[Minibatch, None, None]:
    """Each example, merged or not, as one minibatch that fits the network. A thread reads ahead."""
    specifier = parse_rspecifier(rspecifier)
    source, input_dims, output_dims = specifier.archive or specifier.script, network.input_dims, network.output_dims

    def minibatches() -> Generator[Minibatch, None, None]:
        for key, example in read_table(rspecifier, "example", allow_pipes, finite=False):
            place = f"{input_name(source)}: key '{key}'"
            with located(place):
                minibatch = Minibatch.from_example(example, input_dims).checked(input_dims, output_dims)
            minibatch.place = place
            yield minibatch

    # Python aborts at exit if a thread still waits on standard input.
    return minibatches() if source == "-" else read_ahead(minibatches())
