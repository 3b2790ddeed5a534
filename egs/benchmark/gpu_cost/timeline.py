"""A GPU that notes what it is asked and when, and the timeline that follows from the prices of those requests."""

import time
from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import prices

from nnet.devices.gpu.codegen.program import Program
from nnet.devices.gpu.counting import CountingDevice


class Storage:
    """A block of device memory. It remembers its last upload, as a price may depend on a table."""

    uploaded = None


class Call(NamedTuple):
    name: str
    program: Program | None  # None for a library's routine
    groups: int
    arguments: list


class Event(NamedTuple):
    kind: str  # "launch", "graph", "copy", "side copy" or "wait"
    host_time: float  # CPU seconds of the thread that drives the device
    detail: object  # the calls; the bytes of a copy; or the number of events that a wait is for


@dataclass
class Prediction:
    """In seconds."""

    elapsed: float = 0.0
    busy: Counter = field(default_factory=Counter)  # by the name of the kernel
    launches: Counter = field(default_factory=Counter)

    def add(self, costs):
        """Count some (name, seconds), and return how long they hold up the queue."""
        for name, seconds in costs:
            self.busy[name] += seconds
            self.launches[name] += 1
        return sum(seconds + prices.GAP for _, seconds in costs)


class LoggingDevice(CountingDevice):
    """It is given what `cuda` would be given. The calls are priced later, so that pricing is no part of host time."""

    precisions = ("float32", "tf32", "bf16")

    def __init__(self):
        self.events = []
        self.settings = {}  # what each program was written from, such as a kernel's trace
        self._unbatched = {}  # for a program that takes many calls from a table, the program of each
        self._captured = None
        self._page_locked = np.empty(0, np.uint8)
        self._zeros = np.zeros(0, np.float32)
        super().__init__()

    def _note(self, kind, detail):
        self.events.append(Event(kind, time.thread_time(), detail))

    def _launcher(self, name, program):
        def launch(groups, arguments):
            if id(program) in self._unbatched:  # the table's memory may hold something else by the time of pricing
                arguments = [arguments[0].uploaded, *arguments[1:]]
            call = Call(name, program, groups, arguments)
            if self._captured is None:
                self._note("launch", [call])
            else:
                self._captured.append(call)

        return launch

    def routine(self, write_program, *settings, lanes):
        routine = super().routine(write_program, *settings, lanes=lanes)
        self.settings[id(routine.program)] = settings
        return routine

    def batch_routine(self, program):
        routine = super().batch_routine(program)
        self._unbatched[id(routine.program)] = program
        return routine

    def bind(self, calls):
        self._captured = graph = []
        super().bind(calls)()
        self._captured = None
        return lambda: self._note("graph", graph)

    def host_array(self, rows, cols):
        """Zeros that cost no time, as on `cuda` the GPU fills it. Stray numbers would count as bf16's errors."""
        if self._zeros.size < rows * cols:
            self._zeros = np.zeros(rows * cols, np.float32)
        return self._zeros[: rows * cols].reshape(rows, cols)

    def _reserve(self, size):
        return Storage()

    def _write(self, storage, start, array):
        """The host pays for the copy to page-locked memory, as it does on `cuda`."""
        if self._page_locked.size < array.nbytes:
            self._page_locked = np.empty(array.nbytes, np.uint8)
        self._page_locked[: array.nbytes] = array.ravel().view(np.uint8)
        storage.uploaded = array
        self._note("copy", array.nbytes)

    def _read(self, storage, start, array):
        super()._read(storage, start, array)
        self._note("copy", array.nbytes)

    def _start_reads(self, copies):
        """These go straight to page-locked memory, on a stream of their own."""
        for _, array in copies:
            self._note("side copy", array.nbytes)
        copied = len(self.events)
        return lambda: self._note("wait", copied)

    def _finish(self):
        self._note("wait", len(self.events))

    def predict(self, first_event):
        """The events from that one on. The host waits only where it asks to, and the GPU runs one kernel at a time."""
        prediction, known = Prediction(), {}
        host = queue = side_queue = 0.0  # when each is next free
        finished = [0.0]  # for each number of events, when a wait for the last of them would end
        last_seen = self.events[first_event].host_time
        for kind, host_time, detail in self.events[first_event:]:
            host += prices.HOST_SLOWDOWN * (host_time - last_seen) + prices.DRIVER_TIME[kind]
            last_seen = host_time
            if kind == "wait":
                host = max(host, finished[max(detail - first_event, 0)])
            elif kind == "side copy":
                side_queue = max(host, queue, side_queue) + prices.copy_time(detail)
            elif kind == "copy":
                queue = max(host, queue) + prediction.add([("copies", prices.copy_time(detail))])
            else:
                if id(detail) not in known:
                    known[id(detail)] = [self._price(call) for call in detail]
                queue = max(host, queue) + prediction.add(known[id(detail)])
            finished.append(side_queue if kind == "side copy" else queue)
        prediction.elapsed = max(host, queue, side_queue)
        return prediction

    def _price(self, call):
        if call.program is None:
            return "cuBLAS", prices.library_time(call.name, call.groups, call.arguments)
        program = self._unbatched.get(id(call.program), call.program)
        parts = [(call.groups, call.arguments)] if program is call.program else _table_rows(call)
        names = [name for _, name in program.parameters]
        settings = self.settings[id(program)]
        works = [prices.work(program, settings, groups, dict(zip(names, values))) for groups, values in parts]
        return program.name, prices.kernel_time(works, program.lanes)


def _table_rows(call):
    """The work-groups and arguments of each call in a batch. A row starts with the first of its work-groups."""
    table, count = call.arguments[:2]
    rows = table.ravel().view(np.int64).reshape(count, -1)
    return list(zip(np.diff(rows[:, 0], append=call.groups).tolist(), rows[:, 1:].tolist()))
