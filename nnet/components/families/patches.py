"""Kaldi's older convolution and max-pooling, which see each row as an x, y, z tensor."""

from __future__ import annotations

from functools import cached_property
from math import prod
from typing import NamedTuple, Self

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from nnet import limits
from nnet.components.config_keys import config_key
from nnet.components.contract.base import Component
from nnet.components.contract.call import Call
from nnet.components.contract.flags import Property
from nnet.components.contract.updatable import UpdatableComponent
from nnet.components.fields import BOOL, INT, VECTOR, field, parameter, repeated
from nnet.components.options import Keywords, Options
from nnet.components.summary import parameter_stats, settings
from nnet.devices import (
    Expr,
    Matrix,
    Selection,
    Spliced,
    assign,
    equal,
    gather_columns,
    kernel,
    matmul,
    row_max,
    row_sum,
)
from nnet.optim.gradients import OuterProduct

_ORDERS = ["yzx", "zyx"]  # by their numbers in a file; the first letter varies fastest


@kernel
def _largest(patch: Expr) -> Expr:
    return row_max(patch)


@kernel
def _largest_backward(patch: Expr, y: Expr, dy: Expr, exact: bool) -> Expr:
    """Equal maxima each get the whole of dy in Kaldi, and a share of it if `exact`."""
    is_largest = equal(patch, y)
    return is_largest * (dy / row_sum(is_largest) if exact else dy)


def _to_order(text: str) -> int:
    if text not in _ORDERS:
        raise ValueError("expected zyx or yzx")
    return _ORDERS.index(text)


class _Axis(NamedTuple):
    """Along it, the input has `dim` places, and a box of `size` moves by `step`."""

    dim: int
    size: int
    step: int

    @property
    def positions(self) -> int:
        return 1 + (self.dim - self.size) // self.step


class SlidingBox(Component, registered=False):
    """Each output comes from a patch: the values in a box of the input, which moves by steps."""

    input_x_dim: int = field("InputXDim", INT)
    input_y_dim: int = field("InputYDim", INT)
    input_z_dim: int = field("InputZDim", INT)

    def _axes(self) -> tuple[_Axis, _Axis, _Axis]:
        """x, y and z."""
        raise NotImplementedError

    @property
    def input_dim(self) -> int:
        return self.input_x_dim * self.input_y_dim * self.input_z_dim

    @cached_property
    def _num_patches(self) -> int:
        return prod(axis.positions for axis in self._axes())

    @cached_property
    def _patch_size(self) -> int:
        return prod(axis.size for axis in self._axes())

    def check(self) -> None:
        for name, (dim, size, step) in zip("xyz", self._axes()):
            fits = 0 < size <= dim and step > 0 and (dim - size) % step == 0
            self.require(fits, f"along {name}, a size of {size} in steps of {step} does not fit {dim}")
        columns = self._num_patches * self._patch_size
        self.require(columns <= limits.MAX_DIM, f"its patches pass {limits.MAX_DIM} columns")

    def _input_details(self) -> list[str]:
        return settings(input_x_dim=self.input_x_dim, input_y_dim=self.input_y_dim, input_z_dim=self.input_z_dim)

    def _input_columns(self) -> np.ndarray:
        """The input column of each x, y, z."""
        return np.arange(self.input_dim).reshape(self.input_x_dim, self.input_y_dim, self.input_z_dim)

    @cached_property
    def _selection(self) -> Selection:
        x, y, z = self._axes()
        boxes = sliding_window_view(self._input_columns(), (x.size, y.size, z.size))
        return Selection.of(boxes[:: x.step, :: y.step, :: z.step].ravel(), self.input_dim)

    def _patches(self, x: Matrix) -> Matrix:
        """A row for each patch of each row."""
        out = self.device.empty(x.rows, self._selection.targets)
        gather_columns(out, x, self._selection)
        return out.blocks(self._patch_size)

    def _add_patches(self, dx: Matrix, patches: Matrix) -> None:
        gather_columns(dx, patches.blocks(self._selection.targets), self._selection.T, add=True)


class MaxpoolingComponent(SlidingBox):
    """The largest value in each box. Where several are largest, each gets the whole derivative, as in Kaldi."""

    properties = (
        Property.SIMPLE
        | Property.BACKPROP_NEEDS_INPUT
        | Property.BACKPROP_NEEDS_OUTPUT
        | Property.BACKPROP_ADDS
        | Property.OUTPUT_CONTIGUOUS
    )
    pool_x_size: int = field("PoolXSize", INT)
    pool_y_size: int = field("PoolYSize", INT)
    pool_z_size: int = field("PoolZSize", INT)
    pool_x_step: int = field("PoolXStep", INT)
    pool_y_step: int = field("PoolYStep", INT)
    pool_z_step: int = field("PoolZStep", INT)

    def _axes(self) -> tuple[_Axis, _Axis, _Axis]:
        return (
            _Axis(self.input_x_dim, self.pool_x_size, self.pool_x_step),
            _Axis(self.input_y_dim, self.pool_y_size, self.pool_y_step),
            _Axis(self.input_z_dim, self.pool_z_size, self.pool_z_step),
        )

    @property
    def output_dim(self) -> int:
        return self._num_patches

    def details(self) -> list[str]:
        sizes = settings(pool_x_size=self.pool_x_size, pool_y_size=self.pool_y_size, pool_z_size=self.pool_z_size)
        steps = settings(pool_x_step=self.pool_x_step, pool_y_step=self.pool_y_step, pool_z_step=self.pool_z_step)
        return self._input_details() + sizes + steps

    def propagate(self, x: Matrix, y: Matrix, call: Call) -> None:
        _largest(self._patches(x), out=y.blocks(1))

    def backprop(self, x: Matrix, y: Matrix, dy: Matrix, dx: Matrix | None, to_update: Self | None, call: Call) -> None:
        if dx:
            patches = self._patches(x)
            _largest_backward(patches, y.blocks(1), dy.blocks(1), call.exact, out=patches)
            self._add_patches(dx, patches)

    @classmethod
    def random_config(cls, rng: np.random.Generator) -> Keywords:
        config: Keywords = {}
        for axis in "xyz":
            size = rng.integers(1, 4)
            step = rng.integers(size) + 1
            config[f"input_{axis}_dim"] = size + step * rng.integers(3)
            config |= {f"pool_{axis}_size": size, f"pool_{axis}_step": step}
        return config


