"""The order of work inside a recurrence.

A row's *depth* is the length of the longest chain of rows that it waits for. Rows of one node at the same depth cannot
depend on each other, so they make one step. With h(t) = f(x(t), h(t - 3)) on frames 0 to 7, the steps are
[0, 1, 2], [3, 4, 5] and [6, 7].
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import TypeAlias

import numpy as np

from nnet.graph.computable import Computable
from nnet.graph.topology import Stage
from nnet.indexes import Keys, find, time_of

# Every computable (node, key) of the stage is a vertex, with a number. An edge is (the vertex that is read, length).
_Edges: TypeAlias = list[tuple[int, int]]

# What the search has in place of a vertex's depth, until it knows it.
_UNSEEN = 0
_IN_PROGRESS = -1


def keys_by_depth(computable: Computable, stage: Stage, wanted: Mapping[str, Keys]) -> dict[str, dict[int, Keys]]:
    """For each node of the stage, all the keys that the `wanted` ones depend on, grouped by depth."""
    topology = computable.topology
    first_vertex, count = {}, 0
    for name in stage.names:
        first_vertex[name] = count
        count += len(computable.keys[name])
    edges: list[_Edges] = []
    roots: list[int] = []
    for name in stage.names:
        edges += _edges_of(computable, name, first_vertex)
        roots += (first_vertex[name] + find(computable.keys[name], wanted[name])).tolist()
    all_depths = _longest_paths(edges, roots)
    if all_depths is None:
        raise topology.cycle_error(stage.names, "a cycle whose delays cancel")

    groups = {}
    for name, first in first_vertex.items():
        keys = computable.keys[name]
        depths = np.array(all_depths[first : first + len(keys)], np.int64)
        is_needed = depths != _UNSEEN
        keys, depths = keys[is_needed], depths[is_needed]
        start, stop = computable.recurrence_bounds[name]
        if len(keys) and (time_of(keys[0]) < start or time_of(keys[-1]) >= stop):
            raise topology.cycle_error(stage.names, "a recurrence that never reaches the end of its input")
        groups[name] = _grouped(keys, depths)
    return groups


def _grouped(keys: Keys, depths: np.ndarray) -> dict[int, Keys]:
    order = np.argsort(depths, kind="stable")
    keys = keys[order]
    levels, starts = np.unique(depths[order], return_index=True)
    stops = [*starts[1:].tolist(), len(keys)]
    return {depth: keys[start:stop] for depth, start, stop in zip(levels.tolist(), starts.tolist(), stops)}


def _edges_of(computable: Computable, name: str, first_vertex: Mapping[str, int]) -> list[_Edges]:
    """For each key of a node, what it reads inside the recurrence. Rows that a stream carries are there already.

    An edge's length is that in Kaldi's graph, where a descriptor is a node of its own, and so is a dim-range: 2, or 3
    through a range. The lengths decide which rows share a step, and so which rows a batch-norm sees together.
    """
    topology, keys = computable.topology, computable.keys[name]
    readers, inputs = np.arange(len(keys)), keys  # key number `readers[i]` reads the descriptor at `inputs[i]`
    if name in topology.across_frames:
        table, present = computable.needs(name, keys)
        readers, inputs = np.nonzero(present)[0], table[present]
    terms = [term for part in topology.parts(name) for term in part.resolve(inputs, computable.has)[1]]

    edges: list[_Edges] = [[] for _ in range(len(keys))]
    for term in terms:
        if term.node is None:
            continue
        source, used = topology.origin[term.node].node, term.used
        if source not in first_vertex:
            continue
        if source in computable.carried:
            used = used & (find(computable.carried[source], term.keys) < 0)
        vertices = first_vertex[source] + find(computable.keys[source], term.keys[used])
        length = 2 if source == term.node else 3
        for reader, vertex in zip(readers[used].tolist(), vertices.tolist()):
            edges[reader].append((vertex, length))
    return edges


def _longest_paths(edges: list[_Edges], roots: list[int]) -> list[int] | None:
    """The depth of each vertex that the roots lead to, and _UNSEEN for the others. None if there is a cycle.

    This is a depth-first search with a stack of its own, as a chain may be as long as the utterance. A vertex comes to
    the top twice: first to put what it reads above it, and then, when those are done, to get its depth.
    """
    depths = [_UNSEEN] * len(edges)
    stack = roots[::-1]
    while stack:
        vertex = stack[-1]
        if depths[vertex] == _UNSEEN:
            depths[vertex] = _IN_PROGRESS
            for source, _ in edges[vertex]:
                if depths[source] == _IN_PROGRESS:
                    return None
                if depths[source] == _UNSEEN:
                    stack.append(source)
        else:
            stack.pop()
            if depths[vertex] == _IN_PROGRESS:
                depths[vertex] = max([depths[source] + length for source, length in edges[vertex]], default=1)
    return depths
