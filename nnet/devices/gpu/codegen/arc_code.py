"""Sums over arcs, as C. A work-group takes one sequence. `arcs/packing.py` explains the tables, runs and slices."""

from __future__ import annotations

from typing import NamedTuple

from nnet.devices.arcs.packing import SLICE, Places
from nnet.devices.arcs.semirings import Semiring, traced
from nnet.devices.gpu.codegen.kernel_code import inline, literal
from nnet.devices.gpu.codegen.program import FLOAT, POINTER, Program, indexes, matrix


class ArcForm(NamedTuple):
    """What the code is specialised for."""

    semiring: Semiring
    recursion: bool
    wide: bool = False
    sliced: bool = False
    shared_floats: int = 0  # if not 0, a frame's left and right values and its runs' sums are kept in shared memory


def arc_program(form: ArcForm, lanes: int) -> Program:
    """Each sequence has `splits` work-groups, which share out its frames. In a recursion it has one.

    Where the runs' sums are not in shared memory, each work-group has a row of `spare` for them.
    """
    parameters = indexes("frames sequences splits graphs targets left_items right_items runs")
    parameters += [(POINTER, "tables"), *indexes(" ".join(Places._fields))]
    for name in ("out", "left", "right", "totals", "spare"):
        parameters += matrix(name)
    writer = _ArcWriter(form, lanes)
    body = f"""\
SHARED float tree[{lanes}];
GLOBAL const int* integers = (GLOBAL const int*)tables;
GLOBAL const Index* arcs = (GLOBAL const Index*)(tables + arcs_at);
const Index sequence = group % sequences;
GLOBAL const int* starts = integers + starts_at + (graphs > 1 ? sequence * targets : 0);
GLOBAL float* run_sums = spare + spare_offset + group * spare_stride;
const int right_staged = (int)left_items, runs_staged = (int)(left_items + right_items);
for (Index frame = group / sequences; frame < frames; frame += splits) {{
    GLOBAL float* out_row = out + out_offset + frame * out_stride + sequence * targets;
    GLOBAL const float* left_row = left + left_offset + frame * left_stride + sequence * left_items;
    GLOBAL const float* right_row = right + right_offset + frame * right_stride + sequence * right_items;
    {writer.staging() if form.shared_floats else ""}
    {writer.run_sums() if form.sliced else ""}
    {writer.recursion_step() if form.recursion else writer.target_sums()}
    BARRIER;
}}"""
    name = f"{'recur' if form.recursion else 'sum'}_{form.semiring.name}"
    return Program(name, lanes, parameters, body, shared_floats=form.shared_floats)


class _ArcWriter:
    """The parts of one frame's work."""

    def __init__(self, form: ArcForm, lanes: int) -> None:
        self.form, self.semiring, self.lanes = form, form.semiring, lanes
        self.accumulators = [f"sum{number}" for number in range(len(self.semiring.empty))]
        self.left, self.right, self.run_sum = "left_row[{}]", "right_row[{}]", "run_sums[{}]"
        if form.shared_floats:
            self.left, self.right = "shared_room[{}]", "shared_room[right_staged + {}]"
            self.run_sum = "shared_room[runs_staged + {}]"

    def each(self, index: str, count: str) -> str:
        """The head of a loop that the threads share out."""
        return f"for (int {index} = LANE; {index} < (int){count}; {index} += {self.lanes})"

    def summed(self, loop: str, loads: str, factors: list[str]) -> str:
        """Declares `value`: the sum, over a loop, of the product of three factors."""
        beginnings = (f"{name} = {literal(start)}" for name, start in zip(self.accumulators, self.semiring.empty))
        return f"""\
float value, {", ".join(beginnings)};
#pragma unroll 4
{loop} {{
    {loads}
    {inline(traced(self.semiring.add), self.accumulators + factors, self.accumulators)}
}}
{inline(traced(self.semiring.finish), self.accumulators, ["value"])}"""

    def summed_arcs(self, first: str, end: str, step: int) -> str:
        if self.form.wide:
            loads = "const Index arc = arcs[2 * (Index)at], second = arcs[2 * (Index)at + 1];"
            left_item, right_item = "(int)arc", "(int)second"
        else:
            loads = "const Index arc = arcs[at];"
            left_item, right_item = "((unsigned)arc & 65535u)", "((unsigned)arc >> 16)"
        factors = ["AS_FLOAT((unsigned)(arc >> 32))", self.left.format(left_item), self.right.format(right_item)]
        return self.summed(f"for (int at = {first}, end = {end}; at < end; at += {step})", loads, factors)

    def staging(self) -> str:
        return f"""\
{self.each("item", "left_items")} {self.left.format("item")} = left_row[item];
{self.each("item", "right_items")} {self.right.format("item")} = right_row[item];
BARRIER;"""

    def run_sums(self) -> str:
        bounds = f"integers[slices_at + run / {SLICE}] + run % {SLICE}", f"integers[slices_at + run / {SLICE} + 1]"
        return f"""\
{self.each("run", "runs")} {{
    {self.summed_arcs(*bounds, step=SLICE)}
    {self.run_sum.format("integers[runs_at + run]")} = value;
}}
BARRIER;"""

    def target_sums(self, use_value: str = "") -> str:
        if self.form.sliced:
            one, loop = literal(self.semiring.one), "for (int run = starts[target]; run < starts[target + 1]; run++)"
            value = self.summed(loop, "", [one, self.run_sum.format("run"), one])
        else:
            value = self.summed_arcs("starts[target]", "starts[target + 1]", step=1)
        return f"""\
{self.each("target", "targets")} {{
    {value}
    out_row[target] = value;
    {use_value}
}}"""

    def recursion_step(self) -> str:
        """The targets' sums, their total by a tree in shared memory, and then the sums rescaled."""
        semiring, out = self.semiring, "out_row[target]"
        measure = traced(semiring.measure)
        join = inline(measure, ["tree[LANE]", "tree[LANE + gap]", literal(semiring.one)], ["tree[LANE]"])
        return f"""\
float total = {literal(semiring.zero)};
{self.target_sums(inline(measure, ["total", "value", "tables[shares_at + target]"], ["total"]))}
tree[LANE] = total;
BARRIER;
for (unsigned gap = {self.lanes // 2}; gap > 0; gap /= 2) {{
    if (LANE < gap) {join}
    BARRIER;
}}
total = tree[0];
if (LANE == 0) totals[totals_offset + frame * totals_stride + sequence] = total;
{self.each("target", "targets")}
    {inline(traced(semiring.rescale), [out, "total", "tables[leaks_at + target]"], [out])}"""


def pick_program(put_back: bool, lanes: int) -> Program:
    """See `Pick`. Each thread takes one element of the narrow matrix."""
    if put_back:
        work = "if (chosen >= 0) wide[wide_at] += scale * narrow[narrow_at];"
    else:
        work = "narrow[narrow_at] = chosen >= 0 ? scale * wide[wide_at] : 0.0f;"
    body = f"""\
const Index element = group * {lanes} + LANE, row = element / cols, column = element % cols;
if (row < rows) {{
    const Index chosen = (Index)columns[columns_offset + row % sequences * columns_stride + column];
    const Index narrow_at = narrow_offset + row * narrow_stride + column;
    const Index wide_at = wide_offset + row * wide_stride + chosen;
    {work}
}}"""
    parameters = [*indexes("rows cols sequences"), *matrix("narrow"), *matrix("wide"), *matrix("columns")]
    return Program("put_back" if put_back else "pick", lanes, [*parameters, (FLOAT, "scale")], body)
