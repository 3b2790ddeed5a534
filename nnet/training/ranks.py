"""The processes that train together: one alone, or the ranks of an MPI job."""

from __future__ import annotations

import logging
import os
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import numpy as np

from nnet.components import Component
from nnet.errors import ConfigError, NnetError, import_extra
from nnet.network import Network
from nnet.training import snapshots
from nnet.training.snapshots import STATISTICS

# Where Open MPI, MPICH and its relatives, and srun say how many processes they started.
_SIZES = "OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "MV2_COMM_WORLD_SIZE", "SLURM_STEP_NUM_TASKS"


class Ranks:
    """A process on its own. `local` is its number among the `neighbours` on its machine."""

    rank = local = 0
    size = neighbours = 1

    def share(self, value: Any) -> list[Any]:
        """Every rank's value, on every rank."""
        return [value]

    def average(self, network: Network) -> None:
        """Give every rank the mean of the parameters and statistics."""

    @contextmanager
    def failing_together(self) -> Iterator[None]:
        yield


class MpiRanks(Ranks):
    def __init__(self) -> None:
        self._mpi = import_extra("mpi4py.MPI", "mpi")
        self._world = self._mpi.COMM_WORLD
        machine = self._world.Split_type(self._mpi.COMM_TYPE_SHARED)
        self.rank, self.size = self._world.rank, self._world.size
        self.local, self.neighbours = machine.rank, machine.size
        machine.Free()

    def share(self, value: Any) -> list[Any]:
        return list(self._world.allgather(value))

    def average(self, network: Network) -> None:
        trained = list(network.updatable().values())
        vector = np.concatenate([np.zeros(0, np.float32), *(component.vectorize() for component in trained)])
        self._world.Allreduce(self._mpi.IN_PLACE, vector)
        self._average_statistics(list(network.components.values()))
        vector /= self.size
        for component, part in zip(trained, np.split(vector, np.cumsum([each.num_parameters for each in trained]))):
            component.unvectorize(part)

    def _average_statistics(self, components: list[Component]) -> None:
        """Means are weighted by their counts, so the components add them, up a tree. It spoils their parameters."""
        components = [each for each in components if snapshots.numbers(each, STATISTICS)]

        def add(first: list[Any], second: list[Any]) -> list[Any]:
            return list(map(_summed_statistics, components, first, second))

        totals = self._world.allreduce([snapshots.numbers(each, STATISTICS) for each in components], add)
        for component, total in zip(components, totals):
            snapshots.set_numbers(component, STATISTICS, total)
            component.scale(1 / self.size)

    @contextmanager
    def failing_together(self) -> Iterator[None]:
        """The other ranks would wait for ever for one that has raised."""
        try:
            yield
        except Exception as error:
            log = logging.getLogger("nnet")
            log.error("rank %d: %s", self.rank, error, exc_info=not isinstance(error, NnetError | OSError))
            sys.stderr.flush()
            time.sleep(0.2)  # the launcher drops any output that it has not yet passed on
            self._world.Abort(1)
            os._exit(1)  # MPICH returns from Abort, before the launcher has acted


def _summed_statistics(like: Component, first: list[Any], second: list[Any]) -> list[Any]:
    total, other = like.copy(), like.copy()
    snapshots.set_numbers(total, STATISTICS, first)
    snapshots.set_numbers(other, STATISTICS, second)
    total.add(1.0, other)
    return snapshots.numbers(total, STATISTICS)


def launched_size() -> int:
    """How many processes a launcher says that it started."""
    sizes = (os.environ.get(name, "") for name in _SIZES)
    return next((int(size) for size in sizes if size.isdigit()), 2 if os.environ.get("PMIX_RANK", "0") != "0" else 1)


@cache
def join_job() -> Ranks:
    if (expected := launched_size()) == 1 and "PMIX_RANK" not in os.environ:
        return Ranks()
    try:
        ranks = MpiRanks()
    except (ConfigError, RuntimeError) as cause:
        raise ConfigError(f"this is one of several processes, which need MPI to train together, but {cause}") from None
    if ranks.size < expected:
        raise ConfigError(
            f"{expected} processes were started, but MPI joins {ranks.size}: is the launcher of another MPI?"
        )
    return ranks if ranks.size > 1 else Ranks()
