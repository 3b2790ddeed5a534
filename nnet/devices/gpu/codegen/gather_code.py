"""A gather of rows or of columns, as C."""

from __future__ import annotations

from nnet.devices.gpu.codegen.kernel_code import (
    COLUMN_STRIP,
    EACH_ROW,
    PATCH,
    PATCH_PARAMETERS,
    ROWS_AT_ONCE,
    each_column,
)
from nnet.devices.gpu.codegen.program import FLOAT, POINTER, Formats, Program, indexes, matrix


def gather_program(axis: int, formats: Formats, by_columns: bool, lanes: int) -> Program:
    """The table holds a selection's starts and then, from `entries` on, its indices, as 32-bit integers.

    With `by_columns`, a thread takes a strip of one column. Without, a work-group takes a patch.
    """
    if not by_columns:
        loops = f"{PATCH}\n{EACH_ROW}\n{each_column(lanes)}\n{_one_element(axis, formats)}\n}}\n}}"
    elif axis:
        loops = f"{COLUMN_STRIP.format(lanes=lanes)}\n{_strip_of_gathered_column(formats)}\n}}"
    else:
        loops = f"{COLUMN_STRIP.format(lanes=lanes)}\n{EACH_ROW}\n{_one_element(axis, formats)}\n}}\n}}"
    body = f"GLOBAL const int* starts = (GLOBAL const int*)table;\n{loops}"
    parameters = [*PATCH_PARAMETERS, *matrix("out"), *matrix("in")]
    parameters += [(POINTER, "table"), *indexes("entries add"), (FLOAT, "scale")]
    return Program("gather_columns" if axis else "gather_rows", lanes, parameters, body, formats=formats)


def _store(formats: Formats, total: str) -> str:
    place = "out_offset + row * out_stride + column"
    return formats.store("out", place, f"add ? {formats.load('out', place)} + scale * {total} : scale * {total}")


def _one_element(axis: int, formats: Formats) -> str:
    target = "column" if axis else "row"
    term = "in_offset + row * in_stride + index" if axis else "in_offset + index * in_stride + column"
    return f"""\
float sum = 0.0f;
#pragma unroll 4
for (int entry = starts[{target}]; entry < starts[{target} + 1]; entry++) {{
    const Index index = starts[entries + entry];
    sum += {formats.load("in", term)};
}}
{_store(formats, "sum")}"""


def _strip_of_gathered_column(formats: Formats) -> str:
    """All the rows of a column have the same sources, so each index serves several loads at once."""
    each_of_them = f"#pragma unroll\nfor (unsigned k = 0; k < {ROWS_AT_ONCE}; k++) {{"
    return f"""\
const int first_entry = starts[column], last_entry = starts[column + 1];
for (unsigned first = top; first < bottom; first += {ROWS_AT_ONCE}) {{
    float sums[{ROWS_AT_ONCE}] = {{0.0f}};
    for (int entry = first_entry; entry < last_entry; entry++) {{
        const Index index = starts[entries + entry];
        {each_of_them}
            const unsigned row = first + k < bottom ? first + k : first;
            sums[k] += {formats.load("in", "in_offset + row * in_stride + index")};
        }}
    }}
    {each_of_them}
        const unsigned row = first + k;
        if (row < bottom) {_store(formats, "sums[k]")}
    }}
}}"""
