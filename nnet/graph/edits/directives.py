"""Kaldi's edit directives, such as `set-learning-rate name=tdnn* learning-rate=0`.

Each reads all the keys of its line before it changes anything, so that a misspelt key leaves the network alone.
"""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterable, Mapping
from fnmatch import fnmatchcase
from pathlib import Path
from typing import TypeVar

import numpy as np

from nnet.components.contract.protocols import HasDropout
from nnet.components.families.affine import FixedAffineComponent
from nnet.errors import ConfigError, located, suggest
from nnet.formats.io.files import input_name, numbered_lines, read_text
from nnet.formats.text.config import ConfigLine, parse_config, within
from nnet.formats.text.quoting import shown
from nnet.graph.edits import low_rank, rewriting
from nnet.graph.edits.rewriting import TrainedAffine
from nnet.graph.graph import Graph
from nnet.graph.nodes import to_name
from nnet.scalars import to_bool, to_float, to_int

T = TypeVar("T")

log = logging.getLogger("nnet")


def parse_edits(text: str) -> list[ConfigLine]:
    """The directives in a text. As in Kaldi's --edits, a semicolon ends a line."""
    return parse_config(text.replace(";", "\n"), "edits")


def read_edits(rxfilename: str | Path) -> list[ConfigLine]:
    """The directives in a file. Semicolons separate them here too, but a comment runs to the end of its line."""
    edits = []
    for number, line in numbered_lines(read_text(rxfilename)):
        directives = line.partition("#")[0].split(";")
        edits += [ConfigLine.parse(text, f"{input_name(rxfilename)}:{number}") for text in directives if text.strip()]
    return edits


def apply_edits(network: Graph, lines: Iterable[ConfigLine]) -> None:
    for line in lines:
        with located(line.place):
            if line.first not in DIRECTIVES:
                raise ConfigError(f"unknown edit {shown(line.first)}{suggest(line.first, DIRECTIVES)}")
            DIRECTIVES[line.first](network, line)


def _set_learning_rate(network: Graph, line: ConfigLine) -> None:
    pattern = line.take("name", str, "*")
    rate = line.take("learning-rate", within(to_float, 0))
    line.finish()
    for component in _matching(pattern, network.updatable(), "trained component", line).values():
        component.set_learning_rate(rate)


def _set_learning_rate_factor(network: Graph, line: ConfigLine) -> None:
    pattern = line.take("name", str, "*")
    factor = line.take("learning-rate-factor", within(to_float, 0))
    line.finish()
    for component in _matching(pattern, network.updatable(), "trained component", line).values():
        component.learning_rate_factor = _as_stored(factor)


def _set_dropout_proportion(network: Graph, line: ConfigLine) -> None:
    pattern = line.take("name", str, "*")
    proportion = line.take("proportion", within(to_float, 0, 1))
    line.finish()
    dropouts = {name: each for name, each in network.components.items() if isinstance(each, HasDropout)}
    for component in _matching(pattern, dropouts, "dropout component", line).values():
        component.dropout_proportion = _as_stored(proportion)


def _rename_node(network: Graph, line: ConfigLine) -> None:
    old = line.take("old-name", str)
    new = line.take("new-name", to_name)
    line.finish()
    if old not in network.nodes:
        raise ConfigError(f"there is no node {shown(old)}{suggest(old, network.nodes)}")
    if new in network.nodes and new != old:
        raise ConfigError(f"there is already a node '{new}'")
    nodes = (node.renamed(lambda name: new if name == old else name) for node in network.nodes.values())
    network.rebuild(nodes, network.components)


def _remove_output_nodes(network: Graph, line: ConfigLine) -> None:
    pattern = line.take("name", str)
    line.finish()
    removed = _matching(pattern, network.output_dims, "output node", line)
    network.rebuild((node for name, node in network.nodes.items() if name not in removed), network.components)


def _remove_orphan_nodes(network: Graph, line: ConfigLine) -> None:
    inputs_too = line.take("remove-orphan-inputs", to_bool, False)
    line.finish()
    rewriting.remove_orphan_nodes(network, inputs_too)


def _remove_orphan_components(network: Graph, line: ConfigLine) -> None:
    line.finish()
    rewriting.remove_orphan_components(network)


def _remove_orphans(network: Graph, line: ConfigLine) -> None:
    _remove_orphan_nodes(network, line)
    rewriting.remove_orphan_components(network)


def _convert_to_fixed_affine(network: Graph, line: ConfigLine) -> None:
    pattern = line.take("name", str, "*")
    line.finish()
    components = dict(network.components)
    for name, affine in _matching_affines(pattern, network, line).items():
        matrix = rewriting.with_bias(affine.linear_params.numpy(), affine)
        components[name] = FixedAffineComponent(matrix=matrix, device=network.device)
    network.rebuild(network.nodes.values(), components)


def _reduce_rank(network: Graph, line: ConfigLine) -> None:
    pattern = line.take("name", str)
    rank = line.take("rank", within(to_int, 1))
    line.finish()
    low_rank.reduce_rank(network, _matching_affines(pattern, network, line), rank)


def _apply_svd(network: Graph, line: ConfigLine) -> None:
    pattern = line.take("name", str)
    rank = line.take("bottleneck-dim", to_int, -1)
    energy = line.take("energy-threshold", within(to_float, -1, 1), -1.0)
    shrinkage = line.take("shrinkage-threshold", to_float, 1.0)
    line.finish()
    if rank <= 0 and energy <= 0:
        raise ConfigError("apply-svd needs a positive bottleneck-dim or energy-threshold")
    low_rank.factorize(network, _matching_affines(pattern, network, line), rank, energy, shrinkage)


DIRECTIVES: dict[str, Callable[[Graph, ConfigLine], None]] = {
    "apply-svd": _apply_svd,
    "convert-to-fixed-affine": _convert_to_fixed_affine,
    "reduce-rank": _reduce_rank,
    "remove-orphan-components": _remove_orphan_components,
    "remove-orphan-nodes": _remove_orphan_nodes,
    "remove-orphans": _remove_orphans,
    "remove-output-nodes": _remove_output_nodes,
    "rename-node": _rename_node,
    "set-dropout-proportion": _set_dropout_proportion,
    "set-learning-rate": _set_learning_rate,
    "set-learning-rate-factor": _set_learning_rate_factor,
}


def _matching(pattern: str, candidates: Mapping[str, T], kind: str, line: ConfigLine) -> dict[str, T]:
    """The candidates whose names fit the pattern. A pattern that fits none is a slip, and is refused.

    Kaldi's scripts edit `name=*`, and remove outputs, whatever a model has. Those two cases get only a warning.
    """
    found = {name: each for name, each in candidates.items() if fnmatchcase(name, pattern)}
    if not found:
        cause = f"{line.first} changes nothing, as no {kind} matches {shown(pattern)}{suggest(pattern, candidates)}"
        if pattern != "*" and line.first != "remove-output-nodes":
            raise ConfigError(cause)
        log.warning("%s: %s", line.place, cause)
    return found


def _matching_affines(pattern: str, network: Graph, line: ConfigLine) -> dict[str, TrainedAffine]:
    affines = {name: each for name, each in network.components.items() if rewriting.is_trained_affine(each)}
    return _matching(pattern, affines, "affine component", line)


def _as_stored(value: float) -> float:
    """Files hold a float32. Rounding now makes the network behave the same before and after it is saved."""
    return float(np.float32(value))
