"""Products in bf16, which is the upper half of a float32: the same range, with 8 bits of precision in place of 24."""

from __future__ import annotations

from nnet.devices.cpu.codegen.emitter import Emitter
from nnet.devices.cpu.low_precision.arithmetic import ROW_HEADER, Arithmetic, Row, StepLoop
from nnet.devices.cpu.low_precision.schemes import Scheme


class Bf16(Arithmetic):
    """bf16 needs no scales, so headers and footers are unused."""

    def __init__(self, e: Emitter, scheme: Scheme) -> None:
        super().__init__(e, scheme)
        self.sum_type = e.floats
        self._halves = f"<{2 * e.lanes} x bfloat>"

    def round_row(self, row: Row, header: str) -> None:
        e = self.e

        def store_halves(vectors: list[str], word: str) -> None:
            for number, pair in enumerate(zip(vectors[::2], vectors[1::2])):
                place = e.at(header, e.add(word, ROW_HEADER + number * e.lanes))
                self.store_words(place, self.cast(self._end_to_end(*pair), self._halves, e.ints))

        self.for_each_group(row, store_halves)

    def pack_columns(self, for_each_step: StepLoop, footer: list[str]) -> None:
        for_each_step(lambda terms, places: self.store_words(places[0], self.paired(*terms)))

    def paired(self, first: str, second: str) -> str:
        """A vector of words, each from the same lane of the two vectors of floats."""
        lanes = self.e.lanes
        order = [lane + start for lane in range(lanes) for start in (0, lanes)]
        shorts = f"<{2 * lanes} x i16>"
        halves = self.cast(self._end_to_end(first, second), self._halves, shorts)
        return self.cast(self.shuffle(shorts, halves, "poison", order), shorts, self.e.ints)

    def _end_to_end(self, first: str, second: str) -> str:
        """Both vectors, rounded to the nearest. The instruction puts its second operand first."""
        e = self.e
        return e.call(self._halves, "x86.avx512bf16.cvtne2ps2bf16.512", (e.floats, second), (e.floats, first))

    def dot(self, row_words: list[str], column_words: list[str], total: str) -> str:
        e = self.e
        factors = [(self._halves, self.cast(words, e.ints, self._halves)) for words in (*column_words, *row_words)]
        return e.call(e.floats, "x86.avx512bf16.dpbf16ps.512", (e.floats, total), *factors)

    def result(self, total: str, alpha: str, header: str, footer: list[str]) -> tuple[str, str]:
        return total, alpha
