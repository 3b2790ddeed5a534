"""The two uses of a graph's arcs: sums for each frame, and a recursion over the frames. `graphs.py` has the layout."""

from __future__ import annotations

from nnet.devices.arcs.graphs import Arcs
from nnet.devices.device import ArcSums, Matrix, mixed_devices


def sum_arcs(out: Matrix, left: Matrix, right: Matrix, arcs: Arcs) -> None:
    """In each frame and sequence, out[i] = the sum over the arcs into i of weight * left[...] * right[...]."""
    _run(ArcSums(out, left, right, arcs))


def recur(states: Matrix, scores: Matrix, arcs: Arcs, backward: bool = False) -> Matrix:
    """Fill the rows of `states` from its first one (or last), and return the totals, [frame, sequence].

    A step takes the sums over the arcs, with the present row of `states` on the left and the frame's `scores` on the
    right. The next row is sums / total + leaks, where the total is the sum of shares * sums; a total of 0 leaves only
    the leaks. In logarithms, the total and the leaks take the largest term in place of a sum.
    """
    totals = states.device.empty(scores.rows, states.cols // arcs.targets)
    if backward:
        out, left, right = (matrix.upside_down() for matrix in (states[:-1], states[1:], scores))
        _run(ArcSums(out, left, right, arcs, totals.upside_down()))
    else:
        _run(ArcSums(states[1:], states[:-1], scores, arcs, totals))
    return totals


def _run(sums: ArcSums) -> None:
    out, left, right, arcs, _ = sums
    for matrix, items in ((out, arcs.targets), (left, arcs.left_items), (right, arcs.right_items)):
        if matrix.device is not out.device:
            raise mixed_devices(out.device, matrix.device)
        if matrix.shape != (out.rows, items * sums.sequences):
            raise ValueError(f"{matrix} is not {out.rows} frames of {items} items for {sums.sequences} sequences")
    if arcs.graphs not in (1, sums.sequences):
        raise ValueError(f"{arcs.graphs} graphs do not fit {sums.sequences} sequences")
    if out.size:
        out.device.commands.sum_arcs(sums)
