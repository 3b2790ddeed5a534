"""Checks on what a component computes: its flags, its derivatives, and its agreement with the reference device."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import numpy as np

from nnet.components import Component, Property, UpdatableComponent
from nnet.components.contract.base import picks_frames
from nnet.components.contract.inheritance import defining_class
from nnet.components.contract.protocols import is_exact_on_request
from nnet.components.contract.updatable import empty_gradient
from nnet.devices.reference import ReferenceDevice
from nnet.testing.trial import SIZES, Check, Trial, TrialResult, as_float32, as_trained, expect, expect_close

_STEP = 1e-6  # of a finite difference
_HELD = 3.0  # what y and dx hold beforehand, to see whether they are added to
_LARGE = 100.0  # exp overflows a float32 at 89


def _expect_same(got: TrialResult, wanted: TrialResult, what: str) -> None:
    for name in ("y", "dx", "gradient"):
        expect_close(getattr(got, name), getattr(wanted, name), f"{name} {what}")


def flags(component: Component, rng: np.random.Generator) -> None:
    trial, promised = Trial(component, 65, rng), component.properties

    def run(held: float = 0.0, in_place: bool = False, strided: bool = False, with_dx: bool = True) -> TrialResult:
        gradient = empty_gradient(component)
        return trial.run(component, held=held, in_place=in_place, strided=strided, with_dx=with_dx, to_update=gradient)

    plain = run()
    _check_adding(promised, plain, run(held=_HELD))
    _expect_same(run(in_place=True), plain, "in place")
    _expect_same(run(strided=True), plain, "on strided matrices (see the CONTIGUOUS flags)")
    expect_close(run(with_dx=False).gradient, plain.gradient, "the gradient without dx")
    if not component.inexact_derivative:
        expect_close(trial.run(component).dx, plain.dx, "dx without a component to update")
    expect(plain.memo is None or Property.USES_MEMO in promised, "it leaves a memo, without USES_MEMO")
    expect(np.array_equal(run().y, plain.y), "the same seed gives another output")
    ignores_seed = np.array_equal(trial.output(component, seed=1), trial.output(component))
    expect(ignores_seed or Property.RANDOM in promised, "the output depends on the seed, without RANDOM")
    if Property.STORES_STATS not in promised:
        trial.store_stats(twin := component.copy())
        expect(twin.to_bytes() == component.to_bytes(), "it stores statistics, without STORES_STATS")
    _check_order_of_rows(component, trial, rng)


def _check_adding(promised: Property, plain: TrialResult, held: TrialResult) -> None:
    y = plain.y + _HELD if Property.PROPAGATE_ADDS in promised else plain.y
    expect_close(held.y, y, "y, if it held numbers before (see PROPAGATE_ADDS)")
    if Property.PROPAGATE_ADDS in promised and Property.BACKPROP_NEEDS_OUTPUT in promised:
        return  # backprop has then read another y
    dx = plain.dx + _HELD if Property.BACKPROP_ADDS in promised else plain.dx
    expect_close(held.dx, dx, "dx, if it held numbers before (see BACKPROP_ADDS)")


def _check_order_of_rows(component: Component, trial: Trial, rng: np.random.Generator) -> None:
    promised = component.properties
    has_own_arrange = defining_class(type(component), "arrange") is not Component
    expect(Property.REORDERS_INDEXES in promised or not has_own_arrange, "arrange needs REORDERS_INDEXES")
    if Property.SIMPLE in promised:
        expect(not picks_frames(type(component)), "a SIMPLE component cannot define needs")
        order = rng.permutation(len(trial.x))
        shuffled = trial.output(component, trial.x[order], training=False)
        expect_close(shuffled, trial.output(component, training=False)[order], "y on shuffled rows (see SIMPLE)")


def _expect_slope(
    objective: Callable[[np.ndarray], float], point: np.ndarray, gradient: np.ndarray, direction: np.ndarray, what: str
) -> None:
    measured = (objective(point + _STEP * direction) - objective(point - _STEP * direction)) / (2 * _STEP)
    claimed = (gradient * direction).sum()
    allowed = 1e-5 * max(float(np.linalg.norm(gradient)), 0.01)
    expect(abs(measured - claimed) <= allowed, f"{what} gives a slope of {claimed:.8g}, but it is {measured:.8g}")


def derivatives(component: Component, rng: np.random.Generator) -> None:
    """In float64, along random directions: the usual backprop unless it is inexact, and that with `call.exact`."""
    reference = component.copy("reference")
    if not component.inexact_derivative:
        _check_slopes(reference, Trial(reference, 65, rng), rng)
    if is_exact_on_request(component):
        _check_slopes(reference, Trial(reference, 65, rng, exact=True), rng)


def _check_slopes(component: Component, trial: Trial, rng: np.random.Generator) -> None:
    outcome = trial.run(component, to_update=empty_gradient(component))
    mode = " with call.exact" if trial.exact else ""
    for _ in range(3):
        direction = rng.standard_normal(trial.x.shape)
        direction[:, component.fixed_columns()] = 0
        _expect_slope(partial(trial.objective, component), trial.x, outcome.dx, direction, f"dx{mode}")
        if trained := as_trained(component):
            direction = rng.standard_normal(trained.num_parameters)
            objective = partial(_objective_at, trial, trained.copy())
            _expect_slope(objective, trained.vectorize(), outcome.gradient, direction, f"the gradient{mode}")


def _objective_at(trial: Trial, component: UpdatableComponent, parameters: np.ndarray) -> float:
    component.unvectorize(parameters)
    return trial.objective(component)


def update_helps(component: Component, rng: np.random.Generator) -> None:
    """The component's own update, natural gradient and all, cut to a short step."""
    if not (trained := as_trained(component)):
        return
    trial, change = Trial(trained, 65, rng), trained.copy()
    change.scale(0.0)
    change.set_learning_rate(0.01)
    step = trial.run(trained, to_update=change).gradient.astype(float)
    expect(np.isfinite(step).all() and step.any(), "the update is zero or not finite")
    reference = trained.copy("reference")
    before = trial.objective(reference)
    after = _objective_at(trial, reference, reference.vectorize() + 1e-5 * step / np.linalg.norm(step))
    expect(after > before, "a small update makes the objective worse")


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
    reference = component.copy("reference")
    for rows in SIZES:
        trial = Trial(component, rows, rng)
        got = _outcome(trial, component, trial.x)
        for name, wanted in _outcome(trial, reference, trial.x).items():
            expect_close(got[name], wanted, f"{name} on {rows} rows")


def large_arguments(component: Component, rng: np.random.Generator) -> None:
    """Large inputs magnify float32's error in a saturated slope, so the tolerance follows from a jittered reference."""
    trial = Trial(component, 65, rng)
    x = as_float32(trial.x * _LARGE)
    got = _outcome(trial, component, x)
    jittery = component.copy(_Jittery(rng))
    samples = [_outcome(trial, jittery, x) for _ in range(3)]
    for name, wanted in _outcome(trial, component.copy("reference"), x).items():
        rounding = max(np.abs(sample[name] - wanted).max(initial=0) for sample in samples)
        expect_close(got[name], wanted, name, slack=10 * rounding)


CHECKS: list[Check] = [flags, derivatives, update_helps, agreement, large_arguments]
