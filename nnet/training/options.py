"""The options of a training run, and of one pass over egs. Each is a Python keyword and a flag of nnet-train."""

from __future__ import annotations

from functools import partial

from nnet.errors import ConfigError
from nnet.formats.tables.table import TARGET_KINDS
from nnet.limits import MAX_CONTEXT
from nnet.optim import DropoutSchedule
from nnet.options import Options, Seed, option
from nnet.training.step.options import StepOptions

TABLES, EGS, RESULTS = "data in tables", "data in egs", "results"  # groups of --help

_frames = partial(option, group=TABLES, at_most=MAX_CONTEXT)
_run = partial(option, group="the run")
_results = partial(option, group=RESULTS, shapes_result=False)


class TrainOptions(StepOptions):
    targets_type: str = option(
        "auto", "dense, posterior or names, where a table can be read two ways", choices=(*TARGET_KINDS,), group=TABLES
    )
    frames_per_chunk: int = option(
        0, "the longest chunk; 0 is 150, or 400 for a network that pools", at_least=0, group=TABLES
    )
    frame_subsampling_factor: int = _frames(1, "train on one output frame in this many", at_least=1)
    extra_left_context: int = _frames(0, "more frames before each chunk than the network needs", at_least=0)
    extra_right_context: int = _frames(0, "more frames after each chunk than the network needs", at_least=0)
    online_ivector_period: int = _frames(0, "frames between online i-vectors", at_least=0)

    shuffle_buffer_size: int = option(5000, "the furthest that shuffling moves an example", at_least=0, group=EGS)

    num_epochs: int = _run(4, "passes over the data", at_least=1)
    minibatch_size: int = _run(64, "chunks in a minibatch", at_least=1)
    learning_rate: float | None = _run(None, "at the start; without it, each component keeps its own", at_least=0)
    final_learning_rate: float | None = _run(None, "at the end, reached by exponential decay", at_least=0)
    dropout_schedule: str = _run("", "Kaldi's form, such as 0,0.2@0.5,0")
    average_last: int = _run(1, "end with the mean of this many last epochs' models", at_least=1)
    keep_best: bool = _run(False, "end with the epoch that did best in validation")
    patience: int = _run(0, "stop after this many epochs without a new best; 0 for never", at_least=0)
    keep_batchnorm_stats: bool | None = _run(
        None, "trained batch-norms keep theirs (default: true; in one pass, false)"
    )
    stats_minibatches: int = _run(200, "minibatches for batch-norm's final statistics", at_least=0)
    average_interval: int = _run(8, "under MPI, each rank's minibatches between averagings", at_least=1)
    srand: Seed = _run(0, "the seed of all that is random")

    checkpoint_interval: float = _results(60.0, "seconds between checkpoints", at_least=0)
    restart: bool = _results(False, "discard an unfinished run in the folder")
    plot: bool = _results(False, "draw learning-curve.png; this needs the plot extra")

    def check(self) -> None:
        super().check()
        if self.final_learning_rate is not None and not (self.learning_rate and self.final_learning_rate):
            raise ConfigError("final-learning-rate needs learning-rate, and both must be above 0")
        if self.keep_best and self.average_last > 1:
            raise ConfigError("keep-best and average-last each choose the final model; give only one")
        DropoutSchedule(self.dropout_schedule)

    @property
    def compares_epochs(self) -> bool:
        """Whether the validation objective chooses the final model, or when to stop."""
        return self.keep_best or self.patience > 0


class OnePassOptions(StepOptions):
    binary: bool = option(True, "write the model in binary")
    print_interval: int = option(100, "minibatches between the lines of the log", at_least=1)
    srand: Seed = option(0, "the seed of all that is random")
    keep_batchnorm_stats: bool = option(False, "every batch-norm that has statistics keeps them")


class ProbOptions(Options):
    batchnorm_test_mode: bool = option(True, "normalise by the stored statistics, not by each minibatch's")
    dropout_test_mode: bool = option(True, "turn dropout off")
    compute_accuracy: bool = option(True, "log the accuracy too, unless the egs are chain egs")
    compute_per_dim_accuracy: bool = option(False, "log each class's accuracy too; -1 for a class without frames")
