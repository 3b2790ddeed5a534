"""Kaldi's training step. See docs/training-step.md."""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Collection, Hashable, Iterable, Mapping
from typing import Any

import numpy as np

from nnet.components import Component
from nnet.components.contract.protocols import LinearMap, RunningStatistics, leaves
from nnet.devices import Expr, Matrix, kernel, total
from nnet.devices.errors import memory_for_minibatch
from nnet.devices.replay.routines import Replays
from nnet.errors import FormatError, TrainingError
from nnet.indexes import Keys, time_of
from nnet.network import Network
from nnet.objectives.base import Objective, Score, checked_verdict
from nnet.objectives.framewise import Framewise
from nnet.optim import Adam, Preconditioner, Sgd
from nnet.optim.preconditioner import finish_reported
from nnet.optim.transfer import bundled
from nnet.runtime.execution.parts import computed_components
from nnet.runtime.execution.runnable import Computation
from nnet.runtime.execution.watch import TrainingWatch
from nnet.training.data.minibatch import Minibatch
from nnet.training.run import snapshots
from nnet.training.run.snapshots import PARAMETERS, STATISTICS
from nnet.training.step.options import StepOptions
from nnet.training.step.orthonormal import Constraints
from nnet.training.step.sections import OBJECTIVE, REPORT, Move, Passes, Report
from nnet.training.step.updates import Update

__all__ = ["Minibatch", "StepOptions", "Stepper"]

_ORTHONORMAL_CHANCE = 0.25  # the weights drift slowly, so the constraint need not run at every step
BACKSTITCH = "_backstitch"  # ends the name of a term that was measured after the step back
WHOLE_MODEL = ""  # in `Stepper.limited`