class ConvolutionComponent(UpdatableComponent, SlidingBox):
    """A convolution over x and y within one row, with filters that span all of z."""

    properties = (
        Property.SIMPLE
        | Property.UPDATABLE
        | Property.BACKPROP_NEEDS_INPUT
        | Property.BACKPROP_ADDS
        | Property.PROPAGATE_ADDS
        | Property.OUTPUT_CONTIGUOUS
    )
    input_x_dim: int = field("InputXDim", INT)  # declared again, to follow the learning rate in a file
    input_y_dim: int = field("InputYDim", INT)
    input_z_dim: int = field("InputZDim", INT)
    filt_x_dim: int = field("FiltXDim", INT)
    filt_y_dim: int = field("FiltYDim", INT)
    filt_x_step: int = field("FiltXStep", INT)
    filt_y_step: int = field("FiltYStep", INT)
    input_vectorization: int = field("InputVectorization", INT, key=False)
    filter_params: Matrix = parameter("FilterParams")
    bias_params: Matrix = parameter("BiasParams", VECTOR)
    _is_gradient = repeated("IsGradient", BOOL, "is_gradient")
    _num_filters = config_key(about="required, unless there is a matrix")
    _matrix = config_key(about="a file or an array to start from, whose last column is the bias")
    _input_vectorization_order = config_key("zyx", about="or yzx; the first letter varies fastest")
    _param_stddev = config_key(about="by default 1 / sqrt(the size of a filter)")
    _bias_stddev = config_key(1.0)

    def _axes(self) -> tuple[_Axis, _Axis, _Axis]:
        return (
            _Axis(self.input_x_dim, self.filt_x_dim, self.filt_x_step),
            _Axis(self.input_y_dim, self.filt_y_dim, self.filt_y_step),
            _Axis(self.input_z_dim, self.input_z_dim, 1),
        )

    @property
    def output_dim(self) -> int:
        return self._num_patches * self.filter_params.rows

    def initialize(self, options: Options) -> None:
        self.input_vectorization = options.take("input-vectorization-order", _to_order, _ORDERS.index("zyx"))
        SlidingBox.check(self)
        if "matrix" in options:
            matrix = options.matrix("matrix")
            weights, bias = matrix[:, :-1], matrix[:, -1]
        else:
            shape = options.dim("num-filters"), self._patch_size
            weights = options.normal(shape, options.number("param-stddev", self._patch_size**-0.5))
            bias = options.normal(shape[:1], options.number("bias-stddev"))
        self.filter_params, self.bias_params = self.device.matrix(weights), self.device.matrix(bias)

    def check(self) -> None:
        super().check()
        self.require(self.input_vectorization in (0, 1), f"unknown vectorization {self.input_vectorization}")
        self.require(self.filter_params.shape == (self.bias_params.cols, self._patch_size), "the parameters do not fit")

    def details(self) -> list[str]:
        items = super().details() + self._input_details()
        items += settings(filt_x_dim=self.filt_x_dim, filt_y_dim=self.filt_y_dim)
        items += settings(filt_x_step=self.filt_x_step, filt_y_step=self.filt_y_step)
        items += settings(input_vectorization=self.input_vectorization, num_filters=self.filter_params.rows)
        items += parameter_stats("filter-params", self.filter_params)
        return items + parameter_stats("bias-params", self.bias_params, mean=True)

    def _input_columns(self) -> np.ndarray:
        columns = super()._input_columns()
        if _ORDERS[self.input_vectorization] == "zyx":
            return columns
        return columns.reshape(self.input_x_dim, self.input_z_dim, self.input_y_dim).swapaxes(1, 2)

    def propagate(self, x: Matrix, y: Matrix, call: Call) -> None:
        y = y.blocks(self.filter_params.rows)
        assign(y, self.bias_params, add=True)
        matmul(y, self._patches(x), self.filter_params.T, plus=y)

    def backprop(self, x: Matrix, y: Matrix, dy: Matrix, dx: Matrix | None, to_update: Self | None, call: Call) -> None:
        dy = dy.blocks(self.filter_params.rows)
        if dx:
            patches = self.device.empty(dy.rows, self._patch_size)
            matmul(patches, dy, self.filter_params)
            self._add_patches(dx, patches)
        if to_update:
            x_patches = Spliced.of(self._patches(x))
            to_update.add_gradient(OuterProduct(to_update.filter_params, to_update.bias_params, x_patches, dy))

    @classmethod
    def random_config(cls, rng: np.random.Generator) -> Keywords:
        config: Keywords = {"input_z_dim": rng.integers(1, 4), "num_filters": rng.integers(1, 8)}
        for axis in "xy":
            size, step = rng.integers(1, 4), rng.integers(1, 3)
            config[f"input_{axis}_dim"] = size + step * rng.integers(3)
            config |= {f"filt_{axis}_dim": size, f"filt_{axis}_step": step}
        return config | {"input_vectorization_order": rng.choice(_ORDERS)}
