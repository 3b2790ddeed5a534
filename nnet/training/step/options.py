"""The options of a training step, and the table of optimisers."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from nnet.devices.precision import TRAINING_PRECISIONS
from nnet.errors import ConfigError
from nnet.optim.adam import AdamOptimizer
from nnet.optim.kaldi import KaldiOptimizer
from nnet.optim.optimizer import Optimizer
from nnet.optim.sgd import SgdOptimizer
from nnet.options import Options, option
from nnet.runtime.execution.parts import STATISTICS_KEPT

# The values of --optimizer, and how each is made from the options.
OPTIMIZERS: dict[str, Callable[[StepOptions], Optimizer]] = {
    "kaldi": lambda given: KaldiOptimizer(given.momentum, given.max_param_change),
    "sgd": lambda given: SgdOptimizer(given.momentum, given.weight_decay, given.nesterov),
    "adam": lambda given: AdamOptimizer(given.adam_beta1, given.adam_beta2, given.adam_epsilon, given.weight_decay),
}

_option = partial(option, group="the step")


class StepOptions(Options):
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
