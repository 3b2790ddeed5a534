"""The check that a replay of a component's commands gives the bits of its plain run."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from nnet.components import Call, Component, Property
from nnet.components.contract.protocols import HasDropout, is_replayable
from nnet.components.contract.updatable import empty_gradient, trained_leaves
from nnet.devices import Matrix
from nnet.devices.replay.routines import Replays
from nnet.runtime.execution.watch import TrainingWatch, Watch
from nnet.testing.trial import Trial, as_trained, expect

_STEPS = 6  # one plain, one recorded and four replayed


def replay(component: Component, rng: np.random.Generator) -> None:
    """In training and at inference. A component that is never replayed has nothing to prove."""
    if not is_replayable(component):
        return
    trial = Trial(component, 65, rng)
    for mode, training in (("training", True), ("inference", False)):
        plain = _steps(component.copy(), trial, training, is_replayed=False)
        replayed = _steps(component.copy(), trial, training, is_replayed=True)
        for step, (wanted, got) in enumerate(zip(plain, replayed)):
            for name in wanted:
                expect(got[name] == wanted[name], f"in {mode}, {name} differs at step {step} (see `on_host`)")


def _steps(component: Component, trial: Trial, training: bool, is_replayed: bool) -> Iterator[dict[str, bytes]]:
    """All that each step leaves. Each has its own data, seed, learning rate and dropout proportion, as in a run."""
    device, flags = component.device, component.properties
    to_update = empty_gradient(component) if as_trained(component) else component
    layout, draws = component.layout(trial.rows.inputs, trial.rows.outputs), np.random.default_rng(0)

    def forward_and_back(inputs: dict[str, Matrix]) -> dict[str, Matrix]:
        x, dy, call = inputs["x"], inputs["dy"], Call(training, draws, layout)
        y, dx = device.zeros(*dy.shape), device.zeros(*x.shape)
        component.propagate(x, y, call)
        if training and Property.STORES_STATS in flags:
            component.store_stats(x, y, call)
        if training:
            component.backprop(x, y, dy, dx, to_update, call)
        return {"y": y, "dx": dx}

    replays, watch = Replays(device), (TrainingWatch if training else Watch)([component, to_update])
    for step in range(_STEPS):
        draws.bit_generator.state = np.random.PCG64(trial.seed + step).state
        if training:
            _follow_schedules(component, to_update)
        with replays.run("step" if is_replayed else None, watch.attributes) as run:
            outputs = run.section(forward_and_back, {"x": trial.x * 0.9**step, "dy": trial.dy * 1.1**step})
            results = {name: matrix.numpy().tobytes() for name, matrix in outputs.items()}
        yield results | {"a statistic": component.to_bytes(), "the gradient": to_update.to_bytes()}


def _follow_schedules(component: Component, to_update: Component) -> None:
    for member in trained_leaves(to_update):
        member.learning_rate *= 0.9
    if isinstance(component, HasDropout) and not vars(component).get("test_mode"):
        component.dropout_proportion *= 0.9
