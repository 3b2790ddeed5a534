"""Kaldi's edit directives. A function here is the directive of the same name."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterable
from dataclasses import replace
from fnmatch import fnmatchcase
from typing import Any

import numpy as np

from nnet.components import Component
from nnet.components.families.affine import (
    AffineComponent,
    FixedAffineComponent,
    LinearComponent,
    NaturalGradientAffineComponent,
)
from nnet.errors import ConfigError, located, suggest
from nnet.formats.config import ConfigLine, to_bool, to_float, to_int
from nnet.graph.descriptor import Descriptor, Source
from nnet.graph.graph import Graph
from nnet.graph.nodes import ComponentNode, InputNode, Node, to_name

AFFINE = AffineComponent, NaturalGradientAffineComponent
DIRECTIVES: dict[str, Callable[[Graph, ConfigLine], None]] = {}

log = logging.getLogger("nnet")


def apply_edits(network: Graph, lines: Iterable[ConfigLine]) -> None:
    for line in lines:
        with located(line.place):
            if line.first not in DIRECTIVES:
                raise ConfigError(f"unknown edit '{line.first[:80]}'{suggest(line.first, DIRECTIVES)}")
            DIRECTIVES[line.first](network, line)
            line.finish()


def _directive(function: Callable[[Graph, ConfigLine], None]) -> Callable[[Graph, ConfigLine], None]:
    DIRECTIVES[function.__name__.replace("_", "-")] = function
    return function


def _chosen(components: Any, pattern: str, fits: Callable[[Component], bool] = bool) -> dict[str, Any]:
    """A pattern that finds nothing is more often a slip than not, but Kaldi's scripts rely on its being allowed."""
    usable = [name for name, component in components.items() if fits(component)]
    found = {name: components[name] for name in usable if fnmatchcase(name, pattern)}
    if not found and pattern != "*":
        log.warning("the edit finds no component to change in name=%s%s", pattern, suggest(pattern, usable))
    return found


def _is_affine(component: Component) -> bool:
    return isinstance(component, AFFINE)


def _between(low: float, high: float, convert: Callable[[str], Any] = to_float) -> Callable[[str], Any]:
    def checked(text: str) -> Any:
        if not low <= (value := convert(text)) <= high:
            raise ValueError(f"expected at least {low:g}" + f" and at most {high:g}" * (high < np.inf))
        return value

    return checked


def joined(component: Any) -> np.ndarray:
    """An affine component's weights, with its bias as a last column."""
    return np.hstack([component.linear_params.numpy(), component.bias_params.numpy().T])


@_directive
def convert_to_fixed_affine(network: Graph, line: ConfigLine) -> None:
    chosen = _chosen(network.components, line.take("name", str, "*"), _is_affine)
    fixed = {name: FixedAffineComponent(matrix=joined(each), device=network.device) for name, each in chosen.items()}
    network.rebuild(network.nodes.values(), {**network.components, **fixed})


@_directive
def remove_orphan_nodes(network: Graph, line: ConfigLine) -> None:
    inputs_too, orphans = line.take("remove-orphan-inputs", to_bool, False), set(network.orphans()[0])
    kept = (n for n in network.nodes.values() if n.name not in orphans or (isinstance(n, InputNode) and not inputs_too))
    network.rebuild(kept, network.components)


@_directive
def remove_orphan_components(network: Graph, line: ConfigLine) -> None:
    orphans = set(network.orphans()[1])
    network.rebuild(network.nodes.values(), {n: each for n, each in network.components.items() if n not in orphans})


@_directive
def remove_orphans(network: Graph, line: ConfigLine) -> None:
    remove_orphan_nodes(network, line)
    remove_orphan_components(network, line)


@_directive
def set_learning_rate(network: Graph, line: ConfigLine) -> None:
    rate = line.take("learning-rate", _between(0, np.inf))
    for component in _chosen(network.updatable(), line.take("name", str, "*")).values():
        component.set_learning_rate(rate)


@_directive
def set_learning_rate_factor(network: Graph, line: ConfigLine) -> None:
    factor = line.take("learning-rate-factor", _between(0, np.inf))
    for component in _chosen(network.updatable(), line.take("name", str, "*")).values():
        component.learning_rate_factor = float(np.float32(factor))


@_directive
def set_dropout_proportion(network: Graph, line: ConfigLine) -> None:
    proportion, pattern = line.take("proportion", _between(0, 1)), line.take("name", str, "*")
    for component in _chosen(network.components, pattern, lambda each: hasattr(each, "dropout_proportion")).values():
        component.dropout_proportion = float(np.float32(proportion))


