"""c += alpha * a^T b, as in a weight gradient, as LLVM IR.

Both factors are long and are read once, so a thread takes a block of c and copies slices of both to its stack,
row by row. The copies then stay in the cache, whatever the strides of the originals.
"""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING

from nnet.devices.cpu.emitter import Emitter, Variable
from nnet.devices.cpu.product_code import Tile

if TYPE_CHECKING:
    from nnet.devices.cpu.compiler import Host

# rows and cols of c, and of a block of it; depth, repeats; (address, stride, step per repeat) of a and b;
# the address and stride of c; alpha
ARGUMENTS = "14qd"
MAX_ROWS, MAX_COLS = 192, 384  # of a block: multiples of every tile's
_SLICE = 128  # rows of a and b
_A_STRIDE = MAX_ROWS + 16  # an odd number of cache lines, so that a column spreads over all the cache's sets


def block_shape(rows: int, cols: int, tile: Tile, lanes: int, threads: int) -> tuple[int, int]:
    """Blocks of even size, as large as they can be while each thread gets as many."""
    down, across = -(-rows // tile.rows), -(-cols // (tile.vectors * lanes))
    high, wide = -(-rows // MAX_ROWS), -(-cols // MAX_COLS)
    while high * wide % threads and high * wide < min(4 * threads, down * across):
        if wide < across and (cols / wide > rows / high or high == down):
            wide += 1
        else:
            high += 1
    return -(-down // high) * tile.rows, -(-across // wide) * tile.vectors * lanes


def transposed_source(tile: Tile, host: Host) -> str:
    return _Writer(tile, host).write()


class _Writer:
    def __init__(self, tile: Tile, host: Host) -> None:
        e = self.e = Emitter(host)
        self.tile, self.width = tile, tile.vectors * e.lanes
        self.rows, self.cols, self.high, self.wide, self.depth, self.repeats = (e.argument() for _ in range(6))
        self.a, self.b = ((e.argument("ptr"), e.argument(), e.argument()) for _ in range(2))
        self.c, self.c_stride, self.alpha = e.argument("ptr"), e.argument(), e.argument("double")
        self.a_copy, self.panels = e.scratch(_SLICE * _A_STRIDE), e.scratch(_SLICE * MAX_COLS)

    def write(self) -> str:
        e = self.e
        across = e.let(f"udiv i64 {e.add(self.cols, e.subtract(self.wide, 1))}, {self.wide}")
        with e.loop("%begin", "%end") as block:
            top = e.times(e.let(f"udiv i64 {block}, {across}"), self.high)
            left = e.times(e.let(f"urem i64 {block}, {across}"), self.wide)
            rows, cols = e.least(self.high, e.subtract(self.rows, top)), e.least(self.wide, e.subtract(self.cols, left))
            corner = e.at(e.row(self.c, top, self.c_stride), left)
            with e.loop(0, self.repeats) as turn, e.loop(0, self.depth, _SLICE) as first:
                depth = e.least(_SLICE, e.subtract(self.depth, first))
                with e.loop(0, depth) as k:
                    self.copy_row(self.source(self.a, turn, e.add(first, k), top), rows, k)
                    self.pack_row(self.source(self.b, turn, e.add(first, k), left), cols, k)
                with e.loop(0, cols, self.width) as col, e.loop(0, rows, self.tile.rows) as row:
                    sums = self.multiply(e.at(self.a_copy, row), e.row(self.panels, col, _SLICE), depth)
                    place = e.at(e.row(corner, row, self.c_stride), col)
                    add = partial(self.add_to, place, sums, e.subtract(rows, row))
                    e.vectors(self.tile.vectors, e.subtract(cols, col), add)
        return e.source()

    def source(self, matrix: tuple[str, str, str], turn: str, row: str, col: str) -> tuple[str, str]:
        """A row, and the one that will be copied a little later."""
        base, stride, step = matrix
        here = self.e.at(self.e.row(self.e.row(base, turn, step), row, stride), col)
        return here, self.e.row(here, 8, stride)

    def copy_row(self, source: tuple[str, str], count: str, k: str) -> None:
        e = self.e
        target = e.row(self.a_copy, k, _A_STRIDE)

        def copy(column: str, mask: str | None) -> None:
            e.prefetch(e.at(source[1], column), locality=2)
            e.store(e.at(target, column), e.load(e.at(source[0], column), mask))

        e.sweep(count, copy)

    def pack_row(self, source: tuple[str, str], count: str, k: str) -> None:
        e = self.e
        with e.loop(0, count, self.width) as col:
            target = e.row(e.row(self.panels, col, _SLICE), k, self.width)
            for offset in range(0, self.width, e.lanes):
                column = e.add(col, offset)
                e.prefetch(e.at(source[1], column), locality=2)
                e.store(e.at(target, offset), e.load(e.at(source[0], column), e.mask(e.subtract(count, column))))

    def multiply(self, a: str, panel: str, depth: str) -> list[list[Variable]]:
        e, tile = self.e, self.tile
        sums = [[e.variable(e.floats, "zeroinitializer") for _ in range(tile.vectors)] for _ in range(tile.rows)]
        with e.loop(0, depth) as k:
            line, values = e.row(panel, k, self.width), e.row(a, k, _A_STRIDE)
            vectors = [e.load(e.at(line, vector * e.lanes)) for vector in range(tile.vectors)]
            for number, row_sums in enumerate(sums):
                value = e.broadcast(e.at(values, number))
                for vector, total in zip(vectors, row_sums):
                    e.set(total, e.multiply_add(value, vector, e.get(total)))
        return sums

    def add_to(self, corner: str, sums: list[list[Variable]], rows: str, masks: list[str | None]) -> None:
        """Past the end of the block, the sums are of whatever the stack held, and are dropped."""
        e = self.e
        offsets, alpha = range(0, self.width, e.lanes), e.splat(self.alpha)
        for number, row_sums in enumerate(sums):
            with e.when(e.less(number, rows)):
                for offset, mask, total in zip(offsets, masks, row_sums):
                    place = e.at(e.row(corner, number, self.c_stride), offset)
                    e.store(place, e.multiply_add(e.get(total), alpha, e.load(place, mask)), mask)
