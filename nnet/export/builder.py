"""Writing an ONNX graph. A tensor is its name, or a number or array that becomes a constant."""

from __future__ import annotations

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count
from typing import Any, TypeAlias

import numpy as np

from nnet.errors import import_extra
from nnet.export.weights import IntegerWeights, can_be_integers

Tensor: TypeAlias = Any  # the name of a value in the graph, or a number, list or array
Proto: TypeAlias = Any  # one of the optional package onnx's messages

OPSET, IR_VERSION = 17, 8
FLOAT, INT64, BOOL, DOUBLE = 1, 7, 9, 11  # ONNX's numbers for these types


class Builder:
    def __init__(self) -> None:
        self.onnx = import_extra("onnx", "onnx")
        self.nodes: list[Proto] = []
        self.constants: dict[str, Proto] = {}
        self.label = ""  # goes into the names of new tensors
        self.weight_type: type[np.signedinteger] | None = None  # of the next products' weights; None is float32
        self._main_nodes = self.nodes
        self._numbers = count()
        self._made: dict[str, list[str]] = {}

    def name(self) -> str:
        """A name for a new tensor."""
        return f"{self.label.encode(errors='replace').decode()}/{next(self._numbers)}"

    def tensor(self, value: Tensor) -> str:
        if isinstance(value, str):
            return value
        array = np.asarray(value)
        return self._constant(array.astype({"f": np.float32, "b": np.bool_}.get(array.dtype.kind, np.int64)))

    def _constant(self, array: np.ndarray) -> str:
        name = "constant/" + hashlib.sha256(f"{array.dtype}{array.shape}".encode() + array.tobytes()).hexdigest()[:16]
        if name not in self.constants:
            self.constants[name] = self.onnx.numpy_helper.from_array(array, name)
        return name

    def __call__(self, op: str, *inputs: Tensor, **attributes: Any) -> str:
        """Write an operation, and return its output. The same operation on the same tensors is written once."""
        if op in ("MatMul", "Conv") and isinstance(inputs[1], np.ndarray):
            inputs = inputs[0], self._weights(op, inputs[1]), *inputs[2:]
        names = list(map(self.tensor, inputs))
        key = repr((op, names, attributes))
        if key not in self._made:
            self._made[key] = self.several(op, names, [self.name()], **attributes)
        return self._made[key][0]

    def _weights(self, op: str, array: np.ndarray) -> Tensor:
        """The weights of a MatMul, [inputs, outputs], or of a Conv, [outputs, ...], stored as `weight_type`."""
        matrix = array.reshape(len(array), -1).T if op == "Conv" else array
        if not self.weight_type or not can_be_integers(matrix):
            return array
        input_scale, levels, output_scale = IntegerWeights.of(matrix, self.weight_type)
        inner, self.nodes = self.nodes, self._main_nodes  # so that a recurrence does not expand them at each step
        floats = self("Mul", self("Mul", self("Cast", self._constant(levels), to=FLOAT), output_scale), input_scale)
        if op == "Conv":
            floats = self("Reshape", self("Transpose", floats), array.shape)
        self.nodes = inner
        return floats

    def several(self, op: str, inputs: list[Tensor], outputs: list[str], **attributes: Any) -> list[str]:
        """An operation whose outputs have these names."""
        self.nodes.append(self.onnx.helper.make_node(op, list(map(self.tensor, inputs)), outputs, **attributes))
        return outputs

    def joined(self, tensors: list[Tensor], axis: int) -> Tensor:
        return tensors[0] if len(tensors) == 1 else self("Concat", *tensors, axis=axis)

    def scaled(self, tensor: Tensor, scale: float) -> Tensor:
        return tensor if scale == 1 else self("Mul", tensor, float(scale))

    def summed(self, tensors: list[Tensor]) -> Tensor:
        return tensors[0] if len(tensors) == 1 else self("Add", tensors[0], self.summed(tensors[1:]))

    def clipped(self, tensor: Tensor, low: Tensor, high: Tensor) -> str:
        return self("Min", self("Max", tensor, low), high)

    def typed(self, name: str, shape: list[int | str | None], kind: int = FLOAT) -> Proto:
        return self.onnx.helper.make_tensor_value_info(name, kind, shape)

    @contextmanager
    def subgraph(self) -> Iterator[list[Proto]]:
        """The list of the nodes that are written inside the block. They may use the tensors written before."""
        outer = self.nodes, self._made
        self.nodes, self._made = [], dict(self._made)
        yield self.nodes
        self.nodes, self._made = outer
