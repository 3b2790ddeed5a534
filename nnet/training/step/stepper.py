"""Kaldi's training step. See docs/training-step.md.

The host stays one update ahead of the device, so that a GPU never waits for Python:

    host:    forward 2 | finish 1 | backward 2 | forward 3 | finish 2 | backward 3 | ...
    device:  backward 1     | forward 2     | backward 2        | forward 3     | ...

To finish an update is to wait for its results, check them, and work out the natural gradient's new estimates. Only the
next backward pass needs those, so every number is the same as if the host had waited at the end of each step.
"""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from nnet.components import Component
from nnet.components.contract.protocols import LinearMap, RunningStatistics, leaves
from nnet.components.fields import STATISTICS
from nnet.devices import Matrix
from nnet.devices.errors import memory_for_minibatch
from nnet.devices.replay.routines import Replays, Run
from nnet.errors import FormatError, TrainingError, located
from nnet.indexes import Keys, time_of
from nnet.network import Network
from nnet.objectives.base import Objective, Score, checked_result, staged
from nnet.objectives.framewise import Framewise
from nnet.optim.preconditioner import Preconditioner, finish_updates
from nnet.runtime.execution.parts import computed_components
from nnet.runtime.execution.watch import TrainingWatch
from nnet.training.data.minibatch import Minibatch
from nnet.training.run import snapshots
from nnet.training.run.snapshots import PARAMETERS
from nnet.training.step.options import OPTIMIZERS, StepOptions
from nnet.training.step.orthonormal import Constraints
from nnet.training.step.sections import REPORT, VALUES, Move, Report, Sections, for_backward
from nnet.training.step.updates import Update

__all__ = ["Minibatch", "StepOptions", "Stepper"]

_ORTHONORMAL_CHANCE = 0.25  # the weights drift slowly, so the constraint need not run at every step
_RECORDINGS_KEPT = 64  # a shape has two or three variants, as the natural gradient is updated only at some steps
BACKSTITCH = "_backstitch"  # ends the name of a term that was measured after the step back
WHOLE_MODEL = ""  # in `Stepper.limited`


# A step's result: the terms before its update. Backstitch adds `NAME_backstitch`, measured after the step back.
Scores: TypeAlias = dict[str, Score]


class _Unfinished(NamedTuple):
    """An update that the device has been given, and whose results the host has yet to read."""

    step: int
    place: str
    is_step_back: bool
    weights: dict[str, float]  # by the name of the objective's term
    l2_decays: dict[Update, float]  # for each active component, in the order of the report
    reports: dict[Preconditioner, Matrix]
    wait_for_values: Callable[[], np.ndarray]
    wait_for_report: Callable[[], np.ndarray]


