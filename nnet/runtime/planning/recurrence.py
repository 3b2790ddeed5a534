"""Which rows of a recurrence make a step.

A row's *depth* is the length of the longest chain of rows that it waits for. Rows of one node at the same depth cannot
depend on each other, so they make one step. With h(t) = f(x(t), h(t - 3)) on frames 0 to 7, the steps are
[0, 1, 2], [3, 4, 5] and [6, 7].
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping

import numpy as np

from nnet.graph.computable import NO_KEYS, Computable, union
from nnet.graph.topology import Stage
from nnet.indexes import Keys, find, time_of
from nnet.runtime.planning.depths import NOT_NEEDED, Dependencies, Integers, longest_paths
from nnet.runtime.planning.steps import KeysByStep


def keys_by_step(computable: Computable, stage: Stage, wanted: Mapping[str, Keys]) -> dict[str, KeysByStep]:
    """All the keys that the `wanted` keys depend on, by node and step. A node with no such keys is left out."""
    topology = computable.topology
    # Every (key, node) of the stage is a vertex. `vertices[node]` numbers the vertices that can be computed.
    all_keys, width = union([computable.keys[name] for name in stage.names]), len(stage.names)
    vertices = {name: find(all_keys, computable.keys[name]) * width + place for place, name in enumerate(stage.names)}
    roots = np.concatenate([vertices[name][find(computable.keys[name], wanted[name])] for name in stage.names])
    edges = [(NO_KEYS, NO_KEYS, NO_KEYS)]
    for name in stage.names:
        edges += _edges_of(computable, name, vertices)
    readers, sources, lengths = map(np.concatenate, zip(*edges))
    all_depths = longest_paths(Dependencies(len(all_keys) * width, width, roots, readers, sources, lengths))
    if all_depths is None:
        raise topology.cycle_error(stage.names, "a cycle whose delays cancel")

    groups = {}
    for name in stage.names:
        depths = all_depths[vertices[name]]
        is_needed = depths != NOT_NEEDED
        keys = computable.keys[name][is_needed]
        if not len(keys):
            continue
        start, stop = computable.recurrence_bounds[name]
        if time_of(keys[0]) < start or time_of(keys[-1]) >= stop:
            raise topology.cycle_error(stage.names, "a recurrence that never reaches the end of its input")
        groups[name] = _grouped(keys, depths[is_needed])
    return groups


def _grouped(keys: Keys, depths: Integers) -> KeysByStep:
    """Steps are put in order of their first keys, so that a node's matrix is in order of time where it can be."""
    _, first_of_level, levels = np.unique(depths, return_index=True, return_inverse=True)
    order = np.argsort(first_of_level[levels], kind="stable")
    keys, depths = keys[order], depths[order]
    starts = np.flatnonzero(np.diff(depths, prepend=NOT_NEEDED))
    return KeysByStep(keys, np.append(starts, len(keys)), depths[starts])


def _edges_of(
    computable: Computable, name: str, vertices: Mapping[str, Integers]
) -> Iterator[tuple[Integers, Integers, Integers]]:
    """The edges (readers, sources, lengths) of each term that reads inside the recurrence, except carried rows.

    An edge's length is that in Kaldi's graph, where a descriptor is a node of its own, and so is a dim-range: 2, or 3
    through a range. The lengths decide which rows share a step, and so which rows a batch-norm sees together.
    """
    topology = computable.topology
    readers, inputs = vertices[name], computable.keys[name]  # `readers[i]` reads the descriptor at `inputs[i]`
    if name in topology.across_frames:
        table, present = computable.needs(name, inputs)
        readers, inputs = readers[np.nonzero(present)[0]], table[present]
    terms = [term for part in topology.parts(name) for term in part.resolve(inputs, computable.has)[1]]

    for term in terms:
        if term.node is None:
            continue
        source, used = topology.origin[term.node].node, term.used
        if source not in vertices:
            continue
        if source in computable.carried:
            used = used & (find(computable.carried[source], term.keys) < 0)
        sources = vertices[source][find(computable.keys[source], term.keys[used])]
        yield readers[used], sources, np.full(len(sources), 2 if source == term.node else 3)
