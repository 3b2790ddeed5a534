"""The product of rows with packed weights, as LLVM IR.

BLAS repacks both factors on every call, which dominates when there are few rows or few columns. Here the right
factor is packed once, into panels a few vectors wide, and the left one is read where it lies.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import NamedTuple

from nnet.devices.cpu.codegen.emitter import Emitter, Variable
from nnet.devices.cpu.codegen.filter_algorithms import Mixes
from nnet.devices.cpu.host import Host
from nnet.integers import round_up

# rows (0 if the task is split by rows, else it is split by panels), cols, depth, repeats with results of their
# own, repeats that are summed (one of the two is 1), packed, then (address, stride, step per repeat) of a, c and the
# addend (address 0 for none), then alpha and beta
ARGUMENTS = "15q2d"
PACK_ARGUMENTS = "7q"  # cols, depth, (address, stride, step) of b, the address and stride of the panels
CACHE_LINE = 16  # floats
PRODUCTS_PER_ELEMENT = 16  # multiply-adds that take as long as one element of a kernel
_UNROLL = 4  # terms of the sums in each turn of the innermost loop
_TILES_PER_PANEL = 4  # so many tiles prefetch the next panel of weights between them


class Tile(NamedTuple):
    """The part of the result that is held in registers."""

    rows: int
    vectors: int


_TILES = {  # by the number of registers
    16: [Tile(6, 2), Tile(4, 3), Tile(8, 1)],
    32: [Tile(8, 3), Tile(6, 4), Tile(12, 2), Tile(12, 1)],
}


@cache
def choose_tile(cols: int, host: Host) -> Tile:
    """The first, in order of speed, that wastes next to nothing on padding."""
    tiles = _TILES[host.registers]

    def cost(tile: Tile) -> float:
        width = tile.vectors * host.lanes
        slowness = 1.5 if tile.vectors == 1 else 1 + 0.03 * tiles.index(tile)
        return round_up(cols, width) * slowness

    return min(tiles, key=cost)


def mix(e: Emitter, coefficients: Sequence[float], vectors: Sequence[str]) -> str:
    """The sum of the vectors times their coefficients. One whose coefficient is 0 is left out, even if it is NaN."""
    terms = sorted((term for term in zip(coefficients, vectors) if term[0]), key=lambda term: term[0] != 1)
    (coefficient, total), *rest = terms
    if coefficient != 1:
        total = e.arithmetic("fmul", total, e.constant(coefficient))
    for coefficient, vector in rest:
        if abs(coefficient) == 1:
            total = e.arithmetic("fadd" if coefficient > 0 else "fsub", total, vector)
        else:
            total = e.multiply_add(vector, e.constant(coefficient), total)
    return total


def loop_over_terms(
    e: Emitter,
    depth: str,
    width: int,
    next_panel: Variable | None,
    add_terms: Callable[[str, int], None],
    unroll: int = _UNROLL,
) -> None:
    """A tile's innermost loop, of `add_terms(first, count)`. Meanwhile it fetches part of the next panel of weights."""
    whole = e.subtract(depth, e.remainder(depth, unroll))
    with e.loop(0, whole, unroll) as first:
        if next_panel:
            floats = unroll * width // _TILES_PER_PANEL
            for offset in range(0, floats, CACHE_LINE):
                e.prefetch(e.at(e.get(next_panel), offset), locality=2)
            e.set(next_panel, e.at(e.get(next_panel), floats))
        add_terms(first, unroll)
    if unroll > 1:
        with e.loop(whole, depth) as first:
            add_terms(first, 1)


def pack_source(width: int, transpose: bool, mixes: Mixes, host: Host) -> str:
    """Copy sums of a series of matrices b [depth, cols], or of their transposes, into panels [sum, depth, width].

    A task's units are the panels. The results of the last one's padding are never stored, so it may hold anything.
    """
    e = Emitter(host)
    cols, depth = e.argument(), e.argument()
    b = RepeatedMatrix.from_arguments(e)
    panels, panel_stride = e.argument("ptr"), e.argument()
    series = [e.row(b.address, number, b.step) for number in range(len(mixes[0]))]
    offsets = range(0, width, e.lanes)  # of each vector in a panel's row
    with e.loop("%begin", "%end") as number:
        first_col, panel = e.times(number, width), e.row(panels, number, panel_stride)
        masks = [e.mask(e.subtract(cols, e.add(first_col, offset))) for offset in offsets]

        def store(k: str, offset: int, vectors: list[str]) -> None:
            for part, coefficients in enumerate(mixes):
                line = e.row(panel, e.add(e.times(part, depth), k), width)
                e.store(e.at(line, offset), mix(e, coefficients, vectors))

        if transpose:
            starts = [e.row(matrix, first_col, b.stride) for matrix in series]
            for offset, mask in zip(offsets, masks):  # a vector's rows at a time, as more may not fit in the cache
                places = _row_places(e, offset, b.stride, mask)
                with e.loop(0, depth) as k:
                    store(k, offset, [e.gather(e.at(start, k), places) for start in starts])
        else:
            with e.loop(0, depth) as k:
                starts = [e.at(e.row(matrix, k, b.stride), first_col) for matrix in series]
                for offset, mask in zip(offsets, masks):
                    store(k, offset, [e.load(e.at(start, offset), mask) for start in starts])
    return e.source()


