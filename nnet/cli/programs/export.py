"""Write a network as standard ONNX, for onnxruntime and the like. It needs the onnx extra.

nnet-export final.mdl final.onnx
nnet-export --frame-subsampling-factor=3 chain.mdl chain.onnx
nnet-export --streaming vosk-model/ step.onnx
"""

from __future__ import annotations

import logging
import os

import nnet
from nnet.cli.parsing.flags import Flags, at_least, boolean
from nnet.errors import located
from nnet.formats.io.files import check_writable, input_name, output_name


def main(argv: list[str]) -> None:
    flags = Flags("nnet-export", __doc__)
    flags.argument("model", "a .raw or .mdl; or a model folder, which gives the network and its subsampling")
    flags.argument("onnx-out", "the file to write")
    flags.option("frame-subsampling-factor", 1, "compute one output frame in this many", at_least(1))
    flags.option("node", "output", "the node to output, which may be any inner one")
    flags.option("embedding", None, "one output for the utterance (default: if the network pools over it)", boolean)
    flags.option("streaming", False, "write one chunk's step, with its state as an input and an output")
    args = flags.parse(argv)

    check_writable(args.onnx_out)
    if os.path.isdir(args.model):
        folder = nnet.read_folder(args.model)
        network = folder.network
        if "frame-subsampling-factor" not in args.given:
            args.frame_subsampling_factor = folder.frame_subsampling_factor
    else:
        network = nnet.read(args.model)
    options = {key: getattr(args, key) for key in ("frame_subsampling_factor", "node", "embedding", "streaming")}
    with located(input_name(args.model)):
        nnet.export_onnx(network, args.onnx_out, **options)
    logging.getLogger("nnet").info("Wrote %s", output_name(args.onnx_out))
