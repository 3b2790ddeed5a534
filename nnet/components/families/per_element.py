"""Components that hold one number for each column: scales and offsets."""

from __future__ import annotations

from typing import Self

import numpy as np

from nnet.components.config_keys import config_key
from nnet.components.contract.base import Component
from nnet.components.contract.call import Call
from nnet.components.contract.flags import IN_PLACE, Property
from nnet.components.contract.updatable import UpdatableComponent
from nnet.components.fields import BOOL, FLOAT, INT, VECTOR, field, legacy, parameter, repeated
from nnet.components.options import Keywords, Options
from nnet.components.summary import parameter_stats, settings
from nnet.devices import Expr, Matrix, assign, kernel, where
from nnet.optim.gradients import Fisher, RowSum

_TRAINED = Property.SIMPLE | Property.UPDATABLE | IN_PLACE
_CONTIGUOUS = Property.INPUT_CONTIGUOUS | Property.OUTPUT_CONTIGUOUS
_LEAST_SCALE = 1e-4  # so that the input can be recovered from the output


@kernel
def _shifted(x: Expr, offset: Expr) -> Expr:
    return x + offset


def _nonzero(scale: Expr) -> Expr:
    return where(abs(scale) >= _LEAST_SCALE, scale, where(scale >= 0, _LEAST_SCALE, -_LEAST_SCALE))


@kernel
def _scaled_and_shifted(x: Expr, scale: Expr, offset: Expr) -> Expr:
    return x * _nonzero(scale) + offset


@kernel
def _scale_gradients(y: Expr, dy: Expr, scale: Expr, offset: Expr, exact: bool) -> Expr:
    x = (y - offset) / _nonzero(scale)
    return x * dy * (abs(scale) >= _LEAST_SCALE) if exact else x * dy


@kernel
def _times_nonzero(dy: Expr, scale: Expr) -> Expr:
    return dy * _nonzero(scale)


def _random_parameters(options: Options, dim: int) -> np.ndarray:
    return options.normal((dim,), options.number("param-stddev"), options.number("param-mean"))


def _range_details(name: str, values: Matrix) -> list[str]:
    return [f"{name}-min={values.numpy().min():g}", f"{name}-max={values.numpy().max():g}"]


def _random_blocks(rng: np.random.Generator) -> Keywords:
    block_dim = rng.integers(1, 40)
    return {"dim": block_dim * rng.integers(1, 4), "block_dim": block_dim, "use_natural_gradient": rng.random() < 0.7}


class FixedScaleComponent(Component):
    """y = x * scales, which are not trained."""

    properties = Property.SIMPLE | IN_PLACE
    scales: Matrix = field("Scales", VECTOR)
    _scales = config_key(about="a file or an array")
    _dim = config_key(about="required, unless there are scales")
    _scale = config_key(about="the same for every column; by default they are random")

    @property
    def input_dim(self) -> int:
        return self.scales.cols

    def initialize(self, options: Options) -> None:
        if "scales" in options:
            values = options.vector("scales")
        elif "scale" in options:
            values = np.full(options.dim("dim"), options.number("scale"))
        else:
            values = options.normal((options.dim("dim"),))
        self.scales = self.device.matrix(values)

    def details(self) -> list[str]:
        return super().details() + parameter_stats("scales", self.scales, mean=True)

    @kernel
    @staticmethod
    def function(x: Expr, scales: Expr) -> Expr:
        return x * scales

    @classmethod
    def random_config(cls, rng: np.random.Generator) -> Keywords:
        return {"dim": rng.integers(1, 70), "scale": 0.5 if rng.random() < 0.3 else None}


class FixedBiasComponent(Component):
    """y = x + bias, which is not trained."""

    properties = Property.SIMPLE | IN_PLACE
    bias: Matrix = field("Bias", VECTOR)
    _bias = config_key(about="a file or an array; by default random")
    _dim = config_key(about="required, unless there is a bias")

    @property
    def input_dim(self) -> int:
        return self.bias.cols

    def initialize(self, options: Options) -> None:
        values = options.vector("bias") if "bias" in options else options.normal((options.dim("dim"),))
        self.bias = self.device.matrix(values)

    def details(self) -> list[str]:
        return super().details() + parameter_stats("bias", self.bias, mean=True)

    @kernel
    @staticmethod
    def function(x: Expr, bias: Expr) -> Expr:
        return x + bias

    def backprop(self, x: Matrix, y: Matrix, dy: Matrix, dx: Matrix | None, to_update: Self | None, call: Call) -> None:
        """In place this launches nothing, where the derived backprop would copy dy onto itself."""
        if dx:
            assign(dx, dy)