def _row_places(e: Emitter, first_row: int, stride: str, mask: str) -> str:
    """Where a row starts for each lane; 0 outside the mask."""
    rows = e.let(f"add {e.ints} {e.lane_numbers}, splat (i32 {first_row})")
    rows = e.let(f"select {e.bits} {mask}, {e.ints} {rows}, {e.ints} zeroinitializer")
    return e.let(f"mul {e.ints} {rows}, {e.splat_index(stride)}")


def product_source(tile: Tile, host: Host) -> str:
    return _ProductWriter(tile, host).write()


class RepeatedMatrix(NamedTuple):
    """The registers that describe one matrix of a repeated product."""

    address: str
    stride: str
    step: str  # from one repeat to the next

    @classmethod
    def from_arguments(cls, e: Emitter) -> RepeatedMatrix:
        return cls(e.argument("ptr"), e.argument(), e.argument())


class _ProductWriter:
    def __init__(self, tile: Tile, host: Host) -> None:
        e = self.e = Emitter(host)
        self.tile, self.width = tile, tile.vectors * e.lanes
        self.rows, self.cols, self.depth, self.repeats, self.taps = (e.argument() for _ in range(5))
        self.packed = e.argument("ptr")
        self.a, self.c, self.addend = (RepeatedMatrix.from_arguments(e) for _ in range(3))
        self.alpha, self.beta = e.argument("double"), e.argument("double")

    def write(self) -> str:
        e = self.e
        by_panels = e.less(0, self.rows)
        first_row = e.select(by_panels, 0, "%begin")
        last_row = e.select(by_panels, self.rows, "%end")
        first_col = e.select(by_panels, e.times("%begin", self.width), 0)
        last_col = e.select(by_panels, e.times("%end", self.width), self.cols)
        panel_rows = e.times(self.taps, self.depth)
        with e.loop(first_col, last_col, self.width) as col:
            panel = e.row(self.packed, col, panel_rows)
            ahead = e.variable("ptr", e.row(panel, self.width, panel_rows))
            with e.loop(first_row, last_row, self.tile.rows) as row:
                # Past the end, a tile does its last row again, and stores the same numbers.
                rows = [e.least(e.add(row, k), e.subtract(last_row, 1)) for k in range(self.tile.rows)]
                with e.loop(0, self.repeats) as repeat:  # innermost, so that a convolution moves along its rows
                    for place in self.places(self.c, repeat, rows, col):
                        for offset in range(0, self.width, CACHE_LINE):
                            e.prefetch(e.at(place, offset))
                    sums = [[e.variable(e.floats, "zeroinitializer") for _ in range(self.tile.vectors)] for _ in rows]
                    with e.loop(0, self.taps) as tap:
                        a_rows = self.places(self.a, e.add(repeat, tap), rows, "0")
                        self.multiply(sums, a_rows, e.row(panel, e.times(tap, self.depth), self.width), ahead)
                    store = partial(self.store, sums, repeat, rows, col)
                    e.vectors(self.tile.vectors, e.subtract(self.cols, col), store)
        return e.source()

    def places(self, matrix: RepeatedMatrix, repeat: str, rows: list[str], col: str) -> list[str]:
        """The address of this column in each of the rows."""
        e = self.e
        start = e.at(e.row(matrix.address, repeat, matrix.step), col)
        return [e.row(start, row, matrix.stride) for row in rows]

    def multiply(self, sums: list[list[Variable]], a_rows: list[str], panel: str, ahead: Variable) -> None:
        e = self.e

        def add_terms(first: str, count: int) -> None:
            for term in range(count):
                k = e.add(first, term)
                line = e.row(panel, k, self.width)
                weights = [e.load(e.at(line, vector * e.lanes)) for vector in range(self.tile.vectors)]
                for a_row, row_sums in zip(a_rows, sums):
                    value = e.broadcast(e.at(a_row, k))
                    for weight, total in zip(weights, row_sums):
                        e.set(total, e.multiply_add(value, weight, e.get(total)))

        # Each row has its own address. Unrolled, the taller tiles of AVX-512 and NEON run out of registers for them.
        unroll = _UNROLL if e.host.registers == 16 else 1
        loop_over_terms(e, self.depth, self.width, ahead, add_terms, unroll)

    def store(
        self, sums: list[list[Variable]], repeat: str, rows: list[str], col: str, masks: list[str | None]
    ) -> None:
        e = self.e
        offsets = range(0, self.width, e.lanes)
        alpha = e.splat(self.alpha)
        for row_sums in sums:
            for total in row_sums:
                e.set(total, e.arithmetic("fmul", e.get(total), alpha))
        with e.when(e.let(f"icmp ne ptr {self.addend.address}, null")):
            beta = e.splat(self.beta)
            for place, row_sums in zip(self.places(self.addend, repeat, rows, col), sums):
                for offset, mask, total in zip(offsets, masks, row_sums):
                    e.set(total, e.multiply_add(e.load(e.at(place, offset), mask), beta, e.get(total)))
        for place, row_sums in zip(self.places(self.c, repeat, rows, col), sums):
            for offset, mask, total in zip(offsets, masks, row_sums):
                e.store(e.at(place, offset), e.get(total), mask)
