"""c += alpha * a^T b in bf16, as LLVM IR.

It is the float32 code, but for two things: the copies on the stack hold a line of words for every two rows of a and
b, and the tiles multiply those words.
"""

from __future__ import annotations

from nnet.devices.cpu.codegen.arguments import Strided
from nnet.devices.cpu.codegen.tiles import Tile, TileSums
from nnet.devices.cpu.codegen.transposed_code import A_STRIDE, TransposedWriter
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
        """The lines of words that `depth` rows make, rounded up to whole iterations of the inner loop."""
        e, rows_at_once = self.e, 2 * _LINES_PER_PREFETCH
        return e.times(e.quotient(e.add(depth, rows_at_once - 1), rows_at_once), _LINES_PER_PREFETCH)

    def copy_words(self, target: str, source: Strided, line: str, depth: str, mask: str | None) -> None:
        """Round two rows into one vector of a line. Rows past the end are zeros."""
        e, vectors = self.e, []
        for number in range(2):
            row = e.add(e.times(line, 2), number)
            vector = e.load(e.row(source.address, e.least(row, e.subtract(depth, 1)), source.stride), mask)
            vectors.append(e.select(e.less(row, depth), vector, "zeroinitializer", e.floats))
        self.arithmetic.store_words(target, self.arithmetic.paired(*vectors))

    def copy_slice(self, a: Strided, count: str, depth: str) -> None:
        e = self.e
        with e.loop(0, self.lines(depth)) as line:
            target = e.row(self.a_copy, line, A_STRIDE)

            def copy(col: str, mask: str | None) -> None:
                self.copy_words(e.at(target, col), a._replace(address=e.at(a.address, col)), line, depth, mask)

            e.sweep(count, copy)

    def copy_panel(self, b: Strided, col: str, depth: str, masks: list[str | None]) -> None:
        e = self.e
        with e.loop(0, self.lines(depth)) as line:
            target = e.row(self.panel, line, self.width)
            for offset, mask in zip(range(0, self.width, e.lanes), masks):
                source = b._replace(address=e.at(b.address, e.add(col, offset)))
                self.copy_words(e.at(target, offset), source, line, depth, mask)

    def multiply(self, a: str, depth: str, ahead: Strided) -> TileSums:
        sums = TileSums(self.e, self.tile, multiply_add=self.arithmetic.dot)
        self.add_lines(sums, a, self.lines(depth), _LINES_PER_PREFETCH, ahead)
        return sums

    def add_line(self, sums: TileSums, values: str, line: str) -> None:
        e, arithmetic = self.e, self.arithmetic
        vectors = [[arithmetic.load_words(e.at(line, offset))] for offset in range(0, self.width, e.lanes)]
        sums.add_outer_product(lambda row: [arithmetic.broadcast_word(e.at(values, row))], vectors)
