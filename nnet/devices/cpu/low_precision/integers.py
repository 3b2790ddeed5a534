"""What the code for int8 and for int16 has in common."""

from __future__ import annotations

from functools import partial, reduce

from nnet.devices.cpu.codegen.emitter import Emitter
from nnet.devices.cpu.low_precision.arithmetic import Arithmetic
from nnet.devices.cpu.low_precision.schemes import Scheme

ROUNDER = 1.5 * 2**23  # added to a small float, it leaves the nearest integer in the sum's lowest bits


class IntegerArithmetic(Arithmetic):
    """A *level* is the integer that stands for a number. A *shifted* level is a float: the level plus ROUNDER."""

    def __init__(self, e: Emitter, scheme: Scheme) -> None:
        super().__init__(e, scheme)
        self.sum_type = e.ints
        self.shorts = f"<{2 * e.lanes} x i16>"
        self._term_bits = 32 // scheme.terms_in_word

    def shifted_level(self, vector: str, levels_per_unit: str) -> str:
        return self.e.multiply_add(vector, levels_per_unit, self.e.constant(ROUNDER))

    def end_to_end(self, shifted_levels: list[str]) -> str:
        """One vector of words, with all the levels of the first vector, then those of the second, and so on."""
        e, vectors, size = self.e, list(map(self.bits, shifted_levels)), self.e.lanes
        while len(vectors) > 1:
            order = list(range(2 * size))
            vectors = [self.shuffle(f"<{size} x i32>", *pair, order) for pair in zip(vectors[::2], vectors[1::2])]
            size *= 2
        levels = f"<{size} x i{self._term_bits}>"
        return self.cast(e.let(f"trunc <{size} x i32> {vectors[0]} to {levels}"), levels, e.ints)

    def interleaved(self, shifted_levels: list[str]) -> str:
        """One vector of words, each with the levels in its own lane of the vectors."""
        e, words = self.e, "zeroinitializer"
        for number, vector in enumerate(shifted_levels):
            level = e.let(f"and {e.ints} {self.bits(vector)}, splat (i32 {2**self._term_bits - 1})")
            in_place = e.let(f"shl {e.ints} {level}, splat (i32 {self._term_bits * number})")
            words = e.let(f"or {e.ints} {words}, {in_place}")
        return words

    def plus_dot_of_shorts(self, total: str, first: str, second: str) -> str:
        e = self.e
        pmaddwd = "x86.avx512.pmaddw.d.512" if e.lanes == 16 else "x86.avx2.pmadd.wd"
        return e.let(f"add {e.ints} {total}, {e.call(e.ints, pmaddwd, (self.shorts, first), (self.shorts, second))}")

    def store_first_lane(self, pointer: str, floats: str) -> None:
        value = self.e.let(f"extractelement {self.e.floats} {floats}, i32 0")
        self.e.do(f"store float {value}, ptr {pointer}")

    def bits(self, floats: str) -> str:
        return self.cast(floats, self.e.floats, self.e.ints)

    def as_floats(self, ints: str) -> str:
        return self.e.let(f"sitofp {self.e.ints} {ints} to {self.e.floats}")

    def sum(self, vectors: list[str]) -> str:
        return reduce(partial(self.e.arithmetic, "fadd"), vectors)
