"""Products in int8.

A row of the left factor becomes bytes q from 0 to 255, with x = scale * (q - zero), which spans the row's own least
and greatest number. A column of the right factor becomes signed bytes p, with w = column_scale * p. So

    sum of x w = scale * column_scale * (sum of q p - zero * sum of p)

Without VNNI, `pmaddubsw` adds pairs of products in 16 bits, and the code adds those of a step's words in 16 bits too.
None of that overflows, because a column's scale is such that the p of one sign in such a sum add up to at most 128,
and 255 * 128 < 2^15. That costs the weights less than one bit, as large weights are seldom neighbours.
"""

from __future__ import annotations

from functools import partial, reduce

from nnet.devices.cpu.codegen.emitter import Emitter
from nnet.devices.cpu.low_precision.arithmetic import ROW_HEADER, Row, StepLoop
from nnet.devices.cpu.low_precision.integers import ROUNDER, IntegerArithmetic
from nnet.devices.cpu.low_precision.schemes import Scheme
from nnet.devices.precision import ROW_LEVELS
from nnet.integers import ceil_div

_TINY = 1e-30  # the least range, so that a row or column of zeros has a scale
_MINUS_ZERO = -(2**31)  # as bits


class Int8(IntegerArithmetic):
    def __init__(self, e: Emitter, scheme: Scheme) -> None:
        super().__init__(e, scheme)
        self._bytes = f"<{4 * e.lanes} x i8>"

    # Rows

    def round_row(self, row: Row, header: str) -> None:
        e = self.e
        least, greatest = self._extremes(row)
        extent = self._greater(e.arithmetic("fsub", greatest, least), e.constant(_TINY))
        levels_per_unit = e.arithmetic("fdiv", e.constant(ROW_LEVELS), extent)
        lowest_level = e.call(
            e.floats, f"floor.v{e.lanes}f32", (e.floats, e.arithmetic("fmul", least, levels_per_unit))
        )
        first_byte = -128 if self.scheme.instruction == "sdot" else 0  # ARM's bytes are signed on both sides
        zero = e.arithmetic("fsub", e.constant(first_byte), lowest_level)
        scale = e.arithmetic("fmul", extent, e.constant(1 / ROW_LEVELS))
        self.store_first_lane(header, scale)
        self.store_first_lane(e.at(header, 1), zero)
        shift = e.arithmetic("fadd", zero, e.constant(ROUNDER))

        def store_bytes(vectors: list[str], word: str) -> None:
            levels = [e.multiply_add(vector, levels_per_unit, shift) for vector in vectors]
            self.store_words(e.at(header, e.add(word, ROW_HEADER)), self.end_to_end(levels))

        self.for_each_group(row, store_bytes)

    def _extremes(self, row: Row) -> tuple[str, str]:
        """The least and the greatest of the row and 0, in all lanes.

        As signed integers, the bits of the greatest float are greatest; as unsigned, those of the least. Comparing
        those keeps a NaN, which then reaches the result through the scale.
        """
        e = self.e
        extremes = {
            "umax": e.variable(e.ints, f"splat (i32 {_MINUS_ZERO})"),
            "smax": e.variable(e.ints, "zeroinitializer"),
        }

        def include(vectors: list[str], _word: str) -> None:
            for operation, extreme in extremes.items():
                e.set(extreme, reduce(partial(self._of_ints, operation), [*map(self.bits, vectors), e.get(extreme)]))

        self.for_each_group(row, include)
        least, greatest = (
            e.call("i32", f"vector.reduce.{operation}.v{e.lanes}i32", (e.ints, e.get(extreme)))
            for operation, extreme in extremes.items()
        )
        return e.splat(self.cast(least, "i32", "float")), e.splat(self.cast(greatest, "i32", "float"))

    # Columns

    def pack_columns(self, for_each_step: StepLoop, footer: list[str]) -> None:
        e = self.e
        scale = self._column_scale(for_each_step)
        levels_per_unit = e.arithmetic("fdiv", e.constant(1), scale)
        minus_sum = e.variable(e.floats, "zeroinitializer")

        def store_step(terms: list[str], places: list[str]) -> None:
            shifted = [self.shifted_level(term, levels_per_unit) for term in terms]
            levels = [e.arithmetic("fsub", each, e.constant(ROUNDER)) for each in shifted]
            e.set(minus_sum, e.arithmetic("fsub", e.get(minus_sum), self.sum(levels)))
            for number, place in enumerate(places):
                self.store_words(place, self.interleaved(shifted[4 * number : 4 * number + 4]))

        for_each_step(store_step)
        e.store(footer[0], scale)
        e.store(footer[1], e.get(minus_sum))  # a NaN among the weights reaches the result through this

    def _column_scale(self, for_each_step: StepLoop) -> str:
        e, sums = self.e, self._short_sums()
        largest = e.variable(e.floats, e.constant(_TINY))

        def include(terms: list[str], _places: list[str]) -> None:
            negated = [e.let(f"fneg {e.floats} {term}") for term in terms]
            reaches = [
                self.sum([self._greater(signed[k], "zeroinitializer") for k in members])
                for members in sums
                for signed in (terms, negated)
            ]
            e.set(largest, reduce(self._greater, [*reaches, e.get(largest)]))

        for_each_step(include)
        limit = 128 - ceil_div(len(sums[0]), 2)  # as rounding may add a half to each term
        return e.arithmetic("fdiv", e.get(largest), e.constant(limit))

    def _short_sums(self) -> list[list[int]]:
        """Which terms of a step are added in 16 bits."""
        terms = range(self.scheme.terms_in_step)
        if self.scheme.instruction != "pmaddubsw":
            return [[term] for term in terms]
        return [[term for term in terms if term % 4 // 2 == half] for half in (0, 1)]

    # Sums

    def dot(self, row_words: list[str], column_words: list[str], total: str) -> str:
        e = self.e
        if self.scheme.instruction == "pmaddubsw":
            sums = reduce(lambda a, b: e.let(f"add {self.shorts} {a}, {b}"), map(self._pairs, row_words, column_words))
            return self.plus_dot_of_shorts(total, sums, "splat (i16 1)")
        (row,), (columns,) = row_words, column_words
        if self.scheme.instruction == "sdot":
            factors = self._as_bytes(columns), self._as_bytes(row)
            return e.call(e.ints, "aarch64.neon.sdot.v4i32.v16i8", (e.ints, total), *factors)
        return e.call(e.ints, f"x86.avx512.vpdpbusd.{32 * e.lanes}", (e.ints, total), (e.ints, row), (e.ints, columns))

    def _pairs(self, row: str, columns: str) -> str:
        """Shorts, each the sum of two products of bytes."""
        pmaddubsw = "x86.avx512.pmaddubs.w.512" if self.e.lanes == 16 else "x86.avx2.pmadd.ub.sw"
        return self.e.call(self.shorts, pmaddubsw, self._as_bytes(row), self._as_bytes(columns))

    def result(self, total: str, alpha: str, header: str, footer: list[str]) -> tuple[str, str]:
        e = self.e
        scale, zero = e.broadcast(header), e.broadcast(e.at(header, 1))
        column_scale, minus_sum = map(e.load, footer)
        centred = e.multiply_add(zero, minus_sum, self.as_floats(total))
        return e.arithmetic("fmul", centred, column_scale), e.arithmetic("fmul", scale, alpha)

    # Small parts

    def _as_bytes(self, words: str) -> tuple[str, str]:
        """The words as a typed argument of an intrinsic."""
        return self._bytes, self.cast(words, self.e.ints, self._bytes)

    def _of_ints(self, operation: str, a: str, b: str) -> str:
        e = self.e
        return e.call(e.ints, f"{operation}.v{e.lanes}i32", (e.ints, a), (e.ints, b))

    def _greater(self, a: str, b: str) -> str:
        """The greater of the two; `a`, if either is NaN."""
        return self.e.choose(self.e.let(f"fcmp ogt {self.e.floats} {b}, {a}"), b, a)
