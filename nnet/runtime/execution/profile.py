"""Where a network's time goes."""

from __future__ import annotations

import time
from collections import Counter, defaultdict
from collections.abc import Hashable
from typing import NamedTuple

from nnet.components.contract.protocols import is_replayable
from nnet.graph.graph import Graph


class _Cost(NamedTuple):
    name: str
    forward_seconds: float
    backward_seconds: float
    flops: int

    @property
    def seconds(self) -> float:
        return self.forward_seconds + self.backward_seconds


class Profile:
    """The time of each component; see `Network.profiled`. It waits for the device after each, so nothing is fused."""

    def __init__(self, network: Graph) -> None:
        self._device = network.device
        self._types = {name: component.type for name, component in network.components.items()}
        self.seconds: dict[tuple[str, str], float] = defaultdict(float)  # by component and phase
        self.flops: Counter[str] = Counter()
        self.shapes: Counter[Hashable] = Counter()  # how many forward passes had each (plan, sequences)
        self._never_replayed = [name for name, each in network.components.items() if not is_replayable(each)]
        self._time_at_lap = time.perf_counter()
        self._flops_at_lap = self._device.flops

    def lap(self, name: str = "(the rest)", phase: str = "forward") -> None:
        """Charge what has happened since the last lap to this component."""
        self._device.synchronize()
        now, flops = time.perf_counter(), self._device.flops
        self.seconds[name, phase] += now - self._time_at_lap
        self.flops[name] += flops - self._flops_at_lap
        self._time_at_lap, self._flops_at_lap = now, flops

    def report(self) -> str:
        """A table, with the slowest component first."""
        self.lap()
        costs = [
            _Cost(name, self.seconds[name, "forward"], self.seconds[name, "backward"], flops)
            for name, flops in self.flops.items()
        ]
        costs.sort(key=lambda cost: -cost.seconds)
        forward = sum(cost.forward_seconds for cost in costs)
        backward = sum(cost.backward_seconds for cost in costs)
        costs.append(_Cost("total", forward, backward, self.flops.total()))

        width = max(len(cost.name) for cost in costs) + 2
        lines = [f"{'component':<{width}}{'type':<32}{'forward s':>10}{'backward s':>12}{'GFLOP':>9}{'GFLOPS':>9}"]
        for cost in costs:
            kind = self._types.get(cost.name, "").removesuffix("Component")
            line = f"{cost.name:<{width}}{kind:<32}{cost.forward_seconds:10.3f}{cost.backward_seconds:12.3f}"
            if cost.flops:
                line += f"{cost.flops / 1e9:9.2f}{cost.flops / cost.seconds / 1e9:9.1f}"
            lines.append(line)
        return "\n".join([*lines, *self._obstacles_to_replay()])

    def _obstacles_to_replay(self) -> list[str]:
        """Lines about what would prevent replay in an ordinary run, which the table cannot show."""
        lines = [f"{self.shapes.total()} passes had {len(self.shapes)} shapes; only one that recurs can be replayed"]
        if self._never_replayed:
            names = ", ".join(f"'{name}'" for name in self._never_replayed)
            lines.append(f"no pass can be replayed, as the Python of {names} has to run each time")
        return lines
