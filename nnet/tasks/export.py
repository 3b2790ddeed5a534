"""From a model's file or folder to an ONNX file."""

from __future__ import annotations

import logging
import os
from pathlib import Path
from typing import TYPE_CHECKING, Unpack

from nnet.errors import located
from nnet.export import export_onnx
from nnet.export.options import ExportOptions
from nnet.formats.io.files import check_writable, input_name, output_name
from nnet.formats.io.jobs import job
from nnet.network import read

if TYPE_CHECKING:
    from nnet.keywords import ExportKeywords


@job()
def export_model(model: str | Path, onnx_out: str | Path, **options: Unpack[ExportKeywords]) -> None:
    """nnet-export: `export_onnx` for a .raw or .mdl, or for a model folder, which also gives the subsampling."""
    ExportOptions.from_keywords(options)
    if os.path.isdir(model):
        from nnet.speech import read_folder

        folder = read_folder(model)
        network = folder.network
        options.setdefault("frame_subsampling_factor", folder.frame_subsampling_factor)
    else:
        network = read(model)
    check_writable(onnx_out)
    with located(input_name(model)):
        export_onnx(network, onnx_out, **options)
    logging.getLogger("nnet").info("Wrote %s", output_name(onnx_out))
