"""The calls that take sums over arcs on a GPU, and which form of the program each graph gets."""

from __future__ import annotations

from nnet.devices.arcs.graphs import Arcs
from nnet.devices.arcs.packing import Uploaded, is_wide, packed
from nnet.devices.device import ArcSums, Matrix
from nnet.devices.gpu.calls import DeviceCall, Target, call_to, layout
from nnet.devices.gpu.codegen.arc_code import ArcForm, arc_program, pick_program
from nnet.devices.gpu.geometry import Geometry, power_of_two_within
from nnet.integers import ceil_div

_LARGE_GROUPS = 256  # work-groups of 1,024 threads that fill a large GPU
_SHARED_STEP = 1024  # floats; shared memory comes in multiples of this, so that like graphs have one program
_DRIVERS_SHARE = 256  # floats of shared memory that a driver may want for itself


def arc_calls(target: Target, sums: ArcSums) -> list[DeviceCall]:
    """The calls, in the order in which they must run."""
    out, left, right, arcs, totals = sums
    geometry, sequences = target.geometry, sums.sequences
    words, places, runs = _uploaded(target, arcs)
    most_work = max(runs, arcs.targets)
    lanes = min(geometry.max_lanes, max(geometry.lanes, power_of_two_within(most_work)))
    shared_floats = _shared_floats(geometry, lanes, arcs.left_items + arcs.right_items + runs) if runs else 0
    form = ArcForm(arcs.semiring, totals is not None, is_wide(arcs), runs > 0, shared_floats)

    splits = 1 if form.recursion else out.rows  # the work-groups among which a sequence's frames are shared
    if form.sliced:
        splits = min(splits, ceil_div(_LARGE_GROUPS, sequences))
    groups, spare = splits * sequences, out  # a matrix that the program does not use is still an argument
    if form.sliced and not shared_floats:
        spare = target.scratch(groups * runs).columns(0, groups * runs).blocks(runs)
    arguments = [out.rows, sequences, splits, arcs.graphs, arcs.targets, arcs.left_items, arcs.right_items, runs]
    arguments += words.buffer.storage, *places
    for matrix in (out, left, right, totals or out, spare):
        arguments += layout(matrix)
    return [call_to(target.routine(arc_program, form, lanes=lanes), groups, arguments)]


def _uploaded(target: Target, arcs: Arcs) -> Uploaded:
    """Slicing is worth the host's time only for a graph that lasts, and only where a work-group has many threads."""
    if target not in arcs.uploaded:
        words, places, runs = packed(arcs, sliced=not arcs.has_owners and target.geometry.max_lanes > 1)
        arcs.uploaded[target] = Uploaded(target.upload_tables([words]), places, runs)
    uploaded: Uploaded = arcs.uploaded[target]
    return uploaded


def _shared_floats(geometry: Geometry, lanes: int, needed: int) -> int:
    """The room for a frame's numbers, or 0 if they do not fit beside the tree of `lanes` floats."""
    room = ceil_div(needed, _SHARED_STEP) * _SHARED_STEP
    return room if room + lanes + _DRIVERS_SHARE <= geometry.shared_floats else 0


def pick_call(
    target: Target, narrow: Matrix, wide: Matrix, columns: Matrix, scale: float, put_back: bool
) -> DeviceCall:
    """The call that carries out a `Pick`."""
    routine = target.routine(pick_program, put_back, lanes=target.geometry.lanes)
    arguments = [*narrow.shape, columns.rows, *layout(narrow), *layout(wide), *layout(columns), float(scale)]
    return call_to(routine, ceil_div(narrow.size, routine.lanes), arguments)
