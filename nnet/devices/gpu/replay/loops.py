"""A loop's calls, worked out for any turn from those of the first two."""

from __future__ import annotations

from numbers import Integral

from nnet.devices.gpu.calls import DeviceCall, launch_all


class LoopCalls:
    """From turn to turn only offsets change, each by its own step."""

    def __init__(self, turns: int, first: list[DeviceCall], second: list[DeviceCall]) -> None:
        self.turns = turns
        self._first = first
        self._steps = [_steps(*calls) for calls in zip(first, second, strict=True)]

    def __len__(self) -> int:
        return self.turns * len(self._first)

    def turn(self, number: int) -> list[DeviceCall]:
        calls = []
        for call, steps in zip(self._first, self._steps):
            arguments = call.arguments.copy()
            for place, step in steps:
                arguments[place] += number * step
            calls.append(DeviceCall(call.launch, call.groups, arguments, call.program))
        return calls

    def launch(self) -> None:
        for number in range(self.turns):
            launch_all(self.turn(number))


def _steps(first: DeviceCall, second: DeviceCall) -> list[tuple[int, int]]:
    """The place of each argument that moves, and how far."""
    pairs = enumerate(zip(first.arguments, second.arguments, strict=True))
    return [(place, int(new - old)) for place, (old, new) in pairs if isinstance(old, Integral) and new != old]
