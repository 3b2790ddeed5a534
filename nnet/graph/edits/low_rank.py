"""Making affine components smaller, by the singular value decomposition W = U diag(s) V^T."""

from __future__ import annotations

import logging
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from nnet.components import Component
from nnet.components.families.affine import LinearComponent, NaturalGradientAffineComponent
from nnet.errors import ConfigError
from nnet.graph.descriptor import Descriptor, Source
from nnet.graph.edits.rewriting import TrainedAffine, copy_training_settings, remove_orphans, with_bias
from nnet.graph.graph import Graph
from nnet.graph.nodes import ComponentNode, InputNode, Node

log = logging.getLogger("nnet")


class Svd(NamedTuple):
    """W = left @ diag(values) @ right, with the largest value first."""

    left: np.ndarray
    values: np.ndarray
    right: np.ndarray

    @classmethod
    def of(cls, affine: TrainedAffine) -> Svd:
        return cls(*np.linalg.svd(affine.linear_params.numpy().astype(np.float64), full_matrices=False))

    def truncated(self, rank: int) -> Svd:
        return Svd(self.left[:, :rank], self.values[:rank], self.right[:rank])

    def rank_for(self, energy: float) -> int:
        """The fewest values whose squares make up this share of the sum of all the squares."""
        squares = self.values**2
        needed = int(squares.cumsum().searchsorted(energy * squares.sum())) + 1
        return min(needed, len(squares))  # rounding may leave the whole sum just short


def reduce_rank(network: Graph, affines: dict[str, TrainedAffine], rank: int) -> None:
    """Keep the shape of each component's weights, and only their largest singular values."""
    for name, affine in _larger_than(rank, affines).items():
        left, values, right = Svd.of(affine).truncated(rank)
        network.set_weights({name: {"linear_params": (left * values) @ right}})


def factorize(network: Graph, affines: dict[str, TrainedAffine], rank: int, energy: float, shrinkage: float) -> None:
    """Replace each component by a linear NAME_a and an affine NAME_b, with a bottleneck between.

    The bottleneck has `rank` dimensions, or if `energy` is positive, as many as keep that share of the energy.
    A component stays as it is if the two would have more than `shrinkage` times its weights.
    """
    factors: dict[str, Component] = {}
    for name, affine in _larger_than(rank, affines).items():
        svd = Svd.of(affine)
        bottleneck = svd.rank_for(energy) if energy > 0 else rank
        outputs, inputs = affine.linear_params.shape
        if bottleneck * (inputs + outputs) > shrinkage * inputs * outputs:
            log.info("leaving %s alone, as a bottleneck of %d would not shrink it enough", name, bottleneck)
        else:
            factors[f"{name}_a"], factors[f"{name}_b"] = _factors(affine, svd.truncated(bottleneck))
    if factors:
        _split_nodes(network, factors)
        remove_orphans(network)


def _larger_than(rank: int, affines: dict[str, TrainedAffine]) -> dict[str, TrainedAffine]:
    larger = {}
    for name, affine in affines.items():
        if min(affine.linear_params.shape) > rank:
            larger[name] = affine
        else:
            log.warning("leaving %s alone, as it is only %d by %d", name, *affine.linear_params.shape)
    return larger


def _factors(affine: TrainedAffine, svd: Svd) -> tuple[Component, Component]:
    """The two factors, each with the square roots of the singular values, and Kaldi's natural-gradient ranks."""
    roots = np.sqrt(svd.values)
    first = LinearComponent(matrix=roots[:, None] * svd.right, rank_in=40, rank_out=80, device=affine.device)
    second = NaturalGradientAffineComponent(
        matrix=with_bias(svd.left * roots, affine), rank_in=20, rank_out=80, device=affine.device
    )
    copy_training_settings(affine, first)
    copy_training_settings(affine, second)
    return first, second


def _split_nodes(network: Graph, factors: dict[str, Component]) -> None:
    """Each node of a factorized component becomes NODE_a and NODE_b, and its readers read NODE_b."""
    split = [
        name
        for name, node in network.nodes.items()
        if isinstance(node, ComponentNode) and f"{node.component}_a" in factors
    ]
    taken = [name for name in factors if name in network.components]
    taken += [name + suffix for name in split for suffix in ("_a", "_b") if name + suffix in network.nodes]
    if taken:
        raise ConfigError(f"apply-svd needs the name '{taken[0]}', which is in use")

    nodes: list[Node] = []
    for name, old in network.nodes.items():
        node = old.renamed(lambda each: f"{each}_b" if each in split else each)
        if isinstance(node, ComponentNode) and name in split:
            nodes.append(replace(node, name=f"{name}_a", component=f"{node.component}_a"))
            nodes.append(replace(node, input=Descriptor(Source(f"{name}_a")), component=f"{node.component}_b"))
        else:
            nodes.append(node)
    nodes.sort(key=lambda node: not isinstance(node, InputNode))  # Kaldi puts the inputs first
    network.rebuild(nodes, {**network.components, **factors})
