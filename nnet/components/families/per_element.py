"""Components that hold one number for each column: scales, offsets and constants."""

from __future__ import annotations

from typing import Any, Self

import numpy as np

from nnet.components.base import Component
from nnet.components.call import Call
from nnet.components.fields import BOOL, FLOAT, INT, VECTOR, Role, field, legacy, parameter, repeated
from nnet.components.flags import IN_PLACE, Property
from nnet.components.options import Options
from nnet.components.summary import parameter_stats
from nnet.components.updatable import UpdatableComponent
from nnet.devices import Expr, Matrix, assign, kernel, where
from nnet.indexes import Keys
from nnet.optim.gradients import Fisher, RowSum

_TRAINED = Property.SIMPLE | Property.UPDATABLE | IN_PLACE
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
def _scale_gradients(y: Expr, dy: Expr, scale: Expr, offset: Expr) -> Expr:
    return (y - offset) / _nonzero(scale) * dy


def _drawn(options: Options, dim: int, mean: float, prefix: str = "param") -> Any:
    return options.normal((dim,), options.number(f"{prefix}-stddev", 0.0), options.number(f"{prefix}-mean", mean))


def _range_details(name: str, values: Matrix) -> list[str]:
    return [f"{name}-min={values.numpy().min():g}", f"{name}-max={values.numpy().max():g}"]


def _random_blocks(rng: np.random.Generator) -> dict[str, Any]:
    block_dim = rng.integers(1, 40)
    return {"dim": block_dim * rng.integers(1, 4), "block_dim": block_dim, "use_natural_gradient": rng.random() < 0.7}


class FixedScaleComponent(Component):
    """y = x * scales, which are not trained."""

    scales: Matrix = field("Scales", VECTOR)

    @property
    def input_dim(self) -> int:
        return self.scales.cols

    def initialize(self, options: Options) -> None:
        if "scales" in options:
            values = options.vector("scales")
        else:
            values = options.normal((options.dim("dim"),), float("scale" not in options), options.number("scale", 0.0))
        self.scales = self.device.matrix(values)

    def details(self) -> list[str]:
        return super().details() + parameter_stats("scales", self.scales, mean=True)

    @kernel
    @staticmethod
    def function(x: Expr, scales: Expr) -> Expr:
        return x * scales

    @classmethod
    def random_config(cls, rng: np.random.Generator) -> dict[str, Any]:
        return {"dim": rng.integers(1, 70)} | ({"scale": 0.5} if rng.random() < 0.3 else {})


class FixedBiasComponent(Component):
    """y = x + bias, which is not trained."""

    bias: Matrix = field("Bias", VECTOR)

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

    @classmethod
    def random_config(cls, rng: np.random.Generator) -> dict[str, Any]:
        return {"dim": rng.integers(1, 70)}


class PerElementScaleComponent(UpdatableComponent):
    """y = x * scales, with one trained scale per column."""

    scales: Matrix = parameter("Params", VECTOR)
    _is_gradient = legacy("IsGradient", BOOL, into="is_gradient")
    file_key = "vector"

    @property
    def input_dim(self) -> int:
        return self.scales.cols

    def initialize(self, options: Options) -> None:
        given = self.file_key in options
        self.scales = self.device.matrix(
            options.vector(self.file_key) if given else _drawn(options, options.dim("dim"), 1)
        )
        self.require(options.integer("dim", self.input_dim) == self.input_dim, "dim disagrees with the vector")

    def details(self) -> list[str]:
        stats = parameter_stats("scales", self.scales, mean=True)
        return super().details() + _range_details("scales", self.scales) + stats

    @kernel
    @staticmethod
    def function(x: Expr, scales: Expr) -> Expr:
        return x * scales

    @classmethod
    def random_config(cls, rng: np.random.Generator) -> dict[str, Any]:
        return {"dim": rng.integers(1, 70), "param_stddev": rng.choice([0.1, 1])}


