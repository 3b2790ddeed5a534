"""A team of threads that share out blocks of rows: the calling thread, and workers that start when first needed.

A job is a list of tasks over the same rows. Each thread takes the next block of rows and runs every task on it, so one
task's results are still in the cache for the next.

Waking a Python thread takes longer than many jobs do. So the threads meet in machine code, without the GIL, in three
functions that this module writes as LLVM IR:

    run_blocks   takes blocks of a job until none is left; every thread runs it
    run_jobs     the caller's part: for each job, posts it, runs blocks, and waits until the workers have left
    poll         a worker's part: joins each job that is posted, and returns after some milliseconds without one

A worker that returns from `poll` sleeps on an event until the next job wakes it.
"""

from __future__ import annotations

import ctypes
import os
import struct
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING

import numpy as np

from nnet import system
from nnet.devices.cpu.codegen.emitter import Emitter
from nnet.devices.cpu.host import Host

if TYPE_CHECKING:
    from nnet.devices.cpu.codegen.compiler import Compiler

# The state that the threads share is an array of i64. The slots in use are a cache line apart.
_JOB = 0  # the address of the job that is posted, or 0
_NEXT_BLOCK = 8  # the number of the first block that no thread has taken
_BUSY_WORKERS = 16  # how many workers may be reading the job
_RUN_BLOCKS = 24  # the address of run_blocks
_RUN_JOBS = 25  # the address of run_jobs
_YIELD = 32  # the address of the system's function that lets another thread run
_CALLER_IS_IN = 40  # positive during run_jobs, when no worker may sleep, since only Python could wake it
_STATE_SLOTS = 48

# Jobs stand end to end, in slots of 8 bytes. Each has a header (kind, slots after the header), and then:
#     _ALONE or _SHARED   units of rows, units in a block, number of tasks; the tasks
#     _LOOP               iterations, n; the first iteration's n slots of jobs; each slot's growth; n slots of room
# A task is a header (function, rows, number of arguments), and then its arguments.
_ALONE, _SHARED, _LOOP = range(3)
_JOB_HEADER_SLOTS = 2
_HEADER_SLOTS = 3
_HEADER = struct.Struct(f"{_HEADER_SLOTS}q")

_PARAMETERS = "ptr %state, ptr %job, i64 %slots"  # of all three functions
_POLLS_BEFORE_SLEEP = 20_000

_X86_FLUSH_BITS = 0x8040  # "flush to zero" and "denormals are zero", in the register MXCSR
_ARM_FLUSH_BIT = 1 << 24  # "flush to zero", in the register FPCR; it covers both inputs and results


