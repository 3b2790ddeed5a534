"""c += alpha * a^T b, as in a weight gradient, as LLVM IR.

Both factors are long and are read once, so a thread takes a block of c and goes down them a slice of rows at a time.
It copies the slice of a to its stack, and that of b one panel at a time, so that they stay in the cache whatever the
strides of the originals. What is to be copied next is prefetched while the tiles multiply.
"""

from __future__ import annotations

from functools import partial
from typing import NamedTuple

from nnet.devices.cpu.codegen import product_code
from nnet.devices.cpu.codegen.emitter import Emitter, Variable
from nnet.devices.cpu.codegen.product_code import CACHE_LINE, RepeatedMatrix, Tile
from nnet.devices.cpu.host import Host
from nnet.integers import ceil_div, round_up

# rows and cols of c, and of a block of it; depth, repeats; (address, stride, step per repeat) of a and b;
# the address and stride of c; alpha
ARGUMENTS = "14qd"
MAX_ROWS, MAX_COLS = 192, 384  # of a block, before it is rounded up to whole tiles
SLICE = 128  # rows of a and b
A_STRIDE = MAX_ROWS + CACHE_LINE  # an odd number of cache lines, so that a column spreads over all the cache's sets
_UNROLL = 4  # rows of the slice for each prefetch, so this many tiles fetch a panel between them


def choose_tile(rows: int, cols: int, host: Host) -> Tile:
    """A row less than usual, where that saves padding: ranks of 20 and 80 are common."""
    tile = product_code.choose_tile(cols, host)
    if round_up(rows, tile.rows - 1) * 1.03 < round_up(rows, tile.rows):
        return Tile(tile.rows - 1, tile.vectors)
    return tile


def block_shape(
    rows: int, cols: int, tile: Tile, lanes: int, threads: int, max_rows: int = MAX_ROWS
) -> tuple[int, int]:
    """The rows and columns of a block. Blocks are of even size, and as large as lets each thread have as many."""
    tile_cols = tile.vectors * lanes
    tiles_down, tiles_across = ceil_div(rows, tile.rows), ceil_div(cols, tile_cols)
    down, across = ceil_div(rows, max_rows), ceil_div(cols, MAX_COLS)  # in blocks
    enough = min(4 * threads, tiles_down * tiles_across)  # with so many blocks, an uneven share hardly matters
    while (down * across) % threads != 0 and down * across < enough:
        is_wider_than_high = cols / across > rows / down
        if across < tiles_across and (is_wider_than_high or down == tiles_down):
            across += 1
        else:
            down += 1
    return ceil_div(tiles_down, down) * tile.rows, ceil_div(tiles_across, across) * tile_cols


def transposed_source(tile: Tile, host: Host) -> str:
    return TransposedWriter(tile, host).write()


class Column(NamedTuple):
    """An address, and the distance to the same place in the next row."""

    top: str
    stride: str