class NaturalGradientPerElementScaleComponent(PerElementScaleComponent):
    """y = x * scales, trained with the natural gradient."""

    _is_gradient = repeated("IsGradient", BOOL, "is_gradient")
    rank: int = field("Rank", INT, 8)
    update_period: int = field("UpdatePeriod", INT, 10)
    num_samples_history: float = field("NumSamplesHistory", FLOAT, 2000.0)
    alpha: float = field("Alpha", FLOAT, 4.0)
    _max_change_per_minibatch = legacy("MaxChangePerMinibatch", FLOAT)
    file_key = "scales"

    def _settings(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ("rank", "update_period", "num_samples_history", "alpha")}

    def check(self) -> None:
        self.require(
            min(self.rank, self.update_period, self.num_samples_history) > 0,
            "rank, period and history must be positive",
        )
        self.require(self.alpha >= 0, "alpha cannot be negative")

    def details(self) -> list[str]:
        return super().details() + [f"{name.replace('_', '-')}={value:g}" for name, value in self._settings().items()]

    def _fisher(self, name: str) -> Fisher:
        return Fisher(name, **self._settings())


class PerElementOffsetComponent(UpdatableComponent):
    """y = x + offsets, which are trained. Blocks of `block-dim` columns share them."""

    offsets: Matrix = parameter("Offsets", VECTOR)
    _is_gradient = legacy("IsGradient", BOOL, into="is_gradient")
    dim: int = field("Dim", INT, key=False, absent=lambda self: self.offsets.cols)
    use_natural_gradient: bool = field("UseNaturalGradient", BOOL, True, absent=True)

    @property
    def properties(self) -> Property:
        blocked = Property.INPUT_CONTIGUOUS | Property.OUTPUT_CONTIGUOUS
        return _TRAINED if self.dim == self.offsets.cols else _TRAINED | blocked

    def initialize(self, options: Options) -> None:
        if "vector" in options:
            self.offsets = self.device.matrix(options.vector("vector"))
        else:
            self.offsets = self.device.matrix(_drawn(options, options.dim("block-dim", options.dim("dim")), 0))
        self.dim = options.dim("dim", self.offsets.cols)

    def check(self) -> None:
        self.require(self.offsets.size and self.dim % self.offsets.cols == 0, "block-dim must divide dim")

    def details(self) -> list[str]:
        items = [*super().details(), *_range_details("offsets", self.offsets), f"block-dim={self.offsets.cols}"]
        items.append(f"use-natural-gradient={self.use_natural_gradient}".lower())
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
    def random_config(cls, rng: np.random.Generator) -> dict[str, Any]:
        return _random_blocks(rng) | {"param_stddev": 1}


class ScaleAndOffsetComponent(UpdatableComponent):
    """y = x * scales + offsets, both trained. Blocks of `block-dim` columns share them."""

    dim: int = field("Dim", INT)
    scales: Matrix = parameter("Scales", VECTOR)
    offsets: Matrix = parameter("Offsets", VECTOR)
    use_natural_gradient: bool = field("UseNaturalGradient", BOOL, True)
    rank: int = field("Rank", INT, 20)
    update_period = 1  # Kaldi's config line sets 4, but no file keeps that, so its trainer never sees it

    @property
    def properties(self) -> Property:
        flags = _TRAINED | Property.BACKPROP_NEEDS_OUTPUT
        return flags if self.dim == self.scales.cols else flags | Property.INPUT_CONTIGUOUS | Property.OUTPUT_CONTIGUOUS

    def initialize(self, options: Options) -> None:
        width = options.dim("block-dim", options.dim("dim"))
        self.scales, self.offsets = self.device.matrix(np.ones(width)), self.device.matrix(np.zeros(width))

    def check(self) -> None:
        self.require(self.scales.size and self.dim % self.scales.cols == 0, "block-dim must divide dim")
        self.require(self.scales.cols == self.offsets.cols, "it needs as many offsets as scales")
        self.require(self.rank > 0, "rank must be positive")

    def details(self) -> list[str]:
        items = [*super().details(), f"rank={self.rank}"]
        items += [f"block-size={self.scales.cols}"] * (self.scales.cols != self.dim)
        return items + parameter_stats("scales", self.scales, True) + parameter_stats("offsets", self.offsets, True)

    def propagate(self, x: Matrix, y: Matrix, call: Call) -> None:
        _scaled_and_shifted(x.blocks(self.scales.cols), self.scales, self.offsets, out=y.blocks(self.scales.cols))

    def backprop(self, x: Matrix, y: Matrix, dy: Matrix, dx: Matrix | None, to_update: Self | None, call: Call) -> None:
        width = self.scales.cols
        dy, gradients = dy.blocks(width), None
        if to_update:
            gradients = self.device.empty(*dy.shape)
            _scale_gradients(y.blocks(width), dy, self.scales, self.offsets, out=gradients)
            to_update._update("offsets", dy)
        if dx:
            assign(dx.blocks(width), dy, self.scales)
        if to_update and gradients:
            to_update._update("scales", gradients)

    def _update(self, name: str, gradients: Matrix) -> None:
        fisher = Fisher(name, self.rank, self.update_period) if self.use_natural_gradient else None
        self.add_gradient(RowSum(getattr(self, name), gradients, fisher))

    @classmethod
    def random_config(cls, rng: np.random.Generator) -> dict[str, Any]:
        return _random_blocks(rng) | {"rank": rng.choice([3, 20])}


