"""The flags of the training step, which both forms of nnet-train take."""

from __future__ import annotations

from argparse import Namespace

from nnet.cli.parsing.flags import Flags, one_of
from nnet.devices.precision import TRAINING_PRECISIONS
from nnet.scalars import to_int
from nnet.training.step.options import OPTIMIZERS, StepOptions

_HELP = {
    "optimizer": "kaldi (natural gradient and max-change), sgd or adam",
    "momentum": "the share of each change that carries over to the next step",
    "max-param-change": "the longest step of the whole model; 0 for no limit",
    "l2-regularize-factor": "multiplies each component's l2-regularize",
    "backstitch-training-scale": "the size of backstitch's step back; 0 for none",
    "backstitch-training-interval": "use backstitch on one minibatch in this many",
    "batchnorm-stats-scale": "what batch-norm's statistics are multiplied by after each step",
    "zero-component-stats": "clear the stored statistics before training",
    "store-component-stats": "store the statistics that batch-norm and self-repair use",
    "optimization.min-deriv-time": "derivatives do not reach earlier frames",
    "optimization.max-deriv-time": "derivatives do not reach later frames",
    "optimization.max-deriv-time-relative": "the same, counted from the last frame of the targets",
    "weight-decay": "sgd and adam: parameters shrink by this times the rate",
    "nesterov": "sgd only: use Nesterov's form of momentum",
    "adam-beta1": "what Adam keeps of its mean gradient at each step",
    "adam-beta2": "what it keeps of the mean square",
    "adam-epsilon": "what it adds to the root of that",
    "precision": "of the matrix products: float32, bf16, or on CUDA tf32; the weights stay float32",
}
_CHOICES = {"optimizer": OPTIMIZERS, "precision": TRAINING_PRECISIONS}


def _field(flag: str) -> str:
    return flag.rpartition(".")[2].replace("-", "_")


def add_step_options(flags: Flags) -> None:
    with flags.group("the step"):
        for flag, help in _HELP.items():
            default = getattr(StepOptions, _field(flag))
            if flag in _CHOICES:
                flags.option(flag, default, help, one_of(*_CHOICES[flag]), "NAME")
            else:
                flags.option(flag, default, help, to_int if default is None else None)


def step_options(args: Namespace) -> StepOptions:
    return StepOptions(**{_field(flag): getattr(args, flag.replace("-", "_").replace(".", "_")) for flag in _HELP})