class PerElementScaleComponent(UpdatableComponent):
    """y = x * scales, with one trained scale per column."""

    properties = _TRAINED | Property.BACKPROP_NEEDS_INPUT
    scales: Matrix = parameter("Params", VECTOR)
    _is_gradient = legacy("IsGradient", BOOL, into="is_gradient")
    _vector = config_key(about="a file or an array to start from")
    _dim = config_key(about="required, unless the values are given")
    _param_mean = config_key(1.0)
    _param_stddev = config_key(0.0)
    _key_of_values = "vector"

    @property
    def input_dim(self) -> int:
        return self.scales.cols

    def initialize(self, options: Options) -> None:
        if self._key_of_values in options:
            self.scales = self.device.matrix(options.vector(self._key_of_values))
        else:
            self.scales = self.device.matrix(_random_parameters(options, options.dim("dim")))
        self.require(options.integer("dim", self.input_dim) == self.input_dim, "dim disagrees with the vector")

    def details(self) -> list[str]:
        stats = parameter_stats("scales", self.scales, mean=True)
        return super().details() + _range_details("scales", self.scales) + stats

    @kernel
    @staticmethod
    def function(x: Expr, scales: Expr) -> Expr:
        return x * scales

    @classmethod
    def random_config(cls, rng: np.random.Generator) -> Keywords:
        return {"dim": rng.integers(1, 70), "param_stddev": rng.choice([0.1, 1])}


class NaturalGradientPerElementScaleComponent(PerElementScaleComponent):
    """y = x * scales, trained with the natural gradient."""

    _is_gradient = repeated("IsGradient", BOOL, "is_gradient")
    rank: int = field("Rank", INT, 8)
    update_period: int = field("UpdatePeriod", INT, 10)
    num_samples_history: float = field("NumSamplesHistory", FLOAT, 2000.0)
    alpha: float = field("Alpha", FLOAT, 4.0)
    _max_change_per_minibatch = legacy("MaxChangePerMinibatch", FLOAT)
    _scales = config_key(about="a file or an array to start from")
    _vector = None  # type: ignore[assignment]  # `scales` takes its place
    _key_of_values = "scales"

    def check(self) -> None:
        are_positive = min(self.rank, self.update_period, self.num_samples_history) > 0
        self.require(are_positive, "rank, period and history must be positive")
        self.require(self.alpha >= 0, "alpha cannot be negative")

    def details(self) -> list[str]:
        return super().details() + self._info_of("rank", "update_period", "num_samples_history", "alpha")

    def _fisher(self, name: str) -> Fisher:
        return Fisher(name, self.rank, self.update_period, self.alpha, self.num_samples_history)


