"""One propagate and backprop on fixed numbers, which can be repeated in every way that a component's flags allow."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from nnet.components import Call, Component, Property
from nnet.components.standalone import Arrangement
from nnet.devices import Device, Matrix
from nnet.indexes import distinct, find, pack

ROWS = {1: (1, 1, 1), 4: (2, 2, 1), 5: (5, 1, 1), 8: (2, 1, 4), 9: (3, 3, 1), 65: (13, 1, 5)}  # times, xs, sequences
_MARGIN = 7.0  # what surrounds a strided matrix


class CheckError(Exception):
    """A component does not do what it should."""


def expect(condition: object, complaint: str) -> None:
    if not condition:
        raise CheckError(complaint)


def expect_close(got: Any, wanted: Any, what: str, tolerance: float = 1e-4, slack: float = 0.0) -> None:
    """To `tolerance` times the largest number wanted (or 1, if that is larger), plus `slack`."""
    expect(np.shape(got) == np.shape(wanted), f"{what}: the shape is {np.shape(got)}, not {np.shape(wanted)}")
    error = np.abs(np.subtract(got, wanted, dtype=float)).max(initial=0)
    allowed = tolerance * np.abs(wanted).max(initial=1) + slack
    expect(error <= allowed, f"{what}: off by {error:.3g}, where {allowed:.3g} is allowed")


def single(array: np.ndarray) -> np.ndarray:
    """Rounded to float32, so that every device starts from the same numbers."""
    return array.astype(np.float32).astype(np.float64)


class Outcome(NamedTuple):
    y: np.ndarray
    dx: np.ndarray
    gradient: np.ndarray
    memo: Any


class Trial:
    """The objective is sum(y * dy)."""

    def __init__(self, component: Component, rows: int, rng: np.random.Generator) -> None:
        times, xs, sequences = ROWS[rows]
        wanted = pack(np.arange(times)[:, None] * rng.integers(1, 4), np.arange(xs)).ravel()
        needs = component.needs(wanted)
        offered = distinct(needs)
        if component.computable(wanted, find(offered[1:], needs) >= 0).all():  # try it without an optional input
            offered = offered[1:]
        self.rows = Arrangement.of(component, offered, wanted, sequences)
        self.x = single(component.random_input(rng, self.rows.inputs.rows)) * (self.rows.sources >= 0)[:, None]
        self.dy = np.zeros((self.rows.outputs.rows, component.output_dim))
        self.dy[self.rows.results] = single(rng.standard_normal((len(self.rows.results), component.output_dim)))
        self.seed = int(rng.integers(1 << 30))

    def call(self, component: Component, training: bool = True, seed: int = 0) -> Call:
        layout = component.layout(self.rows.inputs, self.rows.outputs)
        return Call(training, np.random.default_rng(self.seed + seed), layout)

    def output(self, component: Component, x: np.ndarray | None = None, **how: Any) -> np.ndarray:
        y = component.device.zeros(*self.dy.shape)
        component.propagate(component.device.matrix(self.x if x is None else x), y, self.call(component, **how))
        return y.numpy()

    def objective(self, component: Component, x: np.ndarray | None = None) -> float:
        return float((self.output(component, x) * self.dy).sum())

    def run(
        self,
        component: Component,
        x: np.ndarray | None = None,
        *,
        strided: bool = False,
        held: float = 0.0,
        in_place: bool = False,
        with_dx: bool = True,
        to_update: Any = None,
    ) -> Outcome:
        """y and dx start out holding `held`. Backprop gets only the matrices that the flags ask for."""
        flags, device, x = component.properties, component.device, self.x if x is None else x
        gaps = [strided and flag not in flags for flag in (Property.INPUT_CONTIGUOUS, Property.OUTPUT_CONTIGUOUS)]
        arrays = x, np.full(self.dy.shape, held), np.full(x.shape, held), self.dy
        frames, (source, y, dx, dy) = zip(*(_framed(device, *each) for each in zip(arrays, gaps * 2)))
        call, square = self.call(component), in_place and x.shape == self.dy.shape
        y = source if square and Property.PROPAGATE_IN_PLACE in flags else y
        dx = dy if square and Property.BACKPROP_IN_PLACE in flags else dx
        component.propagate(source, y, call)
        output = y.numpy()
        source = device.matrix(x) if y is source else source
        x_given: Any = source if Property.BACKPROP_NEEDS_INPUT in flags else None
        y_given: Any = y if Property.BACKPROP_NEEDS_OUTPUT in flags else None
        component.backprop(x_given, y_given, dy, dx if with_dx else None, to_update, call)
        for name, matrix, before in (("x", source, x), ("y", y, output), ("dy", dy, self.dy)):
            expect(
                matrix is dx or np.array_equal(matrix.numpy(), before.astype(device.dtype), True), f"it changes {name}"
            )
        for frame in filter(None, frames):
            expect((frame.numpy()[:, [0, -2, -1]] == _MARGIN).all(), "it writes outside a strided matrix")
        gradient = to_update.vectorize() if to_update and Property.UPDATABLE in flags else np.zeros(0)
        return Outcome(output, dx.numpy(), gradient, call.memo)


def _framed(device: Device, array: np.ndarray, gaps: bool) -> tuple[Matrix | None, Matrix]:
    if not gaps:
        return None, device.matrix(array)
    frame = device.matrix(np.pad(array, ((0, 0), (1, 2)), constant_values=_MARGIN))
    return frame, frame[:, 1:-2]


def empty_gradient(component: Any) -> Any:
    """A copy to which backprop adds the plain gradient."""
    twin = component.copy()
    twin.scale(0.0)
    if Property.UPDATABLE in twin.properties:
        twin.set_as_gradient()
    return twin