def task(function: int, rows: int, arguments: bytes) -> bytes:
    """A call of compiled code over `rows` rows, which must be a multiple of its job's units."""
    return _HEADER.pack(function, rows, len(arguments) // 8) + arguments


def job(tasks: Sequence[bytes], units: int, block: int, threads: int) -> bytes:
    """The tasks over `units` units of rows, `block` units at a time."""
    body = b"".join(tasks)
    kind = _SHARED if threads > 1 and units > block else _ALONE
    return struct.pack("5q", kind, _HEADER_SLOTS + len(body) // 8, units, block, len(tasks)) + body


def loop_job(first: bytes, second: bytes, last: bytes, iterations: int) -> bytes | None:
    """One job for a whole loop, from the jobs of three of its iterations. None unless their slots grow evenly."""
    if not len(first) == len(second) == len(last):
        return None
    start, following, end = (np.frombuffer(jobs, np.int64) for jobs in (first, second, last))
    growth = following - start
    if not np.array_equal(start + (iterations - 1) * growth, end):
        return None
    header = struct.pack("4q", _LOOP, 2 + 3 * len(start), iterations, len(start))
    return header + first + growth.tobytes() + bytes(len(first))


def _are_all_alone(jobs: bytes) -> bool:
    slots, place = memoryview(jobs).cast("q"), 0
    while place < len(slots) and slots[place] == _ALONE:
        place += _JOB_HEADER_SLOTS + slots[place + 1]
    return place == len(slots)


def default_threads() -> int:
    """The cores that this process may use, or OMP_NUM_THREADS if that is fewer."""
    cores = system.usable_cores()
    asked = os.environ.get("OMP_NUM_THREADS", "").split(",")[0].strip()
    if asked.isdecimal() and int(asked) > 0:
        return min(cores, int(asked))
    return cores


def _callable(address: int) -> Callable[..., None]:
    """run_jobs or poll, as a Python function. The GIL is released while it runs."""
    return ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_char_p, ctypes.c_int64)(address)


class Team:
    """A team serves one caller at a time."""

    def __init__(self, compiler: Compiler) -> None:
        self._compiler = compiler
        self._state = (ctypes.c_int64 * _STATE_SLOTS)()
        self._state[_RUN_BLOCKS] = compiler.build(_run_blocks_source(compiler.host))
        self._state[_YIELD] = system.yield_function_address()
        self._state[_RUN_JOBS] = compiler.build(_run_jobs_source(compiler.host))
        self._run_jobs = _callable(self._state[_RUN_JOBS])
        self._workers: list[threading.Event] = []  # worker i polls for jobs again when event i is set
        system.register_at_fork(after_in_child=self._forget_workers)

    def run(self, jobs: bytes, threads: int) -> None:
        """Run the jobs in order, and wait for the end. Only a loop writes to `jobs`, in its own slots of room."""
        if threads > 1 and not _are_all_alone(jobs):
            self._wake_workers(threads - 1)
        self._run_jobs(self._state, jobs, len(jobs) // 8)

    def run_apart(self, jobs: bytes) -> None:
        """Run jobs that were made for one thread, with a state of their own, while the team serves another caller."""
        self._run_jobs(type(self._state).from_buffer_copy(self._state), jobs, len(jobs) // 8)

    def _wake_workers(self, count: int) -> None:
        while len(self._workers) < count:
            self._start_worker()
        for awake in self._workers[:count]:
            if not awake.is_set():
                awake.set()

    def _start_worker(self) -> None:
        """A worker is a daemon thread, which stops with the process."""
        poll = _callable(self._compiler.build(_poll_source(self._compiler.host)))
        awake = threading.Event()

        def work() -> None:
            while awake.wait():
                awake.clear()
                poll(self._state, None, 0)

        threading.Thread(target=work, name="nnet-worker", daemon=True).start()
        self._workers.append(awake)

    def _forget_workers(self) -> None:
        """A forked child has none of its parent's threads."""
        self._workers = []
        self._state[_JOB] = 0
        self._state[_BUSY_WORKERS] = 0
        self._state[_CALLER_IS_IN] = 0


def _run_blocks_source(host: Host) -> str:
    e = Emitter(host, _PARAMETERS)
    units, block_size, task_count = (_field(e, "%job", index) for index in range(_HEADER_SLOTS))
    block = e.variable("i64", _fetch_and_add(e, _NEXT_BLOCK, 1))

    def is_in_job() -> str:
        return e.less(e.times(e.get(block), block_size), units)

    with _flushing_denormals(e), e.repeat_while(is_in_job):
        begin = e.times(e.get(block), block_size)
        end = e.least(e.add(begin, block_size), units)
        next_task = e.variable("ptr", e.at("%job", _HEADER_SLOTS, "i64"))
        with e.loop(0, task_count):
            header = e.get(next_task)
            function = _field(e, header, 0, "ptr")
            rows_per_unit = e.quotient(_field(e, header, 1), units)
            arguments = e.at(header, _HEADER_SLOTS, "i64")
            rows = f"i64 {e.times(begin, rows_per_unit)}, i64 {e.times(end, rows_per_unit)}"
            e.do(f"call void {function}(ptr {arguments}, {rows})")
            e.set(next_task, e.at(arguments, _field(e, header, 2), "i64"))
        e.set(block, _fetch_and_add(e, _NEXT_BLOCK, 1))
    return e.source()


def _run_jobs_source(host: Host) -> str:
    e = Emitter(host, _PARAMETERS)
    _fetch_and_add(e, _CALLER_IS_IN, 1)
    place = e.variable("i64", 0)
    with e.repeat_while(lambda: e.less(e.get(place), "%slots")):
        header = e.at("%job", e.get(place), "i64")
        kind, body = _field(e, header, 0), e.at(header, _JOB_HEADER_SLOTS, "i64")
        e.do(f"store atomic i64 0, ptr {_state_slot(e, _NEXT_BLOCK)} seq_cst, align 8")
        with e.when(e.let(f"icmp eq i64 {kind}, {_ALONE}")):
            _call_run_blocks(e, body)
        with e.when(e.let(f"icmp eq i64 {kind}, {_SHARED}")):
            _run_shared(e, body)
        with e.when(e.let(f"icmp eq i64 {kind}, {_LOOP}")):
            _run_loop(e, body)
        e.set(place, e.add(e.get(place), e.add(_field(e, header, 1), _JOB_HEADER_SLOTS)))
    _fetch_and_add(e, _CALLER_IS_IN, -1)
    return e.source()


def _run_shared(e: Emitter, job: str) -> None:
    _post_job(e, job)
    _call_run_blocks(e, job)
    _post_job(e, "null")
    with e.repeat_while(lambda: e.less(0, _load_state(e, _BUSY_WORKERS))):
        _yield_core(e)


def _run_loop(e: Emitter, loop: str) -> None:
    iterations, slots = _field(e, loop, 0), _field(e, loop, 1)
    first = e.at(loop, 2, "i64")
    growth = e.at(first, slots, "i64")
    room = e.at(growth, slots, "i64")
    with e.loop(0, iterations) as iteration:
        with e.loop(0, slots) as slot:
            value = e.add(_field(e, first, slot), e.times(iteration, _field(e, growth, slot)))
            e.do(f"store i64 {value}, ptr {e.at(room, slot, 'i64')}")
        e.do(f"call void {_load_state(e, _RUN_JOBS, 'ptr')}(ptr %state, ptr {room}, i64 {slots})")


def _poll_source(host: Host) -> str:
    e = Emitter(host, _PARAMETERS)
    idle_polls = e.variable("i64", 0)
    with e.repeat_while(lambda: e.less(e.get(idle_polls), _POLLS_BEFORE_SLEEP)):
        with e.when(e.less(0, _load_state(e, _JOB))):
            # The caller frees a job once no worker is busy. So count this worker as busy first, and then look again.
            _fetch_and_add(e, _BUSY_WORKERS, 1)
            job = _load_state(e, _JOB, "ptr")
            with e.when(e.let(f"icmp ne ptr {job}, null")):
                _call_run_blocks(e, job)
            _fetch_and_add(e, _BUSY_WORKERS, -1)
            e.set(idle_polls, 0)
        _yield_core(e)
        caller_is_in = e.less(0, _load_state(e, _CALLER_IS_IN))
        e.set(idle_polls, e.select(caller_is_in, 0, e.add(e.get(idle_polls), 1)))
    return e.source()


@contextmanager
def _flushing_denormals(e: Emitter) -> Iterator[None]:
    """Inside, floats below 1.2e-38 count as zero: on many processors they make an operation a hundred times slower."""
    if e.host.is_x86:
        saved = e.variable("i32", 0)
        e.call("void", "x86.sse.stmxcsr", ("ptr", saved.slot))
        flushing = e.variable("i32", e.let(f"or i32 {e.get(saved)}, {_X86_FLUSH_BITS}"))
        e.call("void", "x86.sse.ldmxcsr", ("ptr", flushing.slot))
        yield
        e.call("void", "x86.sse.ldmxcsr", ("ptr", saved.slot))
    elif e.host.triple.startswith(("aarch64", "arm64")):  # the second is Apple's name
        before = e.call("i64", "aarch64.get.fpcr")
        e.call("void", "aarch64.set.fpcr", ("i64", e.let(f"or i64 {before}, {_ARM_FLUSH_BIT}")))
        yield
        e.call("void", "aarch64.set.fpcr", ("i64", before))
    else:
        yield


def _field(e: Emitter, header: str, index: int | str, kind: str = "i64") -> str:
    return e.let(f"load {kind}, ptr {e.at(header, index, 'i64')}")


def _state_slot(e: Emitter, slot: int) -> str:
    return e.at("%state", slot, "i64")


def _load_state(e: Emitter, slot: int, kind: str = "i64") -> str:
    return e.let(f"load atomic {kind}, ptr {_state_slot(e, slot)} seq_cst, align 8")


def _fetch_and_add(e: Emitter, slot: int, amount: int) -> str:
    """The result is the slot's value before the addition."""
    return e.let(f"atomicrmw add ptr {_state_slot(e, slot)}, i64 {amount} seq_cst")


def _post_job(e: Emitter, job: str) -> None:
    e.do(f"store atomic ptr {job}, ptr {_state_slot(e, _JOB)} seq_cst, align 8")


def _call_run_blocks(e: Emitter, job: str) -> None:
    e.do(f"call void {_load_state(e, _RUN_BLOCKS, 'ptr')}(ptr %state, ptr {job}, i64 0)")


def _yield_core(e: Emitter) -> None:
    e.let(f"call i32 {_load_state(e, _YIELD, 'ptr')}()")
