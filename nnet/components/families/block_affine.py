"""Affine transforms of each block of columns apart."""

from __future__ import annotations

from typing import Self

import numpy as np

from nnet.components.config_keys import config_key
from nnet.components.contract.call import Call
from nnet.components.contract.flags import Property
from nnet.components.contract.updatable import UpdatableComponent
from nnet.components.fields import BOOL, INT, VECTOR, field, legacy, parameter
from nnet.components.options import Keywords, Options
from nnet.components.summary import parameter_stats, settings
from nnet.devices import Expr, Matrix, Spliced, assign, column_sum, kernel, matmul
from nnet.optim.gradients import Fisher, OuterProduct, RowSum, Summed

_TRAINED = Property.SIMPLE | Property.UPDATABLE | Property.BACKPROP_NEEDS_INPUT | Property.BACKPROP_ADDS


@kernel
def _sum_rows(dy: Expr) -> Expr:
    return column_sum(dy)


def joint_gradient(weights: Matrix, dy: Matrix) -> tuple[Matrix, Matrix]:
    """A matrix whose last column is the bias gradient of these rows, and a view of its other columns, all zero."""
    gradient = dy.device.zeros(weights.rows, weights.cols + 1)
    sums = dy.device.empty(1, dy.cols)
    _sum_rows(dy, out=sums)
    assign(gradient[:, -1:], sums.blocks(1))
    return gradient, gradient[:, :-1]


def _random_blocks(rng: np.random.Generator, key: str) -> Keywords:
    count = rng.integers(1, 5)
    dims: Keywords = {"input_dim": count * rng.integers(1, 20), "output_dim": count * rng.integers(1, 20)}
    return dims | {key: count, "bias_stddev": 0.5}


class Blockwise(UpdatableComponent, registered=False):
    """Each block of the input's columns gives the same block of the output's."""

    linear_params: Matrix
    bias_params: Matrix
    _input_dim = config_key()
    _output_dim = config_key()
    _param_stddev = config_key(about="by default 1 / sqrt(the columns of an input block)")
    _bias_mean = config_key(0.0)

    def _block_shape(self, options: Options, count: int) -> tuple[int, int]:
        """Of the weights of one block."""
        inputs, outputs = options.dim("input-dim"), options.dim("output-dim")
        self.require(count > 0 and inputs % count == outputs % count == 0, f"{count} blocks do not divide the dims")
        return outputs // count, inputs // count

    def _draw_parameters(self, options: Options, rows: int, cols: int) -> None:
        weights = options.normal((rows, cols), options.number("param-stddev", cols**-0.5))
        bias = options.normal((rows,), options.number("bias-stddev"), options.number("bias-mean"))
        self.linear_params, self.bias_params = self.device.matrix(weights), self.device.matrix(bias)

    def check(self) -> None:
        self.require(self.bias_params.cols == self.linear_params.rows, "the biases do not fit the weights")

    def _parameter_details(self) -> list[str]:
        weights = parameter_stats("linear-params", self.linear_params)
        return weights + parameter_stats("bias", self.bias_params, mean=True)


