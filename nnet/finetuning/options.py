"""The settings of fine-tuning. Each is a keyword of `nnet.finetune` and a flag of nnet-finetune."""

from __future__ import annotations

import math
from dataclasses import dataclass, field, fields
from typing import TypedDict, TypeVar

from nnet.devices.precision import TRAINING_PRECISIONS
from nnet.errors import ConfigError
from nnet.scalars import convert_fields

Value = TypeVar("Value")

DENOMINATORS = ("auto", "mixed", "lexicon", "transcripts", "loop")


def _option(default: Value, help: str, lowest: float = 0, highest: float = math.inf) -> Value:
    return field(default=default, metadata={"help": help, "range": (lowest, highest)})


@dataclass(frozen=True)
class FinetuneOptions:
    num_epochs: int = _option(0, "the most passes over the data; 0 chooses by its size")
    learning_rate: float = _option(0.001, "at the start; it falls to a tenth by the last epoch")
    max_param_change: float = _option(0.25, "the longest step of the whole model; 0 for no limit")
    minibatch_frames: int = _option(0, "output frames in a minibatch; 0 chooses by the size of the data")
    held_back: float = _option(0.1, "the share of the data that picks the best epoch; half an hour at most", 0, 0.5)
    patience: int = _option(3, "stop after so many epochs without a gain on it; 0 never stops early")
    denominator: str = _option("auto", f"{', '.join(DENOMINATORS)}; auto is the folder's den.fst, or else transcripts")
    keep_batchnorm_stats: bool = _option(True, "normalise by the original's statistics, and leave them as they are")
    penalty: float = _option(0.0, "the pull towards the original's posteriors, relative to the transcripts'")
    interpolation: float = _option(0.8, "the trained weights' share in the result; the rest is the original's", 0, 1)
    speed_perturbation: float = _option(0.1, "train at 1 - this, 1 and 1 + this times the speed", 0, 0.5)
    volume_perturbation: float = _option(9.0, "train at up to so many decibels louder and softer", 0, 60)
    precision: str = _option("float32", "of the matrix products in training: float32, bf16, or on CUDA tf32")
    srand: int = _option(0, "the seed of all that is random")
    checkpoint_interval: float = _option(60.0, "seconds between checkpoints")
    restart: bool = _option(False, "start afresh, even if the folder holds an unfinished run")
    plot: bool = _option(False, "draw learning-curve.png; this needs the plot extra")
    score: bool = _option(True, "with the vosk extra, decode the held-back part before and after")

    def __post_init__(self) -> None:
        convert_fields(self)
        for option in fields(self):
            if isinstance(option.default, bool | str):
                continue
            value, (lowest, highest) = getattr(self, option.name), option.metadata["range"]
            wanted = "a whole number" if isinstance(option.default, int) else "a number"
            if not (lowest <= value <= highest and math.isfinite(value)):
                bounds = f"from {lowest} to {highest}" if highest < math.inf else f"of at least {lowest}"
                raise ConfigError(f"{option.name.replace('_', '-')} must be {wanted} {bounds}, not {value!r}")
        if self.precision not in TRAINING_PRECISIONS:
            raise ConfigError(f"precision must be one of {', '.join(TRAINING_PRECISIONS)}, not {self.precision!r}")
        if self.denominator not in DENOMINATORS:
            raise ConfigError(f"denominator must be one of {', '.join(DENOMINATORS)}, not {self.denominator!r}")


class FinetuneKeywords(TypedDict, total=False):
    """The fields of FinetuneOptions."""

    num_epochs: int
    learning_rate: float
    max_param_change: float
    minibatch_frames: int
    held_back: float
    patience: int
    denominator: str
    keep_batchnorm_stats: bool
    penalty: float
    interpolation: float
    speed_perturbation: float
    volume_perturbation: float
    precision: str
    srand: int
    checkpoint_interval: float
    restart: bool
    plot: bool
    score: bool
