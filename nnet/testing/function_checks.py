"""Checks on what a component computes: its flags, its derivatives, and its agreement with the reference device."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from nnet.components import Component, Property
from nnet.devices.reference import ReferenceDevice
from nnet.testing.trial import ROWS, Outcome, Trial, empty_gradient, expect, expect_close, single

_STEP = 1e-6  # of a finite difference
_LARGE = 100.0  # exp overflows a float32 at 89


def _expect_same(got: Outcome, wanted: Outcome, what: str) -> None:
    for name in ("y", "dx", "gradient"):
        expect_close(getattr(got, name), getattr(wanted, name), f"{name} {what}")


def flags(component: Component, rng: np.random.Generator) -> None:
    trial, has = Trial(component, 65, rng), component.properties

    def run(**how: Any) -> Outcome:
        return trial.run(component, to_update=empty_gradient(component), **how)

    plain = run()
    y, dx = plain.y + 3 * (Property.PROPAGATE_ADDS in has), plain.dx + 3 * (Property.BACKPROP_ADDS in has)
    held = run(held=3.0)
    expect_close(held.y, y, "y, if it held numbers before (see PROPAGATE_ADDS)")
    if not (Property.PROPAGATE_ADDS in has and Property.BACKPROP_NEEDS_OUTPUT in has):
        expect_close(held.dx, dx, "dx, if it held numbers before (see BACKPROP_ADDS)")
    _expect_same(run(in_place=True), plain, "in place")
    _expect_same(run(strided=True), plain, "on strided matrices (see the CONTIGUOUS flags)")
    expect_close(run(with_dx=False).gradient, plain.gradient, "the gradient without dx")
    if not component.inexact_derivative:
        expect_close(trial.run(component).dx, plain.dx, "dx without a component to update")
    expect(plain.memo is None or Property.USES_MEMO in has, "it leaves a memo, without USES_MEMO")
    expect(np.array_equal(run().y, plain.y), "the same seed gives another output")
    same = np.array_equal(trial.output(component, seed=1), trial.output(component))
    expect(same or Property.RANDOM in has, "the output depends on the seed, without RANDOM")
    _check_index_flags(component, trial, rng)


def _check_index_flags(component: Component, trial: Trial, rng: np.random.Generator) -> None:
    has, own = component.properties, type(component)
    expect(own.arrange is Component.arrange or Property.REORDERS_INDEXES in has, "arrange needs REORDERS_INDEXES")
    if Property.STORES_STATS not in has:
        twin, call = component.copy(), trial.call(component)
        twin.propagate(x := twin.device.matrix(trial.x), y := twin.device.zeros(*trial.dy.shape), call)
        twin.store_stats(x, y, call)
        expect(twin.to_bytes() == component.to_bytes(), "it stores statistics, without STORES_STATS")
    if Property.SIMPLE in has:
        expect(not component.picks_frames, "a SIMPLE component cannot define needs")
        order = rng.permutation(len(trial.x))
        shuffled, plain = (trial.output(component, x, training=False) for x in (trial.x[order], trial.x))
        expect_close(shuffled, plain[order], "y on shuffled rows (see SIMPLE)")


def _expect_slope(
    objective: Callable[[np.ndarray], float], point: np.ndarray, gradient: np.ndarray, direction: np.ndarray, what: str
) -> None:
    measured = (objective(point + _STEP * direction) - objective(point - _STEP * direction)) / (2 * _STEP)
    claimed, allowed = (gradient * direction).sum(), 1e-5 * max(float(np.linalg.norm(gradient)), 0.01)
    expect(abs(measured - claimed) <= allowed, f"{what} gives a slope of {claimed:.8g}, but it is {measured:.8g}")


def derivatives(component: Component, rng: np.random.Generator) -> None:
    """In float64, along random directions."""
    if component.inexact_derivative:
        return
    exact: Any = component.copy("reference")
    trial, moved = Trial(exact, 65, rng), exact.copy()
    outcome = trial.run(exact, to_update=empty_gradient(exact))

    def with_parameters(vector: np.ndarray) -> float:
        moved.unvectorize(vector)
        return trial.objective(moved)

    for _ in range(3):
        direction = rng.standard_normal(trial.x.shape)
        direction[:, exact.fixed_columns()] = 0
        _expect_slope(lambda x: trial.objective(exact, x), trial.x, outcome.dx, direction, "dx")
        if len(outcome.gradient):
            direction = rng.standard_normal(len(outcome.gradient))
            _expect_slope(with_parameters, exact.vectorize(), outcome.gradient, direction, "the gradient")


def update_helps(component: Any, rng: np.random.Generator) -> None:
    """The component's own update, natural gradient and all, cut to a short step."""
    if Property.UPDATABLE not in component.properties:
        return
    trial, change = Trial(component, 65, rng), component.copy()
    change.scale(0.0)
    change.set_learning_rate(0.01)
    step = trial.run(component, to_update=change).gradient.astype(float)
    expect(np.isfinite(step).all() and step.any(), "the update is zero or not finite")
    exact = component.copy("reference")
    before = trial.objective(exact)
    exact.unvectorize(exact.vectorize() + 1e-5 * step / np.linalg.norm(step))
    expect(trial.objective(exact) > before, "a small update makes the objective worse")


class _Jittery(ReferenceDevice):
    """Every result is off by about a float32's last bit, which shows how far a formula magnifies rounding."""

    def __init__(self, rng: np.random.Generator) -> None:
        super().__init__("reference")
        self._rng = rng

    def rounded(self, op: str, value: np.ndarray) -> np.ndarray:
        inexact = op in ("add", "subtract", "multiply", "divide", "sqrt", "exp", "log", "tanh", "row_sum")
        return value * (1 + 2.0**-23 * self._rng.uniform(-1, 1, value.shape)) if inexact else value


def _outcome(trial: Trial, component: Component, x: np.ndarray) -> dict[str, np.ndarray]:
    y, dx, gradient, _ = trial.run(component, x, strided=True, to_update=empty_gradient(component))
    return {"y": y, "dx": dx, "the gradient": gradient, "y at inference": trial.output(component, x, training=False)}


def agreement(component: Component, rng: np.random.Generator) -> None:
    exact = component.copy("reference")
    for rows in ROWS:
        trial = Trial(component, rows, rng)
        got = _outcome(trial, component, trial.x)
        for name, wanted in _outcome(trial, exact, trial.x).items():
            expect_close(got[name], wanted, f"{name} on {rows} rows")


def large_arguments(component: Component, rng: np.random.Generator) -> None:
    """Here a saturated slope, whose float32 error is absolute, may be multiplied by 1e4. That error is allowed for."""
    trial = Trial(component, 65, rng)
    x, jittery = single(trial.x * _LARGE), component.copy(_Jittery(rng))
    got, samples = _outcome(trial, component, x), [_outcome(trial, jittery, x) for _ in range(3)]
    for name, wanted in _outcome(trial, component.copy("reference"), x).items():
        rounding = max(np.abs(sample[name] - wanted).max(initial=0) for sample in samples)
        expect_close(got[name], wanted, name, slack=10 * rounding)


CHECKS: list[Callable[[Any, np.random.Generator], None]] = [
    flags,
    derivatives,
    update_helps,
    agreement,
    large_arguments,
]
