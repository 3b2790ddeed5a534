"""Training for some epochs, straight from tables or arrays. See docs/training.md."""

from __future__ import annotations

import hashlib
import logging
import math
import time
from collections.abc import Callable, Generator
from contextlib import ExitStack, closing, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from nnet.components import Property, RunningStatistics
from nnet.errors import ConfigError, FormatError, TrainingError, located, options_of
from nnet.graph.model_file import from_bytes, to_bytes
from nnet.network import Network
from nnet.overlap import read_ahead
from nnet.progress import Progress
from nnet.training import checkpoint
from nnet.training.batching import Batcher, balanced
from nnet.training.dataset import Dataset, Source
from nnet.training.folder import Metrics, RunFolder
from nnet.training.options import TrainOptions
from nnet.training.ranks import Ranks, join_job
from nnet.training.record import Record
from nnet.training.schedule import Schedule
from nnet.training.signals import deferred_signals, interruption
from nnet.training.step import Minibatch, Score, Stepper, evaluate, recompute_stats

Callback = Callable[[Metrics], object]

_DIVERGED = 1000  # times the first minibatch's loss per frame, or times 1 if that is more

log = logging.getLogger("nnet")


def train(
    network: Network,
    feats: Source,
    targets: Source,
    *,
    ivectors: Source = None,
    valid_feats: Source = None,
    valid_targets: Source = None,
    valid_ivectors: Source = None,
    out: str | Path | None = None,
    callback: Callback | None = None,
    mpi: bool = False,
    allow_pipes: bool | None = None,
    **options: Any,
) -> list[Metrics]:
    """Train the network in place, and return each epoch's metrics. The other keywords are nnet-train's options.

    With `out`, that folder gets the model, metrics and checkpoints, and an unfinished run in it is resumed.
    `callback` gets each epoch's metrics; if it returns True, training ends there.
    """
    ranks = join_job() if mpi else Ranks()
    with ranks.failing_together(), ExitStack() as stack:
        settings = options_of(TrainOptions, options)
        folder = RunFolder(Path(out), network, settings.plot) if out is not None else None
        if folder and ranks.rank == 0:
            folder.prepare()

        def batcher(feats: Source, targets: Source, ivectors: Source) -> Batcher:
            online = bool(settings.online_ivector_period)
            return Batcher(network, Dataset(stack, feats, targets, ivectors, online, allow_pipes), settings)

        if valid_feats is None and valid_targets is not None:
            raise ConfigError("validation targets need validation features")
        valid_targets = targets if valid_targets is None else valid_targets
        valid_ivectors = ivectors if valid_ivectors is None else valid_ivectors
        valid = None if valid_feats is None else batcher(valid_feats, valid_targets, valid_ivectors)
        return _Trainer(network, batcher(feats, targets, ivectors), valid, settings, folder, ranks).run(callback)


