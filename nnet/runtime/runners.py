"""The runners that a network keeps: one for each output node and precision that it has been run with."""

from __future__ import annotations

from nnet.devices.precision import PRECISIONS
from nnet.errors import ConfigError
from nnet.graph.graph import Graph
from nnet.runtime.precision.precisions import Precisions, available, fixed_precisions
from nnet.runtime.runner import Runner


class Runners:
    def __init__(self, graph: Graph) -> None:
        """Nothing may edit the graph's nodes afterwards."""
        self._graph = graph
        self._precisions: dict[str, Precisions] = {}
        self._runners: dict[tuple[str, Precisions], Runner] = {}

    def get(self, node: str, precisions: Precisions) -> Runner:
        """The runner whose `output` is this node."""
        if (node, precisions) not in self._runners:
            graph = self._graph if node == "output" else self._graph.with_output(node)
            self._runners[node, precisions] = Runner(graph, precisions)
        return self._runners[node, precisions]

    def precisions(self, name: str) -> Precisions:
        """The precision of each layer at inference, when the user asks for the one of this name."""
        if name not in PRECISIONS:
            raise ConfigError(f"precision must be one of {', '.join(PRECISIONS)}, not {name!r}")
        if name not in self._precisions:
            self._precisions[name] = self._choose_precisions(available(self._graph, name))
        return self._precisions[name]

    def _choose_precisions(self, name: str) -> Precisions:
        if name not in ("int8", "bf16"):
            return fixed_precisions(self._graph, name)
        from nnet.runtime.precision.calibration import measured_precisions

        return measured_precisions(self._graph, name)
