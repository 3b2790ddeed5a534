"""Checks on what a component holds: its formats, its copy and its arithmetic."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from nnet.components import Component, Property
from nnet.components.fields import Role
from nnet.components.tally import Tally
from nnet.devices import Matrix
from nnet.testing.trial import Trial, expect, expect_close


def _values(component: Component, *roles: Role) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for entry in component.fields:
        value = getattr(component, entry.name)
        if isinstance(value, list) and value and isinstance(value[0], Component):
            found |= {f"{n}.{k}": v for n, child in enumerate(value) for k, v in _values(child, *roles).items()}
        elif entry.role in roles:
            value = float(value) if isinstance(value, Tally) else value
            found[entry.name] = value.numpy() if isinstance(value, Matrix) else value
    return found


def _expect_same(twin: Component, component: Component, trial: Trial, what: str, tolerance: float) -> None:
    roles = [role for role in Role if role is not Role.LEGACY]
    theirs = _values(twin, *roles)
    for name, value in _values(component, *roles).items():
        if np.size(value) or np.size(theirs[name]):
            expect_close(theirs[name], value, f"{name} after {what}", tolerance)
    expect_close(trial.output(twin), trial.output(component), f"the output after {what}", 100 * tolerance)


def round_trip(component: Component, rng: np.random.Generator) -> None:
    trial = Trial(component, 9, rng)
    for binary, tolerance in ((True, 0.0), (False, 1e-6)):
        data, what = component.to_bytes(binary), f"a {'binary' if binary else 'text'} round trip"
        twin = Component.from_bytes(data, component.device)
        _expect_same(twin, component, trial, what, tolerance)
        expect(not binary or twin.to_bytes() == data, f"{what} changes the bytes")
    expect(component.info().startswith(component.type), "info does not start with the type")


def copy(component: Component, rng: np.random.Generator) -> None:
    before, twin = component.to_bytes(), component.copy()
    _expect_same(twin, component, Trial(component, 9, rng), "a copy", 0.0)
    twin.scale(0.0)
    expect(component.to_bytes() == before, "a copy shares its numbers with the original")


def scale_and_add(component: Component, rng: np.random.Generator) -> None:
    """Sums and parameters grow by the factor, and stored means stay."""
    scaled, summed = component.copy(), component.copy()
    scaled.scale(3.0)
    summed.add(2.0, component)
    growing = (Role.SUM, Role.PARAMETER) if Property.UPDATABLE in component.properties else (Role.SUM,)
    for what, result in (("scale", scaled), ("add", summed)):
        for roles, factor in ((growing, 3), ((Role.MEAN, Role.RMS), 1)):
            for (name, got), value in zip(_values(result, *roles).items(), _values(component, *roles).values()):
                expect_close(got, factor * value, f"{name} after {what}", 1e-5)
        for got, value in zip(result.parameters().values(), component.parameters().values()):
            expect_close(got.numpy(), 3 * value.numpy(), f"the parameters after {what}", 1e-5)


def parameter_vector(component: Any, rng: np.random.Generator) -> None:
    updatable = Property.UPDATABLE in component.properties
    expect(updatable == bool(component.parameters()), "UPDATABLE must be set exactly when there are parameters")
    if not updatable:
        return
    mine, twin = component.vectorize().astype(float), component.copy()
    other = rng.standard_normal(component.num_parameters)
    twin.unvectorize(other)
    expect_close(twin.vectorize(), other, "vectorize after unvectorize", 1e-6)
    expect_close(component.dot(twin), mine @ other, "the dot product", 1e-5, 1e-6 * np.abs(mine) @ np.abs(other))
    twin.perturb(0.5, 1)
    noise = np.random.default_rng(1).standard_normal(len(other))
    expect_close(twin.vectorize(), other + 0.5 * noise, "perturb", 1e-6)
    twin.set_as_gradient()
    expect(twin.is_gradient and twin.learning_rate == 1, "set_as_gradient must set is_gradient and a rate of 1")


CHECKS: list[Callable[[Any, np.random.Generator], None]] = [round_trip, copy, scale_and_add, parameter_vector]
