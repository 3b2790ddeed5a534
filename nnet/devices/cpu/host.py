"""The processor that code is written for."""

from __future__ import annotations

from typing import NamedTuple

CACHE_LINE = 16  # floats


class Host(NamedTuple):
    """The processor to compile for, in LLVM's terms."""

    triple: str
    cpu: str
    features: str

    def has(self, feature: str) -> bool:
        return f"+{feature}," in self.features or self.features.endswith(f"+{feature}")

    @property
    def lanes(self) -> int:
        """Floats in a vector register."""
        if self.has("avx512f"):
            return 16
        return 8 if self.has("avx") else 4

    @property
    def is_x86(self) -> bool:
        return self.triple.startswith("x86_64")

    @property
    def registers(self) -> int:
        """The number of vector registers: x86 has 16 before AVX-512."""
        return 16 if self.is_x86 and self.lanes < 16 else 32
