"""The learning rates and dropout proportions of each step of a run."""

from __future__ import annotations

import numpy as np

from nnet.network import Network
from nnet.optim import DropoutSchedule, exponential_decay
from nnet.training.options import TrainOptions


class Schedule:
    """As in Kaldi, N ranks take N times the learning rate, as averaging then divides their changes by N."""

    def __init__(self, network: Network, options: TrainOptions, steps: int, ranks: int) -> None:
        self._network, self._options, self._last_step, self._ranks = network, options, max(1, steps - 1), ranks
        self._dropout = DropoutSchedule(options.dropout_schedule)
        self._own_rates = {
            name: each.learning_rate * bool(each.learning_rate_factor) for name, each in network.updatable().items()
        }

    def rate(self, step: int) -> float | None:
        """None if each component keeps its own."""
        first, last = self._options.learning_rate, self._options.final_learning_rate
        return exponential_decay(first, last, step / self._last_step) if first and last else first

    def apply(self, step: int) -> None:
        rate = self.rate(step)
        for name, component in self._network.updatable().items():
            if rate is None or not self._own_rates[name]:  # a component that starts with a rate of 0 stays frozen
                component.learning_rate = self._own_rates[name] * self._ranks
            else:
                component.set_learning_rate(rate * self._ranks)
        for name, component in self._network.components.items():
            if hasattr(component, "dropout_proportion"):
                proportion = self._dropout.proportion(name, step / self._last_step)
                if proportion is not None:
                    component.dropout_proportion = float(np.float32(proportion))