@_directive
def rename_node(network: Graph, line: ConfigLine) -> None:
    old, new = line.take("old-name", str), line.take("new-name", to_name)
    if old not in network.nodes:
        raise ConfigError(f"there is no node '{old}'{suggest(old, network.nodes)}")
    if new in network.nodes and new != old:
        raise ConfigError(f"there is already a node '{new}'")
    nodes = (node.renamed(lambda name: new if name == old else name) for node in network.nodes.values())
    network.rebuild(nodes, network.components)


@_directive
def remove_output_nodes(network: Graph, line: ConfigLine) -> None:
    pattern = line.take("name", str)
    removed = {name for name in network.output_dims if fnmatchcase(name, pattern)}
    network.rebuild((node for node in network.nodes.values() if node.name not in removed), network.components)


def _decompositions(network: Graph, line: ConfigLine, rank: int) -> dict[str, tuple[np.ndarray, ...]]:
    found = {}
    for name, component in _chosen(network.components, line.take("name", str), _is_affine).items():
        if min(component.linear_params.shape) <= rank:
            log.warning("leaving %s alone, as it is only %d by %d", name, *component.linear_params.shape)
        else:
            found[name] = tuple(np.linalg.svd(component.linear_params.numpy().astype(np.float64), full_matrices=False))
    return found


@_directive
def reduce_rank(network: Graph, line: ConfigLine) -> None:
    rank = line.take("rank", _between(1, np.inf, to_int))
    for name, (left, values, right) in _decompositions(network, line, rank).items():
        network.set_weights({name: {"linear_params": left[:, :rank] * values[:rank] @ right[:rank]}})


@_directive
def apply_svd(network: Graph, line: ConfigLine) -> None:
    """Replace an affine component by a linear NAME_a and an affine NAME_b, with a bottleneck between."""
    rank, energy = line.take("bottleneck-dim", to_int, -1), line.take("energy-threshold", _between(-1, 1), -1.0)
    shrinkage = line.take("shrinkage-threshold", to_float, 1.0)
    if rank <= 0 and energy <= 0:
        raise ConfigError("apply-svd needs a positive bottleneck-dim or energy-threshold")
    halves: dict[str, Component] = {}
    for name, (left, values, right) in _decompositions(network, line, rank).items():
        kept = (
            min(len(values), int((values**2).cumsum().searchsorted(energy * (values**2).sum())) + 1)
            if energy > 0
            else rank
        )
        if kept * (len(left) + right.shape[1]) > shrinkage * len(left) * right.shape[1]:
            log.info("leaving %s alone, as a bottleneck of %d would not shrink it enough", name, kept)
            continue
        root = np.sqrt(values[:kept])
        halves |= _halves(name, network.components[name], root[:, None] * right[:kept], left[:, :kept] * root)
    if halves:
        _split_nodes(network, halves)


def _halves(name: str, affine: Any, first: np.ndarray, second: np.ndarray) -> dict[str, Component]:
    shared = {
        key: getattr(affine, key) for key in ("learning_rate", "learning_rate_factor", "max_change", "l2_regularize")
    }
    second = np.hstack([second, affine.bias_params.numpy().T])
    return {
        f"{name}_a": LinearComponent(matrix=first, rank_in=40, rank_out=80, device=affine.device, **shared),
        f"{name}_b": NaturalGradientAffineComponent(
            matrix=second, rank_in=20, rank_out=80, device=affine.device, **shared
        ),
    }


def _split_nodes(network: Graph, halves: dict[str, Component]) -> None:
    split = {
        n for n, node in network.nodes.items() if isinstance(node, ComponentNode) and f"{node.component}_a" in halves
    }
    taken = [name for name in halves if name in network.components]
    if taken := taken + [name + end for name in split for end in ("_a", "_b") if name + end in network.nodes]:
        raise ConfigError(f"apply-svd needs the name '{taken[0]}', which is in use")
    nodes: list[Node] = []
    for name, node in network.nodes.items():
        node = node.renamed(lambda source: source + "_b" * (source in split))
        if name in split and isinstance(node, ComponentNode):
            nodes.append(replace(node, name=f"{name}_a", component=f"{node.component}_a"))
            node = replace(node, input=Descriptor(Source(f"{name}_a")), component=f"{node.component}_b")
        nodes.append(node)
    network.rebuild(sorted(nodes, key=lambda node: not isinstance(node, InputNode)), {**network.components, **halves})
    remove_orphans(network, ConfigLine())
