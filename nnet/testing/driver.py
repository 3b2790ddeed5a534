"""Drawing a component at random, and running every check on it."""

from __future__ import annotations

import zlib
from typing import NamedTuple

import numpy as np

from nnet.components import Component
from nnet.components.contract.protocols import HasTestMode
from nnet.components.options import Keywords
from nnet.devices import Device, get_device
from nnet.testing import function_checks, replay_check, state_checks
from nnet.testing.trial import CheckError, Trial, as_trained

CHECKS = [*state_checks.CHECKS, *function_checks.CHECKS, replay_check.replay]


class Failure(NamedTuple):
    """Which check failed and why, with the keywords of the component."""

    check: str
    complaint: str
    config: Keywords

    def __str__(self) -> str:
        settings = [f"{key.replace('_', '-')}={value}" for key, value in self.config.items() if value is not None]
        return f"{self.check}: {self.complaint} [{' '.join(settings)}]"


def check_component(kind: type[Component], device: str | Device = "cpu", seed: int = 0, draw: int = 0) -> list[Failure]:
    """What is wrong with one random component of this class. The same seed and draw give the same result."""
    entropy = [int(seed) % 2**64, int(draw), zlib.crc32(kind.__name__.encode())]
    rng = np.random.default_rng(entropy)
    config: Keywords = {}
    try:
        config = kind.random_config(rng)
        component = kind(device=get_device(device), rng=rng, **config)
        _put_to_use(component, rng)
    except Exception as error:
        return [Failure("setting up", _complaint(error), config)]
    failures = []
    for number, check in enumerate(CHECKS):
        try:
            check(component, np.random.default_rng([*entropy, number]))
        except Exception as error:
            failures.append(Failure(check.__name__.replace("_", " "), _complaint(error), config))
    return failures


def _complaint(error: Exception) -> str:
    if isinstance(error, CheckError):
        return str(error)
    hint = " (do the flags say what backprop needs?)" if "None" in str(error) else ""
    return f"{type(error).__name__}: {error}{hint}"


def _put_to_use(component: Component, rng: np.random.Generator) -> None:
    """Give it statistics, even in test mode, and parameters that have left their starting values."""
    if isinstance(component, HasTestMode) and component.test_mode:
        component.test_mode = False
        _put_to_use(component, rng)
        component.test_mode = True
        return
    trial = Trial(component, 65, rng)
    if trained := as_trained(component):
        trained.perturb(0.1, rng)
    change = component.copy()
    change.scale(0.0)
    trial.store_stats(component)
    trial.run(component, to_update=change)
    component.add(1.0, change)
