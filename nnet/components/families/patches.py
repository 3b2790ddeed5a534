"""Kaldi's older convolution and max-pooling, which see each row as an x, y, z tensor."""

from __future__ import annotations

from functools import cached_property
from typing import Any, Self

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from nnet import limits
from nnet.components.base import Component
from nnet.components.call import Call
from nnet.components.families.affine import bias_gradient
from nnet.components.fields import BOOL, INT, VECTOR, field, parameter, repeated
from nnet.components.flags import Property
from nnet.components.options import Options
from nnet.components.summary import parameter_stats
from nnet.components.updatable import UpdatableComponent
from nnet.devices import Expr, Matrix, Selection, added, assign, equal, gather_columns, kernel, matmul, row_max

_ORDERS = ["yzx", "zyx"]  # by their numbers in a file; the first letter varies fastest


@kernel
def _largest(patch: Expr) -> Expr:
    return row_max(patch)


@kernel
def _largest_backward(patch: Expr, y: Expr, dy: Expr) -> Expr:
    return equal(patch, y) * dy


def _to_order(text: str) -> int:
    if text not in _ORDERS:
        raise ValueError("expected zyx or yzx")
    return _ORDERS.index(text)


class Patches(Component, registered=False):
    """Each output comes from a box of the input, which moves by steps."""

    input_x_dim: int = field("InputXDim", INT)
    input_y_dim: int = field("InputYDim", INT)
    input_z_dim: int = field("InputZDim", INT)

    def box(self) -> tuple[tuple[int, int, int], tuple[int, int, int]]:
        """Its sizes, and its steps."""
        raise NotImplementedError

    @property
    def extent(self) -> tuple[int, int, int]:
        return self.input_x_dim, self.input_y_dim, self.input_z_dim

    @property
    def input_dim(self) -> int:
        return self.input_x_dim * self.input_y_dim * self.input_z_dim

    @property
    def num_patches(self) -> int:
        x, y, z = (1 + (dim - size) // step for dim, size, step in zip(self.extent, *self.box()))
        return x * y * z

    @property
    def patch_size(self) -> int:
        x, y, z = self.box()[0]
        return x * y * z

    def check(self) -> None:
        for axis, dim, size, step in zip("xyz", self.extent, *self.box()):
            fits = 0 < size <= dim and step > 0 and (dim - size) % step == 0
            self.require(fits, f"along {axis}, a size of {size} in steps of {step} does not fit {dim}")
        self.require(self.num_patches * self.patch_size <= limits.MAX_DIM, f"its patches pass {limits.MAX_DIM} columns")

    def _settings(self, last: str) -> list[str]:
        names = [entry.name for entry in self.fields]
        names = names[names.index("input_x_dim") : names.index(last) + 1]
        return [f"{name.replace('_', '-')}={getattr(self, name)}" for name in names]

    def columns(self) -> np.ndarray:
        """The input column of each x, y, z."""
        return np.arange(self.input_dim).reshape(self.extent)

    @cached_property
    def selection(self) -> Selection:
        sizes, (x, y, z) = self.box()
        return Selection.of(sliding_window_view(self.columns(), sizes)[::x, ::y, ::z].ravel(), self.input_dim)

    def patches(self, x: Matrix) -> Matrix:
        """A row for each patch of each row."""
        out = self.device.empty(x.rows, self.selection.targets)
        gather_columns(out, x, self.selection)
        return out.blocks(self.patch_size)

    def add_patches(self, dx: Matrix, patches: Matrix) -> None:
        gather_columns(dx, patches.blocks(self.selection.targets), self.selection.T, add=True)


class MaxpoolingComponent(Patches):
    """The largest value in each box. Where several are largest, each gets the whole derivative."""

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

    def box(self) -> tuple[tuple[int, int, int], tuple[int, int, int]]:
        steps = self.pool_x_step, self.pool_y_step, self.pool_z_step
        return (self.pool_x_size, self.pool_y_size, self.pool_z_size), steps

    @property
    def output_dim(self) -> int:
        return self.num_patches

    def details(self) -> list[str]:
        return self._settings("pool_z_step")

    def propagate(self, x: Matrix, y: Matrix, call: Call) -> None:
        _largest(self.patches(x), out=y.blocks(1))

    def backprop(self, x: Matrix, y: Matrix, dy: Matrix, dx: Matrix | None, to_update: Self | None, call: Call) -> None:
        if dx:
            patches = self.patches(x)
            _largest_backward(patches, y.blocks(1), dy.blocks(1), out=patches)
            self.add_patches(dx, patches)

    @classmethod
    def random_config(cls, rng: np.random.Generator) -> dict[str, Any]:
        config: dict[str, Any] = {}
        for axis in "xyz":
            size = rng.integers(1, 4)
            step = rng.integers(size) + 1
            config[f"input_{axis}_dim"] = size + step * rng.integers(3)
            config |= {f"pool_{axis}_size": size, f"pool_{axis}_step": step}
        return config


class ConvolutionComponent(UpdatableComponent, Patches):
    """A convolution over x and y within one row, with filters that span all of z."""

    properties = (
        Property.SIMPLE
        | Property.UPDATABLE
        | Property.BACKPROP_NEEDS_INPUT
        | Property.BACKPROP_ADDS
        | Property.PROPAGATE_ADDS
        | Property.OUTPUT_CONTIGUOUS
    )
    input_x_dim: int = field("InputXDim", INT)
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

    def box(self) -> tuple[tuple[int, int, int], tuple[int, int, int]]:
        return (self.filt_x_dim, self.filt_y_dim, self.input_z_dim), (self.filt_x_step, self.filt_y_step, 1)

    @property
    def output_dim(self) -> int:
        return self.num_patches * self.filter_params.rows

    def initialize(self, options: Options) -> None:
        self.input_vectorization = options.take("input-vectorization-order", _to_order, 1)
        Patches.check(self)
        if "matrix" in options:
            matrix = options.matrix("matrix")
            weights, bias = matrix[:, :-1], matrix[:, -1]
        else:
            shape = options.dim("num-filters"), self.patch_size
            weights = options.normal(shape, options.number("param-stddev", self.patch_size**-0.5))
            bias = options.normal(shape[:1], options.number("bias-stddev", 1.0))
        self.filter_params, self.bias_params = self.device.matrix(weights), self.device.matrix(bias)

    def check(self) -> None:
        super().check()
        self.require(self.input_vectorization in (0, 1), f"unknown vectorization {self.input_vectorization}")
        self.require(self.filter_params.shape == (self.bias_params.cols, self.patch_size), "the parameters do not fit")

    def details(self) -> list[str]:
        items = [*super().details(), *self._settings("input_vectorization"), f"num-filters={self.filter_params.rows}"]
        items += parameter_stats("filter-params", self.filter_params)
        return items + parameter_stats("bias-params", self.bias_params, mean=True)

    def columns(self) -> np.ndarray:
        x, y, z = self.extent
        return super().columns() if self.input_vectorization else super().columns().reshape(x, z, y).swapaxes(1, 2)

    def propagate(self, x: Matrix, y: Matrix, call: Call) -> None:
        y = y.blocks(self.filter_params.rows)
        assign(y, self.bias_params, add=True)
        matmul(y, self.patches(x), self.filter_params.T, plus=y)

    def backprop(self, x: Matrix, y: Matrix, dy: Matrix, dx: Matrix | None, to_update: Self | None, call: Call) -> None:
        dy = dy.blocks(self.filter_params.rows)
        if dx:
            patches = self.device.empty(dy.rows, self.patch_size)
            matmul(patches, dy, self.filter_params)
            self.add_patches(dx, patches)
        if to_update:
            weights, rate = to_update.filter_params, to_update.learning_rate
            matmul(weights, dy.T, self.patches(x), rate, plus=weights)
            bias_gradient(dy, rate, out=added(to_update.bias_params))

    @classmethod
    def random_config(cls, rng: np.random.Generator) -> dict[str, Any]:
        config: dict[str, Any] = {"input_z_dim": rng.integers(1, 4), "num_filters": rng.integers(1, 8)}
        for axis in "xy":
            size, step = rng.integers(1, 4), rng.integers(1, 3)
            config[f"input_{axis}_dim"] = size + step * rng.integers(3)
            config |= {f"filt_{axis}_dim": size, f"filt_{axis}_step": step}
        return config | {"input_vectorization_order": rng.choice(_ORDERS)}
