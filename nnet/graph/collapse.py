"""Rewrites that keep a network's function at inference."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

from nnet.components import Component
from nnet.components.families.affine import AffineComponent, FixedAffineComponent
from nnet.components.families.block_affine import BlockAffineComponent, RepeatedAffineComponent
from nnet.components.families.composite import CompositeComponent
from nnet.components.families.per_element import FixedScaleComponent
from nnet.formats.config import ConfigLine
from nnet.graph.descriptor import Descriptor, Offset, Part, Source
from nnet.graph.edits import AFFINE, joined, remove_orphans
from nnet.graph.graph import AnyGraph, Graph
from nnet.graph.nodes import ComponentNode, Node


def set_test_mode(network: Graph) -> None:
    for component in network.components.values():
        if hasattr(component, "test_mode"):
            component.test_mode = True


def collapse(network: Graph) -> None:
    """Merge each affine component into the affine or fixed scale after it, and drop what is then unused.

    Like Kaldi, it leaves alone an affine that lowers the dimension. The old components are not changed.
    """
    nodes, components = dict(network.nodes), dict(network.components)
    for name in (name for stage in network.topology.stages(network.output_dims) for name in stage.names):
        node = nodes[name]
        if isinstance(node, ComponentNode) and (before := _only_source(node, nodes)):
            merged_name = f"{before.component}.{node.component}"
            if merged_name in network.components:
                continue
            if merged := components.get(merged_name) or _merged(
                components[before.component], components[node.component]
            ):
                components[merged_name] = merged
                parts = (_shifted(inner, outer) for outer in node.input.parts for inner in before.input.parts)
                nodes[name] = replace(node, component=merged_name, input=Descriptor(*parts))
    network.rebuild(nodes.values(), components)
    remove_orphans(network, ConfigLine())


def collapsed(network: AnyGraph) -> AnyGraph:
    """A network for inference, which shares the components that it does not merge."""
    twin = type(network)(network.nodes.values(), network.components, network.device)
    twin.priors = network.priors
    collapse(twin)
    return twin


def _only_source(node: ComponentNode, nodes: dict[str, Node]) -> ComponentNode | None:
    """The component node of which every part of this node's input is a plain copy or offset."""
    leaves = [part.child if isinstance(part, Offset) else part for part in node.input.parts]
    if len(node.sources) == 1 and all(isinstance(leaf, Source) and leaf.scale == 1 for leaf in leaves):
        source = nodes[node.sources[0]]
        return source if isinstance(source, ComponentNode) and source is not node else None
    return None


def _shifted(inner: Part, outer: Part) -> Part:
    return inner.mapped(lambda leaf: Offset.of(leaf, outer.t, outer.x)) if isinstance(outer, Offset) else inner


def _merged(first: Any, second: Any) -> Component | None:
    if isinstance(first, AFFINE) and isinstance(second, FixedScaleComponent) and first.output_dim == second.input_dim:
        scaled, scales = first.copy(), second.scales.numpy()
        scaled.linear_params.set(first.linear_params.numpy() * scales.T)
        scaled.bias_params.set(first.bias_params.numpy() * scales)
        return scaled
    if isinstance(first, (*AFFINE, FixedAffineComponent)) and isinstance(second, AFFINE):
        if first.input_dim > first.output_dim:
            return None
        outer = second.linear_params.numpy().reshape(second.output_dim, -1, first.output_dim)
        product = outer @ joined(first)
        bias = second.bias_params.numpy().T + product[:, :, -1:].sum(axis=1)
        matrix = np.hstack([product[:, :, :-1].reshape(second.output_dim, -1), bias])
        return AffineComponent(matrix=matrix, device=second.device)
    return None


def convert_repeated_to_block(network: Graph) -> None:
    """Give each repeat of a RepeatedAffineComponent its own copy of the parameters."""
    network.rebuild(network.nodes.values(), {name: _as_block(each) for name, each in network.components.items()})


def _as_block(component: Component) -> Component:
    if isinstance(component, CompositeComponent):
        component.children = [_as_block(child) for child in component.children]
    if not isinstance(component, RepeatedAffineComponent):
        return component
    count, dims = component.num_repeats, {"input_dim": component.input_dim, "output_dim": component.output_dim}
    block = BlockAffineComponent(num_blocks=count, device=component.device, rng=0, **dims)
    block.linear_params.set(np.tile(component.linear_params.numpy(), (count, 1)))
    block.bias_params.set(np.tile(component.bias_params.numpy(), count))
    for key in ("learning_rate", "learning_rate_factor", "max_change", "l2_regularize", "is_gradient"):
        setattr(block, key, getattr(component, key))
    return block
