"""Components that combine or reorder the columns of each row, and have no parameters."""

from __future__ import annotations

from functools import cached_property
from typing import Self

import numpy as np

from nnet.components.config_keys import config_key
from nnet.components.contract.base import Component
from nnet.components.contract.call import Call
from nnet.components.contract.flags import Property
from nnet.components.fields import FLOAT, INT, INTS, VECTOR, field
from nnet.components.options import Keywords, Options
from nnet.devices import Expr, Matrix, Selection, assign, equal, gather_columns, kernel, row_sum, sqrt, where
from nnet.formats.io.stream import Reader


@kernel
def row_norm(x: Expr) -> Expr:
    return sqrt(row_sum(x * x))


@kernel
def _row_norm_backward(x: Expr, y: Expr, dy: Expr) -> Expr:
    """This takes fewer operations than the traced derivative, and no sum along the row."""
    return where(equal(y, 0), 0, x / y * dy)


@kernel
def product_backward(a: Expr, b: Expr, dy: Expr) -> tuple[Expr, Expr]:
    """The derivatives of a and b, where y = a * b."""
    return dy * b, dy * a


class Reduction(Component, registered=False):
    """Each output column comes from the same number of input columns."""

    input_dim: int = field("InputDim", INT)
    output_dim: int = field("OutputDim", INT)

    @property
    def group_size(self) -> int:
        return self.input_dim // self.output_dim

    def check(self) -> None:
        divides = self.output_dim > 0 and self.input_dim % self.output_dim == 0
        self.require(divides, f"output-dim={self.output_dim} must divide input-dim={self.input_dim}")

    @classmethod
    def random_config(cls, rng: np.random.Generator) -> Keywords:
        output_dim = rng.integers(1, 20)
        return {"input_dim": output_dim * rng.integers(2, 5), "output_dim": output_dim}


class PnormComponent(Reduction):
    """The 2-norm of each group of neighbouring columns."""

    properties = (
        Property.SIMPLE
        | Property.BACKPROP_NEEDS_INPUT
        | Property.BACKPROP_NEEDS_OUTPUT
        | Property.INPUT_CONTIGUOUS
        | Property.OUTPUT_CONTIGUOUS
    )

    def propagate(self, x: Matrix, y: Matrix, call: Call) -> None:
        row_norm(x.blocks(self.group_size), out=y.blocks(1))

    def backprop(self, x: Matrix, y: Matrix, dy: Matrix, dx: Matrix | None, to_update: Self | None, call: Call) -> None:
        if dx:
            _row_norm_backward(x.blocks(self.group_size), y.blocks(1), dy.blocks(1), out=dx.blocks(self.group_size))


class ElementwiseProductComponent(Reduction):
    """The product of two or more blocks of `output-dim` columns."""

    properties = Property.SIMPLE | Property.BACKPROP_NEEDS_INPUT

    def check(self) -> None:
        super().check()
        self.require(self.group_size > 1, "input-dim must be at least twice output-dim")

    def propagate(self, x: Matrix, y: Matrix, call: Call) -> None:
        product, *factors = x.split(self.group_size)
        for factor in factors:
            assign(y, product, factor)
            product = y

    def backprop(self, x: Matrix, y: Matrix, dy: Matrix, dx: Matrix | None, to_update: Self | None, call: Call) -> None:
        """Backprop undoes one factor at a time, so that nothing is divided and a zero does no harm."""
        if not dx:
            return
        first, *factors = x.split(self.group_size)
        d_first, *d_factors = dx.split(self.group_size)
        # For a b c d, the products a, a b and a b c. dx holds the last two until their places are needed.
        products = [first, *d_factors[1:]]
        for product, factor, next_product in zip(products, factors, products[1:]):
            assign(next_product, product, factor)
        d_product = dy
        for product, factor, d_factor in reversed(list(zip(products, factors, d_factors))):
            product_backward(product, factor, d_product, out=(d_first, d_factor))
            d_product = d_first


