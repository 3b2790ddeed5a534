"""Choosing between ordinary egs and chain egs."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from nnet.errors import ConfigError
from nnet.network import Network
from nnet.objectives.base import Objective
from nnet.objectives.chain.options import ChainOptions
from nnet.training.data.egs import EgsFormat, OrdinaryEgs


def egs_format(
    network: Network,
    model_name: str,
    den_fst: str | Path | None,
    chain_keywords: Mapping[str, Any],
    objective: Objective[Any] | None = None,
) -> EgsFormat[Any]:
    """Chain egs if there is a denominator graph. `objective` is for ordinary egs, and `model_name` for messages."""
    if den_fst is None:
        refuse_chain_keywords(chain_keywords)
        return OrdinaryEgs(network, objective)
    from nnet.training.data.chain_egs import ChainEgs  # slow to import, and few runs need it

    return ChainEgs(network, den_fst, ChainOptions(**chain_keywords), model_name)


def refuse_chain_keywords(keywords: Mapping[str, Any]) -> None:
    for name in keywords:
        raise ConfigError(f"{name.replace('_', '-')} is for chain training, which needs egs and den-fst")
