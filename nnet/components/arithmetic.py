"""Scale and add for the fields of a component, by their roles."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TypeVar

from nnet.components.fields import Field, Role
from nnet.components.tally import Tally
from nnet.devices import Expr, Matrix, assign, equal, kernel, maximum, sqrt, where
from nnet.devices.replay.recording import Number, on_host

Value = TypeVar("Value", float, Tally, Matrix)


@kernel
def _blend(mine: Expr, my_share: Expr, theirs: Expr, their_share: Expr, rms: bool) -> Expr:
    if rms:
        both = sqrt(maximum(mine * mine * my_share + theirs * theirs * their_share, 0))
    else:
        both = mine * my_share + theirs * their_share
    return where(equal(their_share, 0), mine, both)


def _scaled(value: Value, factor: float) -> Value:
    """A float, or the same Tally or Matrix after scaling. A factor of 0 clears even a NaN."""
    if isinstance(value, Matrix):
        assign(value, value if factor else 0.0, factor)
    elif isinstance(value, Tally):
        value.scale(factor)
    else:
        value = value * factor if factor else 0.0
    return value


def _summed(value: Value, alpha: float, other: Value) -> Value:
    """value + alpha * other, in place where that is possible. An empty matrix counts as zeros."""
    if isinstance(value, Matrix) and isinstance(other, Matrix):
        if other.size:
            total = value if value.size else value.device.zeros(*other.shape)
            assign(total, other, alpha, add=True)
            return total  # type: ignore[return-value]
    elif isinstance(value, Tally) and isinstance(other, Tally):
        value.add(alpha, other)
    else:
        value += alpha * other
    return value


def count_rows(
    owner: object, count: str, rows: float, is_sampled: Callable[[], object] | None = None
) -> Sequence[Number]:
    """Add to the attribute named `count`. Returns the shares of the old rows and of the new, for `blended`.

    If `is_sampled` says no, the new rows are not counted, and their share is 0.
    """

    def add_to_count() -> tuple[float, float]:
        if is_sampled and not is_sampled():
            return 1.0, 0.0
        before = getattr(owner, count)
        setattr(owner, count, before + rows)
        return _shares(before, rows)

    return on_host(add_to_count)


def _shares(count: float, other_count: float) -> tuple[float, float]:
    """The weight of each mean in the mean of both. If the counts cancel, the means are simply added."""
    whole = (count + other_count) or 1.0
    return count / whole, other_count / whole


def blended(mean: Matrix, other: Matrix, shares: Sequence[Number], rms: bool = False) -> Matrix:
    """The mean over both sets of rows, in place unless `mean` is empty."""
    mean = mean if mean.size else mean.device.zeros(*other.shape)
    _blend(mean, shares[0], other, shares[1], rms, out=mean)
    return mean


def _mean_of_both(mean: Matrix, count: float, other: Matrix, other_count: float, rms: bool) -> Matrix:
    if other.size and (other_count or not mean.size):
        return blended(mean, other, _shares(count, other_count), rms)
    return mean


def scale_fields(owner: object, fields: list[Field], factor: float, roles: tuple[Role, ...]) -> None:
    if factor == 0:  # a mean is untouched by any other factor
        roles = (*roles, Role.MEAN, Role.RMS)
    for entry in fields:
        if entry.role in roles:
            setattr(owner, entry.name, _scaled(getattr(owner, entry.name), factor))


def add_fields(owner: object, fields: list[Field], alpha: float, other: object) -> None:
    for entry in fields:  # the means first, while their counts are the old ones
        if entry.role in (Role.MEAN, Role.RMS):
            mine = getattr(owner, entry.name), getattr(owner, entry.count)
            theirs = getattr(other, entry.name), alpha * getattr(other, entry.count)
            setattr(owner, entry.name, _mean_of_both(*mine, *theirs, rms=entry.role is Role.RMS))
    for entry in fields:
        if entry.role in (Role.PARAMETER, Role.SUM):
            setattr(owner, entry.name, _summed(getattr(owner, entry.name), alpha, getattr(other, entry.name)))
