"""The settings of the chain objective, with Kaldi's names and defaults."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import TypeVar

from nnet.errors import ConfigError

Value = TypeVar("Value")


def _option(default: Value, help: str) -> Value:
    return field(default=default, metadata={"help": help})


@dataclass(frozen=True)
class ChainOptions:
    l2_regularize: float = _option(0.0, "adds -0.5 times this times the squares of the chain output")
    leaky_hmm_coefficient: float = _option(1e-5, "the chance of a jump between any two denominator states; often 0.1")
    xent_regularize: float = _option(0.0, "the weight of output-xent's cross-entropy with the numerator; often 0.1")
    out_of_range_regularize: float = _option(0.01, "like l2-regularize, for the part of an output beyond +-30")
    apply_deriv_weights: bool = _option(True, "scale each frame's derivative by its weight in the egs")
    lwf_scale: float = _option(0.0, "learning without forgetting: the pull towards the egs' __LWF-posteriors")
    lwf_den_scale: float = _option(0.0, "the same, with as much more of the denominator to balance it")

    def __post_init__(self) -> None:
        if not 0 < self.leaky_hmm_coefficient < 1:
            raise ConfigError(f"leaky-hmm-coefficient must be above 0 and below 1, not {self.leaky_hmm_coefficient}")
        for name in ("l2_regularize", "xent_regularize", "out_of_range_regularize", "lwf_scale", "lwf_den_scale"):
            if not 0 <= getattr(self, name) < math.inf:
                raise ConfigError(f"{name.replace('_', '-')} must be at least 0, not {getattr(self, name)}")