class PerElementOffsetComponent(UpdatableComponent):
    """y = x + offsets, which are trained. Blocks of `block-dim` columns share them."""

    offsets: Matrix = parameter("Offsets", VECTOR)
    _is_gradient = legacy("IsGradient", BOOL, into="is_gradient")
    dim: int = field("Dim", INT, key=False, absent=lambda self: self.offsets.cols)
    use_natural_gradient: bool = field("UseNaturalGradient", BOOL, True, absent=True)
    _dim = config_key(about="required, unless there is a vector")
    _block_dim = config_key(about="by default dim")
    _vector = config_key(about="a file or an array to start from")
    _param_mean = config_key(0.0)
    _param_stddev = config_key(0.0)

    @property
    def properties(self) -> Property:
        return _TRAINED if self.dim == self.offsets.cols else _TRAINED | _CONTIGUOUS

    def initialize(self, options: Options) -> None:
        if "vector" in options:
            values = options.vector("vector")
        else:
            values = _random_parameters(options, options.dim("block-dim", options.dim("dim")))
        self.offsets = self.device.matrix(values)
        self.dim = options.dim("dim", self.offsets.cols)

    def check(self) -> None:
        self.require(self.offsets.size and self.dim % self.offsets.cols == 0, "block-dim must divide dim")

    def details(self) -> list[str]:
        items = super().details() + _range_details("offsets", self.offsets)
        items += settings(block_dim=self.offsets.cols, use_natural_gradient=self.use_natural_gradient)
        return items + parameter_stats("offsets", self.offsets, mean=True)

    def propagate(self, x: Matrix, y: Matrix, call: Call) -> None:
        _shifted(x.blocks(self.offsets.cols), self.offsets, out=y.blocks(self.offsets.cols))

    def backprop(self, x: Matrix, y: Matrix, dy: Matrix, dx: Matrix | None, to_update: Self | None, call: Call) -> None:
        if dx:
            assign(dx, dy)
        if to_update:
            fisher = Fisher("offsets", rank=20, update_period=4) if to_update.use_natural_gradient else None
            to_update.add_gradient(RowSum(to_update.offsets, dy.blocks(self.offsets.cols), fisher))

    @classmethod
    def random_config(cls, rng: np.random.Generator) -> Keywords:
        return _random_blocks(rng) | {"param_stddev": 1}


class ScaleAndOffsetComponent(UpdatableComponent):
    """y = x * scales + offsets, both trained. Blocks of `block-dim` columns share them."""

    dim: int = field("Dim", INT)
    scales: Matrix = parameter("Scales", VECTOR)
    offsets: Matrix = parameter("Offsets", VECTOR)
    use_natural_gradient: bool = field("UseNaturalGradient", BOOL, True)
    rank: int = field("Rank", INT, 20)
    _block_dim = config_key(about="by default dim")
    update_period = 1  # Kaldi's config line sets 4, but no file keeps that, so its trainer never sees it

    @property
    def properties(self) -> Property:
        flags = _TRAINED | Property.BACKPROP_NEEDS_OUTPUT
        return flags if self.dim == self.scales.cols else flags | _CONTIGUOUS

    def initialize(self, options: Options) -> None:
        width = options.dim("block-dim", options.dim("dim"))
        self.scales, self.offsets = self.device.matrix(np.ones(width)), self.device.matrix(np.zeros(width))

    def check(self) -> None:
        self.require(self.scales.size and self.dim % self.scales.cols == 0, "block-dim must divide dim")
        self.require(self.scales.cols == self.offsets.cols, "it needs as many offsets as scales")
        self.require(self.rank > 0, "rank must be positive")

    def details(self) -> list[str]:
        items = super().details() + settings(rank=self.rank)
        if self.scales.cols != self.dim:
            items += settings(block_size=self.scales.cols)
        items += parameter_stats("scales", self.scales, mean=True)
        return items + parameter_stats("offsets", self.offsets, mean=True)

    def propagate(self, x: Matrix, y: Matrix, call: Call) -> None:
        _scaled_and_shifted(x.blocks(self.scales.cols), self.scales, self.offsets, out=y.blocks(self.scales.cols))

    def backprop(self, x: Matrix, y: Matrix, dy: Matrix, dx: Matrix | None, to_update: Self | None, call: Call) -> None:
        """dx may be dy, and `to_update` may be self. So dy is read first, and the scales are updated last."""
        width = self.scales.cols
        dy = dy.blocks(width)
        scale_gradients = None
        if to_update:
            scale_gradients = self.device.empty(*dy.shape)
            _scale_gradients(y.blocks(width), dy, self.scales, self.offsets, call.exact, out=scale_gradients)
            to_update._update("offsets", dy)
        if dx and call.exact:
            _times_nonzero(dy, self.scales, out=dx.blocks(width))
        elif dx:
            assign(dx.blocks(width), dy, self.scales)
        if to_update and scale_gradients:
            to_update._update("scales", scale_gradients)

    def _update(self, name: str, gradients: Matrix) -> None:
        fisher = Fisher(name, self.rank, self.update_period) if self.use_natural_gradient else None
        self.add_gradient(RowSum(getattr(self, name), gradients, fisher))

    @classmethod
    def random_config(cls, rng: np.random.Generator) -> Keywords:
        return _random_blocks(rng) | {"rank": rng.choice([3, 20])}
