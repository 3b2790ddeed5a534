"""The end of a column sum, as C: adding up the partial sums that a kernel has left."""

from __future__ import annotations

from nnet.devices.gpu.codegen.program import Formats, Program, indexes, matrix


def sum_program(formats: Formats, lanes: int) -> Program:
    """Each work-group adds up a patch of `parts`, into the row of `out` that has its strip's number.

    `width` is a power of two. The threads of a column take every `ways`th row, and a tree joins their sums.
    """
    place = "out_offset + strip * out_stride + column"
    tree = f"""\
SHARED float tree[{lanes}];
tree[LANE] = sum;
BARRIER;
for (unsigned gap = {lanes // 2}; gap >= width; gap /= 2) {{
    if (LANE < gap) tree[LANE] = sum = sum + tree[LANE + gap];
    BARRIER;
}}"""
    body = f"""\
const unsigned strip = (unsigned)group / (unsigned)across, ways = {lanes} / (unsigned)width;
const Index column = (group - strip * across) * width + (LANE & (width - 1));
const Index top = strip * height, bottom = top + height < rows ? top + height : rows;
float sum = 0.0f;
if (column < cols) {{
    #pragma unroll 8
    for (Index row = top + LANE / (unsigned)width; row < bottom; row += ways)
        sum += parts[parts_offset + row * parts_stride + column];
}}
{tree if lanes > 1 else ""}
if (LANE < width && column < cols) {{
    if (add) sum = {formats.load("out", place)} + sum;
    {formats.store("out", place, "sum")}
}}"""
    parameters = [*indexes("rows cols height width across add"), *matrix("out"), *matrix("parts")]
    return Program("sum_parts", lanes, parameters, body, formats=formats)
