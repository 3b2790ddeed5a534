"""Products in int16, which errs less than bf16. It serves where int8 errs too much, and where bf16 is missing.

A row, and a column, is scaled to a length of just under 2^15, and rounded. So each number fits 16 bits, and by the
Cauchy-Schwarz inequality each sum fits 32, however many terms it has.
"""

from __future__ import annotations

from nnet.devices.cpu.low_precision.arithmetic import ROW_HEADER, Row, StepLoop
from nnet.devices.cpu.low_precision.integers import IntegerArithmetic
from nnet.devices.precision import INT16_LENGTH

_TINY = 1e-32  # added to a sum of squares: more than all the squares that underflow


class Int16(IntegerArithmetic):
    def round_row(self, row: Row, header: str) -> None:
        e = self.e
        squares = e.variable(e.floats, "zeroinitializer")
        self.for_each_group(row, lambda vectors, _word: e.set(squares, self._plus_squares(e.get(squares), vectors)))
        scale = self._scale(self._sum_of_lanes(e.get(squares)))
        self.store_first_lane(header, scale)
        levels_per_unit = e.arithmetic("fdiv", e.constant(1), scale)

        def store_shorts(vectors: list[str], word: str) -> None:
            levels = [self.shifted_level(vector, levels_per_unit) for vector in vectors]
            for number in range(len(levels) // 2):
                place = e.at(header, e.add(word, ROW_HEADER + number * e.lanes))
                self.store_words(place, self.end_to_end(levels[2 * number : 2 * number + 2]))

        self.for_each_group(row, store_shorts)

    def pack_columns(self, for_each_step: StepLoop, footer: list[str]) -> None:
        e = self.e
        squares = e.variable(e.floats, "zeroinitializer")
        for_each_step(lambda terms, _places: e.set(squares, self._plus_squares(e.get(squares), terms)))
        scale = self._scale(e.get(squares))
        e.store(footer[0], scale)
        levels_per_unit = e.arithmetic("fdiv", e.constant(1), scale)

        def store_step(terms: list[str], places: list[str]) -> None:
            self.store_words(places[0], self.interleaved([self.shifted_level(term, levels_per_unit) for term in terms]))

        for_each_step(store_step)

    def dot(self, row_words: list[str], column_words: list[str], total: str) -> str:
        e, factors = self.e, (*row_words, *column_words)
        if self.scheme.instruction == "vpdpwssd":
            return e.call(
                e.ints, f"x86.avx512.vpdpwssd.{32 * e.lanes}", *((e.ints, each) for each in (total, *factors))
            )
        return self.plus_dot_of_shorts(total, *(self.cast(words, e.ints, self.shorts) for words in factors))

    def result(self, total: str, alpha: str, header: str, footer: list[str]) -> tuple[str, str]:
        e = self.e
        scaled = e.arithmetic("fmul", self.as_floats(total), e.load(footer[0]))
        return scaled, e.arithmetic("fmul", e.broadcast(header), alpha)

    def _plus_squares(self, total: str, vectors: list[str]) -> str:
        return self.sum([*(self.e.arithmetic("fmul", vector, vector) for vector in vectors), total])

    def _sum_of_lanes(self, vector: str) -> str:
        """The sum of the vector's lanes, in every lane."""
        e, distance = self.e, self.e.lanes // 2
        while distance:
            partners = self.shuffle(e.floats, vector, "poison", [lane ^ distance for lane in range(e.lanes)])
            vector = e.arithmetic("fadd", vector, partners)
            distance //= 2
        return vector

    def _scale(self, squares: str) -> str:
        e = self.e
        length = e.call(e.floats, f"sqrt.v{e.lanes}f32", (e.floats, e.arithmetic("fadd", squares, e.constant(_TINY))))
        return e.arithmetic("fmul", length, e.constant(1 / INT16_LENGTH))
