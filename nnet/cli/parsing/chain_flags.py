"""The flags of the chain objective."""

from __future__ import annotations

from argparse import Namespace
from dataclasses import fields

from nnet.cli.parsing.flags import Flags
from nnet.objectives.chain.options import ChainOptions


def add_chain_options(flags: Flags) -> None:
    with flags.group("chain objective"):
        for option in fields(ChainOptions):
            flags.option(option.name.replace("_", "-"), option.default, option.metadata["help"])
    flags.ignore("numerator-graph-threads")


def chain_options(args: Namespace) -> ChainOptions:
    return ChainOptions(**{option.name: getattr(args, option.name) for option in fields(ChainOptions)})
