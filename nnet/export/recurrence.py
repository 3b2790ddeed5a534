"""Which frame of each of its nodes one step of a recurrence computes.

Usually that is the same frame for all. But if b[t] reads a[t + 1], and a[t] reads b[t - 3], then the step that computes
b[t] must compute a[t + 1]: a has a lead of 1.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import NamedTuple

from nnet.errors import ConfigError
from nnet.export.grids import Grid
from nnet.graph.topology import Topology
from nnet.indexes import frames, time_of


class _Read(NamedTuple):
    reader: str
    source: str
    offset: int


def step_grids(topology: Topology, grids: Mapping[str, Grid]) -> tuple[Grid, dict[str, int]]:
    """From the grid of each node of a recurrence: the times of the steps, and each node's lead over those."""
    if len({grid.fixed for grid in grids.values()}) > 1:
        raise ConfigError("the nodes of its recurrence do not end together")
    leads = _leads(topology, list(grids))
    aligned = [grid.shifted(-leads[name]) for name, grid in grids.items()]
    first = min(grid.first for grid in aligned)
    step = math.gcd(*(grid.step for grid in aligned), *(grid.first - first for grid in aligned))
    return Grid(first, step, max(grid.end for grid in aligned), aligned[0].fixed), leads


def _leads(topology: Topology, names: list[str]) -> dict[str, int]:
    """The least with which every step reads only from the steps before it, or else only from those after it."""
    reads = [read for name in names for read in _reads(topology, name) if read.source in names]
    for furthest in (max, min):
        leads = dict.fromkeys(names, 0)
        for _ in range(len(names) + 1):  # they settle by then, unless a loop of reads goes in the other direction
            before = dict(leads)
            for reader, source, offset in reads:
                leads[source] = furthest(leads[source], leads[reader] + offset)
            if leads == before:
                return leads
    raise ConfigError("its recurrence looks both forwards and backwards")


def _reads(topology: Topology, name: str) -> set[_Read]:
    found: set[_Read] = set()
    for part in topology.parts(name):
        for t in range(part.modulus()):
            keys = frames(t, t + 1)
            if name in topology.across_frames:
                keys = topology.across_frames[name].needs(keys).ravel()
            for node, read in part.reads(keys):
                source, _ = topology.origin[node]
                found.update(_Read(name, source, int(time) - t) for time in time_of(read))
    return found
