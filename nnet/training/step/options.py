"""The settings of a training step."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from nnet.devices.precision import TRAINING_PRECISIONS
from nnet.errors import ConfigError
from nnet.optim.adam import AdamOptimizer
from nnet.optim.kaldi import KaldiOptimizer
from nnet.optim.optimizer import Optimizer
from nnet.optim.sgd import SgdOptimizer
from nnet.options import Options, option
from nnet.runtime.execution.parts import STATISTICS_KEPT
from nnet.scalars import convert_fields

# The values of --optimizer, and how each is made from the options.
OPTIMIZERS: dict[str, Callable[[StepOptions], Optimizer]] = {
    "kaldi": lambda given: KaldiOptimizer(given.momentum, given.max_param_change),
    "sgd": lambda given: SgdOptimizer(given.momentum, given.weight_decay, given.nesterov),
    "adam": lambda given: AdamOptimizer(given.adam_beta1, given.adam_beta2, given.adam_epsilon, given.weight_decay),
}

_option = partial(option, group="the step")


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


class DeclaredStepOptions(Options):
    """Kaldi's trainer options, with Kaldi's defaults, and those of the other optimisers. See docs/training-step.md.

    Learning rates, and each component's max-change and L2, belong to the network's components.
    """

    optimizer: str = _option(
        "kaldi",
        f"one of {', '.join(OPTIMIZERS)}; only kaldi has the natural gradient and max-change",
        choices=list(OPTIMIZERS),
    )
    momentum: float = _option(0.0, "the share of each change that carries over to the next step", at_least=0, below=1)
    max_param_change: float = _option(2.0, "the longest step of the whole model; 0 for no limit", at_least=0)
    l2_regularize_factor: float = _option(1.0, "multiplies each component's l2-regularize", at_least=0)
    backstitch_training_scale: float = _option(0.0, "the size of backstitch's step back; 0 for none", at_least=0)
    backstitch_training_interval: int = _option(1, "use backstitch on one minibatch in this many", at_least=1)
    batchnorm_stats_scale: float = _option(
        STATISTICS_KEPT, "what batch-norm's statistics are multiplied by after each step", at_least=0, at_most=1
    )
    zero_component_stats: bool = _option(True, "clear the stored statistics before training")
    store_component_stats: bool = _option(True, "store the statistics that batch-norm and self-repair use")
    min_deriv_time: int | None = _option(
        None, "derivatives do not reach earlier frames", flag="optimization.min-deriv-time"
    )
    max_deriv_time: int | None = _option(
        None, "derivatives do not reach later frames", flag="optimization.max-deriv-time"
    )
    max_deriv_time_relative: int | None = _option(
        None, "max-deriv-time, counted from the last frame of the targets", flag="optimization.max-deriv-time-relative"
    )
    weight_decay: float = _option(0.0, "sgd and adam: parameters shrink by this times the rate", at_least=0)
    nesterov: bool = _option(False, "sgd: use Nesterov's form of momentum")
    adam_beta1: float = _option(0.9, "adam: the share of the mean gradient that a step keeps", at_least=0, below=1)
    adam_beta2: float = _option(0.999, "adam: the share of the mean square that a step keeps", at_least=0, below=1)
    adam_epsilon: float = _option(1e-8, "adam: what is added to the root of the mean square", at_least=1e-30)
    precision: str = _option(
        "float32",
        "of the matrix products: float32, bf16, or on CUDA tf32; the weights stay float32",
        choices=TRAINING_PRECISIONS,
    )

    def check(self) -> None:
        super().check()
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
