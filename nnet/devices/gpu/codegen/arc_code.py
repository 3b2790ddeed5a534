"""Sums over arcs, as C. The threads of a work-group share out the targets of one sequence."""

from __future__ import annotations

from nnet.devices.arcs.graphs import ArcTables
from nnet.devices.arcs.semirings import Semiring, traced
from nnet.devices.gpu.codegen.kernel_code import inline, literal
from nnet.devices.gpu.codegen.program import FLOAT, POINTER, Program, indexes, matrix


def arc_program(semiring: Semiring, recursion: bool, lanes: int) -> Program:
    """There is a work-group for each frame and sequence; in a recursion, one for each sequence, with all its frames.

    The buffer `tables` holds the arcs' tables, each from the place that its own parameter gives.
    """
    places = " ".join(f"{name}_at" for name in ArcTables._fields)
    parameters = [*indexes("frames sequences targets graphs"), (POINTER, "tables"), *indexes(places)]
    for name in ("out", "left", "right", "totals"):
        parameters += matrix(name)
    head = """\
GLOBAL const int* integers = (GLOBAL const int*)tables;
const Index sequence = group % sequences, graph = graphs > 1 ? sequence : 0;"""
    if recursion:
        body = _recursion(semiring, lanes)
    else:
        body = f"const Index frame = group / sequences;\n{_sums(semiring, lanes)}"
    return Program(f"{'recur' if recursion else 'sum'}_{semiring.name}", lanes, parameters, f"{head}\n{body}")


def _element(name: str, item: str) -> str:
    return f"{name}[{name}_offset + frame * {name}_stride + {item} * sequences + sequence]"


def _sums(semiring: Semiring, lanes: int, use_value: str = "") -> str:
    accumulators = [f"sum{number}" for number in range(len(semiring.empty))]
    beginnings = ", ".join(f"{name} = {literal(start)}" for name, start in zip(accumulators, semiring.empty))
    factors = [
        "tables[weights_at + entry]",
        _element("left", "integers[left_at + entry]"),
        _element("right", "integers[right_at + entry]"),
    ]
    return f"""\
for (Index target = LANE; target < targets; target += {lanes}) {{
    float value, {beginnings};
    for (Index arc = integers[starts_at + target]; arc < integers[starts_at + target + 1]; arc++) {{
        const Index entry = arc * graphs + graph;
        {inline(traced(semiring.add), accumulators + factors, accumulators)}
    }}
    {inline(traced(semiring.finish), accumulators, ["value"])}
    {_element("out", "target")} = value;
    {use_value}
}}"""


def _recursion(semiring: Semiring, lanes: int) -> str:
    measure, out = traced(semiring.measure), _element("out", "target")
    join = inline(measure, ["tree[LANE]", "tree[LANE + gap]", literal(semiring.one)], ["tree[LANE]"])
    return f"""\
SHARED float tree[{lanes}];
for (Index frame = 0; frame < frames; frame++) {{
    float total = {literal(semiring.zero)};
    {_sums(semiring, lanes, inline(measure, ["total", "value", "tables[shares_at + target]"], ["total"]))}
    tree[LANE] = total;
    BARRIER;
    for (unsigned gap = {lanes // 2}; gap > 0; gap /= 2) {{
        if (LANE < gap) {join}
        BARRIER;
    }}
    total = tree[0];
    if (LANE == 0) {_element("totals", "0")} = total;
    for (Index target = LANE; target < targets; target += {lanes})
        {inline(traced(semiring.rescale), [out, "total", "tables[leaks_at + target]"], [out])}
    BARRIER;
}}"""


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
