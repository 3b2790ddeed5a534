"""Devices, their matrices, and the kernel language. See docs/architecture.md."""

from nnet.devices.arcs.graphs import Arcs, Items
from nnet.devices.arcs.operations import recur, sum_arcs
from nnet.devices.arcs.semirings import LOG_PROBABILITIES, PROBABILITIES
from nnet.devices.choice import get_device
from nnet.devices.device import Device, Matrix, Repeat
from nnet.devices.kernels.expression import (
    Expr,
    clip,
    column,
    column_sum,
    equal,
    exp,
    floor,
    log,
    maximum,
    minimum,
    row,
    row_max,
    row_sum,
    sigmoid,
    sqrt,
    tanh,
    total,
    uniform,
    where,
)
from nnet.devices.kernels.kernel import added, kernel
from nnet.devices.operations import assign, contiguous, copy, dot, fill, gather_columns, gather_rows, matmul, transposed
from nnet.devices.selection import Selection
from nnet.devices.spliced import Spliced

__all__ = [
    "LOG_PROBABILITIES",
    "PROBABILITIES",
    "Arcs",
    "Device",
    "Expr",
    "Items",
    "Matrix",
    "Repeat",
    "Selection",
    "Spliced",
    "added",
    "assign",
    "clip",
    "column",
    "column_sum",
    "contiguous",
    "copy",
    "dot",
    "equal",
    "exp",
    "fill",
    "floor",
    "gather_columns",
    "gather_rows",
    "get_device",
    "kernel",
    "log",
    "matmul",
    "maximum",
    "minimum",
    "recur",
    "row",
    "row_max",
    "row_sum",
    "sigmoid",
    "sqrt",
    "sum_arcs",
    "tanh",
    "total",
    "transposed",
    "uniform",
    "where",
]
