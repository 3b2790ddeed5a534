"""Checks on what a component holds: its formats, its copy and its arithmetic."""

from __future__ import annotations

import numpy as np

from nnet.components import Component, Property
from nnet.components.contract.protocols import Container
from nnet.components.fields import Role
from nnet.components.tally import Tally
from nnet.testing.trial import Check, Trial, as_trained, expect, expect_close


def _values(component: Component, *roles: Role) -> dict[str, np.ndarray]:
    """The values of the fields that have these roles, in a component and its children."""
    found = {}
    children = component.children if isinstance(component, Container) else None
    for entry in component.fields:
        value = getattr(component, entry.name)
        if entry.role in roles and (children is None or value is not children):
            found[entry.name] = np.asarray(float(value) if isinstance(value, Tally) else value)
    for number, child in enumerate(children or [], 1):
        found |= {f"{number}.{name}": value for name, value in _values(child, *roles).items()}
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
        what = "a binary round trip" if binary else "a text round trip"
        data = component.to_bytes(binary)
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
        _expect_multiple(result, component, growing, 3, what)
        _expect_multiple(result, component, (Role.MEAN, Role.RMS), 1, what)
        for got, value in zip(result.parameters().values(), component.parameters().values()):
            expect_close(got.numpy(), 3 * value.numpy(), f"the parameters after {what}", 1e-5)


def _expect_multiple(result: Component, original: Component, roles: tuple[Role, ...], factor: int, what: str) -> None:
    got = _values(result, *roles)
    for name, value in _values(original, *roles).items():
        expect_close(got[name], factor * value, f"{name} after {what}", 1e-5)


def parameter_vector(component: Component, rng: np.random.Generator) -> None:
    trained = as_trained(component)
    expect(bool(trained) == bool(component.parameters()), "UPDATABLE must be set exactly when there are parameters")
    if not trained:
        return
    mine, twin = trained.vectorize().astype(float), trained.copy()
    other = rng.standard_normal(trained.num_parameters)
    twin.unvectorize(other)
    expect_close(twin.vectorize(), other, "vectorize after unvectorize", 1e-6)
    rounding = 1e-6 * float(np.abs(mine) @ np.abs(other))
    expect_close(trained.dot(twin), mine @ other, "the dot product", 1e-5, slack=rounding)
    twin.perturb(0.5, 1)
    noise = np.random.default_rng(1).standard_normal(len(other))
    expect_close(twin.vectorize(), other + 0.5 * noise, "perturb", 1e-6)
    twin.set_as_gradient()
    expect(twin.is_gradient and twin.learning_rate == 1, "set_as_gradient must set is_gradient and a rate of 1")


CHECKS: list[Check] = [round_trip, copy, scale_and_add, parameter_vector]
