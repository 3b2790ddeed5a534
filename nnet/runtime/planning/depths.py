"""The longest paths in a graph that may be as long as an utterance, but that is much the same at every frame.

A search in Python is exact for any graph, and slow. So it is run on the graph with most of the middle cut out, and the
answer is stretched to the full length. That is only a guess, until numpy has checked it against every edge.
"""

from __future__ import annotations

import itertools
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

Integers: TypeAlias = NDArray[np.int64]

NOT_NEEDED = 0  # in place of the depth of a vertex that no root leads to
_IN_PROGRESS = -1

# Periods to try, in keys. A guess can be right if the true period divides it, and the graph's ends are shorter.
_PERIODS = (12, 180, 1260)
_KEPT_PERIODS = 4  # periods in the short graph: half on each side of the cut


class Dependencies(NamedTuple):
    """Vertex `readers[i]` waits for vertex `sources[i]`, along an edge of `lengths[i]`. The `roots` are wanted.

    There are `size` vertices, in order of time, of which each key has `width`.
    """

    size: int
    width: int
    roots: Integers
    readers: Integers
    sources: Integers
    lengths: Integers


def longest_paths(graph: Dependencies) -> Integers | None:
    """The depth of each vertex, which is 1 if it waits for nothing. None if the roots lead into a cycle."""
    # Try the roots' span, as vertices beyond it may be unneeded; then the whole graph, as the roots may be one frame.
    spans = range(graph.roots.min(), graph.roots.max() + 1), range(graph.size)
    for period, span in itertools.product(_PERIODS, spans):
        guess = _guess(graph, span, period * graph.width)
        if guess is not None and _is_solution(graph, guess):
            return guess
    return _search(graph)


def _guess(graph: Dependencies, span: range, period: int) -> Integers | None:
    """The depths, if those in the middle of this span all grow by the same amount every `period` vertices."""
    removed_periods = len(span) // period - _KEPT_PERIODS
    if removed_periods * period < graph.size // 4:  # the cut would save little
        return None
    cut = span.start + period * _KEPT_PERIODS // 2
    short_graph = _without(graph, cut, removed_periods * period)
    depths = _search(short_graph)
    if depths is None:
        return None

    head, tail = depths[:cut], depths[cut:]
    growth = int(tail[:period].max() - head[-period:].max())
    periods_before = np.arange(removed_periods)[:, None]
    # A recurrence that runs backwards in time starts in the tail, so it is the head that gets deeper.
    head_gain = max(0, -growth * removed_periods)
    middle = _deeper(tail[:period], head_gain + growth * periods_before).ravel()
    return np.concatenate([_deeper(head, head_gain), middle, _deeper(tail, head_gain + growth * removed_periods)])


def _deeper(depths: Integers, gain: Integers | int) -> Integers:
    return np.where(depths == NOT_NEEDED, NOT_NEEDED, depths + gain)


def _without(graph: Dependencies, start: int, count: int) -> Dependencies:
    """The graph with these vertices cut out, and the gap closed. The other edges reach as far as they did."""

    def is_kept(vertices: Integers) -> NDArray[np.bool_]:
        return (vertices < start) | (vertices >= start + count)

    def shift(vertices: Integers) -> Integers:
        return np.where(vertices < start, 0, count)

    roots, kept = graph.roots[is_kept(graph.roots)], is_kept(graph.readers)
    readers, remaining = graph.readers[kept], graph.size - count
    sources = np.clip(graph.sources[kept] - shift(readers), 0, remaining - 1)
    readers = readers - shift(readers)
    return Dependencies(remaining, graph.width, roots - shift(roots), readers, sources, graph.lengths[kept])


def _is_solution(graph: Dependencies, depths: Integers) -> bool:
    """Whether just the roots and what is read have depths, and each depth follows from those of its sources.

    As every edge has some length, that rules out a cycle, and only one answer can pass.
    """
    followed = depths[graph.readers] != NOT_NEEDED
    readers, sources = graph.readers[followed], graph.sources[followed]
    implied = np.full(graph.size, NOT_NEEDED)
    implied[graph.roots] = 1
    implied[sources] = 1
    is_needed = implied != NOT_NEEDED
    np.maximum.at(implied, readers, depths[sources] + graph.lengths[followed])
    return np.array_equal(is_needed, depths != NOT_NEEDED) and np.array_equal(implied, depths)


def _search(graph: Dependencies) -> Integers | None:
    """A depth-first search with a stack of its own, as a chain may be as long as the graph.

    A vertex comes to the top twice: first to put what it reads above it, and then, when those are done, to get its
    depth.
    """
    edges: list[list[tuple[int, int]]] = [[] for _ in range(graph.size)]
    for reader, source, length in zip(graph.readers.tolist(), graph.sources.tolist(), graph.lengths.tolist()):
        edges[reader].append((source, length))

    depths = [NOT_NEEDED] * graph.size
    stack: list[int] = graph.roots.tolist()
    while stack:
        vertex = stack[-1]
        if depths[vertex] == NOT_NEEDED:
            depths[vertex] = _IN_PROGRESS
            for source, _ in edges[vertex]:
                if depths[source] == _IN_PROGRESS:
                    return None
                if depths[source] == NOT_NEEDED:
                    stack.append(source)
        else:
            stack.pop()
            if depths[vertex] == _IN_PROGRESS:
                depths[vertex] = max([depths[source] + length for source, length in edges[vertex]], default=1)
    return np.array(depths, np.int64)
