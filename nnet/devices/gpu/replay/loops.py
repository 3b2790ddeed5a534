"""A loop's calls, worked out for any iteration from those of the first two."""

from __future__ import annotations

from numbers import Integral

from nnet.devices.gpu.calls import DeviceCall, launch_all


class LoopCalls:
    """From one iteration to the next only integer arguments change, each by its own step."""

    def __init__(self, iterations: int, first: list[DeviceCall], second: list[DeviceCall]) -> None:
        self.iterations = iterations
        self._first = first
        self._steps = [_steps(*calls) for calls in zip(first, second, strict=True)]

    def __len__(self) -> int:
        return self.iterations * len(self._first)

    def iteration(self, number: int) -> list[DeviceCall]:
        calls = []
        for call, steps in zip(self._first, self._steps):
            arguments = call.arguments.copy()
            for place, step in steps:
                arguments[place] += number * step
            calls.append(DeviceCall(call.launch, call.groups, arguments, call.program))
        return calls

    def launch(self) -> None:
        for number in range(self.iterations):
            launch_all(self.iteration(number))


def _steps(first: DeviceCall, second: DeviceCall) -> list[tuple[int, int]]:
    """The place of each argument that moves, and how far."""
    pairs = enumerate(zip(first.arguments, second.arguments, strict=True))
    return [(place, int(new - old)) for place, (old, new) in pairs if isinstance(old, Integral) and new != old]
