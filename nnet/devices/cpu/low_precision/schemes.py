"""Which instruction multiplies in each precision, on each processor, and with which tiles.

All the instructions have one form. A 32-bit *word* holds neighbouring terms of a sum: four in int8, two in int16 or
bf16. Each lane takes the dot product of two words, and adds it to a 32-bit sum. So the code is that of a float32
product, with words for floats: it broadcasts a word of a row, and multiplies it by a word of each column.
"""

from __future__ import annotations

from functools import cache
from typing import NamedTuple

from numpy._core._multiarray_umath import __cpu_features__ as numpy_features  # type: ignore[import-not-found]

from nnet.devices.cpu.codegen.tiles import Tile
from nnet.devices.cpu.host import Host


class Scheme(NamedTuple):
    precision: str
    instruction: str
    tiles: tuple[Tile, ...]  # the fastest first; their rows must divide tasks.MIN_BLOCK
    words: int = 1  # of each row, in one step of the inner loop

    @property
    def terms_in_word(self) -> int:
        return 4 if self.precision == "int8" else 2

    @property
    def terms_in_step(self) -> int:
        return self.words * self.terms_in_word


_LARGE_TILES = Tile(8, 3), Tile(6, 4), Tile(8, 2)  # for 32 registers

AVX2 = Scheme("int8", "pmaddubsw", (Tile(3, 2),), words=2)  # with 4 rows, a sum would not get a register
AVX512 = Scheme("int8", "pmaddubsw", (Tile(6, 3), Tile(8, 2)), words=2)
AVX_VNNI = Scheme("int8", "vpdpbusd", (Tile(6, 2),))
AVX512_VNNI = Scheme("int8", "vpdpbusd", _LARGE_TILES)
ARM_DOT = Scheme("int8", "sdot", (Tile(6, 4), Tile(8, 2)))
AVX2_INT16 = Scheme("int16", "pmaddwd", (Tile(6, 2),))
AVX512_INT16 = Scheme("int16", "pmaddwd", _LARGE_TILES)
AVX_VNNI_INT16 = Scheme("int16", "vpdpwssd", (Tile(6, 2),))
AVX512_VNNI_INT16 = Scheme("int16", "vpdpwssd", _LARGE_TILES)
AVX512_BF16 = Scheme("bf16", "vdpbf16ps", _LARGE_TILES)


@cache
def scheme_for(precision: str, host: Host) -> Scheme | None:
    """None if the processor has no instruction for this precision that is faster than its float32."""
    schemes = _integer_schemes(host)
    if host.has("avx512bf16") and host.cpu.startswith("znver"):  # Intel's vdpbf16ps is no faster than its float32
        schemes.append(AVX512_BF16)
    return next((scheme for scheme in schemes if scheme.precision == precision), None)


def _integer_schemes(host: Host) -> list[Scheme]:
    if not host.is_x86:  # LLVM does not list this feature on every system
        return [ARM_DOT] if host.has("dotprod") or numpy_features.get("ASIMDDP") else []
    if host.has("avx512bw"):
        return [AVX512_VNNI, AVX512_VNNI_INT16] if host.has("avx512vnni") else [AVX512, AVX512_INT16]
    if host.has("avx2") and host.lanes == 8:
        return [AVX_VNNI, AVX_VNNI_INT16] if host.has("avxvnni") else [AVX2, AVX2_INT16]
    return []
