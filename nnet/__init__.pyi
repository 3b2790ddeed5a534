from . import components as components
from . import devices as devices
from . import speech as speech
from . import testing as testing
from . import torch as torch
from .devices import get_device as get_device
from .errors import ConfigError as ConfigError
from .errors import DeviceError as DeviceError
from .errors import FormatError as FormatError
from .errors import NnetError as NnetError
from .errors import TrainingError as TrainingError
from .export import export_onnx as export_onnx
from .finetuning.run import finetune as finetune
from .formats.tables.table import RandomAccessTable as RandomAccessTable
from .formats.tables.table import TableWriter as TableWriter
from .formats.tables.table import read_table as read_table
from .network import Network as Network
from .network import compute_all as compute_all
from .network import read as read
from .optim import Sgd as Sgd
from .runtime.execution.gradients import Gradients as Gradients
from .runtime.streaming.streams import Stream as Stream
from .runtime.streaming.streams import finish_all as finish_all
from .runtime.streaming.streams import push_all as push_all
from .speech.folders.folder import read_folder as read_folder
from .training.trainer import train as train

__version__: str
