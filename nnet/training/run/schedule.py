"""The learning rates and dropout proportions of each step of a run."""

from __future__ import annotations

import logging
from collections.abc import Mapping

import numpy as np

from nnet.components import Component, Property, UpdatableComponent
from nnet.components.contract.protocols import HasDropout
from nnet.components.contract.updatable import trained_leaves
from nnet.errors import ConfigError
from nnet.optim import DropoutSchedule, exponential_decay
from nnet.training.options import TrainOptions

log = logging.getLogger("nnet")


class StepSchedule:
    """As in Kaldi, N ranks take N times the learning rate, as averaging then divides their changes by N.

    A component that starts with a rate or a factor of 0 is `frozen`, as all are in a run at a rate of 0.
    """

    def __init__(self, components: Mapping[str, Component], options: TrainOptions, steps: int, ranks: int) -> None:
        self._options, self._last_step, self._ranks = options, max(1, steps - 1), ranks
        self._dropout = DropoutSchedule(options.dropout_schedule)
        self._with_dropout = {name: each for name, each in components.items() if isinstance(each, HasDropout)}
        self._updatable = {
            name: each
            for name, each in components.items()
            if isinstance(each, UpdatableComponent) and Property.UPDATABLE in each.properties
        }
        self._own_rates = {  # a container has a rate, and so has each of its members
            name: [(member, member.learning_rate) for member in (each, *trained_leaves(each))]
            for name, each in self._updatable.items()
        }
        self.frozen = {
            name
            for name, each in self._updatable.items()
            if 0 in (each.learning_rate, each.learning_rate_factor, options.learning_rate)
        }
        self.learning = {name: each for name, each in self._updatable.items() if name not in self.frozen}

    def report(self) -> None:
        """Say which components a rate of 0 from an earlier run freezes. It is an error if nothing is left to learn."""
        held = [name for name, each in self._updatable.items() if name in self.frozen and each.learning_rate_factor]
        if held and self._options.learning_rate != 0:
            message = (
                f"{len(held)} of {len(self._updatable)} components, such as '{held[0]}', are frozen by their own "
                "learning rate of 0; --edits='set-learning-rate learning-rate=0.001' frees them"
            )
            if not self.learning:
                raise ConfigError(f"nothing would be trained: {message}")
            log.info("%s", message)

    def rate(self, step: int) -> float | None:
        """The run's learning rate at this step; None if each component keeps its own."""
        first, last = self._options.learning_rate, self._options.final_learning_rate
        return exponential_decay(first, last, step / self._last_step) if first and last else first

    def apply(self, step: int) -> None:
        rate = self.rate(step)
        for name, component in self._updatable.items():
            if name in self.frozen:
                component.set_learning_rate(0.0)
            elif rate is None:
                self._set_own_rate(name, self._ranks)
            else:
                component.set_learning_rate(rate * self._ranks)
        for name, dropout in self._with_dropout.items():
            proportion = self._dropout.proportion(name, step / self._last_step)
            if proportion is not None:
                dropout.dropout_proportion = float(np.float32(proportion))

    def finish(self) -> None:
        """A run with no rate of its own, or one of 0, must not freeze or speed up the runs that follow it."""
        if not self._options.learning_rate:
            for name, component in self._updatable.items():
                if component.learning_rate_factor:
                    self._set_own_rate(name, 1)

    def _set_own_rate(self, name: str, factor: int) -> None:
        for member, rate in self._own_rates[name]:
            member.learning_rate = rate * factor