class ColumnSums(Component, registered=False):
    """Each input column, times `factor`, goes into one output column."""

    properties = Property.SIMPLE
    factor = 1.0

    def _destinations(self) -> np.ndarray:
        """The output column of each input column."""
        raise NotImplementedError

    @cached_property
    def _spread(self) -> Selection:
        """A selection that gives each input column its output column. Its transpose makes the sums."""
        return Selection.of(self._destinations(), self.output_dim)

    def propagate(self, x: Matrix, y: Matrix, call: Call) -> None:
        gather_columns(y, x, self._spread.T, self.factor)

    def backprop(self, x: Matrix, y: Matrix, dy: Matrix, dx: Matrix | None, to_update: Self | None, call: Call) -> None:
        if dx:
            gather_columns(dx, dy, self._spread, self.factor)


class SumBlockComponent(Reduction, ColumnSums):
    """The sum of the blocks of `output-dim` columns, times `scale`."""

    factor: float = field("Scale", FLOAT, 1.0, key="scale")

    def check(self) -> None:
        super().check()
        self.require(np.isfinite(self.factor), "scale must be finite")

    def _destinations(self) -> np.ndarray:
        return np.arange(self.input_dim) % self.output_dim

    def details(self) -> list[str]:
        return [*super().details(), f"scale={self.factor:g}"]

    @classmethod
    def random_config(cls, rng: np.random.Generator) -> Keywords:
        return super().random_config(rng) | {"scale": rng.choice([1, 0.5, -2])}


class SumGroupComponent(ColumnSums):
    """The sum of each group of neighbouring columns. The groups have the given `sizes`, or are all alike."""

    sizes: list[int] = field("Sizes", INTS, key=False)
    _sizes = config_key(about="required, unless there are both dims")
    _input_dim = config_key(about="with output-dim, for groups that are all alike")
    _output_dim = config_key(about="the number of such groups")

    @cached_property
    def input_dim(self) -> int:
        return sum(self.sizes)

    @property
    def output_dim(self) -> int:
        return len(self.sizes)

    def initialize(self, options: Options) -> None:
        if "sizes" in options:
            self.sizes = options.integers("sizes")
        else:
            inputs, outputs = options.dim("input-dim"), options.dim("output-dim")
            self.require(inputs % outputs == 0, f"output-dim={outputs} must divide input-dim={inputs}")
            self.sizes = [inputs // outputs] * outputs

    def check(self) -> None:
        self.require(min(self.sizes, default=0) > 0, "sizes must be one or more positive numbers")

    def _destinations(self) -> np.ndarray:
        return np.repeat(np.arange(self.output_dim), self.sizes)

    @classmethod
    def random_config(cls, rng: np.random.Generator) -> Keywords:
        if rng.random() < 0.3:
            return Reduction.random_config(rng)
        return {"sizes": rng.integers(1, 6, size=rng.integers(1, 20))}


def _read_column_map(reader: Reader) -> list[int]:
    """The oldest binary files hold it as floats, with a damaged last entry. Like Kaldi, we take that to stay last."""
    if not (reader.binary and reader.peek(1) == b"F"):
        return reader.read_ints()
    values = VECTOR.read(reader)
    return [int(value + 0.5) for value in values[:-1]] + [len(values) - 1]


class PermuteComponent(ColumnSums):
    """Column i of the output is column `column-map[i]` of the input."""

    column_map: list[int] = field("ColumnMap", INTS._replace(read=_read_column_map))

    @property
    def input_dim(self) -> int:
        return len(self.column_map)

    def check(self) -> None:
        missing = set(range(self.input_dim)).difference(self.column_map)
        self.require(not missing, f"column-map is not a permutation: it lacks {min(missing, default=0)}")

    def _destinations(self) -> np.ndarray:
        return np.argsort(self.column_map)

    def details(self) -> list[str]:
        shown = " ".join(map(str, self.column_map[:5]))
        if self.input_dim > 5:
            shown += " ..."
        return [f"dim={self.input_dim} ", f"column-map=[ {shown} ]"]  # the space after the dim is Kaldi's

    @classmethod
    def random_config(cls, rng: np.random.Generator) -> Keywords:
        return {"column_map": rng.permutation(rng.integers(1, 70))}
