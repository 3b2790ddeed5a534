"""Read, run, train and write Kaldi's nnet3 models. docs/python.md describes everything here."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

__all__ = [
    "ConfigError",
    "DeviceError",
    "FormatError",
    "Network",
    "NnetError",
    "RandomAccessTable",
    "Sgd",
    "TableWriter",
    "TrainingError",
    "compute_all",
    "export_onnx",
    "get_device",
    "read",
    "read_table",
    "train",
]

# Each is imported on first use, so that a program loads only what it needs.
_MODULES = {
    "devices": "get_device",
    "errors": "ConfigError DeviceError FormatError NnetError TrainingError",
    "export": "export_onnx",
    "formats.tables": "RandomAccessTable TableWriter read_table",
    "runtime.inference": "compute_all",
    "graph.model_file": "read",
    "network": "Network",
    "optim": "Sgd",
    "training.trainer": "train",
}

if TYPE_CHECKING:
    from nnet.devices import get_device
    from nnet.errors import ConfigError, DeviceError, FormatError, NnetError, TrainingError
    from nnet.export import export_onnx
    from nnet.formats.tables import RandomAccessTable, TableWriter, read_table
    from nnet.graph.model_file import read
    from nnet.network import Network
    from nnet.optim import Sgd
    from nnet.runtime.inference import compute_all
    from nnet.training.trainer import train


def __getattr__(name: str) -> Any:
    for module, names in _MODULES.items():
        if name in names.split():
            return getattr(import_module(f"nnet.{module}"), name)
    raise AttributeError(f"module 'nnet' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
