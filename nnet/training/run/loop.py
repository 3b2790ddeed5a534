"""The epochs of a run, whatever its data and its objective."""

from __future__ import annotations

import itertools
import logging
import math
import time
from collections import deque
from collections.abc import Callable, Collection, Generator, Mapping, Sequence
from contextlib import closing, nullcontext
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from nnet.components.fields import STATISTICS
from nnet.errors import FormatError, TrainingError, located
from nnet.graph.model_file import from_bytes, to_bytes
from nnet.network import Network
from nnet.objectives.base import FAILURES, Objective, Score, add_scores
from nnet.objectives.framewise import ends_in_log_softmax
from nnet.progress import Progress
from nnet.runtime.execution.parts import computed_components, frozen_layers
from nnet.scalars import plain
from nnet.training.data.minibatch import Minibatch
from nnet.training.data.source import MinibatchSource, balanced, minibatches
from nnet.training.options import TrainOptions
from nnet.training.ranks import Ranks
from nnet.training.run import checkpoint, snapshots
from nnet.training.run.folder import RunFolder
from nnet.training.run.metrics import Metrics
from nnet.training.run.schedule import StepSchedule
from nnet.training.run.signals import Interruption, deferred_signals
from nnet.training.run.state import RunState
from nnet.training.step.evaluation import Evaluation, evaluate
from nnet.training.step.statistics import KeptStatistics, estimate_priors, recompute_statistics
from nnet.training.step.stepper import BACKSTITCH, Scores, Stepper

Callback = Callable[[Metrics], object]

_DIVERGED = 1000  # a loss per frame of this many times the first minibatch's (taken as at least 1) ends the run
_EPOCHS_LOGGED = 20  # a longer run logs only about this many of its epochs
_PRIOR_MINIBATCHES = 200

log = logging.getLogger("nnet")


@dataclass(frozen=True)
class RunSetup:
    """What a run is to do."""

    network: Network
    data: MinibatchSource[Any]
    valid: MinibatchSource[Any] | None
    objective: Objective[Any]
    outputs: Collection[str]  # all that the objective will read
    options: TrainOptions
    settings: Mapping[str, object]  # what must not change when the run resumes; see identity.py
    contents: Callable[[], Mapping[str, str]]  # the digests of all its data, likewise
    folder: RunFolder | None
    ranks: Ranks
    tolerance: float  # see RunState.best_epoch


class Outcome(NamedTuple):
    history: list[Metrics]
    best_epoch: int | None  # by the validation objective; 0 is the starting model
    baseline: float | None  # that model's validation objective, which `keep_best` measures