class Stepper:
    """Trains a network in place, one minibatch at a time, at the learning rates that its components have then.

    The objective is that of each output node, unless one is given. A component is left exactly as it was until a
    minibatch needs it. The orthonormal constraint passes over those that are named `frozen`.
    """

    def __init__(
        self,
        network: Network,
        options: StepOptions | None = None,
        rng: np.random.Generator | int | None = None,
        objective: Objective[Any] | None = None,
        frozen: Collection[str] = (),
    ) -> None:
        self.network = network
        self.options = options or StepOptions()
        self.rng = np.random.default_rng(rng)
        self.objective: Objective[Any] = objective or Framewise.of(network)
        self.steps = 0
        self.updates = 0  # a backstitch step makes two
        self.limited: Counter[str] = Counter()  # the updates that max-change cut, by component or WHOLE_MODEL
        self._frozen = frozen
        self._topology = network.topology
        self._input_dims, self._output_dims = network.input_dims, network.output_dims
        self._backstitch_phase = int(self.rng.integers(self.options.backstitch_training_interval))
        self._optimizer = _plain_optimizer(self.options)
        self._outputs: set[str] = set()  # those that it has begun to train
        self._components: dict[str, Component] = {}  # those that they need
        self._updates: dict[str, Update] = {}  # for the updatable ones among those
        self._draws = np.random.default_rng(0)  # for the components; each update seeds it again
        self._reports: dict[Preconditioner, np.ndarray] = {}  # of the last update, which the next one works out
        self._watch = TrainingWatch([])
        self.replays = Replays(network.device)
        self._estimate_replays = Replays(network.device)
        self._constraints = Constraints(network.device)

    @property
    def computed(self) -> Collection[str]:
        """The components that it has taken on so far."""
        return self._components.keys()

    def begin(self, outputs: Iterable[str]) -> None:
        """Take on the components that these outputs need. `step` does so for each output that is new."""
        self._outputs.update(outputs)
        updatable, updates = self.network.updatable(), {}
        needed = {name: self.network.components[name] for name in computed_components(self.network, self._outputs)}
        for name, component in needed.items():
            if name not in self._components and self.options.zero_component_stats:
                _zero_statistics(component)
            if name in updatable:
                updates[name] = self._updates.get(name) or Update(updatable[name], self._optimizer is not None)
        self._components, self._updates = needed, updates
        self._watch = TrainingWatch([*needed.values(), *(update.delta for update in updates.values())])

    def step(self, minibatch: Minibatch) -> dict[str, Score]:
        """The objective's terms before the update. Backstitch adds `NAME_backstitch`, after its step back."""
        options = self.options
        if self.network.topology is not self._topology:
            self._refuse_replaced_components()
        minibatch = minibatch.checked(self._input_dims, self._output_dims)
        outputs = self.objective.frames(minibatch.supervision)
        if not self._outputs.issuperset(outputs):
            self.begin(name for name in outputs if name in self.network.nodes)  # the planner reports any other
        seed = int(self.rng.integers(1 << 63))
        l2 = minibatch.sequences * options.l2_regularize_factor
        back = options.backstitch_training_scale
        if back and self.steps % options.backstitch_training_interval == self._backstitch_phase:
            scores = self._update(minibatch, outputs, seed, Move(-back, back, 0.0))
            self._constrain()
            later = self._update(minibatch, outputs, seed, Move(1 + back, 1 + back, l2 / (1 + back)))
            scores |= {name + BACKSTITCH: score for name, score in later.items()}
        else:
            scores = self._update(minibatch, outputs, seed, Move(1 - options.momentum, 1.0, l2))
            self._constrain()
        for component in self._components.values():
            if isinstance(component, RunningStatistics) and not component.test_mode:
                component.scale(options.batchnorm_stats_scale)
        if self.network.profile:
            self.network.profile.lap("(update)", "backward")
        self.steps += 1
        return scores

    def _refuse_replaced_components(self) -> None:
        for name, component in self._components.items():
            if self.network.components.get(name) is not component:
                raise TrainingError(f"component '{name}' was replaced or removed during training, and would not learn")
        self._topology = self.network.topology

    def _update(self, minibatch: Minibatch, outputs: dict[str, Keys], seed: int, move: Move) -> dict[str, Score]:
        for update in self._updates.values():
            update.prepare(is_step_back=move.change < 0)
        active = {name: update for name, update in self._updates.items() if not update.is_idle(self.options.momentum)}
        self._draws.bit_generator.state = np.random.PCG64(seed).state
        with memory_for_minibatch(minibatch.sequences):
            scores, report = self._run(minibatch, outputs, list(active.values()), move)
        self._reports = report.of_preconditioners
        if not np.isfinite([*report.squared_norms, *(score.total for score in scores.values())]).all():
            raise self._diverged(scores, dict(zip(active, report.squared_norms)))
        if self._optimizer:
            for name, update in active.items():
                update.descend(self._optimizer, move.l2, self.steps, name)
        else:
            for update, factor in zip(active.values(), report.factors.tolist()):
                update.finish(move.l2, factor, self.options.momentum)
            self.limited.update(name for name, cut in zip(active, report.cuts.tolist()) if cut < 1)
            if report.overall_cut < 1:
                self.limited[WHOLE_MODEL] += 1
        self.updates += 1
        return scores

    def _run(
        self, minibatch: Minibatch, outputs: dict[str, Keys], active: list[Update], move: Move
    ) -> tuple[dict[str, Score], Report]:
        """The device gets all its commands, and only then does the host wait for it."""
        last_frame = max(int(time_of(keys).max()) for keys in outputs.values())
        input_keys = {name: rows.keys for name, rows in minibatch.inputs.items()}
        deriv_times = self.options.deriv_times(last_frame)
        computation = self.network.computation(input_keys, outputs, minibatch.sequences, deriv_times)
        to_update = self._components | {name: update.delta for name, update in self._updates.items()}
        passes = Passes(computation, to_update, active, self.options, move, self._draws)
        inputs = {name: np.asarray(rows.values) for name, rows in minibatch.inputs.items()}

        with self.replays.run(self._key(computation, move), self._watched, computation.size) as run:
            results = run.section(passes.forward, inputs)
            finish_reported(self._reports, self._estimate_replays)  # while the device is busy with that
            terms, derivatives = checked_verdict(self.objective(results, minibatch.supervision), results)
            values = bundled([term.value for term in terms.values()])
            wait_for_values = run.device.start_download(values)
            derivatives = _for_backward(results, derivatives, values)
            del results  # so that backprop can free them
            report = passes.read(run.section(passes.backward, derivatives)[REPORT].numpy())
        totals = wait_for_values()[0].tolist()
        return {name: Score(total, term.weight) for (name, term), total in zip(terms.items(), totals)}, report

    def _key(self, computation: Computation, move: Move) -> Hashable | None:
        """All that the commands of an update depend on, beside what `_watched` lists. None if it cannot be replayed."""
        if self.network.profile or not self._watch.are_replayable():
            return None
        updates = self._updates.values()
        learning = tuple(update.learning() for update in updates)
        due = tuple(each.is_due for update in updates for each in update.preconditioners)
        return computation, move, learning, due, self._watch.dropping()

    def _watched(self) -> list[object]:
        preconditioners = (each for update in self._updates.values() for each in update.preconditioners)
        return [self.options, *self._watch.attributes(), *preconditioners]

    def _constrain(self) -> None:
        for name, update in self._updates.items():
            layer = update.component
            if isinstance(layer, LinearMap) and layer.orthonormal_constraint:
                is_due = self.rng.random() < _ORTHONORMAL_CHANCE
                if is_due and name not in self._frozen:
                    self._constraints.apply(name, layer.linear_params, layer.orthonormal_constraint)

    def _diverged(self, scores: dict[str, Score], squared_norms: dict[str, float]) -> TrainingError:
        """Find where it began, and clear whatever the step has spoilt."""
        components = self._components
        bad_weights = [name for name in self._updates if not snapshots.is_finite(components[name], PARAMETERS)]
        bad_statistics = [name for name, each in components.items() if not snapshots.is_finite(each, STATISTICS)]
        bad_gradients = [name for name, square in reversed(squared_norms.items()) if not np.isfinite(square)]
        causes = [
            *(f"the parameters of component '{name}'" for name in bad_weights),
            *(f"the activations of component '{name}'" for name in bad_statistics),
            *(f"the gradient of component '{name}'" for name in bad_gradients),
            *(f"the objective of '{name}'" for name, score in scores.items() if not np.isfinite(score.total)),
        ]
        for name in bad_statistics:
            components[name].zero_stats()
        for update in self._updates.values():
            update.delta.scale(0.0)
        return TrainingError(f"step {self.steps}: NaN or infinity in {causes[0]}; try a lower learning rate")

    @property
    def _with_momentum(self) -> dict[str, Update]:
        """The updates whose deltas hold something between steps."""
        return self._updates if self.options.momentum and not self._optimizer else {}

    def state(self) -> dict[str, Any]:
        """All that is not in the model, as plain dicts, lists, numbers, strings and arrays."""
        everything = (*PARAMETERS, *STATISTICS)
        return {
            "steps": self.steps,
            "updates": self.updates,
            "limited": dict(self.limited),
            "backstitch_phase": self._backstitch_phase,
            "rng": json.dumps(self.rng.bit_generator.state),  # its integers have 128 bits
            "momentum": {name: snapshots.numbers(each.delta, everything) for name, each in self._with_momentum.items()},
            "natural_gradient": {name: snapshots.natural_gradient(each.delta) for name, each in self._updates.items()},
            "optimizer": self._optimizer.state() if self._optimizer else {},
        }

    def restore(self, state: Mapping[str, Any]) -> None:
        """Go on from `state`, after `begin` with the same outputs. The network must be the one of that moment."""
        try:
            self.steps, self.updates = int(state["steps"]), int(state["updates"])
            self.limited = Counter({name: int(count) for name, count in state["limited"].items()})
            self._backstitch_phase = int(state["backstitch_phase"])
            self.rng.bit_generator.state = json.loads(state["rng"])
            for name, update in self._with_momentum.items():
                snapshots.set_numbers(update.delta, (*PARAMETERS, *STATISTICS), state["momentum"][name])
            for name, update in self._updates.items():
                snapshots.set_natural_gradient(update.delta, state["natural_gradient"][name])
            if isinstance(self._optimizer, Adam):
                slots = [slot for name, update in self._updates.items() for slot in update.slots(name)]
                self._optimizer.restore(state["optimizer"], {slot.name: slot.value for slot in slots})
            elif self._optimizer:
                self._optimizer.restore(state["optimizer"])
        except (AttributeError, LookupError, OverflowError, RecursionError, TypeError, ValueError) as cause:
            message = f"the trainer's saved state is damaged, or belongs to another network ({cause})"
            raise FormatError(message) from None


@kernel
def _nan_unless_finite(values: Expr) -> Expr:
    return total(values * 0)


def _for_backward(
    outputs: Mapping[str, Matrix], derivatives: Mapping[str, Matrix], values: Matrix
) -> dict[str, Matrix]:
    """The same names at every step, whichever derivatives and terms the objective gives."""
    device = values.device
    given = {name: derivatives.get(name) or device.zeros(*y.shape) for name, y in outputs.items()}
    given[OBJECTIVE] = device.empty(1, 1)
    _nan_unless_finite(values, out=given[OBJECTIVE])
    return given


def _plain_optimizer(options: StepOptions) -> Sgd | Adam | None:
    """What follows the plain gradient, if Kaldi's update is not wanted."""
    if options.optimizer == "sgd":
        return Sgd(options.momentum, options.weight_decay, options.nesterov)
    if options.optimizer == "adam":
        return Adam(options.adam_beta1, options.adam_beta2, options.adam_epsilon, options.weight_decay)
    return None


def _zero_statistics(component: Component) -> None:
    """But for those that define a function even in training: a batch-norm's in test mode."""
    for member in leaves(component):
        if not (isinstance(member, RunningStatistics) and member.test_mode):
            member.zero_stats()
