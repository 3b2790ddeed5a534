"""Threads that share out blocks of rows.

A job is a list of tasks. Each thread takes the next block and runs every task on it, so one task's results are
still in the cache for the next. Waking a Python thread takes longer than many jobs, so the helpers spin in
machine code for a while before they sleep.
"""

from __future__ import annotations

import ctypes
import os
import struct
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from nnet.devices.cpu.emitter import Emitter

if TYPE_CHECKING:
    from nnet.devices.cpu.compiler import Compiler, Host

# The shared state, in i64 slots a cache line apart.
_JOB, _NEXT_BLOCK, _BUSY, _WORK, _YIELD = range(0, 40, 8)
_IDLE_TURNS = 20_000  # of sched_yield: some milliseconds
_FLUSH_DENORMALS = 0x8040  # MXCSR's FTZ and DAZ bits; a denormal makes an operation about a hundred times slower
_PARAMETERS = "ptr %state, ptr %job"
_HEADER = struct.Struct("3q")


def task(function: int, rows: int, arguments: bytes) -> bytes:
    """A call of compiled code over `rows` rows, which must be a multiple of its job's units."""
    return _HEADER.pack(function, rows, len(arguments) // 8) + arguments


def default_threads() -> int:
    """The cores that this process may use, or OMP_NUM_THREADS if that is fewer."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    asked = os.environ.get("OMP_NUM_THREADS", "").split(",")[0].strip()
    return min(cores, int(asked)) if asked.isdecimal() and int(asked) > 0 else cores


class Team:
    def __init__(self, compiler: Compiler) -> None:
        self._compiler, self._state = compiler, (ctypes.c_int64 * 40)()
        self._state[_WORK] = compiler.build(_work_source(compiler.host))
        self._state[_YIELD] = ctypes.cast(ctypes.CDLL(None).sched_yield, ctypes.c_void_p).value or 0
        self._work = self._function(self._state[_WORK])
        self._forget_helpers()
        os.register_at_fork(after_in_child=self._forget_helpers)

    def _forget_helpers(self) -> None:
        self._helpers: list[threading.Event] = []  # each is set while its thread is awake
        self._state[_JOB] = self._state[_BUSY] = 0

    @staticmethod
    def _function(address: int) -> Callable[..., None]:
        return ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_char_p)(address)

    def run(self, tasks: list[bytes], units: int, block: int, threads: int) -> None:
        """Run the tasks over `units` units of rows, `block` units at a time."""
        job = b"".join([_HEADER.pack(units, block, len(tasks)), *tasks])
        self._state[_NEXT_BLOCK] = 0
        if threads == 1 or units <= block:
            self._work(self._state, job)
            return
        while len(self._helpers) < threads - 1:
            self._start_helper()
        for awake in self._helpers[: threads - 1]:
            if not awake.is_set():
                awake.set()
        self._lead(self._state, job)

    def _start_helper(self) -> None:
        host, awake = self._compiler.host, threading.Event()
        self._lead = self._function(self._compiler.build(_lead_source(host)))
        assist = self._function(self._compiler.build(_assist_source(host)))

        def serve() -> None:
            while awake.wait():
                assist(self._state, None)
                awake.clear()

        threading.Thread(target=serve, name="nnet-helper", daemon=True).start()
        self._helpers.append(awake)


def _slot(e: Emitter, slot: int) -> str:
    return e.at("%state", slot, "i64")


def _read(e: Emitter, slot: int, kind: str = "i64") -> str:
    return e.let(f"load atomic {kind}, ptr {_slot(e, slot)} seq_cst, align 8")


def _increase(e: Emitter, slot: int, amount: int) -> str:
    return e.let(f"atomicrmw add ptr {_slot(e, slot)}, i64 {amount} seq_cst")


@contextmanager
def _without_denormals(e: Emitter) -> Iterator[None]:
    if not e.host.is_x86:
        yield
        return
    saved = e.variable("i32", 0)
    e.call("void", "x86.sse.stmxcsr", ("ptr", saved.slot))
    changed = e.variable("i32", e.let(f"or i32 {e.get(saved)}, {_FLUSH_DENORMALS}"))
    e.call("void", "x86.sse.ldmxcsr", ("ptr", changed.slot))
    yield
    e.call("void", "x86.sse.ldmxcsr", ("ptr", saved.slot))


def _work_source(host: Host) -> str:
    """Take blocks until none is left."""
    e = Emitter(host, _PARAMETERS)

    def field(record: str, index: int, kind: str = "i64") -> str:
        return e.let(f"load {kind}, ptr {e.at(record, index, 'i64')}")

    units, size, count = (field("%job", index) for index in range(3))
    block = e.variable("i64", _increase(e, _NEXT_BLOCK, 1))
    with _without_denormals(e), e.repeat_while(lambda: e.less(e.times(e.get(block), size), units)):
        begin = e.times(e.get(block), size)
        end, cursor = e.least(e.add(begin, size), units), e.variable("ptr", e.at("%job", 3, "i64"))
        with e.loop(0, count):
            record = e.get(cursor)
            ratio, args = e.let(f"udiv i64 {field(record, 1)}, {units}"), e.at(record, 3, "i64")
            span = f"i64 {e.times(begin, ratio)}, i64 {e.times(end, ratio)}"
            e.do(f"call void {field(record, 0, 'ptr')}(ptr {args}, {span}, i64 {e.get(block)})")
            e.set(cursor, e.at(args, field(record, 2), "i64"))
        e.set(block, _increase(e, _NEXT_BLOCK, 1))
    return e.source()


def _lead_source(host: Host) -> str:
    """Post the job, work on it, take it down, and wait for the helpers that are still inside."""
    e = Emitter(host, _PARAMETERS)
    e.do(f"store atomic ptr %job, ptr {_slot(e, _JOB)} seq_cst, align 8")
    e.do(f"call void {_read(e, _WORK, 'ptr')}({_PARAMETERS})")
    e.do(f"store atomic ptr null, ptr {_slot(e, _JOB)} seq_cst, align 8")
    with e.repeat_while(lambda: e.less(0, _read(e, _BUSY))):
        e.let(f"call i32 {_read(e, _YIELD, 'ptr')}()")
    return e.source()


def _assist_source(host: Host) -> str:
    """Join each job that is posted. A helper counts itself in before it looks again, so the job outlives its use."""
    e = Emitter(host, _PARAMETERS)
    idle = e.variable("i64", 0)
    with e.repeat_while(lambda: e.less(e.get(idle), _IDLE_TURNS)):
        with e.when(e.less(0, _read(e, _JOB))):
            _increase(e, _BUSY, 1)
            job = _read(e, _JOB, "ptr")
            with e.when(e.let(f"icmp ne ptr {job}, null")):
                e.do(f"call void {_read(e, _WORK, 'ptr')}(ptr %state, ptr {job})")
            _increase(e, _BUSY, -1)
            e.set(idle, 0)
        e.let(f"call i32 {_read(e, _YIELD, 'ptr')}()")
        e.set(idle, e.add(e.get(idle), 1))
    return e.source()
