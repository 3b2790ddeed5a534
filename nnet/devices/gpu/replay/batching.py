"""One launch for many independent calls to a program, whose arguments are then the rows of a table.

A row starts with the first of its call's work-groups. Every entry has 64 bits, and a float is in the low half.
CUDA's table holds the addresses of buffers. OpenCL's buffers have none, so there they are passed as arguments,
and the table holds their numbers.
"""

from __future__ import annotations

import struct
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from nnet.devices.gpu.calls import DeviceCall
from nnet.devices.gpu.codegen.program import FLOAT, INDEX, POINTER, Program

BUFFER_SLOTS = 96  # OpenCL promises 1,024 bytes of arguments


def batch_program(program: Program, slots: int) -> Program:
    """Arguments: the table, the number of its rows, and `slots` buffers. With no slots, the table has addresses."""
    width = 1 + len(program.parameters)
    head = f"""\
GLOBAL const Index* batch_row = (GLOBAL const Index*)batch_table;
for (Index span = batch_size; span > 1; span -= span / 2)
    if (batch_row[span / 2 * {width}] <= group) batch_row += span / 2 * {width};
group -= batch_row[0];"""
    lines = [head]
    if slots:  # through shared memory, as arguments cannot be indexed
        lines += [f"{POINTER} SHARED batch_buffers[{slots}];", "if (LANE == 0) {"]
        lines += [f"batch_buffers[{slot}] = batch_buffer{slot};" for slot in range(slots)]
        lines += ["}", "BARRIER;" if program.lanes > 1 else ""]
    readers = {
        INDEX: "{}",
        FLOAT: "AS_FLOAT((unsigned){})",
        POINTER: "batch_buffers[{}]" if slots else f"({POINTER}){{}}",
    }
    for column, (kind, name) in enumerate(program.parameters, start=1):
        lines.append(f"{kind} const {name} = {readers[kind].format(f'batch_row[{column}]')};")
    parameters = [(POINTER, "batch_table"), (INDEX, "batch_size")]
    parameters += [(POINTER, f"batch_buffer{slot}") for slot in range(slots)]
    body = "\n".join([*lines, program.body])
    return Program(f"{program.name}_batch", program.lanes, parameters, body, program.shared_floats, program.formats)


def argument_table(program: Program, calls: list[DeviceCall], locate: Callable[[Any], int]) -> np.ndarray:
    """`locate` gives a buffer's address, or its slot."""
    encoders: dict[str, Callable[[Any], int]] = {INDEX: int, FLOAT: _bits, POINTER: locate}
    rows, first_group = [], 0
    for call in calls:
        entries = [encoders[kind](value) for (kind, _), value in zip(program.parameters, call.arguments, strict=True)]
        rows.append([first_group, *entries])
        first_group += call.groups
    return np.array(rows, np.int64)


def _bits(value: float) -> int:
    return int.from_bytes(struct.pack("<f", value), "little")


def buffers_of(program: Program, calls: list[DeviceCall]) -> list[Any]:
    """The buffers among the calls' arguments, each once."""
    places = [place for place, (kind, _) in enumerate(program.parameters) if kind == POINTER]
    return list({id(call.arguments[place]): call.arguments[place] for call in calls for place in places}.values())


def within_slots(program: Program, calls: list[DeviceCall]) -> Iterator[list[DeviceCall]]:
    """The calls, in runs whose buffers fit the slots."""
    run: list[DeviceCall] = []
    taken: set[int] = set()
    for call in calls:
        needed = {id(buffer) for buffer in buffers_of(program, [call])}
        if run and len(taken | needed) > BUFFER_SLOTS:
            yield run
            run, taken = [], set()
        run.append(call)
        taken |= needed
    yield run
