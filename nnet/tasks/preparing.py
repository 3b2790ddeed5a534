"""Getting a network ready to run on a table."""

from __future__ import annotations

from nnet.errors import located
from nnet.graph.edits.collapse import collapsed
from nnet.network import Network


def for_inference(network: Network, name: str, node: str, precision: str) -> Network:
    """A faster network, as Kaldi collapses it, whose output is `node`. `name` is its file's, for messages."""
    with located(name):
        network = collapsed(network.with_output(node))
        return network.with_precision(precision)
