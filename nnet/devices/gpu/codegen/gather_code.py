"""A gather of rows or of columns, as C."""

from __future__ import annotations

from nnet.devices.gpu.codegen.kernel_code import COLUMN_STRIP, EACH_ROW, PATCH, PATCH_PARAMETERS, each_column
from nnet.devices.gpu.codegen.program import FLOAT, POINTER, Formats, Program, indexes, matrix


def gather_program(axis: int, formats: Formats, by_columns: bool, lanes: int) -> Program:
    """The table holds a selection's starts and then, from `entries` on, its indices, as 32-bit integers.

    With `by_columns`, a thread takes a strip of one column. Without, a work-group takes a patch.
    """
    target = "column" if axis else "row"
    bounds = f"const int first = starts[{target}], last = starts[{target} + 1];"
    term = "in_offset + row * in_stride + index" if axis else "in_offset + index * in_stride + column"
    place = "out_offset + row * out_stride + column"
    if not by_columns:
        loops = f"{PATCH}\n{EACH_ROW}\n{each_column(lanes)}\n{bounds}"
    elif axis:
        loops = f"{COLUMN_STRIP.format(lanes=lanes)}\n{bounds}\n{EACH_ROW}"
    else:
        loops = f"{COLUMN_STRIP.format(lanes=lanes)}\n{EACH_ROW}\n{bounds}"
    body = f"""\
GLOBAL const int* starts = (GLOBAL const int*)table;
{loops}
        float sum = 0.0f;
        #pragma unroll {1 if axis else 4}
        for (int entry = first; entry < last; entry++) {{
            const Index index = starts[entries + entry];
            sum += {formats.load("in", term)};
        }}
        sum = add ? {formats.load("out", place)} + scale * sum : scale * sum;
        {formats.store("out", place, "sum")}
    }}
}}"""
    parameters = [*PATCH_PARAMETERS, *matrix("out"), *matrix("in")]
    parameters += [(POINTER, "table"), *indexes("entries add"), (FLOAT, "scale")]
    return Program(f"gather_{target}s", lanes, parameters, body, formats=formats)
