"""What a gradient is, in the forms in which backprop hands it over, and what the optimiser does with each.

The natural gradient needs the rows that make up a gradient, not their sum. So a component names the factors,
and says which estimates of the Fisher matrix go with them. An `Accumulator` does the rest.
"""

from __future__ import annotations

from typing import NamedTuple, TypeAlias

from nnet.devices import Expr, Matrix, Spliced, added, assign, column_sum, copy, kernel, transposed
from nnet.devices.replay.recording import Number
from nnet.optim.natural_gradient import add_natural_gradient
from nnet.optim.preconditioner import Preconditioner


class Fisher(NamedTuple):
    """How to estimate one Fisher matrix; see `Preconditioner`. Checkpoints keep the estimate under `name`."""

    name: str
    rank: int
    update_period: int = 1
    alpha: float = 4.0
    num_samples_history: float = 2000.0
    num_minibatches_history: float = 0.0


class RowSum(NamedTuple):
    """The gradient of `vector` is the sum of `rows`."""

    vector: Matrix
    rows: Matrix
    fisher: Fisher | None = None


class OuterProduct(NamedTuple):
    """For y = x weights^T + bias: the gradient of the weights is dy^T x, and that of the bias is the sum of dy."""

    weights: Matrix
    bias: Matrix | None
    x: Spliced
    dy: Matrix
    fishers: tuple[Fisher, Fisher] | None = None  # one for the rows of x, and one for those of dy


class Summed(NamedTuple):
    """The gradient is `total`, with that of any bias as its last column. The optimiser may overwrite it.

    The estimates see the rows and the columns of the total, not one row for each frame.
    """

    weights: Matrix
    bias: Matrix | None
    total: Matrix
    row_fisher: Fisher | None = None
    column_fisher: Fisher | None = None


Gradient: TypeAlias = RowSum | OuterProduct | Summed


@kernel
def _sum_rows(rows: Expr, scale: Expr, rate: Expr) -> Expr:
    return column_sum(rows * (scale * rate))


class Accumulator:
    """Adds one component's gradients to their parameters, and keeps its estimates of the Fisher matrices."""

    def __init__(self) -> None:
        self.preconditioners: dict[str, Preconditioner] = {}
        self._frozen = False

    def freeze(self, frozen: bool) -> None:
        """While it is frozen the estimates learn nothing, as in backstitch's step back."""
        self._frozen = frozen
        for preconditioner in self.preconditioners.values():
            preconditioner.frozen = frozen

    def add(self, gradient: Gradient, rate: Number, natural: bool) -> None:
        """Add `rate` times the gradient: preconditioned if `natural`, and if it names its Fisher matrices."""
        if isinstance(gradient, OuterProduct):
            self._add_outer_product(gradient, rate, natural)
        elif isinstance(gradient, RowSum):
            self._add_row_sum(gradient, rate, natural)
        else:
            self._add_summed(gradient, rate, natural)

    def _preconditioner(self, fisher: Fisher) -> Preconditioner:
        name = fisher.name
        if name not in self.preconditioners:
            histories = fisher.num_samples_history, fisher.num_minibatches_history
            self.preconditioners[name] = Preconditioner(fisher.rank, fisher.update_period, fisher.alpha, *histories)
            self.preconditioners[name].frozen = self._frozen
        return self.preconditioners[name]

    def _add_outer_product(self, gradient: OuterProduct, rate: Number, natural: bool) -> None:
        weights, bias, x, dy, fishers = gradient
        if natural and fishers:
            add_natural_gradient(weights, bias, x, dy, rate, *map(self._preconditioner, fishers))
        else:
            total = dy.device.empty(*weights.shape)  # a product's own scale cannot vary in a replay
            x.weight_gradient(total, dy)
            assign(weights, total, rate, add=True)
            _sum_rows(dy, 1.0, rate, out=added(bias))

    def _add_row_sum(self, gradient: RowSum, rate: Number, natural: bool) -> None:
        vector, rows, fisher = gradient
        scale: Matrix | float = 1.0
        if natural and fisher:
            rows = copy(rows)
            scale = self._preconditioner(fisher).precondition(rows)
        _sum_rows(rows, scale, rate, out=added(vector))

    def _add_summed(self, gradient: Summed, rate: Number, natural: bool) -> None:
        weights, bias, total, row_fisher, column_fisher = gradient
        if natural and row_fisher:
            self._precondition_total(total, row_fisher, column_fisher)
        assign(weights, total.columns(0, weights.cols), rate, add=True)
        if bias is not None:
            assign(bias.blocks(1), total.columns(weights.cols, 1), rate, add=True)

    def _precondition_total(self, total: Matrix, row_fisher: Fisher, column_fisher: Fisher | None) -> None:
        scale = self._preconditioner(row_fisher).precondition(total)
        if column_fisher is None:
            assign(total, total, scale)
            return
        columns = transposed(total)
        assign(scale, scale, self._preconditioner(column_fisher).precondition(columns))
        assign(total, transposed(columns), scale)