class TransposedWriter:
    def __init__(self, tile: Tile, host: Host) -> None:
        e = self.e = Emitter(host)
        self.tile, self.width = tile, tile.vectors * e.lanes
        self.rows, self.cols = e.argument(), e.argument()
        self.block_rows, self.block_cols = e.argument(), e.argument()
        self.depth, self.repeats = e.argument(), e.argument()
        self.a, self.b = RepeatedMatrix.from_arguments(e), RepeatedMatrix.from_arguments(e)
        self.c, self.c_stride = e.argument("ptr"), e.argument()
        self.alpha = e.argument("double")
        self.a_copy, self.panel = e.scratch(SLICE * A_STRIDE), e.scratch(SLICE * self.width)

    def write(self) -> str:
        e = self.e
        across = e.quotient(e.add(self.cols, e.subtract(self.block_cols, 1)), self.block_cols)
        with e.loop("%begin", "%end") as block:
            top = e.times(e.quotient(block, across), self.block_rows)
            left = e.times(e.remainder(block, across), self.block_cols)
            rows = e.least(self.block_rows, e.subtract(self.rows, top))
            cols = e.least(self.block_cols, e.subtract(self.cols, left))
            corner = e.at(e.row(self.c, top, self.c_stride), left)
            with e.loop(0, self.repeats) as repeat, e.loop(0, self.depth, SLICE) as first:
                a, b = self.slice_of(self.a, repeat, first, top), self.slice_of(self.b, repeat, first, left)
                self.add_slice(corner, rows, cols, a, b, e.least(SLICE, e.subtract(self.depth, first)))
        return e.source()

    def slice_of(self, matrix: RepeatedMatrix, repeat: str, row: str, col: str) -> Column:
        e = self.e
        start = e.row(matrix.address, repeat, matrix.step)
        return Column(e.at(e.row(start, row, matrix.stride), col), matrix.stride)

    def add_slice(self, corner: str, rows: str, cols: str, a: Column, b: Column, depth: str) -> None:
        e = self.e
        self.copy_slice(a, rows, depth)
        next_a, next_b = e.row(a.top, SLICE, a.stride), e.row(b.top, SLICE, b.stride)
        fetches_of_a = e.variable("i64", 0)
        with e.loop(0, cols, self.width) as col:
            e.vectors(self.tile.vectors, e.subtract(cols, col), partial(self.copy_panel, b, col, depth))
            following = e.add(col, self.width)
            next_panel = e.select(e.less(following, cols), e.at(b.top, following), next_b, "ptr")
            with e.loop(0, rows, self.tile.rows) as row:
                coming_a, coming_b = Column(next_a, a.stride), Column(next_panel, b.stride)
                ahead = self.to_prefetch(row, rows, coming_a, coming_b, fetches_of_a)
                sums = self.multiply(e.at(self.a_copy, row), depth, ahead)
                place = e.at(e.row(corner, row, self.c_stride), col)
                add = partial(self.add_to, place, sums, e.subtract(rows, row))
                e.vectors(self.tile.vectors, e.subtract(cols, col), add)

    def to_prefetch(self, row: str, rows: str, a: Column, b: Column, fetches_of_a: Variable) -> Column:
        """Where the tile that starts at `row` prefetches.

        A tile has time to fetch a quarter (1 / _UNROLL) of a slice's rows, one panel wide. So the first four tiles of
        a panel fetch the next panel of b. The others work through the next slice of a, and are counted as they do.
        """
        e = self.e
        tile_number = e.quotient(row, self.tile.rows)
        done = e.get(fetches_of_a)
        fetches_b = e.less(tile_number, _UNROLL)
        e.set(fetches_of_a, e.select(fetches_b, done, e.add(done, 1)))
        a_column = e.least(e.times(e.quotient(done, _UNROLL), self.width), e.subtract(rows, self.width))
        top = e.select(fetches_b, b.top, e.at(a.top, a_column), "ptr")
        stride = e.select(fetches_b, b.stride, a.stride)
        part = e.select(fetches_b, tile_number, e.remainder(done, _UNROLL))
        return Column(e.row(top, e.times(part, SLICE // _UNROLL), stride), stride)

    def copy_slice(self, a: Column, count: str, depth: str) -> None:
        e = self.e
        with e.loop(0, depth) as k:
            source, target = e.row(a.top, k, a.stride), e.row(self.a_copy, k, A_STRIDE)
            e.sweep(count, lambda column, mask: e.store(e.at(target, column), e.load(e.at(source, column), mask)))

    def copy_panel(self, b: Column, col: str, depth: str, masks: list[str | None]) -> None:
        e = self.e
        with e.loop(0, depth) as k:
            source, target = e.row(e.at(b.top, col), k, b.stride), e.row(self.panel, k, self.width)
            for offset, mask in zip(range(0, self.width, e.lanes), masks):
                e.store(e.at(target, offset), e.load(e.at(source, offset), mask))

    def multiply(self, a: str, depth: str, ahead: Column) -> list[list[Variable]]:
        e, tile = self.e, self.tile
        sums = [[e.variable(e.floats, "zeroinitializer") for _ in range(tile.vectors)] for _ in range(tile.rows)]
        whole = e.subtract(depth, e.remainder(depth, _UNROLL))
        coming = e.variable("ptr", ahead.top)
        with e.loop(0, whole, _UNROLL) as k:
            for end in range(self.width, 0, -CACHE_LINE):  # the ends of lines, as a row may not start on one
                e.prefetch(e.at(e.get(coming), end - 1), locality=2)
            e.set(coming, e.at(e.get(coming), ahead.stride))
            values, line = e.row(a, k, A_STRIDE), e.row(self.panel, k, self.width)
            for step in range(_UNROLL):
                self.add_row(sums, e.at(values, step * A_STRIDE), e.at(line, step * self.width))
        with e.loop(whole, depth) as k:
            self.add_row(sums, e.row(a, k, A_STRIDE), e.row(self.panel, k, self.width))
        return sums

    def add_row(self, sums: list[list[Variable]], values: str, line: str) -> None:
        e = self.e
        vectors = [e.load(e.at(line, offset)) for offset in range(0, self.width, e.lanes)]
        for number, row_sums in enumerate(sums):
            value = e.broadcast(e.at(values, number))
            for vector, total in zip(vectors, row_sums):
                e.set(total, e.multiply_add(value, vector, e.get(total)))

    def add_to(self, corner: str, sums: list[list[Variable]], rows: str, masks: list[str | None]) -> None:
        """Past the end of the block, the sums are of whatever the stack held, and are dropped."""
        e = self.e
        offsets, alpha = range(0, self.width, e.lanes), e.splat(self.alpha)
        for number, row_sums in enumerate(sums):
            with e.when(e.less(number, rows)):
                for offset, mask, total in zip(offsets, masks, row_sums):
                    place = e.at(e.row(corner, number, self.c_stride), offset)
                    e.store(place, e.multiply_add(e.get(total), alpha, e.load(place, mask)), mask)
