"""What one propagate and its backprop share."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from nnet.devices import Matrix

if TYPE_CHECKING:
    from numpy.random import Generator


class Call:
    """The mode, the random numbers, the layout of the rows, and whatever propagate leaves for backprop."""

    __slots__ = ("exact", "layout", "memo", "rng", "training")

    def __init__(self, training: bool, rng: Generator | None = None, layout: Any = None, exact: bool = False) -> None:
        self.training = training  # if False, the component behaves as in test mode
        # The only source of randomness. It is None only when not training, and so is not worth a test at each use.
        self.rng: Generator = rng  # type: ignore[assignment]
        self.layout = layout  # what `Component.layout` made for these rows
        self.exact = exact  # if True, backprop gives the true derivative: no clipping, truncation or self-repair
        self.memo: Any = None  # whatever propagate leaves for backprop

    def seed(self) -> int:
        """A new seed, for `uniform` in a kernel."""
        return int(self.rng.integers(1 << 24))

    def at_offsets(self, x: Matrix) -> list[Matrix]:
        """For a component that `ReadsOffsets`: a view of x or dx for each offset, whose rows line up with y's."""
        return self.layout.views(x)
