"""A list of commands, made ready to be launched again and again."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from typing import Any, Protocol

from nnet.devices.commands import Gather, Launch, Loop, matrices_of
from nnet.devices.device import Command, Matrix, Product
from nnet.devices.gpu.calls import DeviceCall, Launcher, Replay, Routine, Target
from nnet.devices.gpu.codegen.kernel_code import kernel_text
from nnet.devices.gpu.codegen.program import Program
from nnet.devices.gpu.lowering import Lowering
from nnet.devices.gpu.products import suits_blas
from nnet.devices.gpu.replay.batching import BUFFER_SLOTS, argument_table, buffers_of, within_slots
from nnet.devices.gpu.replay.loops import LoopCalls
from nnet.devices.gpu.replay.schedule import Batch, batched
from nnet.devices.resources.guard import Guard

MAX_UNROLLED = 2048  # calls of a loop that are listed; a longer loop works its calls out as it runs
# The commands that may be reordered. Any other keeps its place: a sum over arcs, say, or a point where the host reads
# results and writes new inputs.
_MOVABLE = (Launch, Gather, Product, Loop)


class ReplayTarget(Target, Protocol):
    """What a replay needs of a device."""

    guard: Guard
    address_of: Callable[[Any], int] | None

    def batch_routine(self, program: Program) -> Routine | None: ...

    def bind(self, calls: list[DeviceCall]) -> Replay: ...


def arrange(commands: list[Command], has_blas: bool) -> list[Command]:
    """Reorder the commands so that independent ones of one program form a `Batch`, which takes a single launch."""
    barriers = [number for number, command in enumerate(commands) if not isinstance(command, _MOVABLE)]
    return batched(commands, [_kind(command, has_blas) for command in commands], barriers)


def _kind(command: Command, has_blas: bool) -> Hashable | None:
    """A key that is equal for commands that can share a launch. None for a command that cannot."""
    if isinstance(command, Launch):
        return kernel_text(command.trace), *(matrix.storage_type for matrix in matrices_of(command))
    if isinstance(command, Gather):
        return Gather, command.axis
    if isinstance(command, Product) and not (has_blas and suits_blas(command)):
        return Product
    return None


class CompiledList:
    """Call it to replay the commands. It keeps their matrices alive, and the tables of its batches."""

    def __init__(self, device: ReplayTarget, commands: Sequence[Command]) -> None:
        self._device = device
        self._commands = list(commands)
        self._tables: list[Matrix] = []
        self._parts: list[Replay] = []
        self._unbound: list[DeviceCall] = []
        for command in commands:
            if isinstance(command, Loop):
                self._add_loop(command)
            else:
                self._add_batch(command.commands if isinstance(command, Batch) else [command])
        self._bind()

    def __call__(self) -> None:
        with self._device.guard:
            for part in self._parts:
                part()

    def _bind(self) -> None:
        if self._unbound:
            with self._device.guard:
                self._parts.append(self._device.bind(self._unbound))
        self._unbound = []

    def _add_loop(self, loop: Loop) -> None:
        calls = LoopCalls(loop.iterations, self._calls_in_order(loop.first), self._calls_in_order(loop.second))
        if len(calls) <= MAX_UNROLLED:
            self._unbound += [call for number in range(loop.iterations) for call in calls.iteration(number)]
        else:
            self._bind()
            self._parts.append(calls.launch)

    def _calls_in_order(self, commands: list[Command]) -> list[DeviceCall]:
        calls = []
        for command in commands:
            lowering = Lowering(self._device)
            lowering.run(command)
            calls += lowering.calls
        return calls

    def _add_batch(self, commands: list[Command]) -> None:
        lowering = Lowering(self._device)
        for command in commands:
            lowering.alongside(command)
        for stage in lowering.stages:
            alike: dict[Launcher, list[DeviceCall]] = defaultdict(list)
            for call in stage:
                alike[call.launch].append(call)
            for calls in alike.values():
                self._unbound += self._joined(calls)

    def _joined(self, calls: list[DeviceCall]) -> list[DeviceCall]:
        """Independent calls to one routine, as few as may be."""
        program, address_of = calls[0].program, self._device.address_of
        routine = self._device.batch_routine(program) if program and len(calls) > 1 else None
        if program is None or routine is None:
            return calls
        if address_of:
            return [self._table_call(routine, program, calls, address_of, [])]
        return [self._slot_call(routine, program, run) for run in within_slots(program, calls)]

    def _slot_call(self, routine: Routine, program: Program, calls: list[DeviceCall]) -> DeviceCall:
        if len(calls) == 1:
            return calls[0]
        buffers = buffers_of(program, calls)
        slots = {id(buffer): slot for slot, buffer in enumerate(buffers)}
        buffers += [buffers[0]] * (BUFFER_SLOTS - len(buffers))  # every argument must be set
        return self._table_call(routine, program, calls, lambda buffer: slots[id(buffer)], buffers)

    def _table_call(
        self,
        routine: Routine,
        program: Program,
        calls: list[DeviceCall],
        locate: Callable[[Any], int],
        buffers: list[Any],
    ) -> DeviceCall:
        table = self._device.upload_tables([argument_table(program, calls, locate)])
        self._tables.append(table)
        arguments = [table.buffer.storage, len(calls), *buffers]
        return DeviceCall(routine.launch, sum(call.groups for call in calls), arguments, routine.program)
