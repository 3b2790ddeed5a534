"""Where a network's time goes."""

from __future__ import annotations

import time
from collections import Counter
from typing import Any

from nnet.graph.graph import Graph


class Profile:
    """Set as `network.profile`. It waits for the device after every component, which prevents their fusion."""

    def __init__(self, network: Graph) -> None:
        self._device, self._types = network.device, {name: each.type for name, each in network.components.items()}
        self.seconds: Counter[tuple[str, str]] = Counter()
        self.flops: Counter[str] = Counter()
        self._time, self._flops = time.perf_counter(), self._device.flops

    def lap(self, name: str, phase: str) -> None:
        """Charge what has happened since the last lap to this component."""
        self._device.synchronize()
        now, flops, name = time.perf_counter(), self._device.flops, name or "(the rest)"
        self.seconds[name, phase or "forward"] += now - self._time  # type: ignore[assignment]
        self.flops[name] += flops - self._flops
        self._time, self._flops = now, flops

    def report(self) -> str:
        self.lap("", "")
        times = {name: [self.seconds[name, phase] for phase in ("forward", "backward")] for name in self.flops}
        rows: list[tuple[Any, ...]] = [(name, *times[name], self.flops[name]) for name in times]
        rows.sort(key=lambda row: -row[1] - row[2])
        rows.append(("total", *(sum(row[column] for row in rows) for column in (1, 2, 3))))
        width = max(len(row[0]) for row in rows) + 2
        lines = [f"{'component':<{width}}{'type':<32}{'forward s':>10}{'backward s':>12}{'GFLOPS':>9}"]
        for name, forward, backward, flops in rows:
            kind, rate = self._types.get(name, "").removesuffix("Component"), flops / (forward + backward) / 1e9
            lines.append(f"{name:<{width}}{kind:<32}{forward:10.3f}{backward:12.3f}{f'{rate:9.1f}' * (flops > 0)}")
        return "\n".join(lines)
