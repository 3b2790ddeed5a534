"""Steps that the edits and the other rewrites of a network share."""

from __future__ import annotations

from typing import TypeAlias, TypeGuard

import numpy as np

from nnet.components import Component, UpdatableComponent
from nnet.components.contract.protocols import LinearMap
from nnet.components.families.affine import AffineComponent, NaturalGradientAffineComponent
from nnet.graph.graph import Graph
from nnet.graph.nodes import InputNode

TrainedAffine: TypeAlias = AffineComponent | NaturalGradientAffineComponent


def is_trained_affine(component: Component) -> TypeGuard[TrainedAffine]:
    """Whether Kaldi's edits treat the component as affine. A subclass counts if it computes the same function."""
    return isinstance(component, TrainedAffine) and component.is_plain


def with_bias(weights: np.ndarray, affine: LinearMap) -> np.ndarray:
    """The weights with the component's bias as a last column, as `matrix=` takes them."""
    return np.hstack([weights, affine.bias_params.numpy().T])


def copy_training_settings(old: UpdatableComponent, new: UpdatableComponent) -> None:
    new.learning_rate = old.learning_rate
    new.learning_rate_factor = old.learning_rate_factor
    new.max_change = old.max_change
    new.l2_regularize = old.l2_regularize


def remove_orphan_nodes(network: Graph, inputs_too: bool = False) -> None:
    orphans, _ = network.orphans()
    removed = {name for name in orphans if inputs_too or not isinstance(network.nodes[name], InputNode)}
    if removed:
        network.rebuild((node for name, node in network.nodes.items() if name not in removed), network.components)


def remove_orphan_components(network: Graph) -> None:
    _, orphans = network.orphans()
    kept = {name: component for name, component in network.components.items() if name not in orphans}
    if orphans:
        network.rebuild(network.nodes.values(), kept)


def remove_orphans(network: Graph) -> None:
    remove_orphan_nodes(network)
    remove_orphan_components(network)
