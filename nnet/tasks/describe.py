"""What nnet-info and nnet-am-info print."""

from __future__ import annotations

import os
from pathlib import Path

from nnet.errors import located
from nnet.formats.io.files import input_name
from nnet.graph import describe
from nnet.network import read, read_acoustic_model


def describe_model(model: str | Path, *, dot: bool = False, singular_values: bool = False) -> str:
    """nnet-info: the text about a .raw, a .mdl or a model folder; or with `dot`, its graph for Graphviz."""
    with located(input_name(model)):
        if os.path.isdir(model):
            from nnet.speech import read_folder
            from nnet.speech.folders.describe import describe_folder

            folder = read_folder(model)
            network, preface = folder.network, describe_folder(folder) + "# The network's info follows.\n"
        else:
            network, preface = read(model), ""
        return describe.dot(network) if dot else preface + describe.info(network, singular_values=singular_values)


def describe_acoustic_model(mdl: str | Path, *, singular_values: bool = False) -> str:
    """nnet-am-info: a .mdl's dimensions and priors, and then its network."""
    with located(input_name(mdl)):
        return describe.acoustic_info(read_acoustic_model(mdl), singular_values=singular_values)
