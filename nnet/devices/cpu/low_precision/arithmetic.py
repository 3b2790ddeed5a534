"""What the code of a product asks of its precision."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from nnet.devices.cpu.codegen.arguments import Address, Integer
from nnet.devices.cpu.codegen.emitter import Emitter, Operand
from nnet.devices.cpu.low_precision.schemes import Scheme

GROUP = 4  # vectors of a row that are rounded together
ROW_HEADER = 16  # words before a rounded row, for its scale; a whole cache line, which keeps the row aligned
PANEL_FOOTER = 2  # lines after a panel's words, for the scales of its columns


class Row(NamedTuple):
    """A row of the left factor: `taps` pieces of `span` floats. Each is rounded into `tap_words` words."""

    start: Address
    taps: Integer
    tap_step: Integer  # in floats
    span: Integer
    tap_words: Integer


# A StepLoop writes a loop over the steps of a sum, for one vector of the right factor's columns. It gives the body
# a vector of floats for each term of the step, and the address for each vector of words that they make.
StepLoop = Callable[[Callable[[list[str], list[str]], None]], None]


class Arithmetic:
    """The methods write one precision's code. A vector of words has the type `e.ints`, whatever it holds."""

    sum_type: str

    def __init__(self, e: Emitter, scheme: Scheme) -> None:
        self.e = e
        self.scheme = scheme

    def round_row(self, row: Row, header: str) -> None:
        """Write the row's header and its words. Up to a GROUP of vectors after them may be overwritten."""
        raise NotImplementedError

    def pack_columns(self, for_each_step: StepLoop, footer: list[str]) -> None:
        """Write the words of one vector of columns, and their part of the footer."""
        raise NotImplementedError

    def dot(self, row_words: list[str], column_words: list[str], total: str) -> str:
        """The total, plus the dot products of one step's words."""
        raise NotImplementedError

    def result(self, total: str, alpha: str, header: str, footer: list[str]) -> tuple[str, str]:
        """Two vectors of floats, whose product is alpha times the sum."""
        raise NotImplementedError

    def for_each_group(self, row: Row, body: Callable[[list[str], str], None]) -> None:
        """Write body(vectors, index of their first word) for each GROUP of vectors. Zeros pad a tap's last group."""
        e, size = self.e, GROUP * self.e.lanes
        whole = e.let(f"and i64 {row.span}, {-size}")
        with e.loop(0, row.taps) as tap:
            start, first_word = e.row(row.start, tap, row.tap_step), e.times(tap, row.tap_words)

            def visit(col: str, is_masked: bool) -> None:
                vectors = []
                for offset in range(0, size, e.lanes):
                    mask = e.mask(e.subtract(row.span, e.add(col, offset))) if is_masked else None
                    vectors.append(e.load(e.at(start, e.add(col, offset)), mask))
                body(vectors, e.add(first_word, e.quotient(col, self.scheme.terms_in_word)))

            with e.loop(0, whole, size) as col:
                visit(col, is_masked=False)
            with e.when(e.less(whole, row.span)):
                visit(whole, is_masked=True)

    def load_words(self, pointer: str) -> str:
        return self.e.let(f"load {self.e.ints}, ptr {pointer}, align 4")

    def broadcast_word(self, pointer: str) -> str:
        return self.e.splat(self.e.let(f"load i32, ptr {pointer}, align 1"), "i32")

    def store_words(self, pointer: str, words: str) -> None:
        self.e.do(f"store {self.e.ints} {words}, ptr {pointer}, align 4")

    def cast(self, value: Operand, old: str, new: str) -> str:
        return self.e.let(f"bitcast {old} {value} to {new}")

    def shuffle(self, kind: str, first: str, second: str, order: list[int]) -> str:
        """The elements of two vectors, which are numbered end to end, in this order."""
        indexes = ", ".join(f"i32 {index}" for index in order)
        return self.e.let(f"shufflevector {kind} {first}, {kind} {second}, <{len(order)} x i32> <{indexes}>")
