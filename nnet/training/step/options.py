"""The settings of a training step."""

from __future__ import annotations

import math
from dataclasses import dataclass

from nnet.devices.precision import TRAINING_PRECISIONS
from nnet.errors import ConfigError
from nnet.runtime.execution.parts import STATISTICS_KEPT
from nnet.scalars import convert_fields

OPTIMIZERS = ("kaldi", "sgd", "adam")


@dataclass(frozen=True)
class StepOptions:
    """Kaldi's trainer options, with Kaldi's defaults, and those of the other optimizers. See docs/training-step.md.

    Learning rates, and each component's max-change and L2, belong to the network's components.
    """

    optimizer: str = "kaldi"  # the others follow the plain gradient, with no max-change
    momentum: float = 0.0
    max_param_change: float = 2.0  # 0 for no limit
    l2_regularize_factor: float = 1.0
    backstitch_training_scale: float = 0.0
    backstitch_training_interval: int = 1
    batchnorm_stats_scale: float = STATISTICS_KEPT
    zero_component_stats: bool = True
    store_component_stats: bool = True
    min_deriv_time: int | None = None
    max_deriv_time: int | None = None
    max_deriv_time_relative: int | None = None  # to the last frame of the targets
    weight_decay: float = 0.0  # sgd and adam only
    nesterov: bool = False  # sgd only
    adam_beta1: float = 0.9
    adam_beta2: float = 0.999
    adam_epsilon: float = 1e-8
    precision: str = "float32"  # of the products; the weights are float32 whatever this is

    def __post_init__(self) -> None:
        convert_fields(self)
        for name, valid, wanted in (
            ("optimizer", self.optimizer in OPTIMIZERS, "'kaldi', 'sgd' or 'adam'"),
            ("momentum", 0 <= self.momentum < 1, "at least 0 and below 1"),
            ("max_param_change", self.max_param_change >= 0, "at least 0"),
            ("l2_regularize_factor", 0 <= self.l2_regularize_factor < math.inf, "at least 0"),
            ("backstitch_training_scale", 0 <= self.backstitch_training_scale < math.inf, "at least 0"),
            ("backstitch_training_interval", self.backstitch_training_interval >= 1, "at least 1"),
            ("batchnorm_stats_scale", 0 <= self.batchnorm_stats_scale <= 1, "from 0 to 1"),
            ("weight_decay", 0 <= self.weight_decay < math.inf, "at least 0"),
            ("adam_beta1", 0 <= self.adam_beta1 < 1, "at least 0 and below 1"),
            ("adam_beta2", 0 <= self.adam_beta2 < 1, "at least 0 and below 1"),
            ("adam_epsilon", 1e-30 <= self.adam_epsilon < math.inf, "at least 1e-30"),
            ("precision", self.precision in TRAINING_PRECISIONS, "'float32', 'bf16' or 'tf32' in training"),
        ):
            if not valid:
                raise ConfigError(f"{name.replace('_', '-')} must be {wanted}, not {getattr(self, name)!r}")
        if self.backstitch_training_scale and (self.momentum or self.optimizer != "kaldi"):
            raise ConfigError("backstitch needs optimizer=kaldi and momentum=0")
        if self.weight_decay and self.optimizer == "kaldi":
            raise ConfigError("weight-decay needs optimizer=sgd or adam; Kaldi's has each component's l2-regularize")
        if self.nesterov and self.optimizer != "sgd":
            raise ConfigError("nesterov needs optimizer=sgd")
        if self.momentum and self.optimizer == "adam":
            raise ConfigError("optimizer=adam takes its momentum from adam-beta1, so momentum must be 0")

    def deriv_times(self, last_frame: int) -> tuple[int, int] | None:
        """The first and last frame that derivatives reach, if there are limits."""
        first, last = self.min_deriv_time, self.max_deriv_time
        if self.max_deriv_time_relative is not None:
            last = last_frame + self.max_deriv_time_relative
        if first is None and last is None:
            return None
        return -(2**31) if first is None else first, 2**31 - 1 if last is None else last
