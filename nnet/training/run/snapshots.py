"""The numbers in a component as plain values, without the rounding of Kaldi's formats."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, TypeAlias

import numpy as np

from nnet.components import Component, UpdatableComponent
from nnet.components.contract.protocols import Container
from nnet.components.contract.updatable import trained_leaves
from nnet.components.fields import Field, Role
from nnet.devices import Matrix
from nnet.optim import Preconditioner

Numbers: TypeAlias = list[float | np.ndarray]  # one for each field, in the order of the field table

PARAMETERS = (Role.PARAMETER,)


def _fields(component: Component, roles: tuple[Role, ...]) -> Iterator[tuple[Component, Field]]:
    members: Sequence[Component] = trained_leaves(component) if isinstance(component, Container) else [component]
    for member in members:
        yield from ((member, entry) for entry in member.fields if entry.role in roles)


def numbers(component: Component, roles: tuple[Role, ...]) -> Numbers:
    values = (getattr(member, entry.name) for member, entry in _fields(component, roles))
    return [value.numpy() if isinstance(value, Matrix) else float(value) for value in values]


def set_numbers(component: Component, roles: tuple[Role, ...], values: Numbers) -> None:
    """Values that do not fit raise ValueError or TypeError. Statistics may be empty until they are first stored."""
    for (member, entry), value in zip(_fields(component, roles), values, strict=True):
        old = getattr(member, entry.name)
        axes = 2 if isinstance(old, Matrix) else 0
        if np.ndim(value) != axes or not np.isfinite(value).all():
            raise ValueError(entry.name)
        if isinstance(old, Matrix) and np.shape(value) != old.shape:
            is_unstored_statistic = entry.role is not Role.PARAMETER and 0 in (old.size, np.size(value))
            if not is_unstored_statistic:
                raise ValueError(entry.name)
        entry.put(member, value)


def set_to_multiple(component: Component, factor: float, other: Component) -> None:
    """In place, the component's parameters and statistics become `factor` times the other's."""
    component.scale(0.0)
    component.add(factor, other)


def is_finite(component: Component, roles: tuple[Role, ...]) -> bool:
    return all(np.isfinite(value).all() for value in numbers(component, roles))


def natural_gradient(component: UpdatableComponent) -> list[dict[str, Any]]:
    return [
        {
            name: {"settings": each.settings(), "state": each.state()}
            for name, each in member.accumulator.preconditioners.items()
        }
        for member in trained_leaves(component)
    ]


def set_natural_gradient(component: UpdatableComponent, saved: list[dict[str, Any]]) -> None:
    for member, preconditioners in zip(trained_leaves(component), saved, strict=True):
        member.accumulator.preconditioners.clear()
        for name, each in preconditioners.items():
            member.accumulator.preconditioners[name] = Preconditioner(**each["settings"])
            member.accumulator.preconditioners[name].restore(each["state"], member.device)
