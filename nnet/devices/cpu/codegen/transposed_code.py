"""c += alpha * a^T b, as in a weight gradient, as LLVM IR.

Both factors are long and are read once, so a thread takes a block of c and goes down them a slice of rows at a time.
It copies the slice of a to its stack, and that of b one panel at a time, so that they stay in the cache whatever the
strides of the originals. What is to be copied next is prefetched while the tiles multiply.
"""

from __future__ import annotations

from functools import partial
from typing import NamedTuple

from nnet.devices.cpu.codegen import tiles
from nnet.devices.cpu.codegen.arguments import Integer, Real, RepeatedMatrix, Strided, read_arguments
from nnet.devices.cpu.codegen.emitter import Emitter, Variable
from nnet.devices.cpu.codegen.tiles import Tile, TileSums
from nnet.devices.cpu.host import CACHE_LINE, Host
from nnet.integers import ceil_div, round_up

MAX_ROWS, MAX_COLS = 192, 384  # of a block, before it is rounded up to whole tiles
SLICE = 128  # rows of a and b
A_STRIDE = MAX_ROWS + CACHE_LINE  # an odd number of cache lines, so that a column spreads over all the cache's sets
_UNROLL = 4  # rows of the slice for each prefetch, so this many tiles share the fetching of a panel


class TransposedArguments(NamedTuple):
    rows: Integer  # of c
    cols: Integer
    block_rows: Integer  # a task's units are blocks of c
    block_cols: Integer
    depth: Integer
    repeats: Integer  # which are summed
    a: RepeatedMatrix
    b: RepeatedMatrix
    c: Strided
    alpha: Real


def choose_tile(rows: int, cols: int, host: Host) -> Tile:
    """The usual tile, or one with a row less where that saves padding: ranks of 20 and 80 are common."""
    tile = tiles.choose_tile(cols, host)
    if round_up(rows, tile.rows - 1) * 1.03 < round_up(rows, tile.rows):
        return Tile(tile.rows - 1, tile.vectors)
    return tile


def block_shape(
    rows: int, cols: int, tile: Tile, lanes: int, threads: int, max_rows: int = MAX_ROWS
) -> tuple[int, int]:
    """The rows and columns of a block. Blocks are of even size, and as large as equal shares for threads allow."""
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


