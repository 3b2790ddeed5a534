"""Which components some outputs need, and which of them belong to frozen layers and so keep their statistics."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Sequence

import numpy as np

from nnet.components import Component
from nnet.components.contract.protocols import Container
from nnet.components.contract.updatable import trained_leaves
from nnet.components.fields import Role
from nnet.devices import Matrix
from nnet.graph.graph import Graph
from nnet.graph.nodes import ComponentNode

STATISTICS_KEPT = 0.8  # the weight that running statistics keep after each step: Kaldi's --batchnorm-stats-scale


def computed_components(network: Graph, outputs: Iterable[str]) -> list[str]:
    """The components that these outputs depend on, in the network's order."""
    used = set(_components_of(network, _upstream(network, outputs)).values())
    return [name for name in network.components if name in used]


def frozen_layers(network: Graph, outputs: Iterable[str], frozen: Collection[str]) -> set[str]:
    """The `frozen` updatable components, with the other components of their layers.

    A component without parameters belongs to the nearest updatable ones before it, as a layer's ReLU and batch-norm
    belong to its affine map. Where there are none, as for a batch-norm of the input, it goes with those after it.
    """
    nodes = _upstream(network, outputs)
    components, updatable = _components_of(network, nodes), network.updatable()
    weighted = {node for node, component in components.items() if component in updatable}
    readers: dict[str, list[str]] = {node: [] for node in nodes}
    for node in nodes:
        for source in network.nodes[node].sources:
            readers[source].append(node)

    def nearest_weighted(start: str, neighbours: Callable[[str], list[str]]) -> set[str]:
        return weighted & _reachable([start], lambda node: [] if node in weighted else neighbours(node))

    learning = set()
    for node, component in components.items():
        owners = nearest_weighted(node, lambda name: network.nodes[name].sources)
        owners = owners or nearest_weighted(node, readers.__getitem__)
        if not owners or any(components[owner] not in frozen for owner in owners):
            learning.add(component)
    return set(components.values()) - learning


def has_statistics(component: Component) -> bool:
    """Whether a component has counted any frames; for a container, whether a trained member has."""
    members: Sequence[Component] = trained_leaves(component) if isinstance(component, Container) else [component]
    sums = (getattr(member, entry.name) for member in members for entry in member.fields if entry.role is Role.SUM)
    return any(np.any(value.numpy() if isinstance(value, Matrix) else float(value)) for value in sums)


def _upstream(network: Graph, outputs: Iterable[str]) -> set[str]:
    return _reachable(outputs, lambda node: network.nodes[node].sources)


def _reachable(starts: Iterable[str], neighbours: Callable[[str], list[str]]) -> set[str]:
    found, waiting = set(), list(starts)
    while waiting:
        node = waiting.pop()
        if node not in found:
            found.add(node)
            waiting += neighbours(node)
    return found


def _components_of(network: Graph, nodes: Iterable[str]) -> dict[str, str]:
    """The name of each component node's component, by the node's name."""
    return {name: node.component for name in nodes if isinstance(node := network.nodes[name], ComponentNode)}
