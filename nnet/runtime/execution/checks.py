"""Checks that inference, streams and gradients all make."""

from __future__ import annotations

from collections.abc import Collection

from nnet.errors import ConfigError


def check_ivector_use(input_nodes: Collection[str], is_given: bool) -> None:
    """An i-vector must be given if the network has that input, and only then."""
    if is_given and "ivector" not in input_nodes:
        raise ConfigError("the network takes no i-vector")
    if not is_given and "ivector" in input_nodes:
        raise ConfigError("the network needs an i-vector")
