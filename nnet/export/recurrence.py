"""Which frame of each of its nodes one step of a recurrence computes.

Usually that is the same frame for all. But if b[t] reads a[t + 1], and a[t] reads b[t - 3], then the step that computes
b[t] must compute a[t + 1]: a has a lead of 1.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from nnet.errors import ConfigError
from nnet.export.grids import Grid
from nnet.graph.topology import Topology
from nnet.indexes import Keys, frames, time_of


class _Read(NamedTuple):
    reader: str
    source: str
    offset: int


def step_grids(topology: Topology, grids: Mapping[str, Grid]) -> tuple[Grid, dict[str, int]]:
    """From the grid of each node of a recurrence: the times of the steps, and each node's lead over those times."""
    if len({grid.fixed for grid in grids.values()}) > 1:
        raise ConfigError("the nodes of its recurrence do not end together")
    leads = _leads(topology, list(grids))
    aligned = [grid.shifted(-leads[name]) for name, grid in grids.items()]
    first = min(grid.first for grid in aligned)
    step = math.gcd(*(grid.step for grid in aligned), *(grid.first - first for grid in aligned))
    return Grid(first, step, max(grid.end for grid in aligned), aligned[0].fixed), leads


def _leads(topology: Topology, names: list[str]) -> dict[str, int]:
    """The least leads with which every step reads only from earlier steps, or else only from later ones."""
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
    for t in range(math.lcm(*(part.modulus() for part in topology.parts(name)))):
        for source, times in frames_read(topology, name, frames(t, t + 1)):
            found.update(_Read(name, source, int(time) - t) for time in times)
    return found


def frames_read(topology: Topology, name: str, keys: Keys) -> Iterator[tuple[str, Keys]]:
    """(source node, times) for each term that a node may read, to be computed at these keys."""
    if name in topology.across_frames:
        keys = topology.across_frames[name].needs(keys).ravel()
    for part in topology.parts(name):
        for node, read in part.reads(keys):
            yield topology.origin[node].node, time_of(read)