class Trainer:
    """Work goes in rounds, after each of which the ranks agree on the model. Alone, a round is one minibatch.

    It touches only the components that the run's outputs need. The ranks do not communicate until `run`.
    """

    def __init__(self, setup: RunSetup, saved: checkpoint.State | None) -> None:
        self._setup, self._network, self._options, self._ranks = setup, setup.network, setup.options, setup.ranks
        self._components = {
            name: setup.network.components[name] for name in computed_components(setup.network, setup.outputs)
        }
        self._steps_per_epoch = len(setup.data.epoch(0))
        self._all_steps = setup.options.num_epochs * self._steps_per_epoch
        self._schedule = StepSchedule(self._components, setup.options, self._all_steps, setup.ranks.size)
        frozen = frozen_layers(setup.network, setup.outputs, self._schedule.frozen)
        self._kept = KeptStatistics(self._components, frozen, bool(setup.options.keep_batchnorm_stats))
        self._first_norms = self._parameter_norms()
        self._signals: list[int] = []
        self._unscored_steps: deque[int] = deque()  # submitted to the device, with no result yet
        self._last_saved = time.monotonic()
        self._state = RunState()
        self._saved = saved

    @property
    def _epochs(self) -> int:
        return len(self._state.history)

    @property
    def _best_epoch(self) -> int | None:
        return self._state.best_epoch(self._setup.tolerance)

    @property
    def _steps(self) -> int:
        return self._epochs * self._steps_per_epoch + self._state.position

    def run(self, callback: Callback | None) -> Outcome:
        folder, ranks = self._setup.folder, self._ranks
        self._schedule.report()
        self._kept.report(self._components)
        holding_signals = deferred_signals(self._signals, second_interrupts=ranks.size == 1)
        with holding_signals if folder else nullcontext():
            with self._kept.in_use():
                self._start()
                self._run_epochs(callback)
                self._finish_model()
            self._schedule.finish()
            if folder and ranks.rank == 0:
                folder.finish(self._network, self._state.history, str(self._setup.settings["network"]))
                log.info("Wrote model to %s", folder.model)
        ranks.share(None)  # no rank goes on before the model is there
        return Outcome(self._state.history, self._best_epoch, self._state.baseline)

    def _start(self) -> None:
        if self._saved and self._setup.folder:
            with located(str(self._setup.folder.checkpoint)):
                self._resume(self._saved)
            self._saved = None
            return
        if self._options.keep_best and self._kept.can_infer:
            self._state.baseline = self._validate().headline.mean
            self._state.keep_as_best(self._components)
            log.info("epoch 0: validation %.4g", self._state.baseline)
        self._stepper = self._new_stepper()

    def _new_stepper(self) -> Stepper:
        """N ranks take N times the learning rate, and so 1 / N of the L2 factor."""
        options = replace(self._options, l2_regularize_factor=self._options.l2_regularize_factor / self._ranks.size)
        rng = np.random.default_rng([options.srand % 2**64, self._ranks.rank, self._steps])
        stepper = Stepper(self._network, options, rng, self._setup.objective, self._schedule.frozen, self._check_step)
        stepper.begin(self._setup.outputs)
        return stepper

    def _run_epochs(self, callback: Callback | None) -> None:
        with Progress("training", "minibatches", self._all_steps, self._steps, shown=self._ranks.rank == 0) as progress:
            while self._epochs < self._options.num_epochs:
                self._run_epoch(progress)
                metrics = self._end_epoch()
                is_told_to_stop = callback is not None and plain(callback(metrics)) is True
                if any(self._ranks.share(is_told_to_stop)):
                    return
                if 0 < self._options.patience <= self._epochs - (self._best_epoch or 0):
                    log.info("stopping, as validation has not improved since epoch %d", self._best_epoch)
                    return

    def _own_share(
        self, source: MinibatchSource[Any], batches: Sequence[Any]
    ) -> closing[Generator[Minibatch, None, None]]:
        return closing(minibatches(source, batches[self._ranks.rank :: self._ranks.size]))

    def _run_epoch(self, progress: Progress) -> None:
        data, ranks, state = self._setup.data, self._ranks, self._state
        batches = data.epoch(self._epochs)[state.position :]
        per_round = 1
        if ranks.size > 1:
            per_round = ranks.size * self._options.average_interval
            batches = balanced(batches, data.cost, ranks.size, per_round)
        with self._own_share(data, batches) as mine:
            while count := min(per_round, self._steps_per_epoch - state.position):
                results: list[Scores] = []
                for step in range(self._steps + ranks.rank, self._steps + count, ranks.size):
                    self._schedule.apply(step)
                    self._unscored_steps.append(step)
                    results += self._stepper.submit(next(mine))
                self._end_round(count, results)
                objective = f", objective {state.score.mean:.4g}" if state.score.weight else ""  # results come late
                progress.advance(count, f"epoch {self._epochs + 1}{objective}")

    def _check_step(self, scores: Scores) -> None:
        """Raise if these scores, of the oldest step that had none yet, show that training has diverged."""
        step, headline = self._unscored_steps.popleft(), next(iter(scores.values()))
        if headline.weight:
            self._state.first_loss = self._state.first_loss or max(1.0, abs(headline.mean))
        if self._first_norms and abs(headline.mean) > _DIVERGED * self._state.first_loss:
            raise self._diverged(step, headline)

    def _parameter_norms(self) -> dict[str, float]:
        return {name: max(1.0, math.sqrt(each.dot(each))) for name, each in self._schedule.learning.items()}

    def _diverged(self, step: int, score: Score) -> TrainingError:
        growth = {name: norm / self._first_norms[name] for name, norm in self._parameter_norms().items()}
        name = max(growth, key=growth.__getitem__)
        return TrainingError(
            f"step {step}: the objective has diverged to {score.mean:.3g} per frame; component '{name}' has grown "
            f"most, {growth[name]:.3g} times; try a lower learning rate"
        )

    def _end_round(self, steps: int, results: list[Scores]) -> None:
        """The first rank's clock decides on a checkpoint, and any rank's signal on stopping."""
        ranks, state, folder = self._ranks, self._state, self._setup.folder
        state.position += steps
        is_due = folder is not None and time.monotonic() - self._last_saved >= self._options.checkpoint_interval
        signal = self._signals[0] if self._signals else 0
        if ranks.size > 1 or is_due or signal or state.position == self._steps_per_epoch:  # the model will be read
            results = results + self._stepper.drain()
        ranks.average_parameters(list(self._schedule.learning.values()))
        ranks.average_statistics([each for name, each in self._components.items() if name not in self._kept.fixed])
        by_rank, dues, signals = zip(*ranks.share((results, is_due, signal)))
        for scores in itertools.chain(*by_rank):
            state.score += next(iter(scores.values()))
            terms = {name: score for name, score in scores.items() if not name.endswith(BACKSTITCH)}
            state.terms = add_scores(state.terms, terms)
        if folder and (dues[0] or any(signals)):
            self._save(folder)
        if any(signals):
            log.info("saved a checkpoint at step %d; the same command resumes", self._steps)
            raise Interruption(max(signals))

    def _end_epoch(self) -> Metrics:
        options, state = self._options, self._state
        metrics = Metrics(
            epoch=self._epochs + 1,
            steps=self._steps,
            frames=state.score.weight,
            learning_rate=self._schedule.rate(self._steps - 1),
            objective=state.score.mean,
            terms=Evaluation(state.score, state.terms).parts(),
        )
        if self._setup.valid:
            metrics = metrics.with_validation(self._validate())
        self._report_failures()
        state.close_epoch(metrics)
        if options.keep_best and self._best_epoch == metrics.epoch:
            state.keep_as_best(self._components)
        if options.average_last > 1 and metrics.epoch > options.num_epochs - options.average_last:
            state.include_in_mean(self._network)
        is_logged = metrics.epoch % math.ceil(options.num_epochs / _EPOCHS_LOGGED) == 0
        if self._ranks.rank == 0 and (is_logged or metrics.epoch == options.num_epochs):
            log.info("%s", metrics.describe())
            if self._setup.folder:
                self._setup.folder.write_metrics(state.history)
        return metrics

    def _report_failures(self) -> None:
        for name, score in self._state.terms.items():
            if name.endswith(FAILURES) and score.total:
                share = f"{score.total:.0f} of {score.weight:.0f} minibatches"
                if score.total == score.weight:
                    raise TrainingError(f"epoch {self._epochs + 1}: {share} failed ('{name}'), so nothing was learnt")
                log.warning("epoch %d: %s failed ('%s'), and taught nothing", self._epochs + 1, share, name)

    def _validate(self) -> Evaluation:
        assert self._setup.valid
        with self._own_share(self._setup.valid, self._setup.valid.epoch(0)) as mine:
            return sum(self._ranks.share(evaluate(self._network, mine, self._setup.objective)), Evaluation())

    def _finish_model(self) -> None:
        """Choose the final parameters, and then measure the batch-norm statistics and priors that go with them."""
        network, options, setup = self._network, self._options, self._setup
        self._state.set_to_mean(network, self._schedule.learning)
        if options.keep_best:
            self._state.set_to_best(self._components)
            if self._best_epoch == 0:
                log.warning("no epoch did better in validation than the starting model, which is kept")
                return
            how = "best" if self._best_epoch == self._state.best_epoch() else "nearly as well as the best"
            log.info("keeping epoch %d, which did %s in validation", self._best_epoch, how)
        batches = setup.data.epoch(options.num_epochs)
        if self._kept.renewed and options.stats_minibatches:
            with self._own_share(setup.data, batches[: options.stats_minibatches]) as mine:
                recompute_statistics(network, self._kept.renewed, mine, setup.objective, self._ranks)
        is_hybrid = network.transitions and "output" in setup.outputs and ends_in_log_softmax(network, "output")
        if is_hybrid and (self._schedule.learning or self._kept.renewed):
            with self._own_share(setup.data, batches[:_PRIOR_MINIBATCHES]) as mine:
                estimate_priors(network, mine, self._ranks)

    def _save(self, folder: RunFolder) -> None:
        steppers = self._ranks.collect(checkpoint.pack(self._stepper.state()))
        if self._ranks.rank == 0:
            common = self._state.state() | {
                "settings": self._setup.settings,
                "contents": self._setup.contents(),
                "model": checkpoint.in_pieces(to_bytes(self._network)),
                "statistics": {name: snapshots.numbers(each, STATISTICS) for name, each in self._components.items()},
            }
            checkpoint.save(folder.checkpoint, common, self._ranks.size, steppers)
            folder.write_metrics(self._state.history)
        self._last_saved = time.monotonic()

    def _resume(self, saved: checkpoint.State) -> None:
        """If the number of ranks has changed, they take the saved states in turn, but draw their own random numbers."""
        try:
            self._state = RunState.from_state(saved, self._network.device)
            if self._state.position > self._steps_per_epoch:
                raise ValueError("its counts are impossible")
            self._state.set_to_best({name: each.copy() for name, each in self._components.items()})  # a check
            self._stepper = self._new_stepper()
            model = from_bytes(b"".join(saved["model"]), self._network.device)
            for name, component in self._components.items():
                if name not in self._kept.fixed:
                    snapshots.set_to_multiple(component, 1.0, model.components[name])
                    # A model file rounds the statistics, so take them from the checkpoint's own copy.
                    snapshots.set_numbers(component, STATISTICS, saved["statistics"][name])
            stepper = dict(saved["stepper"])
            if saved["ranks"] != self._ranks.size:
                stepper["rng"] = self._stepper.state()["rng"]
        except (AttributeError, LookupError, TypeError, ValueError, OverflowError) as cause:
            raise FormatError(f"the checkpoint is damaged: {cause!r}") from None
        self._stepper.restore(stepper)
        self._schedule.apply(self._steps - 1)  # in case no step is left
        log.info("resuming at step %d, in epoch %d", self._steps, self._epochs + 1)
