"""c += alpha * a^T b in bf16, as LLVM IR.

It is the float32 code, but for two things: the copies on the stack hold a line of words for every two rows of a and
b, and the tiles multiply those words.
"""

from __future__ import annotations

from nnet.devices.cpu.codegen.emitter import Variable
from nnet.devices.cpu.codegen.product_code import CACHE_LINE, Tile
from nnet.devices.cpu.codegen.transposed_code import (
    A_STRIDE,
    Column,
    TransposedWriter,
)
from nnet.devices.cpu.host import Host
from nnet.devices.cpu.low_precision.bf16 import Bf16
from nnet.devices.cpu.low_precision.schemes import Scheme

_LINES_PER_PREFETCH = 2  # which are four rows, as in float32


def gradient_source(scheme: Scheme, tile: Tile, host: Host) -> str:
    return _GradientWriter(scheme, tile, host).write()


class _GradientWriter(TransposedWriter):
    def __init__(self, scheme: Scheme, tile: Tile, host: Host) -> None:
        super().__init__(tile, host)
        self.arithmetic = Bf16(self.e, scheme)

    def lines(self, depth: str) -> str:
        """Rounded up to whole turns of the inner loop."""
        e, rows_in_turn = self.e, 2 * _LINES_PER_PREFETCH
        return e.times(e.quotient(e.add(depth, rows_in_turn - 1), rows_in_turn), _LINES_PER_PREFETCH)

    def copy_words(self, target: str, source: Column, line: str, depth: str, mask: str | None) -> None:
        """One vector of a line. Rows past the end are zeros."""
        e, vectors = self.e, []
        for number in range(2):
            row = e.add(e.times(line, 2), number)
            vector = e.load(e.row(source.top, e.least(row, e.subtract(depth, 1)), source.stride), mask)
            vectors.append(e.select(e.less(row, depth), vector, "zeroinitializer", e.floats))
        self.arithmetic.store_words(target, self.arithmetic.paired(*vectors))

    def copy_slice(self, a: Column, count: str, depth: str) -> None:
        e = self.e
        with e.loop(0, self.lines(depth)) as line:
            target = e.row(self.a_copy, line, A_STRIDE)

            def copy(col: str, mask: str | None) -> None:
                self.copy_words(e.at(target, col), a._replace(top=e.at(a.top, col)), line, depth, mask)

            e.sweep(count, copy)

    def copy_panel(self, b: Column, col: str, depth: str, masks: list[str | None]) -> None:
        e = self.e
        with e.loop(0, self.lines(depth)) as line:
            target = e.row(self.panel, line, self.width)
            for offset, mask in zip(range(0, self.width, e.lanes), masks):
                source = b._replace(top=e.at(b.top, e.add(col, offset)))
                self.copy_words(e.at(target, offset), source, line, depth, mask)

    def multiply(self, a: str, depth: str, ahead: Column) -> list[list[Variable]]:
        e, tile = self.e, self.tile
        sums = [[e.variable(e.floats, "zeroinitializer") for _ in range(tile.vectors)] for _ in range(tile.rows)]
        coming = e.variable("ptr", ahead.top)
        with e.loop(0, self.lines(depth), _LINES_PER_PREFETCH) as line:
            for end in range(self.width, 0, -CACHE_LINE):
                e.prefetch(e.at(e.get(coming), end - 1), locality=2)
            e.set(coming, e.at(e.get(coming), ahead.stride))
            words, columns = e.row(a, line, A_STRIDE), e.row(self.panel, line, self.width)
            for step in range(_LINES_PER_PREFETCH):
                self.add_row(sums, e.at(words, step * A_STRIDE), e.at(columns, step * self.width))
        return sums

    def add_row(self, sums: list[list[Variable]], values: str, line: str) -> None:
        e, arithmetic = self.e, self.arithmetic
        vectors = [arithmetic.load_words(e.at(line, offset)) for offset in range(0, self.width, e.lanes)]
        for number, row_sums in enumerate(sums):
            word = arithmetic.broadcast_word(e.at(values, number))
            for vector, total in zip(vectors, row_sums):
                e.set(total, arithmetic.dot(e.get(total), [word], [vector]))
