"""Fusion: commands join a group for as long as the whole group can run a block of rows at a time.

A product, its ReLU, a batch-norm and a bypass sum then make one trip through memory, whichever components they
came from. The group ends when a command needs rows that another block would write, or the reverse.
"""

from __future__ import annotations

from nnet.devices.device import Buffer, Matrix

MIN_UNITS = 48  # fewer rows than this are not worth fusing: they run at once
_MAX_TASKS = 64
_MAX_WEIGHTS = 300_000  # numbers that every block rereads, which should stay in the second-level cache

# A matrix, whether it is written, and whether row i of the task touches only row i of it.
Access = tuple[Matrix, bool, bool]


def _independent(first: Access, second: Access, units: int) -> bool:
    """Whether no block's share of one access can touch another block's share of the other."""
    a, a_is_written, a_is_by_rows = first
    b, b_is_written, b_is_by_rows = second
    if not (a_is_written or b_is_written):
        return True
    if a.end <= b.offset or b.end <= a.offset:
        return True
    if not (a_is_by_rows and b_is_by_rows) or a.rows * a.stride != b.rows * b.stride:
        return False
    # Both move by `step` from one unit to the next. So it is enough that their first units fit within one step.
    step = a.rows * a.stride // units
    first_units_end = max(a.offset + step - a.stride + a.cols, b.offset + step - b.stride + b.cols)
    return first_units_end - min(a.offset, b.offset) <= step


class FusedGroup:
    """Tasks that run together, a block of units at a time.

    Each task's rows are a multiple of `units`, so that a task on reshaped rows can join. With 100 units, a unit is
    one row of a task of 100 rows, and four rows of a task of 400.
    """

    def __init__(self) -> None:
        self.tasks: list[bytes] = []
        self.units = 0
        self.weights = 0  # numbers that every block reads
        self.work = 0  # in elements of a kernel
        self.accesses: dict[Buffer, list[Access]] = {}
        self.kept_alive: list[object] = []  # memory that the tasks point into
        self.final_sums: list[bytes] = []  # tasks that add up partial sums, when all blocks are done

    def admits(self, rows: int, accesses: list[Access], weights: int) -> bool:
        units = min(self.units, rows)
        if max(self.units, rows) % units != 0 or len(self.tasks) >= _MAX_TASKS:
            return False
        if weights and self.weights and weights + self.weights > _MAX_WEIGHTS:
            return False
        for access in accesses:
            for earlier in self.accesses.get(access[0].buffer, ()):
                if not _independent(earlier, access, units):
                    return False
        return True

    def is_independent_of(self, accesses: list[Access]) -> bool:
        """Whether a command with these accesses may run before the group."""
        return all(
            _independent(earlier, (matrix, written, False), self.units)
            for matrix, written, _ in accesses
            for earlier in self.accesses.get(matrix.buffer, ())
        )

    def append(self, task: bytes, rows: int, accesses: list[Access], weights: int, work: int) -> None:
        self.tasks.append(task)
        self.units = min(self.units or rows, rows)
        self.weights += weights
        self.work += work
        for access in accesses:
            self.accesses.setdefault(access[0].buffer, []).append(access)