class Stepper:
    """Trains a network in place, one minibatch at a time, at the learning rates that its components have then.

    The objective is that of each output node, unless one is given. A component is left exactly as it was until a
    minibatch needs it. The orthonormal constraint skips the components that are named `frozen`.
    `check` sees each step's scores before the next step moves any parameter, and may raise to stop there.
    """

    def __init__(
        self,
        network: Network,
        options: StepOptions | None = None,
        rng: np.random.Generator | int | None = None,
        objective: Objective[Any] | None = None,
        frozen: Collection[str] = (),
        check: Callable[[Scores], None] = lambda scores: None,
    ) -> None:
        self.network = network
        self.options = options or StepOptions()
        self.rng = np.random.default_rng(rng)
        self.objective: Objective[Any] = objective or Framewise.of(network)
        self.steps = 0
        self.updates = 0  # a backstitch step makes two
        self.limited: Counter[str] = Counter()  # the updates that max-change cut, by component or WHOLE_MODEL
        self.replays = Replays(network.device, patience=0, kept=_RECORDINGS_KEPT)
        self._frozen, self._check = frozen, check
        self._topology = network.topology
        self._input_dims, self._output_dims = network.input_dims, network.output_dims
        self._backstitch_phase = int(self.rng.integers(self.options.backstitch_training_interval))
        self._optimizer = OPTIMIZERS[self.options.optimizer](self.options)
        self._outputs: set[str] = set()  # the output nodes that it has begun to train
        self._components: dict[str, Component] = {}  # the components that those outputs need
        self._updates: dict[str, Update] = {}  # for the updatable components among them
        self._draws = np.random.default_rng(0)  # for the components; each update seeds it again
        self._watch = TrainingWatch([])
        self._seen_shapes: set[int] = set()  # the hashes of the computations so far
        self._estimate_replays = Replays(network.device, patience=0)
        self._constraints = Constraints(network.device)
        self._unfinished: _Unfinished | None = None
        self._scores_before_step_back: Scores = {}
        self._results: list[Scores] = []  # finished steps that the caller has not been given yet

    @property
    def computed(self) -> Collection[str]:
        """The components that it has taken on so far."""
        return self._components.keys()

    def begin(self, outputs: Iterable[str]) -> None:
        """Take on the components that these outputs need. A step does so for each output that is new."""
        self._outputs.update(outputs)
        updatable, updates = self.network.updatable(), {}
        needed = {name: self.network.components[name] for name in computed_components(self.network, self._outputs)}
        for name, component in needed.items():
            if name not in self._components and self.options.zero_component_stats:
                _zero_statistics(component)
            if name in updatable:
                updates[name] = self._updates.get(name) or Update(name, updatable[name], self._optimizer)
        self._components, self._updates = needed, updates
        self._watch = TrainingWatch([*needed.values(), *(update.delta for update in updates.values())])

    def step(self, minibatch: Minibatch) -> Scores:
        """Train on a minibatch, and wait for its scores. A loop should use `submit`, which keeps a GPU busy."""
        return [*self.submit(minibatch), *self.drain()][-1]

    def submit(self, minibatch: Minibatch) -> list[Scores]:
        """Give the device a step. Returns the results that have come in since the last call, in order.

        It raises if the step before was not finite. That step's change was not applied, though its constraint may be.
        Call `drain` before reading the model, `state`, `updates` or `limited`.
        """
        options = self.options
        with located(minibatch.place):
            self._refuse_replaced_components()
            minibatch = minibatch.checked(self._input_dims, self._output_dims)
            outputs = self.objective.frames(minibatch.supervision)
        if not self._outputs.issuperset(outputs):
            self.begin(name for name in outputs if name in self.network.nodes)  # the planner reports any other
        seed = int(self.rng.integers(1 << 63))
        l2 = minibatch.sequences * options.l2_regularize_factor
        back = options.backstitch_training_scale
        if back and self.steps % options.backstitch_training_interval == self._backstitch_phase:
            self._update(minibatch, outputs, seed, Move(-back, 0.0))
            self._constrain()
            self._update(minibatch, outputs, seed, Move(1 + back, l2 / (1 + back)))
        else:
            self._update(minibatch, outputs, seed, Move(1.0, l2))
            self._constrain()
        for component in self._components.values():
            if isinstance(component, RunningStatistics) and not component.test_mode:
                component.scale(options.batchnorm_stats_scale)
        if self.network.profile:
            self.network.profile.lap("(update)", "backward")
        self.steps += 1
        return self._take_results()

    def drain(self) -> list[Scores]:
        """Wait for the last step, and return the results that `submit` has not."""
        self._finish_update()
        return self._take_results()

    def _take_results(self) -> list[Scores]:
        results, self._results = self._results, []
        return results

    def _refuse_replaced_components(self) -> None:
        if self.network.topology is self._topology:
            return
        for name, component in self._components.items():
            if self.network.components.get(name) is not component:
                raise TrainingError(f"component '{name}' was replaced or removed during training, and would not learn")
        self._topology = self.network.topology

    # Giving the device an update

    def _update(self, minibatch: Minibatch, outputs: dict[str, Keys], seed: int, move: Move) -> None:
        for update in self._updates.values():
            update.prepare(is_step_back=move.scale < 0)
        self._draws.bit_generator.state = np.random.PCG64(seed).state
        with memory_for_minibatch(minibatch.sequences):
            with located(minibatch.place):
                sections = self._sections(minibatch, outputs, move)
            with self.replays.run(self._key(sections), self._watched, sections.computation.size) as run:
                self._run(run, sections, minibatch)
        # A profile times each part by itself, and the next forward pass must not read statistics that are out of date.
        if self.network.profile or any(update.forward_reads_statistics for update in sections.active):
            self._finish_update()

    def _sections(self, minibatch: Minibatch, outputs: dict[str, Keys], move: Move) -> Sections:
        options = self.options
        last_frame = max(int(time_of(keys).max()) for keys in outputs.values())
        input_keys = {name: rows.keys for name, rows in minibatch.inputs.items()}
        runner = self.network.runner()
        computation = runner.computation(input_keys, outputs, minibatch.sequences, options.deriv_times(last_frame))
        to_update = self._components | {name: update.delta for name, update in self._updates.items()}
        active = [update for update in self._updates.values() if not update.is_idle(options.momentum)]
        objective = staged(self.objective, minibatch.supervision, self._output_dims, runner.device)
        return Sections(computation, to_update, active, objective, self._optimizer, options, move, self._draws)

    def _run(self, run: Run, sections: Sections, minibatch: Minibatch) -> None:
        with located(minibatch.place):
            weights, values, derivatives = self._forward(run, sections, minibatch)
            wait_for_values = run.device.start_download(values)
        self._finish_update()
        with located(minibatch.place):
            wait_for_report = run.device.start_download(run.section(sections.backward, derivatives)[REPORT])
        self._unfinished = _Unfinished(
            step=self.steps,
            place=minibatch.place,
            is_step_back=sections.move.scale < 0,
            weights=weights,
            l2_decays={update: update.l2_decay(sections.move.l2) for update in sections.active},
            reports=sections.reports(),
            wait_for_values=wait_for_values,
            wait_for_report=wait_for_report,
        )

    def _forward(
        self, run: Run, sections: Sections, minibatch: Minibatch
    ) -> tuple[dict[str, float], Matrix, dict[str, Matrix]]:
        """The weights and the values of the objective's terms, and the inputs of the backward section."""
        inputs = {name: np.asarray(rows.values) for name, rows in minibatch.inputs.items()}
        if objective := sections.objective:
            return objective.weights, run.section(sections.forward, {**inputs, **objective.arrays})[VALUES], {}
        outputs = run.section(sections.forward, inputs)
        result = checked_result(self.objective(outputs, minibatch.supervision), outputs)
        return {name: term.weight for name, term in result.terms.items()}, *for_backward(result, outputs)

    def _key(self, sections: Sections) -> Hashable | None:
        """All that the commands of an update depend on, beside what `_watched` lists. None if it is not to be recorded.

        A shape that is new may never come again. Once it has, each variant of its update is recorded at first sight.
        """
        if (shape := hash(sections.computation)) not in self._seen_shapes:
            self._seen_shapes.add(shape)
            return None
        if self.network.profile or not self._watch.are_replayable():
            return None
        updates = self._updates.values()
        learning = tuple(update.learning() for update in updates)
        due = tuple(each.is_due for update in updates for each in update.preconditioners)
        objective = sections.objective and (sections.objective.key,)
        return sections.computation, objective, sections.move, learning, due, self._watch.dropping()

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

    # Reading its results

    def _finish_update(self) -> None:
        last, self._unfinished = self._unfinished, None
        if last is None:
            return
        names = [update.name for update in last.l2_decays]
        with located(last.place):
            totals = last.wait_for_values()[0].tolist()
            scores = {name: Score(total, weight) for (name, weight), total in zip(last.weights.items(), totals)}
            report = Report.read(last.wait_for_report(), len(names), last.reports)
            finish_updates(report.of_preconditioners, self._estimate_replays)
            if not np.isfinite([*report.squared_norms, *totals]).all():
                raise self._diverged(last.step, scores, dict(zip(names, report.squared_norms)))
        for (update, l2_decay), factor in zip(last.l2_decays.items(), report.factors.tolist()):
            update.add_statistics(l2_decay, factor)
        self.limited.update(name for name, cut in zip(names, report.cuts.tolist()) if cut < 1)
        if report.overall_cut < 1:
            self.limited[WHOLE_MODEL] += 1
        self.updates += 1
        self._note_scores(scores, last.is_step_back)

    def _note_scores(self, scores: Scores, is_step_back: bool) -> None:
        """The two updates of a backstitch step make one result."""
        before, self._scores_before_step_back = self._scores_before_step_back, {}
        if is_step_back:
            self._scores_before_step_back = scores
            return
        if before:
            scores = before | {name + BACKSTITCH: score for name, score in scores.items()}
        self._check(scores)
        self._results.append(scores)

    def _diverged(self, step: int, scores: Scores, squared_norms: dict[str, float]) -> TrainingError:
        """Find where the divergence began, and clear whatever the step has spoilt."""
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
        self._scores_before_step_back = {}
        return TrainingError(f"step {step}: NaN or infinity in {causes[0]}; try a lower learning rate")

    # Checkpoints

    @property
    def _with_momentum(self) -> dict[str, Update]:
        """The updates whose deltas hold something between steps."""
        return self._updates if self._optimizer.change_kept else {}

    def state(self) -> dict[str, Any]:
        """All that is not in the model, as plain dicts, lists, numbers, strings and arrays."""
        assert self._unfinished is None, "`drain` comes first"
        everything = (*PARAMETERS, *STATISTICS)
        return {
            "steps": self.steps,
            "updates": self.updates,
            "limited": dict(self.limited),
            "backstitch_phase": self._backstitch_phase,
            "rng": json.dumps(self.rng.bit_generator.state),  # its integers have 128 bits
            "momentum": {name: snapshots.numbers(each.delta, everything) for name, each in self._with_momentum.items()},
            "natural_gradient": {name: snapshots.natural_gradient(each.delta) for name, each in self._updates.items()},
            "optimizer": self._optimizer.state(),
        }

    def restore(self, state: Mapping[str, Any]) -> None:
        """Go on from `state`, after `begin` with the same outputs and before any step, with that moment's network."""
        try:
            self.steps, self.updates = int(state["steps"]), int(state["updates"])
            self.limited = Counter({name: int(count) for name, count in state["limited"].items()})
            self._backstitch_phase = int(state["backstitch_phase"])
            self.rng.bit_generator.state = json.loads(state["rng"])
            for name, update in self._with_momentum.items():
                snapshots.set_numbers(update.delta, (*PARAMETERS, *STATISTICS), state["momentum"][name])
            for name, update in self._updates.items():
                snapshots.set_natural_gradient(update.delta, state["natural_gradient"][name])
            slots = [slot for update in self._updates.values() for slot in update.slots()]
            self._optimizer.restore(state["optimizer"], slots)
        except (AttributeError, LookupError, OverflowError, RecursionError, TypeError, ValueError) as cause:
            message = f"the trainer's saved state is damaged, or belongs to another network ({cause})"
            raise FormatError(message) from None


def _zero_statistics(component: Component) -> None:
    """A batch-norm in test mode keeps its statistics, as they define its function even in training."""
    for member in leaves(component):
        if not (isinstance(member, RunningStatistics) and member.test_mode):
            member.zero_stats()
