"""Record once, and replay. The caller writes its routine once, as sections with its own work between them:

    with replays.run(key) as run:
        outputs = run.section(forward, {"input": array})
        run.section(backward, derivatives_of(outputs))

The first `patience` times that a key is seen, the functions simply run. Then they run and are recorded, and from then
on their commands are replayed without them. The results are the same, bit for bit.
"""

from __future__ import annotations

import operator
import threading
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple, TypeAlias

import numpy as np

from nnet.devices.device import Command, Device, Matrix
from nnet.devices.operations import assign, copy
from nnet.devices.replay.recording import VARIABLES, CommandList, Handover, HostFunction, is_recording
from nnet.devices.replay.workspace import Placement, Workspace, place

Section: TypeAlias = Callable[[dict[str, Matrix]], dict[str, Matrix]]
Inputs: TypeAlias = Mapping[str, Matrix | np.ndarray]
Watched: TypeAlias = Callable[[], list[object]]

_KEYS_KEPT = 256
_SMALL_WORKSPACE = 1 << 21  # numbers
_LARGE_WORKSPACE = 1 << 26
_FEW_COMPILED = 2  # recordings
_SMALL_SHARE = 0.25


class Run:
    """One run of a routine. This base class just calls the functions, and records nothing."""

    def __init__(self, device: Device) -> None:
        self.device = device

    def section(self, function: Section, inputs: Inputs) -> dict[str, Matrix]:
        """`function(inputs)`, which may overwrite them. Its outputs last until the next section, or the run's end."""
        return function({name: x if isinstance(x, Matrix) else self.device.matrix(x) for name, x in inputs.items()})


class _RecordedRun(Run):
    def __init__(self, recording: CommandList) -> None:
        super().__init__(recording.device)
        self._recording = recording

    def section(self, function: Section, inputs: Inputs) -> dict[str, Matrix]:
        copies = {name: copy(x) if isinstance(x, Matrix) else self.device.matrix(x) for name, x in inputs.items()}
        return self._recording.section(function, copies)


class _CompiledSection(NamedTuple):
    inputs: dict[str, Matrix]
    host_functions: list[HostFunction]
    replay: Callable[[], None]
    outputs: dict[str, Matrix]

    def run(self, inputs: Inputs) -> dict[str, Matrix]:
        for name, x in _set_apart(inputs, self.inputs).items():
            if isinstance(x, Matrix):
                assign(self.inputs[name], x)
            else:
                self.inputs[name].set(x)
        variables = [value for host_function in self.host_functions for value in host_function()]
        if variables:
            self.inputs[VARIABLES].set(variables)
        self.replay()
        return dict(self.outputs)


class _ReplayedRun(Run):
    def __init__(self, device: Device, sections: list[_CompiledSection]) -> None:
        super().__init__(device)
        self._sections = iter(sections)

    def section(self, function: Section, inputs: Inputs) -> dict[str, Matrix]:
        return next(self._sections).run(inputs)


def _set_apart(inputs: Inputs, places: dict[str, Matrix]) -> Inputs:
    """An input may be an output of the last section, in memory that is about to be filled, and is then copied."""
    buffers = {place.buffer for place in places.values()}
    return {name: copy(x) if isinstance(x, Matrix) and x.buffer in buffers else x for name, x in inputs.items()}


class Recorded:
    """A recording, which is optimised when it is first replayed, and compiled whenever it has new memory."""

    def __init__(self, recording: CommandList) -> None:
        self._device, self._commands = recording.device, recording.commands
        self._host_functions, self.flops = recording.host_functions, recording.flops
        self.sections: list[_CompiledSection] | None = None

    @cached_property
    def placement(self) -> Placement:
        from nnet.devices.replay.rewrites.sequence import rewritten  # a short job replays nothing

        self._commands = self._device.arrange(rewritten(self._commands))
        return place(self._commands)

    def compile(self, workspace: Workspace) -> list[_CompiledSection]:
        placement = self.placement
        bound = _sections_of(workspace.bind(self._commands, placement))
        return [
            _CompiledSection(before.given, host_functions, self._device.compile(commands), after.taken)
            for (before, commands, after), host_functions in zip(bound, self._host_functions, strict=True)
        ]


def _sections_of(commands: list[Command]) -> Iterator[tuple[Handover, list[Command], Handover]]:
    handovers = [(position, command) for position, command in enumerate(commands) if isinstance(command, Handover)]
    for (start, before), (stop, after) in pairwise(handovers):
        yield before, commands[start + 1 : stop], after


class Replica:
    """Replays recordings of one section in a workspace of its own, while other threads replay them in theirs."""

    def __init__(self, device: Device) -> None:
        self._device, self._workspace = device, Workspace(device)
        self._compiled: dict[Recorded, list[_CompiledSection]] = {}

    def replay(self, recorded: Recorded, inputs: Inputs) -> dict[str, Matrix]:
        """The outputs last until the next call."""
        if recorded not in self._compiled:
            if not self._workspace.fits(recorded.placement):
                self._compiled.clear()
                self._workspace.release()
            self._compiled[recorded] = recorded.compile(self._workspace)
        self._device.flops += recorded.flops
        return self._compiled[recorded][0].run(inputs)


