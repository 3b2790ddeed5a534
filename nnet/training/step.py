"""Kaldi's training step. See docs/training-step.md."""

from __future__ import annotations

import json
from collections import Counter
from typing import Any

import numpy as np

from nnet.components import Property, UpdatableComponent
from nnet.components.fields import Role
from nnet.components.protocols import LinearMap, RunningStatistics
from nnet.devices import Matrix
from nnet.errors import FormatError, TrainingError
from nnet.indexes import time_of
from nnet.network import Network
from nnet.objectives.framewise import Score, objective
from nnet.optim import Sgd, finish_updates
from nnet.training import snapshots
from nnet.training.evaluation import Evaluation, evaluate, forward, recompute_stats
from nnet.training.minibatch import Minibatch
from nnet.training.orthonormal import constrain_orthonormal
from nnet.training.snapshots import STATISTICS
from nnet.training.step_options import StepOptions
from nnet.training.updates import Update, limit_change

__all__ = ["Evaluation", "Minibatch", "Score", "StepOptions", "Stepper", "evaluate", "recompute_stats"]

_ORTHONORMAL_CHANCE = 0.25  # the weights drift slowly, so the constraint need not run at every step


class Stepper:
    """Trains a network in place, one minibatch at a time, at the learning rates that its components have then."""

    def __init__(
        self, network: Network, options: StepOptions | None = None, rng: np.random.Generator | int | None = None
    ) -> None:
        self.network, self.options, self.rng = network, options or StepOptions(), np.random.default_rng(rng)
        options = self.options
        self.steps = 0
        self.updates = 0  # a backstitch step makes two
        self.limited: Counter[str] = Counter()  # the updates that max-change cut, by component; "" is the whole model
        self._backstitch_phase = int(self.rng.integers(options.backstitch_training_interval))
        self._sgd = (
            Sgd(options.momentum, options.weight_decay, options.nesterov) if options.optimizer == "sgd" else None
        )
        self._updates: dict[str, Update] = {}
        for name, component in network.components.items():
            if options.zero_component_stats:
                component.zero_stats()
            if isinstance(component, UpdatableComponent) and Property.UPDATABLE in component.properties:
                self._updates[name] = Update(component, component.copy(), plain_gradient=self._sgd is not None)
        # What the backprop of any other component counts goes straight into the model.
        self._delta = {**network.components, **{name: update.delta for name, update in self._updates.items()}}

    def step(self, minibatch: Minibatch) -> dict[str, Score]:
        """Each output's objective before the update. Backstitch adds `NAME_backstitch`, after its step back."""
        options = self.options
        minibatch = minibatch.checked(self.network.input_dims, self.network.output_dims)
        seed, back = int(self.rng.integers(1 << 63)), options.backstitch_training_scale
        l2_scale = minibatch.sequences * options.l2_regularize_factor
        if back and self.steps % options.backstitch_training_interval == self._backstitch_phase:
            scores = self._update(minibatch, seed, -back, back, 0.0)
            self._constrain()
            later = self._update(minibatch, seed, 1 + back, 1 + back, l2_scale / (1 + back))
            scores |= {f"{name}_backstitch": score for name, score in later.items()}
        else:
            scores = self._update(minibatch, seed, 1 - options.momentum, 1.0, l2_scale)
            self._constrain()
        for component in self.network.components.values():
            if isinstance(component, RunningStatistics):
                component.scale(options.batchnorm_stats_scale)
        self.steps += 1
        return scores

    def _update(
        self, minibatch: Minibatch, seed: int, scale: float, limit_scale: float, l2_scale: float
    ) -> dict[str, Score]:
        """Move by `scale` times the change. All that the host needs comes in one transfer, before the model moves."""
        for update in self._updates.values():
            update.prepare(frozen=scale < 0)
        active = {name: update for name, update in self._updates.items() if not update.is_idle(self.options.momentum)}
        outputs = len(minibatch.targets)
        sums = self.network.device.zeros(1, outputs + len(active))
        cells = sums.split(sums.cols)
        weights = self._backprop(minibatch, seed, cells[:outputs])
        for update, cell in zip(active.values(), cells[outputs:]):
            update.measure(l2_scale, cell)
        preconditioners = [each for update in active.values() for each in update.preconditioners]
        values = finish_updates(preconditioners, [sums])[0][0]
        if not np.isfinite(values).all():
            raise self._diverged(dict(zip(minibatch.targets, values)), dict(zip(active, values[outputs:])))
        if self._sgd:
            for name, update in active.items():
                update.descend(self._sgd, self.steps, name)
        else:
            self._apply(active, values[outputs:], scale, limit_scale)
        self.updates += 1
        return {name: Score(float(value), weight) for name, value, weight in zip(minibatch.targets, values, weights)}

    def _backprop(self, minibatch: Minibatch, seed: int, values: list[Matrix]) -> list[float]:
        """Add to the deltas, put each output's objective in `values`, and return the objectives' weights."""
        last_frame = max(int(time_of(rows.keys).max()) for rows in minibatch.targets.values())
        run = forward(
            self.network,
            minibatch,
            self.options.deriv_times(last_frame),
            training=True,
            rng=np.random.default_rng(seed),
            to_update=self._delta,
            store_stats=self.options.store_component_stats,
        )
        derivatives = {name: y.device.empty(*y.shape) for name, y in run.outputs.items()}
        weights = [
            objective(self.network.objectives[name], run.outputs[name], rows.values, value, derivatives[name])
            for (name, rows), value in zip(minibatch.targets.items(), values)
        ]
        run.backward(derivatives)
        return weights

    def _apply(self, active: dict[str, Update], squared_norms: np.ndarray, scale: float, limit_scale: float) -> None:
        limits = [update.component.max_change * limit_scale for update in active.values()]
        factors, overall = limit_change(squared_norms * scale**2, limits, self.options.max_param_change * limit_scale)
        for update, factor in zip(active.values(), factors):
            update.apply(float(scale * factor * overall), self.options.momentum)
        self.limited.update(name for name, factor in zip([*active, ""], [*factors, overall]) if factor < 1)

    def _constrain(self) -> None:
        for update in self._updates.values():
            layer = update.component
            if not isinstance(layer, LinearMap) or not layer.orthonormal_constraint:
                continue
            if self.rng.random() < _ORTHONORMAL_CHANCE:
                constrain_orthonormal(layer.linear_params, layer.orthonormal_constraint)

    def _diverged(self, objectives: dict[str, float], squared_norms: dict[str, float]) -> TrainingError:
        """Find where it began, and clear whatever the step has spoilt."""
        components = self.network.components
        spoilt = [name for name, each in components.items() if not snapshots.is_finite(each, STATISTICS)]
        causes = [
            f"the parameters of component '{name}'"
            for name in self._updates
            if not snapshots.is_finite(components[name], (Role.PARAMETER,))
        ]
        causes += [f"the activations of component '{name}'" for name in spoilt]
        causes += [
            f"the gradient of component '{n}'" for n in reversed(squared_norms) if not np.isfinite(squared_norms[n])
        ]
        causes += [f"the objective of '{name}'" for name, value in objectives.items() if not np.isfinite(value)]
        for name in spoilt:
            components[name].zero_stats()
        for update in self._updates.values():
            update.delta.scale(0.0)
        return TrainingError(f"step {self.steps}: NaN or infinity in {causes[0]}; try a lower learning rate")

    def state(self) -> dict[str, Any]:
        """All but the model's parameters and settings, as plain dicts, lists, numbers, strings and arrays."""
        kept = self._updates if self.options.momentum and not self._sgd else {}
        return {
            "steps": self.steps,
            "updates": self.updates,
            "limited": dict(self.limited),
            "backstitch_phase": self._backstitch_phase,
            "rng": json.dumps(self.rng.bit_generator.state),  # its integers have 128 bits
            "statistics": {name: snapshots.numbers(each, STATISTICS) for name, each in self.network.components.items()},
            "momentum": {name: snapshots.numbers(u.delta, (Role.PARAMETER, *STATISTICS)) for name, u in kept.items()},
            "natural_gradient": {name: snapshots.natural_gradient(u.delta) for name, u in self._updates.items()},
            "sgd": self._sgd.state() if self._sgd else {},
        }

    def restore(self, state: dict[str, Any]) -> None:
        """Go on from `state`. The network must be the one of that moment, and the options the same."""
        try:
            self.steps, self.updates = int(state["steps"]), int(state["updates"])
            self.limited = Counter({name: int(count) for name, count in state["limited"].items()})
            self._backstitch_phase = int(state["backstitch_phase"])
            self.rng.bit_generator.state = json.loads(state["rng"])
            for name, component in self.network.components.items():
                snapshots.set_numbers(component, STATISTICS, state["statistics"][name])
            for name, update in self._updates.items():
                if self.options.momentum and not self._sgd:
                    snapshots.set_numbers(update.delta, (Role.PARAMETER, *STATISTICS), state["momentum"][name])
                snapshots.set_natural_gradient(update.delta, state["natural_gradient"][name])
            if self._sgd:
                self._sgd.restore(state["sgd"])
        except (AttributeError, KeyError, OverflowError, RecursionError, TypeError, ValueError) as cause:
            raise FormatError(
                f"the trainer's saved state is damaged, or belongs to another network ({cause})"
            ) from None
