"""Training for some epochs, straight from tables or arrays. See docs/training.md."""

from __future__ import annotations

import hashlib
import logging
import math
import signal
import threading
import time
from collections.abc import Callable, Generator, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import astuple, replace
from pathlib import Path
from typing import Any

import numpy as np

from nnet.components import Property
from nnet.errors import ConfigError, FormatError, TrainingError, located, options_of
from nnet.graph.model_file import from_bytes, to_bytes
from nnet.graph.network import Network
from nnet.optim import DropoutSchedule, exponential_decay
from nnet.progress import Progress
from nnet.overlap import read_ahead
from nnet.training import checkpoint
from nnet.training.batching import Batcher
from nnet.training.dataset import Dataset, Source
from nnet.training.folder import Metrics, RunFolder
from nnet.training.options import TrainOptions
from nnet.training.ranks import Ranks, join_job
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

        def batcher(*sources: Source) -> Batcher:
            online = bool(settings.online_ivector_period)
            return Batcher(network, Dataset(stack, *sources, online, allow_pipes), settings)  # type: ignore[call-arg]

        if valid_feats is None and valid_targets is not None:
            raise ConfigError("validation targets need validation features")
        valid = None
        if valid_feats is not None:
            partners = (
                own if own is not None else shared
                for own, shared in ((valid_targets, targets), (valid_ivectors, ivectors))
            )
            valid = batcher(valid_feats, *partners)
        return _Trainer(network, batcher(feats, targets, ivectors), valid, settings, folder, ranks).run(callback)
    raise AssertionError("a failed MPI job does not return")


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
        self.network, self.data, self.valid, self.options, self.folder, self.ranks = (
            network,
            data,
            valid,
            options,
            folder,
            ranks,
        )
        self.history: list[Metrics] = []
        self.position, self.score = 0, Score()  # within the epoch
        self.first_loss = 0.0
        self.sum: Network | None = None  # of the models to average
        self.summed = 0
        self._rates = {
            name: each.learning_rate * bool(each.learning_rate_factor) for name, each in network.updatable().items()
        }
        self._sizes = _sizes(network)
        self._dropout, self._batches = DropoutSchedule(options.dropout_schedule), len(data.epoch(0))
        self._settings: dict[str, Any] = {}
        self._saved, self._signals = time.monotonic(), list[int]()
        state = None
        if folder:
            digests = {"network": hashlib.sha256(to_bytes(network)).hexdigest(), "data": data.data.digest()}
            self._settings = options.lasting() | digests
            state = None if options.restart else folder.unfinished(self._settings)
        self._resume(state) if state else self._start()

    def _start(self) -> None:
        """As in Kaldi, N ranks take N times the learning rate, and so 1 / N of the L2 factor."""
        options = replace(self.options, l2_regularize_factor=self.options.l2_regularize_factor / self.ranks.size)
        self.stepper = Stepper(
            self.network, options, np.random.default_rng([options.srand % 2**64, self.ranks.rank, self.steps])
        )

    @property
    def steps(self) -> int:
        return len(self.history) * self._batches + self.position

    def run(self, callback: Callback | None) -> list[Metrics]:
        total, first = self.options.num_epochs * self._batches, self.ranks.rank == 0
        with Progress("training", "minibatches", total, self.steps, shown=first) as progress, self._deferred_signals():
            while len(self.history) < self.options.num_epochs:
                self._run_epoch(progress)
                metrics = self._end_epoch()
                if any(self.ranks.share(callback is not None and callback(metrics) is True)):
                    break
        if self.sum is not None:
            for name, component in self.network.components.items():
                if component.parameters():
                    component.scale(0.0)
                    component.add(1 / self.summed, self.sum.components[name])
        self._recompute_stats()
        if self.folder and first:
            self.folder.finish(self.network, self.history)
            log.info("Wrote model to %s", self.folder.model)
        self.ranks.share(None)  # no rank goes on before the model is there
        return self.history

    def _minibatches(self, batcher: Batcher, batches: list[np.ndarray]) -> Generator[Minibatch, None, None]:
        """This rank's share."""
        mine = (batcher.minibatch(batch) for batch in batches[self.ranks.rank :: self.ranks.size])
        return read_ahead(mine) if len(batches) > 4 else mine

    def _run_epoch(self, progress: Progress) -> None:
        ranks = self.ranks
        size = ranks.size * self.options.average_interval if ranks.size > 1 else 1
        with closing(self._minibatches(self.data, self.data.epoch(len(self.history))[self.position :])) as minibatches:
            while count := min(size, self._batches - self.position):
                score = Score()
                for step in range(self.steps + ranks.rank, self.steps + count, ranks.size):
                    score += self._step(step, next(minibatches))
                ranks.average(self.network)
                due = time.monotonic() - self._saved >= self.options.checkpoint_interval
                scores, dues, signals = zip(*ranks.share((score, due, self._signals[:1])))
                self.position, self.score = self.position + count, sum(scores, self.score)
                progress.advance(count, f"epoch {len(self.history) + 1}, objective {self.score.mean:.4g}")
                if self.folder and (dues[0] or any(signals)):
                    self._save(self.folder)
                for number in (number for received in signals for number in received):
                    log.info("saved a checkpoint at step %d; the same command resumes", self.steps)
                    raise KeyboardInterrupt(*[number] * (number != signal.SIGINT))

    def _rate(self, step: int) -> float | None:
        first, last = self.options.learning_rate, self.options.final_learning_rate
        return (
            exponential_decay(first, last, step / max(1, self.options.num_epochs * self._batches - 1))
            if first and last
            else first
        )

    def _step(self, step: int, minibatch: Minibatch) -> Score:
        rate, progress = self._rate(step), step / max(1, self.options.num_epochs * self._batches - 1)
        for name, component in self.network.updatable().items():
            if rate is None or not self._rates[name]:  # a component that starts with a rate of 0 stays frozen
                component.learning_rate = self._rates[name] * self.ranks.size
            else:
                component.set_learning_rate(rate * self.ranks.size)
        for name, each in self.network.components.items():
            if (
                hasattr(each, "dropout_proportion")
                and (proportion := self._dropout.proportion(name, progress)) is not None
            ):
                each.dropout_proportion = float(np.float32(proportion))
        score = self.stepper.step(minibatch)["output"]
        self.first_loss = self.first_loss or max(1.0, abs(score.mean))
        if abs(score.mean) > _DIVERGED * self.first_loss:
            growth = {name: size / self._sizes[name] for name, size in _sizes(self.network).items()}
            name = max(growth, key=growth.__getitem__)
            raise TrainingError(
                f"step {step}: the objective has diverged to {score.mean:.3g} per frame; component '{name}' has grown "
                f"most, {growth[name]:.3g} times; try a lower learning rate"
            )
        return score

    def _end_epoch(self) -> Metrics:
        results: list[float] = []
        if self.valid:
            with closing(self._minibatches(self.valid, self.valid.epoch(0))) as minibatches:
                first, *others = filter(None, self.ranks.share(evaluate(self.network, minibatches).get("output")))
            results = [(whole := sum(others, first)).objective.mean, whole.accuracy.mean]
        metrics = Metrics(
            len(self.history) + 1, self.steps, self.score.weight, self._rate(self.steps - 1), self.score.mean, *results
        )
        self.history, self.position, self.score = [*self.history, metrics], 0, Score()
        if self.options.average_last > 1 and metrics.epoch > self.options.num_epochs - self.options.average_last:
            if self.sum is None:
                self.sum = self.network.copy()
            else:
                self.sum.add(1.0, self.network)
            self.summed += 1
        if self.ranks.rank == 0:
            self._report(metrics)
        return metrics

    def _report(self, metrics: Metrics) -> None:
        """Of very many epochs, only about twenty."""
        if metrics.epoch % math.ceil(self.options.num_epochs / 20) and metrics.epoch < self.options.num_epochs:
            return
        line = f"epoch {metrics.epoch}: objective {metrics.objective:.4g} over {metrics.frames:.0f} frames"
        if metrics.valid_objective is not None:
            line += f"; validation {metrics.valid_objective:.4g}, accuracy {metrics.valid_accuracy:.4f}"
        log.info("%s", line)
        if self.folder:
            self.folder.write_metrics(self.history)

    def _recompute_stats(self) -> None:
        """On a copy without dropout, as the statistics are for inference."""
        norms = [name for name, each in self.network.components.items() if each.type == "BatchNormComponent"]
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

    @contextmanager
    def _deferred_signals(self) -> Iterator[None]:
        """Ctrl-C and SIGTERM wait for the end of the round, where a checkpoint can be saved. A second Ctrl-C does not."""

        def note(number: int, frame: object) -> None:
            if number == signal.SIGINT and self._signals and self.ranks.size == 1:
                raise KeyboardInterrupt
            self._signals.append(number)

        can_catch = self.folder and threading.current_thread() is threading.main_thread()
        with ExitStack() as stack:
            for number in (signal.SIGINT, signal.SIGTERM) if can_catch else ():
                stack.callback(signal.signal, number, signal.signal(number, note))
            yield

    def _save(self, folder: RunFolder) -> None:
        steppers = self.ranks.share(self.stepper.state())
        if self.ranks.rank == 0:
            state = {"settings": self._settings, "model": to_bytes(self.network), "steppers": steppers}
            state |= {"history": [astuple(epoch) for epoch in self.history], "position": self.position}
            state |= {"score": astuple(self.score), "first_loss": self.first_loss}
            checkpoint.save(folder.checkpoint, state | {"sum": self.sum and to_bytes(self.sum), "summed": self.summed})
            folder.write_metrics(self.history)
        self._saved = time.monotonic()

    def _resume(self, state: dict[str, Any]) -> None:
        assert self.folder
        with located(str(self.folder.checkpoint)):
            try:
                self.history, self.score = [Metrics(*epoch) for epoch in state["history"]], Score(*state["score"])
                self.position, self.summed, self.first_loss = (
                    int(state["position"]),
                    int(state["summed"]),
                    float(state["first_loss"]),
                )
                self.sum = state["sum"] and from_bytes(state["sum"], self.network.device)
                self.network.rebuild(
                    self.network.nodes.values(), from_bytes(state["model"], self.network.device).components
                )
                steppers = list(state["steppers"])
                mine = steppers[self.ranks.rank % len(steppers)]
            except (KeyError, TypeError, ValueError, ZeroDivisionError) as cause:
                raise FormatError(f"the checkpoint is damaged: {cause!r}") from None
            self._start()
            fresh = self.stepper.state()["rng"]
            self.stepper.restore(mine if len(steppers) == self.ranks.size else mine | {"rng": fresh})
        log.info("resuming at step %d, in epoch %d", self.steps, len(self.history) + 1)


def _sizes(network: Network) -> dict[str, float]:
    return {name: max(1.0, math.sqrt(each.dot(each))) for name, each in network.updatable().items()}