class _Trainer:
    """Work goes in rounds, after each of which the ranks agree on the model. Alone, a round is one minibatch."""

    def __init__(
        self,
        network: Network,
        data: Batcher,
        valid: Batcher | None,
        options: TrainOptions,
        folder: RunFolder | None,
        ranks: Ranks,
    ) -> None:
        self.network, self.data, self.valid = network, data, valid
        self.options, self.folder, self.ranks = options, folder, ranks
        self.record, self._batches, self._sizes = Record(), len(data.epoch(0)), _sizes(network)
        self._schedule = Schedule(network, options, options.num_epochs * self._batches, ranks.size)
        self._saved, self._signals = time.monotonic(), list[int]()
        if folder:
            digests = {"network": hashlib.sha256(to_bytes(network)).hexdigest(), "data": data.data.digest()}
            self._settings = options.lasting() | digests
        if folder and not options.restart and (state := folder.unfinished(self._settings)):
            with located(str(folder.checkpoint)):
                self._resume(state)
        else:
            self.stepper = self._new_stepper()

    def _new_stepper(self) -> Stepper:
        """N ranks take N times the learning rate, and so 1 / N of the L2 factor."""
        options = replace(self.options, l2_regularize_factor=self.options.l2_regularize_factor / self.ranks.size)
        rng = np.random.default_rng([options.srand % 2**64, self.ranks.rank, self.steps])
        return Stepper(self.network, options, rng)

    @property
    def epochs(self) -> int:
        return len(self.record.history)

    @property
    def steps(self) -> int:
        return self.epochs * self._batches + self.record.position

    def run(self, callback: Callback | None) -> list[Metrics]:
        total, first = self.options.num_epochs * self._batches, self.ranks.rank == 0
        patience = deferred_signals(self._signals, self.ranks.size == 1) if self.folder else nullcontext()
        with Progress("training", "minibatches", total, self.steps, shown=first) as progress, patience:
            while self.epochs < self.options.num_epochs:
                self._run_epoch(progress)
                metrics = self._end_epoch()
                if any(self.ranks.share(callback is not None and callback(metrics) is True)):
                    break
            self.record.set_to_mean(self.network)
            self._recompute_stats()
            if self.folder and first:
                self.folder.finish(self.network, self.record.history)
                log.info("Wrote model to %s", self.folder.model)
        self.ranks.share(None)  # no rank goes on before the model is there
        return self.record.history

    def _minibatches(self, batcher: Batcher, batches: list[np.ndarray]) -> Generator[Minibatch, None, None]:
        """This rank's share."""
        mine = (batcher.minibatch(batch) for batch in batches[self.ranks.rank :: self.ranks.size])
        return read_ahead(mine) if len(batches) > 4 else mine

    def _run_epoch(self, progress: Progress) -> None:
        ranks, record = self.ranks, self.record
        size = ranks.size * self.options.average_interval if ranks.size > 1 else 1
        batches = balanced(self.data.epoch(self.epochs)[record.position :], ranks.size, size)
        with closing(self._minibatches(self.data, batches)) as minibatches:
            while count := min(size, self._batches - record.position):
                mine = range(self.steps + ranks.rank, self.steps + count, ranks.size)
                self._end_round(count, sum((self._step(step, next(minibatches)) for step in mine), Score()))
                progress.advance(count, f"epoch {self.epochs + 1}, objective {record.score.mean:.4g}")

    def _step(self, step: int, minibatch: Minibatch) -> Score:
        self._schedule.apply(step)
        score = self.stepper.step(minibatch)["output"]
        self.record.first_loss = self.record.first_loss or max(1.0, abs(score.mean))
        if abs(score.mean) > _DIVERGED * self.record.first_loss:
            growth = {name: size / self._sizes[name] for name, size in _sizes(self.network).items()}
            name = max(growth, key=growth.__getitem__)
            raise TrainingError(
                f"step {step}: the objective has diverged to {score.mean:.3g} per frame; component '{name}' has grown "
                f"most, {growth[name]:.3g} times; try a lower learning rate"
            )
        return score

    def _end_round(self, steps: int, score: Score) -> None:
        """The first rank's clock decides on a checkpoint, and any rank's signal on stopping."""
        self.ranks.average(self.network)
        due = time.monotonic() - self._saved >= self.options.checkpoint_interval
        scores, dues, signals = zip(*self.ranks.share((score, due, self._signals[0] if self._signals else 0)))
        self.record.position += steps
        self.record.score = sum(scores, self.record.score)
        if self.folder and (dues[0] or any(signals)):
            self._save(self.folder)
        if any(signals):
            log.info("saved a checkpoint at step %d; the same command resumes", self.steps)
            raise interruption(max(signals))

    def _end_epoch(self) -> Metrics:
        score, rate = self.record.score, self._schedule.rate(self.steps - 1)
        metrics = Metrics(self.epochs + 1, self.steps, score.weight, rate, score.mean, *self._validate())
        self.record.close_epoch(metrics)
        if self.options.average_last > 1 and metrics.epoch > self.options.num_epochs - self.options.average_last:
            self.record.include(self.network)
        if self.ranks.rank == 0:
            self._report(metrics)
        return metrics

    def _validate(self) -> tuple[float | None, float | None]:
        """The objective and accuracy."""
        if not self.valid:
            return None, None
        with closing(self._minibatches(self.valid, self.valid.epoch(0))) as minibatches:
            first, *others = filter(None, self.ranks.share(evaluate(self.network, minibatches).get("output")))
        whole = sum(others, first)
        return whole.objective.mean, whole.accuracy.mean

    def _report(self, metrics: Metrics) -> None:
        """Of very many epochs, only about twenty."""
        if metrics.epoch % math.ceil(self.options.num_epochs / 20) and metrics.epoch < self.options.num_epochs:
            return
        line = f"epoch {metrics.epoch}: objective {metrics.objective:.4g} over {metrics.frames:.0f} targets"
        if metrics.valid_objective is not None:
            line += f"; validation {metrics.valid_objective:.4g}, accuracy {metrics.valid_accuracy:.4f}"
        log.info("%s", line)
        if self.folder:
            self.folder.write_metrics(self.record.history)

    def _recompute_stats(self) -> None:
        """On a copy without dropout, as the statistics are for inference."""
        norms = [name for name, each in self.network.components.items() if isinstance(each, RunningStatistics)]
        batches = self.data.epoch(self.options.num_epochs)[: self.options.stats_minibatches]
        if not norms or not batches:
            return
        twin = self.network.copy()
        for component in twin.components.values():
            component.zero_stats()
            if Property.RANDOM in component.properties:
                component.test_mode = True  # type: ignore[attr-defined]
        with closing(self._minibatches(self.data, batches)) as minibatches:
            recompute_stats(twin, minibatches)
        self.ranks.average(twin)
        for name in norms:
            self.network.components[name].scale(0.0)
            self.network.components[name].add(1.0, twin.components[name])

    def _save(self, folder: RunFolder) -> None:
        steppers = self.ranks.share(self.stepper.state())
        if self.ranks.rank == 0:
            state = {"settings": self._settings, "model": to_bytes(self.network), "steppers": steppers}
            checkpoint.save(folder.checkpoint, state | self.record.state())
            folder.write_metrics(self.record.history)
        self._saved = time.monotonic()

    def _resume(self, state: dict[str, Any]) -> None:
        """With another number of ranks, they take the saved ranks' states in turn, but random numbers of their own."""
        network = self.network
        try:
            self.record = Record.from_state(state, network.device)
            if not 0 <= self.record.position <= self._batches or (self.record.summed > 0) != bool(self.record.sum):
                raise ValueError("its counts are impossible")
            network.rebuild(network.nodes.values(), from_bytes(state["model"], network.device).components)
            steppers = list(state["steppers"])
            mine = dict(steppers[self.ranks.rank % len(steppers)])
        except (KeyError, TypeError, ValueError, OverflowError, ZeroDivisionError) as cause:
            raise FormatError(f"the checkpoint is damaged: {cause!r}") from None
        self.stepper = self._new_stepper()
        self.stepper.restore(mine if len(steppers) == self.ranks.size else mine | {"rng": self.stepper.state()["rng"]})
        log.info("resuming at step %d, in epoch %d", self.steps, self.epochs + 1)


def _sizes(network: Network) -> dict[str, float]:
    return {name: max(1.0, math.sqrt(each.dot(each))) for name, each in network.updatable().items()}
