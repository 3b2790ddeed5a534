"""Affine transforms of each block of columns apart."""

from __future__ import annotations

from typing import Any, Self

import numpy as np

from nnet.components.call import Call
from nnet.components.families.affine import bias_gradient
from nnet.components.fields import BOOL, INT, VECTOR, field, legacy, parameter
from nnet.components.flags import Property
from nnet.components.options import Options
from nnet.components.summary import parameter_stats
from nnet.components.updatable import UpdatableComponent
from nnet.devices import Matrix, added, assign, matmul
from nnet.optim.gradients import Fisher, Summed

_TRAINED = Property.SIMPLE | Property.UPDATABLE | Property.BACKPROP_NEEDS_INPUT | Property.BACKPROP_ADDS


def joint_gradient(weights: Matrix, dy: Matrix) -> tuple[Matrix, Matrix]:
    """A matrix whose last column is the bias gradient of these rows, and a view of its other columns, all zero."""
    gradient, sums = dy.device.zeros(weights.rows, weights.cols + 1), dy.device.empty(1, dy.cols)
    bias_gradient(dy, 1.0, out=sums)
    assign(gradient[:, -1:], sums.blocks(1))
    return gradient, gradient[:, :-1]


class Blockwise(UpdatableComponent, registered=False):
    linear_params: Matrix
    bias_params: Matrix

    def draw(self, options: Options, count: int, shared: bool) -> None:
        inputs, outputs = options.dim("input-dim"), options.dim("output-dim")
        self.require(count > 0 and inputs % count == outputs % count == 0, f"{count} blocks do not divide the dims")
        shape = outputs // count if shared else outputs, inputs // count
        self.linear_params = self.device.matrix(options.normal(shape, options.number("param-stddev", shape[1] ** -0.5)))
        stddev, mean = options.number("bias-stddev", float(not shared)), options.number("bias-mean", 0.0)
        self.bias_params = self.device.matrix(options.normal(shape[:1], stddev, mean))

    def check(self) -> None:
        self.require(self.bias_params.cols == self.linear_params.rows, "the biases do not fit the weights")

    def _details(self, count: str) -> list[str]:
        weights = parameter_stats("linear-params", self.linear_params)
        return [*super().details(), count, *weights, *parameter_stats("bias", self.bias_params, mean=True)]

    @classmethod
    def random_dims(cls, rng: np.random.Generator, key: str) -> dict[str, Any]:
        count = rng.integers(1, 5)
        dims = {"input_dim": count * rng.integers(1, 20), "output_dim": count * rng.integers(1, 20)}
        return dims | {key: count, "bias_stddev": 0.5}


class BlockAffineComponent(Blockwise):
    """An affine transform whose matrix is block-diagonal."""

    properties = _TRAINED
    num_blocks: int = field("NumBlocks", INT)
    linear_params: Matrix = parameter("LinearParams")  # the blocks, one below another
    bias_params: Matrix = parameter("BiasParams", VECTOR)
    _is_gradient = legacy("IsGradient", BOOL, into="is_gradient")

    @property
    def input_dim(self) -> int:
        return self.linear_params.cols * self.num_blocks

    @property
    def output_dim(self) -> int:
        return self.linear_params.rows

    def initialize(self, options: Options) -> None:
        self.draw(options, self.num_blocks, shared=False)

    def check(self) -> None:
        super().check()
        self.require(
            self.num_blocks > 0 and self.output_dim % self.num_blocks == 0, "num-blocks must divide output-dim"
        )

    def details(self) -> list[str]:
        return self._details(f"num-blocks={self.num_blocks}")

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
                matmul(weights, dy_block.T, x_block, to_update.learning_rate, plus=weights)
            bias_gradient(dy, to_update.learning_rate, out=added(to_update.bias_params))

    @classmethod
    def random_config(cls, rng: np.random.Generator) -> dict[str, Any]:
        return cls.random_dims(rng, "num_blocks")


class RepeatedAffineComponent(Blockwise):
    """The same affine transform of each block of columns."""

    properties = _TRAINED | Property.INPUT_CONTIGUOUS | Property.OUTPUT_CONTIGUOUS
    num_repeats: int = field("NumRepeats", INT)
    linear_params: Matrix = parameter("LinearParams")
    bias_params: Matrix = parameter("BiasParams", VECTOR)
    _is_gradient = legacy("IsGradient", BOOL, into="is_gradient")

    @property
    def input_dim(self) -> int:
        return self.linear_params.cols * self.num_repeats

    @property
    def output_dim(self) -> int:
        return self.linear_params.rows * self.num_repeats

    def initialize(self, options: Options) -> None:
        self.draw(options, self.num_repeats, shared=True)

    def details(self) -> list[str]:
        return self._details(f"num-repeats={self.num_repeats}")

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
    def random_config(cls, rng: np.random.Generator) -> dict[str, Any]:
        return cls.random_dims(rng, "num_repeats")


class NaturalGradientRepeatedAffineComponent(RepeatedAffineComponent):
    """The same affine transform of each block of columns, trained with the natural gradient."""

    def _fisher(self, name: str) -> Fisher:
        return Fisher(name, rank=min(40, max(1, self.linear_params.cols // 2)), update_period=4)
