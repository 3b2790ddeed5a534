"""One propagate and backprop on fixed numbers, which can be repeated in every way that a component's flags allow."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from nnet.components import Call, Component, Property, UpdatableComponent
from nnet.components.standalone import Arrangement
from nnet.devices import Device, Matrix
from nnet.indexes import distinct, find, pack


class TrialSize(NamedTuple):
    """How many values of t, x and n the outputs of a trial have."""

    times: int
    xs: int
    sequences: int


# By their number of rows, which straddle the widths of a CPU's vectors and of a GPU's tiles.
SIZES = {
    1: TrialSize(1, 1, 1),
    4: TrialSize(2, 2, 1),
    5: TrialSize(5, 1, 1),
    8: TrialSize(2, 1, 4),
    9: TrialSize(3, 3, 1),
    65: TrialSize(13, 1, 5),
}
_MARGIN = 7.0  # what surrounds a strided matrix


class CheckError(Exception):
    """A component does not do what it should."""


def expect(condition: object, complaint: str) -> None:
    if not condition:
        raise CheckError(complaint)


def expect_close(got: ArrayLike, wanted: ArrayLike, what: str, tolerance: float = 1e-4, slack: float = 0.0) -> None:
    """To `tolerance` times the largest number wanted (or 1, if that is larger), plus `slack`."""
    expect(np.shape(got) == np.shape(wanted), f"{what}: the shape is {np.shape(got)}, not {np.shape(wanted)}")
    error = np.abs(np.subtract(got, wanted, dtype=float)).max(initial=0)
    allowed = tolerance * np.abs(wanted).max(initial=1) + slack
    expect(error <= allowed, f"{what}: off by {error:.3g}, where {allowed:.3g} is allowed")


def as_float32(array: np.ndarray) -> np.ndarray:
    """Rounded to float32, so that every device starts from the same numbers."""
    return array.astype(np.float32).astype(np.float64)


class TrialResult(NamedTuple):
    y: np.ndarray
    dx: np.ndarray
    gradient: np.ndarray
    memo: object


class Trial:
    """A random x and dy for one component. The objective is sum(y * dy). `exact` goes into each `Call`."""

    def __init__(self, component: Component, rows: int, rng: np.random.Generator, exact: bool = False) -> None:
        times, xs, sequences = SIZES[rows]
        subsampling = rng.integers(1, 4)
        wanted = pack(np.arange(times)[:, None] * subsampling, np.arange(xs)).ravel()
        needs = component.needs(wanted)
        offered = distinct(needs)
        if component.computable(wanted, find(offered[1:], needs) >= 0).all():  # try it without an optional input
            offered = offered[1:]
        self.rows = Arrangement.of(component, offered, wanted, sequences)

        self.x = as_float32(component.random_input(rng, self.rows.inputs.rows))
        self.x[self.rows.sources < 0] = 0  # padding
        self.dy = np.zeros((self.rows.outputs.rows, component.output_dim))
        self.dy[self.rows.results] = as_float32(rng.standard_normal((len(self.rows.results), component.output_dim)))
        self.seed = int(rng.integers(1 << 30))
        self.exact = exact

    def call(self, component: Component, training: bool = True, seed: int = 0) -> Call:
        layout = component.layout(self.rows.inputs, self.rows.outputs)
        return Call(training, np.random.default_rng(self.seed + seed), layout, self.exact)

    def output(
        self, component: Component, x: np.ndarray | None = None, training: bool = True, seed: int = 0
    ) -> np.ndarray:
        y = component.device.zeros(*self.dy.shape)
        component.propagate(
            component.device.matrix(self.x if x is None else x), y, self.call(component, training, seed)
        )
        return y.numpy()

    def objective(self, component: Component, x: np.ndarray | None = None) -> float:
        return float((self.output(component, x) * self.dy).sum())

    def store_stats(self, component: Component) -> None:
        x, y = component.device.matrix(self.x), component.device.zeros(*self.dy.shape)
        call = self.call(component)
        component.propagate(x, y, call)
        component.store_stats(x, y, call)

    def run(
        self,
        component: Component,
        x: np.ndarray | None = None,
        *,
        strided: bool = False,
        held: float = 0.0,
        in_place: bool = False,
        with_dx: bool = True,
        to_update: Component | None = None,
    ) -> TrialResult:
        """y and dx start out holding `held`. Backprop gets only the matrices that the flags ask for."""
        flags, device = component.properties, component.device
        x_values = self.x if x is None else x
        inputs = _Margins(device, strided and Property.INPUT_CONTIGUOUS not in flags)
        outputs = _Margins(device, strided and Property.OUTPUT_CONTIGUOUS not in flags)
        source, dx = inputs.matrix(x_values), inputs.matrix(np.full(x_values.shape, held))
        y, dy = outputs.matrix(np.full(self.dy.shape, held)), outputs.matrix(self.dy)
        if in_place and source.shape == y.shape:
            y = source if Property.PROPAGATE_IN_PLACE in flags else y
            dx = dy if Property.BACKPROP_IN_PLACE in flags else dx

        call = self.call(component)
        component.propagate(source, y, call)
        y_values = y.numpy()
        if y is source:
            source = device.matrix(x_values)
        component.backprop(
            source if Property.BACKPROP_NEEDS_INPUT in flags else None,  # type: ignore[arg-type]
            y if Property.BACKPROP_NEEDS_OUTPUT in flags else None,  # type: ignore[arg-type]
            dy,
            dx if with_dx else None,
            to_update,
            call,
        )

        for name, matrix, before in (("x", source, x_values), ("y", y, y_values), ("dy", dy, self.dy)):
            is_unchanged = np.array_equal(matrix.numpy(), before.astype(device.dtype), equal_nan=True)
            expect(is_unchanged or matrix is dx, f"it changes {name}")
        expect(inputs.are_intact() and outputs.are_intact(), "it writes outside a strided matrix")
        gradient = to_update.vectorize() if isinstance(to_update, UpdatableComponent) else np.zeros(0)
        return TrialResult(y_values, dx.numpy(), gradient, call.memo)


class _Margins:
    """Makes matrices that, if `wanted`, lie within wider ones: one column from the left and two from the right."""

    def __init__(self, device: Device, wanted: bool) -> None:
        self._device = device
        self._wanted = wanted
        self._wider: list[Matrix] = []

    def matrix(self, values: np.ndarray) -> Matrix:
        if not self._wanted:
            return self._device.matrix(values)
        wider = self._device.matrix(np.pad(values, ((0, 0), (1, 2)), constant_values=_MARGIN))
        self._wider.append(wider)
        return wider[:, 1:-2]

    def are_intact(self) -> bool:
        return all((wider.numpy()[:, [0, -2, -1]] == _MARGIN).all() for wider in self._wider)


def as_trained(component: Component) -> UpdatableComponent | None:
    """The component itself, if it has parameters to train."""
    if Property.UPDATABLE not in component.properties:
        return None
    if not isinstance(component, UpdatableComponent):
        raise CheckError("only an UpdatableComponent can be UPDATABLE")
    return component


Check = Callable[[Component, np.random.Generator], None]
