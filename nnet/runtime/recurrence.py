"""The order of work inside a recurrence: keys at the same depth of dependency make one step."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from nnet.graph.computable import Computable
from nnet.graph.topology import Stage
from nnet.indexes import Keys, find, time_of

_UNSEEN, _OPEN = 0, -1


def steps_by_depth(known: Computable, stage: Stage, wanted: Mapping[str, Keys]) -> dict[str, dict[int, Keys]]:
    """For each node, the keys that `wanted` needs of it, by depth."""
    sizes = [len(known.keys[name]) for name in stage.names]
    first = dict(zip(stage.names, np.cumsum([0, *sizes]).tolist()))  # every (node, key) gets a number
    reads = [row for name in stage.names for row in _reads(known, name, first)]
    roots = [number for name in stage.names for number in (find(known.keys[name], wanted[name]) + first[name]).tolist()]
    if (found := _depths(reads, roots)) is None:
        raise known.topology.cycle_error(stage.names, "a cycle whose delays cancel")
    steps = {}
    for name, size in zip(stage.names, sizes):
        depths = np.array(found[first[name] : first[name] + size], np.int64)
        keys, depths = known.keys[name][depths > 0], depths[depths > 0]
        if len(keys) and not known.bounds[name][0] <= time_of(keys[0]) <= time_of(keys[-1]) < known.bounds[name][1]:
            raise known.topology.cycle_error(stage.names, "a recurrence that never reaches the end of its input")
        order = np.argsort(depths, kind="stable")
        levels, starts = np.unique(depths[order], return_index=True)
        ordered, ends = keys[order], [*starts[1:].tolist(), len(keys)]
        steps[name] = {level: ordered[start:end] for level, start, end in zip(levels.tolist(), starts.tolist(), ends)}
    return steps


def _reads(known: Computable, name: str, first: Mapping[str, int]) -> list[list[tuple[int, int]]]:
    """For each key of a node, (number, distance) of what it reads inside the recurrence.

    Distances are those of Kaldi's graph, where a descriptor and a dim-range are nodes too. They decide which rows
    share a step, and so what a batch-norm sees.
    """
    topology, keys = known.topology, known.keys[name]
    owners, inputs = np.arange(len(keys)), keys
    if name in topology.across_frames:
        table, present = known.needs(name, keys)
        owners, inputs = np.nonzero(present)[0], table[present]
    reads: list[list[tuple[int, int]]] = [[] for _ in range(len(keys))]
    for term in (term for part in topology.parts(name) for term in part.resolve(inputs, known)[1]):
        if term.node and (source := topology.origin[term.node][0]) in first:
            numbers = find(known.keys[source], term.keys[term.used]) + first[source]
            distance = 2 + (source != term.node)
            for owner, number in zip(owners[term.used].tolist(), numbers.tolist()):
                reads[owner].append((number, distance))
    return reads


def _depths(reads: list[list[tuple[int, int]]], roots: list[int]) -> list[int] | None:
    """The longest path below each number that the roots lead to, and 0 for the others. None if there is a cycle."""
    depths, stack = [_UNSEEN] * len(reads), roots[::-1]
    while stack:
        number = stack[-1]
        if depths[number] == _UNSEEN:
            depths[number] = _OPEN
            for source, _ in reads[number]:
                if depths[source] == _OPEN:
                    return None
                if depths[source] == _UNSEEN:
                    stack.append(source)
        elif depths[stack.pop()] == _OPEN:
            depths[number] = max([depths[source] + distance for source, distance in reads[number]], default=1)
    return depths
