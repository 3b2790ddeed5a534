"""The options of `export_onnx`."""

from __future__ import annotations

from nnet.limits import MAX_MODULUS
from nnet.options import Options, option


class ExportOptions(Options):
    frame_subsampling_factor: int = option(1, "compute one output frame in this many", at_least=1, at_most=MAX_MODULUS)
    node: str = option("output", "the node to output, which may be any inner one")
    embedding: bool | None = option(None, "one output for the utterance (default: if the network pools over it)")
    streaming: bool = option(False, "write one chunk's step, with its state as an input and an output")
    precision: str = option(
        "float32", "of the stored weights; int8 takes a third of the space", choices=("float32", "int8")
    )