@dataclass
class _History:
    """What has happened to one key so far."""

    plain_runs_left: int
    failures: int = 0  # recordings that could not be replayed, or were evicted
    replayable: Recorded | None = None


class Replays:
    """The recordings of one routine, by key.

    `patience` is how often a key runs before it is worth recording. The `kept` recordings that were used last stay.
    """

    def __init__(self, device: Device, patience: int = 1, kept: int = 16) -> None:
        self._device = device
        self._patience, self._kept = patience, kept
        self._objects: list[object] = []
        self._histories: dict[Hashable, _History] = {}  # the latest used is last
        self._workspace = Workspace(device)
        self._largest_size = 0  # of the runs that it has served
        self._in_use = threading.Lock()
        self.replays = 0  # how many runs have been replayed

    @contextmanager
    def run(self, key: Hashable | None, watched: Watched = list, size: int = 0) -> Iterator[Run]:
        """The key says all that the commands depend on, except for the objects that `watched` lists, such as the
        attributes of components. When any of those is replaced, all recordings are dropped.

        A key of None is never recorded. Nor is a run that begins during another. `size` is any measure of the run's
        memory, such as the numbers in its input.
        """
        if is_recording() or not self._in_use.acquire(blocking=False):
            yield Run(self._device)
            return
        try:
            history = None if key is None else self._history(key, watched)
            if history and history.replayable:
                self._largest_size = max(self._largest_size, size)
                yield self._replayed(history.replayable)
                return
            if self._should_make_room(size):
                self.release()
            if history is None or history.plain_runs_left:
                yield Run(self._device)
                if history:
                    history.plain_runs_left -= 1
            else:
                recording = CommandList(self._device)
                yield _RecordedRun(recording)
                self._keep(recording, history, watched)
        finally:
            self._in_use.release()

    def recorded(self, key: Hashable | None, watched: Watched = list) -> Recorded | None:
        """For a `Replica` to replay: the recording that `run` would replay now, if there is one."""
        if key is None or not self._in_use.acquire(blocking=False):
            return None
        try:
            recorded = self._history(key, watched).replayable
            if recorded and recorded.placement:  # so it is optimised here, by one thread
                self.replays += 1
            return recorded
        finally:
            self._in_use.release()

    def _should_make_room(self, size: int) -> bool:
        """A run that is not replayed needs as much memory again as the workspace, unless that is released.

        But every recording must then be compiled again. With many shapes, that would go on at almost every run.
        """
        if self._workspace.size <= _SMALL_WORKSPACE or size < _SMALL_SHARE * self._largest_size:
            return False
        compiled = sum(bool(each.replayable and each.replayable.sections) for each in self._histories.values())
        return compiled <= _FEW_COMPILED or self._workspace.size > _LARGE_WORKSPACE

    def release_if_idle(self) -> None:
        if self._in_use.acquire(blocking=False):
            self.release()
            self._in_use.release()

    def release(self) -> None:
        """Give the workspace back to the device's pool. The recordings stay."""
        for history in self._histories.values():
            if history.replayable:
                history.replayable.sections = None
        self._workspace.release()

    def _is_unchanged(self, watched: Watched) -> bool:
        before, self._objects = self._objects, watched()
        return len(before) == len(self._objects) and all(map(operator.is_, before, self._objects))

    def _history(self, key: Hashable, watched: Watched) -> _History:
        if not self._is_unchanged(watched):
            self._histories.clear()
        history = self._histories[key] = self._histories.pop(key, _History(self._patience))
        if len(self._histories) > _KEYS_KEPT:
            del self._histories[next(iter(self._histories))]
        return history

    def _replayed(self, replayable: Recorded) -> Run:
        if replayable.sections is None:
            if not self._workspace.fits(replayable.placement):
                self.release()
            replayable.sections = replayable.compile(self._workspace)
        self._device.flops += replayable.flops
        self.replays += 1
        return _ReplayedRun(self._device, replayable.sections)

    def _keep(self, recording: CommandList, history: _History, watched: Watched) -> None:
        """After each failure or eviction, a key waits twice as long, so that little time goes on recording in vain."""
        recording.finish()
        if not self._is_unchanged(watched):
            self._histories.clear()
        elif recording.can_replay:
            history.replayable = Recorded(recording)
            recorded = [each for each in self._histories.values() if each.replayable]
            if len(recorded) > self._kept:
                _back_off(recorded[0])
        else:
            _back_off(history)


def _back_off(history: _History) -> None:
    history.replayable = None
    history.plain_runs_left = 2**history.failures - 1
    history.failures += 1
