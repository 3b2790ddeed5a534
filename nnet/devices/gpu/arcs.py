"""The calls that take sums over arcs on a GPU."""

from __future__ import annotations

from itertools import accumulate

from nnet.devices.device import ArcSums, Matrix
from nnet.devices.gpu.calls import DeviceCall, Target, call_to, layout
from nnet.devices.gpu.codegen.arc_code import arc_program, pick_program
from nnet.integers import ceil_div


def arc_calls(target: Target, sums: ArcSums) -> list[DeviceCall]:
    """The calls, in the order in which they must run."""
    out, left, right, arcs, totals = sums
    if target not in arcs.uploaded:
        arcs.uploaded[target] = target.upload_tables(arcs.tables)
    arguments = [out.rows, sums.sequences, arcs.targets, arcs.graphs, arcs.uploaded[target].buffer.storage]
    arguments += accumulate((table.size for table in arcs.tables[:-1]), initial=0)  # where each table starts
    for matrix in (out, left, right, totals or out):
        arguments += layout(matrix)
    is_recursion = totals is not None
    routine = target.routine(arc_program, arcs.semiring, is_recursion, lanes=target.geometry.tile.threads)
    return [call_to(routine, sums.sequences if is_recursion else sums.sequences * out.rows, arguments)]


def pick_call(
    target: Target, narrow: Matrix, wide: Matrix, columns: Matrix, scale: float, put_back: bool
) -> DeviceCall:
    """The call that carries out a `Pick`."""
    routine = target.routine(pick_program, put_back, lanes=target.geometry.lanes)
    arguments = [*narrow.shape, columns.rows, *layout(narrow), *layout(wide), *layout(columns), float(scale)]
    return call_to(routine, ceil_div(narrow.size, routine.lanes), arguments)
