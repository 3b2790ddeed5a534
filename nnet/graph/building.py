"""From config lines to nodes and components."""

from __future__ import annotations

import logging
from pathlib import Path
from typing import TypeAlias

import numpy as np

from nnet.components import Component
from nnet.devices import Device
from nnet.formats.text.config import ConfigLine, parse_config, read_config
from nnet.graph.graph import Graph
from nnet.graph.nodes import Node, parse_nodes, to_name

Config: TypeAlias = str | Path | list[ConfigLine]
Seed: TypeAlias = "np.random.Generator | int | None"  # quoted, as numpy.random is slow to import


def config_lines(config: Config) -> list[ConfigLine]:
    """The lines of a config: a string is its text, and a Path is its file."""
    if isinstance(config, str):
        return parse_config(config, "config")
    return read_config(config) if isinstance(config, Path) else config


def parse_graph(lines: list[ConfigLine], device: Device, rng: Seed) -> tuple[dict[str, Node], dict[str, Component]]:
    generator = np.random.default_rng(rng)
    components: dict[str, Component] = {}
    for line in lines:
        if line.first == "component":
            name = line.take("name", to_name)
            if name in components:
                raise line.error(f"there are two components named '{name}'")
            components[name] = Component.from_config(line, device, generator)
    return parse_nodes(line for line in lines if line.first != "component"), components


def warn_of_orphans(graph: Graph) -> None:
    for kind, names in zip(("node", "component"), graph.orphans()):
        for name in names:
            logging.getLogger("nnet").warning("%s '%s' is never used to compute any output", kind, name)
