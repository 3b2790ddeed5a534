"""The processes that train together: one alone, or the ranks of an MPI job."""

from __future__ import annotations

import importlib.util
import logging
import os
import sys
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import TypeVar

import numpy as np

from nnet.components import Component, UpdatableComponent
from nnet.components.fields import STATISTICS
from nnet.errors import ConfigError, NnetError, import_extra
from nnet.launcher import launched_size, may_be_in_slurm_shell, watching_neighbours
from nnet.training.run import snapshots
from nnet.training.run.snapshots import Numbers

T = TypeVar("T")

_MESSAGE_BYTES = 1 << 28  # MPI counts in 32 bits, so more than this goes in pieces
_ABORT_SECONDS = 0.5  # for one rank's Abort to end the others
_LONGEST_QUEUE = 20  # of ranks that wait to report a failure


class Ranks:
    """A process on its own. `local` is its number among the `neighbours` on its machine."""

    rank = local = 0
    size = neighbours = 1

    def share(self, value: T) -> list[T]:
        """Every rank's value, on every rank. It is for small values."""
        return [value]

    def broadcast(self, data: bytes) -> bytes:
        """The first rank's data, on every rank."""
        return data

    def collect(self, data: bytes) -> Iterable[bytes]:
        """Each rank's data, one at a time, for the first rank, which must take them all. The others get none."""
        return [data]

    def average_parameters(self, components: Sequence[UpdatableComponent]) -> None:
        """Give every rank the mean."""

    def average_statistics(self, components: Sequence[Component]) -> None:
        """Give every rank the mean."""

    @contextmanager
    def starting(self) -> Iterator[None]:
        """For work in which the ranks do not communicate. If it fails on any, one reports it and all exit."""
        yield

    @contextmanager
    def failing_together(self) -> Iterator[None]:
        """For work in which the ranks communicate. If it fails on any rank, the job is aborted."""
        yield


class MpiRanks(Ranks):
    def __init__(self) -> None:
        with watching_neighbours():
            self._mpi = import_extra("mpi4py.MPI", "mpi")
        self._world = self._mpi.COMM_WORLD
        machine = self._world.Split_type(self._mpi.COMM_TYPE_SHARED)
        self.rank, self.size = self._world.rank, self._world.size
        self.local, self.neighbours = machine.rank, machine.size
        machine.Free()

    def share(self, value: T) -> list[T]:
        return list(self._world.allgather(value))

    def broadcast(self, data: bytes) -> bytes:
        size = self._world.bcast(len(data))
        buffer = bytearray(data if self.rank == 0 else size)
        for piece in _pieces(buffer):
            self._world.Bcast(piece)
        return bytes(buffer)

    def collect(self, data: bytes) -> Iterable[bytes]:
        sizes = self._world.gather(len(data))
        if self.rank == 0:
            return (self._receive(rank, size) if rank else data for rank, size in enumerate(sizes))
        for piece in _pieces(data):
            self._world.Send(piece, dest=0)
        return []

    def _receive(self, rank: int, size: int) -> bytes:
        buffer = bytearray(size)
        for piece in _pieces(buffer):
            self._world.Recv(piece, source=rank)
        return bytes(buffer)

    def average_parameters(self, components: Sequence[UpdatableComponent]) -> None:
        if not components:
            return
        vector = np.concatenate([component.vectorize() for component in components])
        step = _MESSAGE_BYTES // vector.itemsize
        for start in range(0, len(vector), step):
            self._world.Allreduce(self._mpi.IN_PLACE, vector[start : start + step])
        vector /= self.size
        ends = np.cumsum([component.num_parameters for component in components])
        for component, part in zip(components, np.split(vector, ends)):
            component.unvectorize(part)

    def average_statistics(self, components: Sequence[Component]) -> None:
        """Means are weighted by their counts, so it is the components that add them, up a tree of ranks."""
        components = [each for each in components if snapshots.numbers(each, STATISTICS)]

        def add(first: list[Numbers], second: list[Numbers]) -> list[Numbers]:
            return list(map(_summed_statistics, components, first, second))

        totals = self._world.allreduce([snapshots.numbers(each, STATISTICS) for each in components], add)
        for component, total in zip(components, totals):
            mean = _with_statistics(component, total)
            mean.scale(1 / self.size)
            snapshots.set_numbers(component, STATISTICS, snapshots.numbers(mean, STATISTICS))

    @contextmanager
    def starting(self) -> Iterator[None]:
        failure = None
        try:
            yield
        except Exception as error:
            failure = error
        failed = self.share(failure is not None)
        if any(failed):
            if failure and self.rank == failed.index(True):
                _report(failure, "" if all(failed) else f"rank {self.rank}: ")
            self._world.Barrier()  # the launcher may kill the rank that reports, once another has exited
            raise SystemExit(1)

    @contextmanager
    def failing_together(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            # Many ranks may fail alike. Each waits by its number, so the first ends the job before the next reports.
            time.sleep(2 * _ABORT_SECONDS * min(self.rank, _LONGEST_QUEUE))
            _report(error, f"rank {self.rank}: ")
            time.sleep(_ABORT_SECONDS / 2)  # the launcher drops any output that it has not yet passed on
            self._world.Abort(1)
            os._exit(1)  # MPICH returns from Abort, before the launcher has acted


def _report(error: Exception, prefix: str) -> None:
    is_expected = isinstance(error, NnetError | OSError)
    logging.getLogger("nnet").error("%s%s", prefix, error, exc_info=None if is_expected else error)
    sys.stderr.flush()


def _pieces(data: bytes | bytearray) -> list[memoryview]:
    return [memoryview(data)[start : start + _MESSAGE_BYTES] for start in range(0, len(data), _MESSAGE_BYTES)]


def _with_statistics(like: Component, statistics: Numbers) -> Component:
    copy = like.copy()
    snapshots.set_numbers(copy, STATISTICS, statistics)
    return copy


def _summed_statistics(like: Component, first: Numbers, second: Numbers) -> Numbers:
    total = _with_statistics(like, first)
    total.add(1.0, _with_statistics(like, second))
    return snapshots.numbers(total, STATISTICS)


@cache
def join_job() -> Ranks:
    """One process needs no MPI, whatever started it."""
    expected = launched_size()
    # If there are other processes after all, each of those refuses to go on without this one.
    may_be_alone = may_be_in_slurm_shell() or (expected is None and os.environ["PMIX_RANK"] == "0")
    if expected == 1 or (may_be_alone and not importlib.util.find_spec("mpi4py")):
        return Ranks()
    try:
        ranks = MpiRanks()
    except (ConfigError, RuntimeError) as cause:
        raise ConfigError(f"this is one of several processes, which need MPI to train together, but {cause}") from None
    if ranks.size == 1 and may_be_alone:
        return Ranks()
    if ranks.size < (expected or int(os.environ["PMIX_RANK"]) + 1):
        started = expected or "several"
        raise ConfigError(
            f"{started} processes were started, but MPI joins {ranks.size}: is the launcher another MPI's?"
        )
    return ranks