class TransposedWriter:
    def __init__(self, tile: Tile, host: Host) -> None:
        e = self.e = Emitter(host)
        self.tile, self.width = tile, tile.vectors * e.lanes
        self.args = read_arguments(e, TransposedArguments)
        self.a_copy, self.panel = e.scratch(SLICE * A_STRIDE), e.scratch(SLICE * self.width)

    def write(self) -> str:
        e, args = self.e, self.args
        across = e.quotient_up(args.cols, args.block_cols)
        with e.loop("%begin", "%end") as block:
            top = e.times(e.quotient(block, across), args.block_rows)
            left = e.times(e.remainder(block, across), args.block_cols)
            rows = e.least(args.block_rows, e.subtract(args.rows, top))
            cols = e.least(args.block_cols, e.subtract(args.cols, left))
            corner = e.at(e.row(args.c.address, top, args.c.stride), left)
            with e.loop(0, args.repeats) as repeat, e.loop(0, args.depth, SLICE) as first:
                a, b = self.slice_of(args.a, repeat, first, top), self.slice_of(args.b, repeat, first, left)
                self.add_slice(corner, rows, cols, a, b, e.least(SLICE, e.subtract(args.depth, first)))
        return e.source()

    def slice_of(self, matrix: RepeatedMatrix, repeat: str, row: str, col: str) -> Strided:
        e = self.e
        start = e.row(matrix.address, repeat, matrix.step)
        return Strided(e.at(e.row(start, row, matrix.stride), col), matrix.stride)

    def add_slice(self, corner: str, rows: str, cols: str, a: Strided, b: Strided, depth: str) -> None:
        e = self.e
        self.copy_slice(a, rows, depth)
        next_a, next_b = e.row(a.address, SLICE, a.stride), e.row(b.address, SLICE, b.stride)
        fetches_of_a = e.variable("i64", 0)
        with e.loop(0, cols, self.width) as col:
            e.vectors(self.tile.vectors, e.subtract(cols, col), partial(self.copy_panel, b, col, depth))
            following = e.add(col, self.width)
            next_panel = e.select(e.less(following, cols), e.at(b.address, following), next_b, "ptr")
            with e.loop(0, rows, self.tile.rows) as row:
                coming_a, coming_b = Strided(next_a, a.stride), Strided(next_panel, b.stride)
                ahead = self.to_prefetch(row, rows, coming_a, coming_b, fetches_of_a)
                sums = self.multiply(e.at(self.a_copy, row), depth, ahead)
                place = e.at(e.row(corner, row, self.args.c.stride), col)
                add = partial(self.add_to, place, sums.rows, e.subtract(rows, row))
                e.vectors(self.tile.vectors, e.subtract(cols, col), add)

    def to_prefetch(self, row: str, rows: str, a: Strided, b: Strided, fetches_of_a: Variable) -> Strided:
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
        top = e.select(fetches_b, b.address, e.at(a.address, a_column), "ptr")
        stride = e.select(fetches_b, b.stride, a.stride)
        part = e.select(fetches_b, tile_number, e.remainder(done, _UNROLL))
        return Strided(e.row(top, e.times(part, SLICE // _UNROLL), stride), stride)

    def copy_slice(self, a: Strided, count: str, depth: str) -> None:
        e = self.e
        with e.loop(0, depth) as k:
            source, target = e.row(a.address, k, a.stride), e.row(self.a_copy, k, A_STRIDE)
            e.sweep(count, lambda column, mask: e.store(e.at(target, column), e.load(e.at(source, column), mask)))

    def copy_panel(self, b: Strided, col: str, depth: str, masks: list[str | None]) -> None:
        e = self.e
        with e.loop(0, depth) as k:
            source, target = e.row(e.at(b.address, col), k, b.stride), e.row(self.panel, k, self.width)
            for offset, mask in zip(range(0, self.width, e.lanes), masks):
                e.store(e.at(target, offset), e.load(e.at(source, offset), mask))

    def multiply(self, a: str, depth: str, ahead: Strided) -> TileSums:
        e, sums = self.e, TileSums(self.e, self.tile)
        whole = e.subtract(depth, e.remainder(depth, _UNROLL))
        self.add_lines(sums, a, whole, _UNROLL, ahead)
        with e.loop(whole, depth) as k:
            self.add_line(sums, e.row(a, k, A_STRIDE), e.row(self.panel, k, self.width))
        return sums

    def add_lines(self, sums: TileSums, a: str, count: str, unroll: int, ahead: Strided) -> None:
        """Add `count` lines of the copies on the stack. For every `unroll` of them, prefetch one row of `ahead`."""
        e = self.e
        coming = e.variable("ptr", ahead.address)
        with e.loop(0, count, unroll) as k:
            for end in range(self.width, 0, -CACHE_LINE):  # the ends of cache lines, as a row may not start on one
                e.prefetch(e.at(e.get(coming), end - 1), locality=2)
            e.set(coming, e.at(e.get(coming), ahead.stride))
            values, line = e.row(a, k, A_STRIDE), e.row(self.panel, k, self.width)
            for step in range(unroll):
                self.add_line(sums, e.at(values, step * A_STRIDE), e.at(line, step * self.width))

    def add_line(self, sums: TileSums, values: str, line: str) -> None:
        e = self.e
        vectors = [e.load(e.at(line, offset)) for offset in range(0, self.width, e.lanes)]
        sums.add_outer_product(lambda row: e.broadcast(e.at(values, row)), vectors)

    def add_to(self, corner: str, sums: list[list[Variable]], rows: str, masks: list[str | None]) -> None:
        """Past the end of the block, the sums are of whatever the stack held, and are dropped."""
        e = self.e
        offsets, alpha = range(0, self.width, e.lanes), e.splat(self.args.alpha)
        for number, row_sums in enumerate(sums):
            with e.when(e.less(number, rows)):
                for offset, mask, total in zip(offsets, masks, row_sums):
                    place = e.at(e.row(corner, number, self.args.c.stride), offset)
                    e.store(place, e.multiply_add(e.get(total), alpha, e.load(place, mask)), mask)
