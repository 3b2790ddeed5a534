"""The settings of a training run. Each is a keyword of `nnet.train` and a flag of nnet-train."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import Any

from nnet import limits
from nnet.errors import ConfigError
from nnet.optim import DropoutSchedule
from nnet.training.step_options import StepOptions


def _option(default: Any, help: str, lowest: float | None = None, highest: float = math.inf) -> Any:
    return field(default=default, metadata={"help": help, "range": (lowest, highest)})


@dataclass(frozen=True)
class TrainOptions(StepOptions):
    num_epochs: int = _option(4, "passes over the data", 1)
    minibatch_size: int = _option(64, "chunks in a minibatch", 1)
    frames_per_chunk: int = _option(0, "the longest chunk; 0 is 150 frames, or 400 for a network that pools", 0)
    frame_subsampling_factor: int = _option(1, "train on one output frame in this many", 1, limits.MAX_CONTEXT)
    extra_left_context: int = _option(
        0, "frames before each chunk, beyond what the network needs", 0, limits.MAX_CONTEXT
    )
    extra_right_context: int = _option(0, "frames after each chunk, likewise", 0, limits.MAX_CONTEXT)
    online_ivector_period: int = _option(0, "frames between online i-vectors", 0, limits.MAX_CONTEXT)
    learning_rate: float | None = _option(None, "at the start; without it, each component keeps its own", 0)
    final_learning_rate: float | None = _option(None, "at the end, reached by exponential decay", 0)
    dropout_schedule: str = _option("", "Kaldi's form, such as 0,0.2@0.5,0")
    average_last: int = _option(1, "the final model is the mean of those after this many last epochs", 1)
    stats_minibatches: int = _option(200, "minibatches on which batch-norm's statistics are recomputed at the end", 0)
    average_interval: int = _option(8, "under MPI, each rank's minibatches between averagings", 1)
    srand: int = _option(0, "the seed of all that is random")
    checkpoint_interval: float = _option(60.0, "seconds between checkpoints", 0)
    restart: bool = _option(False, "start afresh, even if the folder holds an unfinished run")
    plot: bool = _option(False, "draw learning-curve.png; this needs the plot extra")

    def __post_init__(self) -> None:
        super().__post_init__()
        for name, entry in self.__dataclass_fields__.items():
            value, (lowest, highest) = getattr(self, name), entry.metadata.get("range", (None, None))
            if lowest is not None and value is not None and not (lowest <= value <= highest and value < math.inf):
                bounds = f"at least {lowest}" + f" and at most {highest}" * (highest < math.inf)
                raise ConfigError(f"{name.replace('_', '-')} must be {bounds}, not {value}")
        if self.final_learning_rate is not None and not (self.learning_rate and self.final_learning_rate):
            raise ConfigError("final-learning-rate needs learning-rate, and both must be above 0")
        DropoutSchedule(self.dropout_schedule)

    def lasting(self) -> dict[str, Any]:
        """Those that shape the result, and so must not change when a run resumes."""
        return {
            name: value for name, value in vars(self).items() if name not in ("checkpoint_interval", "restart", "plot")
        }
