"""Read, run, train and write Kaldi's nnet3 models. docs/python.md describes everything here."""

from importlib import import_module
from typing import TYPE_CHECKING

__version__ = "0.2.0"

__all__ = [
    "ConfigError",
    "DeviceError",
    "FormatError",
    "Gradients",
    "Network",
    "NnetError",
    "RandomAccessTable",
    "Sgd",
    "Stream",
    "TableWriter",
    "TrainingError",
    "compute_all",
    "export_onnx",
    "finetune",
    "finish_all",
    "get_device",
    "push_all",
    "read",
    "read_folder",
    "read_table",
    "train",
]

# Everything is imported on first use, so that a program loads only what it needs.
_PACKAGES = ("components", "devices", "speech", "testing", "torch")
_NAMES_BY_MODULE = {
    "devices": ("get_device",),
    "errors": ("ConfigError", "DeviceError", "FormatError", "NnetError", "TrainingError"),
    "export": ("export_onnx",),
    "formats.tables": ("RandomAccessTable", "TableWriter", "read_table"),
    "network": ("Network", "compute_all", "read"),
    "optim": ("Sgd",),
    "runtime.gradients": ("Gradients",),
    "runtime.streams": ("Stream", "finish_all", "push_all"),
    "speech.finetuning.run": ("finetune",),
    "speech.folder": ("read_folder",),
    "training.trainer": ("train",),
}

if TYPE_CHECKING:
    from nnet import components as components
    from nnet import devices as devices
    from nnet import speech as speech
    from nnet import testing as testing
    from nnet import torch as torch
    from nnet.devices import get_device
    from nnet.errors import ConfigError, DeviceError, FormatError, NnetError, TrainingError
    from nnet.export import export_onnx
    from nnet.formats.tables import RandomAccessTable, TableWriter, read_table
    from nnet.network import Network, compute_all, read
    from nnet.optim import Sgd
    from nnet.runtime.gradients import Gradients
    from nnet.runtime.streams import Stream, finish_all, push_all
    from nnet.speech.finetuning.run import finetune
    from nnet.speech.folder import read_folder
    from nnet.training.trainer import train
else:  # hidden from type checkers, which would take it to allow any name

    def __getattr__(name: str) -> object:
        if name in _PACKAGES:
            return import_module(f"nnet.{name}")
        for module, names in _NAMES_BY_MODULE.items():
            if name in names:
                return getattr(import_module(f"nnet.{module}"), name)
        raise AttributeError(f"module 'nnet' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "components", "devices", "speech", "testing"]
