"""Drawing a component at random, and running every check on it."""

from __future__ import annotations

import zlib
from typing import Any, NamedTuple

import numpy as np

from nnet.components import Component, Property
from nnet.devices import Device, get_device
from nnet.testing import function_checks, state_checks
from nnet.testing.trial import CheckError, Trial

CHECKS = [*state_checks.CHECKS, *function_checks.CHECKS]


class Failure(NamedTuple):
    check: str
    complaint: str
    config: dict[str, Any]

    def __str__(self) -> str:
        settings = " ".join(
            f"{key.replace('_', '-')}={value}" for key, value in self.config.items() if value is not None
        )
        return f"{self.check}: {self.complaint} [{settings}]"


def check_component(kind: type[Component], device: str | Device = "cpu", seed: int = 0, draw: int = 0) -> list[Failure]:
    """What is wrong with one random component of this class. The same seed and draw give the same verdict."""
    entropy = [seed % 2**64, draw, zlib.crc32(kind.__name__.encode())]
    rng, config = np.random.default_rng(entropy), {}
    try:
        config = kind.random_config(rng)
        component = _used(kind(device=get_device(device), rng=rng, **config), rng)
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


def _used(component: Any, rng: np.random.Generator) -> Component:
    """With statistics in it, and parameters that have left their starting values."""
    trial, has = Trial(component, 65, rng), component.properties
    if Property.UPDATABLE in has:
        component.perturb(0.1, rng)
    test_mode = getattr(component, "test_mode", False)
    if test_mode:
        component.test_mode = False
    call, change = trial.call(component), component.copy()
    component.propagate(x := component.device.matrix(trial.x), y := component.device.zeros(*trial.dy.shape), call)
    component.store_stats(x, y, call)
    change.scale(0.0)
    trial.run(component, to_update=change)
    component.add(1.0, change)
    if test_mode:
        component.test_mode = True
    return component
