"""Write a network as standard ONNX, for onnxruntime and the like. It needs the onnx extra.

nnet-export final.mdl final.onnx
nnet-export --frame-subsampling-factor=3 chain.mdl chain.onnx
nnet-export --streaming vosk-model/ step.onnx
"""

from __future__ import annotations

from nnet.cli.parsing.flags import Flags, keywords
from nnet.export.options import ExportOptions
from nnet.tasks.export import export_model


def main(argv: list[str]) -> None:
    flags = Flags("nnet-export", __doc__)
    flags.argument("model", "a .raw or .mdl; or a model folder, which gives the network and its subsampling")
    flags.argument("onnx-out", "the file to write")
    flags.options(ExportOptions)
    args = flags.parse(argv)
    export_model(args.model, args.onnx_out, **keywords(args, ExportOptions))
