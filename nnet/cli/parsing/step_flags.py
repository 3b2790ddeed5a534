"""The flags of the training step, which both forms of nnet-train take."""

from __future__ import annotations

from argparse import Namespace

from nnet.cli.parsing.flags import Flags, keywords
from nnet.training.step import StepOptions


def add_step_options(flags: Flags) -> None:
    flags.options(StepOptions)


def step_options(args: Namespace) -> StepOptions:
    return StepOptions(**keywords(args, StepOptions))
