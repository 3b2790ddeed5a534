"""Machine code for the front end's loops, where numpy would take a call for every few hundred numbers.

It runs in the calling thread, on numpy's arrays and without the GIL, whichever device the network is on.
"""

from __future__ import annotations

import ctypes
import threading
from collections.abc import Callable
from functools import cache
from typing import TYPE_CHECKING, Any

import numpy as np

from nnet.devices.cpu.codegen.arguments import pack
from nnet.devices.cpu.codegen.emitter import Emitter, Operand, Variable
from nnet.speech.forks import fork_waits

if TYPE_CHECKING:
    from nnet.devices.cpu.codegen.compiler import Compiler

_TASK = ctypes.CFUNCTYPE(None, ctypes.c_char_p, ctypes.c_int64, ctypes.c_int64)
_compiling = threading.Lock()


@fork_waits()  # a fork must not copy LLVM in the middle of its work
def run(write_source: Callable[..., str], settings: tuple[object, ...], arguments: Any, count: int) -> None:
    """Run the code that `write_source(*settings, host)` gives, with `%begin` = 0 and `%end` = `count`.

    `arguments` is a record of `codegen.arguments`, with a contiguous array for each address.
    """
    with _compiling:
        function = _function(write_source, settings)
    fields = (field.ctypes.data if isinstance(field, np.ndarray) else field for field in arguments)
    function(pack(arguments._make(fields)), 0, count)


@cache
def _compiler() -> Compiler:
    from nnet.devices.cpu.codegen.compiler import Compiler  # LLVM loads only when something is computed

    return Compiler()


@cache
def _function(write_source: Callable[..., str], settings: tuple[object, ...]) -> Callable[..., None]:
    return _TASK(_compiler().build(write_source(*settings, _compiler().host)))


class Vectors:
    """Writes arithmetic on whole vectors of `size` floats or doubles, which LLVM spreads over registers.

    LLVM does that well only for a power of two, so a vector is padded with zeros while it is out of memory.
    """

    def __init__(self, e: Emitter, size: int, kind: str = "float") -> None:
        self._e, self._size, self._kind = e, size, kind
        self._lanes = 1 << (size - 1).bit_length()
        self._suffix = f"v{self._lanes}f{32 if kind == 'float' else 64}"
        self._stored_type = f"<{size} x {kind}>"
        self.type = f"<{self._lanes} x {kind}>"

    def variable(self, value: str = "zeroinitializer") -> Variable:
        return self._e.variable(self.type, value)

    def load(self, pointer: str) -> str:
        stored = self._e.let(f"load {self._stored_type}, ptr {pointer}, align 4")
        return self._resized(self._stored_type, stored, self._lanes)

    def store(self, pointer: str, value: str) -> None:
        self._e.do(f"store {self._stored_type} {self._resized(self.type, value, self._size)}, ptr {pointer}, align 4")

    def _resized(self, kind: str, value: str, lanes: int) -> str:
        if self._size == self._lanes:
            return value
        places = ", ".join(f"i32 {min(lane, self._size)}" for lane in range(lanes))
        return self._e.let(f"shufflevector {kind} {value}, {kind} zeroinitializer, <{lanes} x i32> <{places}>")

    def converted(self, source: Vectors, value: str) -> str:
        """From floats to doubles, or back."""
        return self._e.let(f"{'fpext' if self._kind == 'double' else 'fptrunc'} {source.type} {value} to {self.type}")

    def add(self, a: str, b: str) -> str:
        return self._e.let(f"fadd {self.type} {a}, {b}")

    def plus_multiple(self, start: str, scale: Operand, value: str) -> str:
        """start + scale * value, where the scale is a number."""
        e = self._e
        first = e.let(f"insertelement {self.type} poison, {self._kind} {scale}, i32 0")
        scales = e.let(f"shufflevector {self.type} {first}, {self.type} poison, <{self._lanes} x i32> zeroinitializer")
        return e.call(self.type, f"fmuladd.{self._suffix}", *((self.type, each) for each in (scales, value, start)))

    def accumulate(self, total: Variable, scale: Operand, value: str) -> None:
        self._e.set(total, self.plus_multiple(self._e.get(total), scale, value))

    def dot(self, a: str, b: str) -> str:
        products = self._e.let(f"fmul {self.type} {a}, {b}")
        terms = (self._kind, "0.0"), (self.type, products)
        return self._e.call(self._kind, f"vector.reduce.fadd.{self._suffix}", *terms, flags="reassoc")