class ConstantOutput(UpdatableComponent, registered=False):
    """Every row of y is `output`, which is trained if `is-updatable`."""

    output: Matrix
    is_updatable: bool
    use_natural_gradient: bool

    @property
    def output_dim(self) -> int:
        return self.output.cols

    def initialize(self, options: Options) -> None:
        self.output = self.device.matrix(_drawn(options, options.dim("output-dim"), 0, "output"))

    def _details(self, dims: list[str]) -> list[str]:
        flags = [f"is-updatable={self.is_updatable}", f"use-natural-gradient={self.use_natural_gradient}"]
        items = [*super().details(), self.type, *dims, f"output-dim={self.output_dim}", *map(str.lower, flags)]
        return items + parameter_stats("output", self.output, mean=True)

    def parameters(self) -> dict[str, Matrix]:
        return super().parameters() if self.is_updatable else {}

    def _scale(self, factor: float, roles: tuple[Role, ...]) -> None:
        if self.is_updatable:
            super()._scale(factor, roles)

    def add(self, alpha: float, other: Self) -> None:
        if self.is_updatable:
            super().add(alpha, other)

    def propagate(self, x: Matrix, y: Matrix, call: Call) -> None:
        assign(y, self.output)

    def backprop(self, x: Matrix, y: Matrix, dy: Matrix, dx: Matrix | None, to_update: Self | None, call: Call) -> None:
        if to_update and to_update.is_updatable:
            fisher = Fisher("output", rank=40) if to_update.use_natural_gradient else None
            to_update.add_gradient(RowSum(to_update.output, dy, fisher))

    @classmethod
    def random_config(cls, rng: np.random.Generator) -> dict[str, Any]:
        flags = {"is_updatable": rng.random() < 0.7, "use_natural_gradient": rng.random() < 0.7}
        return flags | {"output_dim": rng.integers(1, 70), "output_stddev": 1}


class ConstantFunctionComponent(ConstantOutput):
    """Outputs a trained vector at every frame of its input, whose values it ignores."""

    input_dim: int = field("InputDim", INT)
    output: Matrix = parameter("Output", VECTOR)
    is_updatable: bool = field("IsUpdatable", BOOL, True)
    use_natural_gradient: bool = field("UseNaturalGradient", BOOL, True)

    @property
    def properties(self) -> Property:
        flags = Property.SIMPLE | Property.BACKPROP_ADDS | Property(Property.UPDATABLE * self.is_updatable)
        return flags | Property.PROPAGATE_IN_PLACE if self.input_dim == self.output_dim else flags

    def details(self) -> list[str]:
        return self._details([f"input-dim={self.input_dim}"])

    @classmethod
    def random_config(cls, rng: np.random.Generator) -> dict[str, Any]:
        config = super().random_config(rng)
        return config | {"input_dim": rng.choice([config["output_dim"], 7])}


class ConstantComponent(ConstantOutput):
    """Outputs a trained vector at any frame, and reads no input."""

    output: Matrix = parameter("Output", VECTOR)
    is_updatable: bool = field("IsUpdatable", BOOL, True)
    use_natural_gradient: bool = field("UseNaturalGradient", BOOL, True)

    @property
    def properties(self) -> Property:
        return Property(Property.UPDATABLE * self.is_updatable)

    @property
    def input_dim(self) -> int:
        return self.output_dim

    def details(self) -> list[str]:
        return self._details([])

    def needs(self, outputs: Keys) -> Keys:
        return np.empty((len(outputs), 0), np.int64)
