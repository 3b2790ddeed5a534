"""What the chain objective is told about a minibatch."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from nnet.devices import Matrix
from nnet.errors import ConfigError
from nnet.formats.fst import Fst
from nnet.objectives.chain.numerator import NumeratorGraphs


class ChainSupervision:
    """The pdf sequences that count as right, for each sequence of a minibatch.

    Args:
        acceptors: one for each sequence, without epsilons and labelled with pdf + 1. They may have cycles.
        frames: the output frames of the minibatch.
        pdfs: the dimension of the output.
        lengths: the frames of each sequence, if some are shorter. The rest are padding, and count for nothing.
        weight: multiplies the objective.
        deriv_weights: [frame, sequence]; they multiply the derivatives, and leave the reported value alone.
        old_posteriors: [frame, sequence, pdf]; those of an earlier model, for learning without forgetting.
        weigh_numerator: whether the reported numerator has the weight too. Kaldi's lacks it in unconstrained egs.
    """

    def __init__(
        self,
        acceptors: Sequence[Fst],
        frames: int,
        pdfs: int,
        lengths: ArrayLike | None = None,
        weight: float = 1.0,
        deriv_weights: ArrayLike | None = None,
        old_posteriors: ArrayLike | None = None,
        weigh_numerator: bool = True,
    ) -> None:
        self.frames, self.sequences, self.pdfs = frames, len(acceptors), pdfs
        self.weight, self.numerator_weight = weight, weight if weigh_numerator else 1.0
        self.lengths = np.full(self.sequences, frames) if lengths is None else np.asarray(lengths)
        if not acceptors or self.lengths.shape != (self.sequences,):
            raise ConfigError(f"the supervision has {self.sequences} graphs and {self.lengths.size} lengths")
        if not 1 <= self.lengths.min() <= self.lengths.max() <= frames:
            raise ConfigError(f"each sequence must have from 1 to {frames} frames, not {self.lengths.tolist()}")
        self.deriv_weights = self._by_row(deriv_weights, "derivative weights", 1)
        self.old_posteriors: np.ndarray | Matrix | None  # a caller may set it to posteriors on the device
        self.old_posteriors = self._by_row(old_posteriors, "earlier model's posteriors", pdfs)
        self.numerator = NumeratorGraphs(acceptors, pdfs)

    def _by_row(self, values: ArrayLike | None, what: str, cols: int) -> np.ndarray | None:
        if values is None:
            return None
        array, rows = np.asarray(values, np.float32), self.frames * self.sequences
        if array.size != rows * cols:
            raise ConfigError(f"the {what} have {array.size} numbers, but the supervision needs {rows} x {cols}")
        return array.reshape(rows, cols)

    @property
    def total_weight(self) -> float:
        return self.weight * int(self.lengths.sum())

    def live_rows(self) -> np.ndarray:
        """A column that is true for the rows that are not padding. It goes one frame past the last."""
        return (np.arange(self.frames + 1)[:, None] < self.lengths).reshape(-1, 1)
