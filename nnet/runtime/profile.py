"""Where a network's time goes."""

from __future__ import annotations

import time
from collections import Counter, defaultdict
from typing import NamedTuple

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
    """Set as `network.profile`. It waits for the device after every component, which prevents their fusion."""

    def __init__(self, network: Graph) -> None:
        self._device = network.device
        self._types = {name: component.type for name, component in network.components.items()}
        self.seconds: dict[tuple[str, str], float] = defaultdict(float)  # by component and phase
        self.flops: Counter[str] = Counter()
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
        lines = [f"{'component':<{width}}{'type':<32}{'forward s':>10}{'backward s':>12}{'GFLOPS':>9}"]
        for cost in costs:
            kind = self._types.get(cost.name, "").removesuffix("Component")
            line = f"{cost.name:<{width}}{kind:<32}{cost.forward_seconds:10.3f}{cost.backward_seconds:12.3f}"
            if cost.flops:
                line += f"{cost.flops / cost.seconds / 1e9:9.1f}"
            lines.append(line)
        return "\n".join(lines)