class BlockAffineComponent(Blockwise):
    """An affine transform whose matrix is block-diagonal."""

    properties = _TRAINED
    num_blocks: int = field("NumBlocks", INT)
    linear_params: Matrix = parameter("LinearParams")  # the blocks, one below another
    bias_params: Matrix = parameter("BiasParams", VECTOR)
    _is_gradient = legacy("IsGradient", BOOL, into="is_gradient")
    _bias_stddev = config_key(1.0)

    @property
    def input_dim(self) -> int:
        return self.linear_params.cols * self.num_blocks

    @property
    def output_dim(self) -> int:
        return self.linear_params.rows

    def initialize(self, options: Options) -> None:
        rows, cols = self._block_shape(options, self.num_blocks)
        self._draw_parameters(options, rows * self.num_blocks, cols)

    def check(self) -> None:
        super().check()
        divides = self.num_blocks > 0 and self.output_dim % self.num_blocks == 0
        self.require(divides, "num-blocks must divide output-dim")

    def details(self) -> list[str]:
        return super().details() + settings(num_blocks=self.num_blocks) + self._parameter_details()

    def _weights(self) -> list[Matrix]:
        height = self.output_dim // self.num_blocks
        return [self.linear_params.row_range(start, height) for start in range(0, self.output_dim, height)]

    def propagate(self, x: Matrix, y: Matrix, call: Call) -> None:
        blocks = (matrix.split(self.num_blocks) for matrix in (x, y, self.bias_params))
        for weights, x_block, y_block, bias in zip(self._weights(), *blocks):
            matmul(y_block, x_block, weights.T, plus=bias)

    def backprop(self, x: Matrix, y: Matrix, dy: Matrix, dx: Matrix | None, to_update: Self | None, call: Call) -> None:
        dy_blocks = dy.split(self.num_blocks)
        if dx:
            for weights, dx_block, dy_block in zip(self._weights(), dx.split(self.num_blocks), dy_blocks):
                matmul(dx_block, dy_block, weights, plus=dx_block)
        if to_update:
            for weights, x_block, dy_block in zip(to_update._weights(), x.split(self.num_blocks), dy_blocks):
                to_update.add_gradient(OuterProduct(weights, None, Spliced.of(x_block), dy_block))
            to_update.add_gradient(RowSum(to_update.bias_params, dy))

    @classmethod
    def random_config(cls, rng: np.random.Generator) -> Keywords:
        return _random_blocks(rng, "num_blocks")


class RepeatedAffineComponent(Blockwise):
    """The same affine transform of each block of columns."""

    properties = _TRAINED | Property.INPUT_CONTIGUOUS | Property.OUTPUT_CONTIGUOUS
    num_repeats: int = field("NumRepeats", INT)
    linear_params: Matrix = parameter("LinearParams")
    bias_params: Matrix = parameter("BiasParams", VECTOR)
    _is_gradient = legacy("IsGradient", BOOL, into="is_gradient")
    _bias_stddev = config_key(0.0)

    @property
    def input_dim(self) -> int:
        return self.linear_params.cols * self.num_repeats

    @property
    def output_dim(self) -> int:
        return self.linear_params.rows * self.num_repeats

    def initialize(self, options: Options) -> None:
        self._draw_parameters(options, *self._block_shape(options, self.num_repeats))

    def details(self) -> list[str]:
        return super().details() + settings(num_repeats=self.num_repeats) + self._parameter_details()

    def propagate(self, x: Matrix, y: Matrix, call: Call) -> None:
        weights = self.linear_params
        matmul(y.blocks(weights.rows), x.blocks(weights.cols), weights.T, plus=self.bias_params)

    def backprop(self, x: Matrix, y: Matrix, dy: Matrix, dx: Matrix | None, to_update: Self | None, call: Call) -> None:
        weights = self.linear_params
        dy = dy.blocks(weights.rows)
        if dx:
            matmul(dx.blocks(weights.cols), dy, weights, plus=dx.blocks(weights.cols))
        if to_update:
            gradient, linear = joint_gradient(weights, dy)
            matmul(linear, dy.T, x.blocks(weights.cols))
            to_update.add_gradient(Summed(to_update.linear_params, to_update.bias_params, gradient, self._fisher("in")))

    @classmethod
    def random_config(cls, rng: np.random.Generator) -> Keywords:
        return _random_blocks(rng, "num_repeats")


class NaturalGradientRepeatedAffineComponent(RepeatedAffineComponent):
    """The same affine transform of each block of columns, trained with the natural gradient."""

    def _fisher(self, name: str) -> Fisher:
        return Fisher(name, rank=min(40, max(1, self.linear_params.cols // 2)), update_period=4)
