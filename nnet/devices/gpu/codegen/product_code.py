"""The tiled matrix product, as C."""

from __future__ import annotations

from nnet.devices.gpu.codegen.program import FLOAT, Formats, Program, indexes, matrix
from nnet.devices.gpu.geometry import GroupTile


def _copy_to_shared(name: str, size: int, first: str, count: str, tile: GroupTile, formats: Formats) -> str:
    """Copy a factor's share of the next terms to shared memory, padded with zeros.

    The tile takes `size` of the factor's `count` rows or columns, from `first` on; those two are names in the C.
    Whichever way the factor lies, neighbouring threads read neighbouring numbers.
    """
    place = f"{name}_tile[k][i] = {first} + i < {count} && done + k < depth"
    threads = tile.threads
    along = min(threads, tile.depth)  # threads that read side by side, if a sum's terms are neighbours
    across = min(threads, size)  # and if they are not
    along_rows = formats.load(name, f"{name}_start + ({first} + i) * {name}_stride + done + k")
    down_columns = formats.load(name, f"{name}_start + (done + k) * {name}_stride + {first} + i")
    return f"""\
        const Index {name}_start = {name}_offset + repeat * {name}_step;
        if ({name}_sums_along_rows) {{
            for (int i = lane / {along}; i < {size}; i += {threads // along})
                for (int k = lane % {along}; k < {tile.depth}; k += {along})
                    {place} ? {along_rows} : 0.0f;
        }} else {{
            for (int k = lane / {across}; k < {tile.depth}; k += {threads // across})
                for (int i = lane % {across}; i < {size}; i += {across})
                    {place} ? {down_columns} : 0.0f;
        }}"""


def product_program(tile: GroupTile, formats: Formats, max_threads: int) -> Program:
    """One program serves every transposition and repeat.

    A work-group makes one tile of one of several results, `c_step` apart, and sums `repeats` products into it.
    """
    tile = tile.within(max_threads)
    side, blocks, rows, cols, depth = tile
    barrier = "BARRIER;" if side > 1 else ""
    padding = 1 if side > 1 else 0  # it spreads a column over the memory's banks
    addend = formats.load("plus", "plus_offset + result * plus_step + row * plus_stride + column")
    body = f"""\
SHARED float a_tile[{depth}][{tile.height + padding}];
SHARED float b_tile[{depth}][{tile.width + padding}];
const int lane = {"LANE" if side > 1 else 0}, x = lane % {side}, y = lane / {side};
const Index left = group % across * {tile.width}, top = group / across % down * {tile.height};
const Index result = group / across / down;
float sums[{blocks * rows}][{cols}];
for (int i = 0; i < {blocks * rows}; i++)
    for (int j = 0; j < {cols}; j++) sums[i][j] = 0.0f;
for (Index repeat = result * repeats; repeat < (result + 1) * repeats; repeat++)
    for (Index done = 0; done < depth; done += {depth}) {{
{_copy_to_shared("a", tile.height, "top", "rows", tile, formats)}
{_copy_to_shared("b", tile.width, "left", "cols", tile, formats)}
        {barrier}
        for (int block = 0; block < {blocks * rows} && top + block * {side} < rows; block += {rows})
            for (int k = 0; k < {depth}; k++)
                #pragma unroll
                for (int i = 0; i < {rows}; i++)
                    #pragma unroll
                    for (int j = 0; j < {cols}; j++)
                        sums[block + i][j] = MULTIPLY_ADD(
                            a_tile[k][(block + i) * {side} + y], b_tile[k][j * {side} + x], sums[block + i][j]);
        {barrier}
    }}
for (int i = 0; i < {blocks * rows}; i++)
    for (int j = 0; j < {cols}; j++) {{
        const Index row = top + i * {side} + y, column = left + j * {side} + x;
        if (row < rows && column < cols) {{
            float value = alpha * sums[i][j];
            if (beta != 0.0f) value += beta * {addend};
            {formats.store("c", "c_offset + result * c_step + row * c_stride + column", "value")}
        }}
    }}"""
    parameters = indexes("rows cols depth down across repeats a_sums_along_rows b_sums_along_rows")
    for name in ("a", "b", "c", "plus"):
        parameters += matrix(name) + indexes(f"{name}_step")
    return Program("product", side * side, [*parameters, (FLOAT, "alpha"), (FLOAT, "beta")], body, formats=formats)
