"""Old names, until their last users have moved to `nnet.runtime.runner`."""

from __future__ import annotations

from typing import Any

from nnet.graph.graph import Graph
from nnet.runtime.precision.precisions import Precisions, available, fixed_precisions
from nnet.runtime.runner import Computation as Computation
from nnet.runtime.runner import ForwardResult

Pass = ForwardResult


class RunnableGraph(Graph):
    computation: Any

    @property
    def graph(self) -> Graph:
        return self

    def training_precisions(self, precision: str) -> Precisions:
        return fixed_precisions(self, available(self, precision, training=True))

    def ending_at(self, node: str) -> Any:
        return self if node == "output" else self.with_output(node)
