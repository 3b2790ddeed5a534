"""The settings of a training run. Each is a keyword of `nnet.train` and a flag of nnet-train."""

from __future__ import annotations

import math
from dataclasses import dataclass, field, fields
from typing import TypeVar

from nnet.errors import ConfigError, suggest
from nnet.formats.tables.table import TARGET_KINDS
from nnet.limits import MAX_CONTEXT
from nnet.optim import DropoutSchedule
from nnet.training.step.options import StepOptions

Value = TypeVar("Value")

TABLES, EGS, RUN, RESULTS = "data in tables", "data in egs", "the run", "results"  # the groups of --help

_MAY_CHANGE = ("checkpoint_interval", "restart", "plot")  # when a run resumes


def _option(group: str, default: Value, help: str, lowest: float | None = None, highest: float = math.inf) -> Value:
    return field(default=default, metadata={"group": group, "help": help, "range": (lowest, highest)})


@dataclass(frozen=True)
class TrainOptions(StepOptions):
    targets_type: str = _option(TABLES, "auto", "dense, posterior or names, where a table can be read two ways")
    frames_per_chunk: int = _option(TABLES, 0, "the longest chunk; 0 is 150, or 400 for a network that pools", 0)
    frame_subsampling_factor: int = _option(TABLES, 1, "train on one output frame in this many", 1, MAX_CONTEXT)
    extra_left_context: int = _option(TABLES, 0, "more frames before each chunk than are needed", 0, MAX_CONTEXT)
    extra_right_context: int = _option(TABLES, 0, "likewise after it", 0, MAX_CONTEXT)
    online_ivector_period: int = _option(TABLES, 0, "frames between online i-vectors", 0, MAX_CONTEXT)

    shuffle_buffer_size: int = _option(EGS, 5000, "the furthest that shuffling moves an example", 0)

    num_epochs: int = _option(RUN, 4, "passes over the data", 1)
    minibatch_size: int = _option(RUN, 64, "chunks in a minibatch", 1)
    learning_rate: float | None = _option(RUN, None, "at the start; without it, each component keeps its own", 0)
    final_learning_rate: float | None = _option(RUN, None, "at the end, reached by exponential decay", 0)
    dropout_schedule: str = _option(RUN, "", "Kaldi's form, such as 0,0.2@0.5,0")
    average_last: int = _option(RUN, 1, "end with the mean of this many last epochs' models", 1)
    keep_best: bool = _option(RUN, False, "end with the epoch that did best in validation")
    patience: int = _option(RUN, 0, "stop after this many epochs without a new best; 0 for never", 0)
    keep_batchnorm_stats: bool = _option(RUN, False, "keep all the model's, not just those of frozen layers")
    stats_minibatches: int = _option(RUN, 200, "minibatches for batch-norm's final statistics", 0)
    average_interval: int = _option(RUN, 8, "under MPI, each rank's minibatches between averagings", 1)
    srand: int = _option(RUN, 0, "the seed of all that is random")

    checkpoint_interval: float = _option(RESULTS, 60.0, "seconds between checkpoints", 0)
    restart: bool = _option(RESULTS, False, "discard an unfinished run in the folder")
    plot: bool = _option(RESULTS, False, "draw learning-curve.png; this needs the plot extra")

    def __post_init__(self) -> None:
        super().__post_init__()
        for entry in fields(self):
            if entry.metadata:
                _check_range(entry.name, getattr(self, entry.name), *entry.metadata["range"])
        if self.final_learning_rate is not None and not (self.learning_rate and self.final_learning_rate):
            raise ConfigError("final-learning-rate needs learning-rate, and both must be above 0")
        if self.keep_best and self.average_last > 1:
            raise ConfigError("keep-best and average-last each choose the final model; give only one")
        if self.targets_type not in TARGET_KINDS:
            hint = suggest(str(self.targets_type), TARGET_KINDS)
            raise ConfigError(f"targets-type must be one of {', '.join(TARGET_KINDS)}, not {self.targets_type!r}{hint}")
        DropoutSchedule(self.dropout_schedule)

    def lasting(self) -> dict[str, object]:
        """Those that shape the result, and so must not change when a run resumes."""
        return {name: value for name, value in vars(self).items() if name not in _MAY_CHANGE}


def _check_range(name: str, value: float | None, lowest: float | None, highest: float) -> None:
    if lowest is None or value is None or (lowest <= value <= highest and value < math.inf):
        return
    bounds = f"at least {lowest}" if highest == math.inf else f"at least {lowest} and at most {highest}"
    raise ConfigError(f"{name.replace('_', '-')} must be {bounds}, not {value}")
