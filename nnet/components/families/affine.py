"""y = x W^T + b, in its several forms."""

from __future__ import annotations

from typing import Any, Self

import numpy as np

from nnet.components.across_time import ReadsOffsets
from nnet.components.call import Call
from nnet.components.fields import BOOL, DOUBLE, FLOAT, INT, INTS, MATRIX, UNSAVED, VECTOR, field, legacy, parameter
from nnet.components.flags import Property
from nnet.components.options import Options
from nnet.components.protocols import LinearMap
from nnet.components.summary import parameter_stats
from nnet.components.updatable import UpdatableComponent
from nnet.devices import Expr, Matrix, Spliced, column_sum, kernel
from nnet.optim.gradients import Fisher, OuterProduct

_TRAINED = Property.UPDATABLE | Property.BACKPROP_NEEDS_INPUT | Property.BACKPROP_ADDS


@kernel
def bias_gradient(dy: Expr, rate: Expr) -> Expr:
    return column_sum(dy * rate)


class Affine(LinearMap, registered=False):
    """y = x W^T + b, where b may be empty."""

    is_plain = True

    @property
    def input_dim(self) -> int:
        return self.linear_params.cols

    @property
    def output_dim(self) -> int:
        return self.linear_params.rows

    def check(self) -> None:
        super().check()
        found = self.bias_params.cols
        without = Property.PROPAGATE_ADDS in self.properties
        self.require(without or found == self.output_dim, f"{found} biases do not fit {self.output_dim} outputs")

    def bias_details(self) -> list[str]:
        return parameter_stats("bias", self.bias, mean=True) if self.bias else ["has-bias=false"]

    def spliced(self, x: Matrix | Spliced, rows: int, call: Call) -> Spliced:
        """What multiplies the weights."""
        return Spliced.of(x)

    def propagate(self, x: Matrix | Spliced, y: Matrix, call: Call) -> None:
        self.spliced(x, y.rows, call).project(y, self.linear_params, plus=self.bias or y)

    def backprop(self, x: Any, y: Matrix, dy: Matrix, dx: Any, to_update: Self | None, call: Call) -> None:
        if dx is not None:
            self.spliced(dx, dy.rows, call).add_product(dy, self.linear_params)
        if isinstance(to_update, TrainedLinearMap) and to_update.learning_rate:
            to_update.update(self.spliced(x, dy.rows, call), dy)

    def take_matrix(self, options: Options, with_bias: bool = True) -> None:
        """Start from `matrix=`, whose last column is the bias."""
        matrix = options.matrix("matrix")
        self.linear_params = self.device.matrix(matrix[:, :-1] if with_bias else matrix)
        self.bias_params = self.device.matrix(matrix[:, -1] if with_bias else [])
        for key, dim in (("input-dim", self.input_dim), ("output-dim", self.output_dim)):
            self.require(options.integer(key, dim) == dim, f"{key} disagrees with the matrix, which gives {dim}")

    @classmethod
    def random_config(cls, rng: np.random.Generator) -> dict[str, Any]:
        return {"input_dim": rng.integers(1, 70), "output_dim": rng.integers(1, 70)}


class FixedAffineComponent(Affine):
    """An affine transform that is not trained, such as an LDA matrix."""

    properties = Property.SIMPLE | Property.BACKPROP_ADDS
    linear_params: Matrix = field("LinearParams", MATRIX)
    bias_params: Matrix = field("BiasParams", VECTOR)

    def initialize(self, options: Options) -> None:
        if "matrix" in options:
            self.take_matrix(options)
        else:
            shape = options.dim("output-dim"), options.dim("input-dim")
            self.linear_params = self.device.matrix(options.normal(shape))
            self.bias_params = self.device.matrix(options.normal(shape[:1]))

    def details(self) -> list[str]:
        return super().details() + parameter_stats("linear-params", self.linear_params) + self.bias_details()


class TrainedLinearMap(Affine, UpdatableComponent, registered=False):
    def draw_weights(self, options: Options, input_dim: int) -> None:
        stddev = options.number("param-stddev", -1.0)
        shape = options.dim("output-dim"), input_dim
        self.linear_params = self.device.matrix(options.normal(shape, stddev if stddev >= 0 else input_dim**-0.5))

    def draw_bias(self, options: Options) -> None:
        stddev, mean = options.number("bias-stddev", 1.0), options.number("bias-mean", 0.0)
        self.bias_params = self.device.matrix(options.normal((self.output_dim,), stddev, mean))

    def initialize(self, options: Options) -> None:
        if "matrix" in options:
            self.take_matrix(options)
        else:
            self.draw_weights(options, options.dim("input-dim"))
            self.draw_bias(options)

    def constraint_details(self) -> list[str]:
        return [f"orthonormal-constraint={self.orthonormal_constraint:g}"] * (self.orthonormal_constraint != 0)

    def weight_details(self, name: str = "linear-params") -> list[str]:
        return parameter_stats(name, self.linear_params, row_norms=True, column_norms=True)

    def fishers(self) -> tuple[Fisher, Fisher] | None:
        """Of the input and of the output's derivative, for the natural gradient."""
        return None

    def update(self, x: Spliced, dy: Matrix) -> None:
        self.add_gradient(OuterProduct(self.linear_params, self.bias, x, dy, self.fishers()))


class AffineComponent(TrainedLinearMap):
    """y = x W^T + b, trained with the plain gradient."""

    properties = Property.SIMPLE | _TRAINED
    linear_params: Matrix = parameter("LinearParams")
    bias_params: Matrix = parameter("BiasParams", VECTOR)
    _is_gradient = legacy("IsGradient", BOOL, into="is_gradient")
    orthonormal_constraint: float = field("OrthonormalConstraint", FLOAT, 0.0, omit=True)

    def details(self) -> list[str]:
        return super().details() + self.constraint_details() + self.weight_details() + self.bias_details()


class PreconditionedLinearMap(TrainedLinearMap, registered=False):
    """Trained with the natural gradient: a low-rank Fisher matrix on the input side, and one on the output side."""

    rank_in: int
    rank_out: int
    alpha: float
    num_samples_history: float
    update_period = 4

    def choose_ranks(self) -> None:
        outputs, inputs = self.linear_params.shape
        self.rank_in = self.rank_in if self.rank_in >= 0 else min(20, (inputs + 1) // 2)
        self.rank_out = self.rank_out if self.rank_out >= 0 else min(80, (outputs + 1) // 2)

    def alphas(self) -> tuple[float, float]:
        return self.alpha, self.alpha

    def check(self) -> None:
        super().check()
        self.require(min(self.rank_in, self.rank_out, self.update_period) > 0, "ranks and period must be positive")
        self.require(min(self.alphas()) >= 0, "alpha cannot be negative")
        self.require(0 < self.num_samples_history < 1e6, "num-samples-history must be between 0 and 1e6")

    def preconditioner_details(self) -> list[str]:
        ranks = [f"rank-in={self.rank_in}", f"rank-out={self.rank_out}"]
        return [*ranks, f"num-samples-history={self.num_samples_history:g}", f"update-period={self.update_period}"]

    def fishers(self) -> tuple[Fisher, Fisher] | None:
        alpha_in, alpha_out = self.alphas()
        return (
            Fisher("in", self.rank_in, self.update_period, alpha_in, self.num_samples_history),
            Fisher("out", self.rank_out, self.update_period, alpha_out, self.num_samples_history),
        )

    @classmethod
    def random_config(cls, rng: np.random.Generator) -> dict[str, Any]:
        return super().random_config(rng) | {
            "rank_in": rng.choice([-1, 3]),
            "num_samples_history": rng.choice([500, 2000]),
            "orthonormal_constraint": rng.choice([0, 1, -1]),
            "max_change": rng.choice([0, 0.75]),
            "l2_regularize": rng.choice([0, 0.01]),
            "learning_rate_factor": rng.choice([1, 0.5]),
        }


class NaturalGradientAffineComponent(PreconditionedLinearMap):
    """y = x W^T + b, trained with the natural gradient."""

    properties = Property.SIMPLE | _TRAINED
    linear_params: Matrix = parameter("LinearParams")
    bias_params: Matrix = parameter("BiasParams", VECTOR)
    rank_in: int = field("RankIn", INT, -1)
    rank_out: int = field("RankOut", INT, -1)
    orthonormal_constraint: float = field("OrthonormalConstraint", FLOAT, 0.0, omit=True)
    update_period: int = field("UpdatePeriod", INT, 4)
    num_samples_history: float = field("NumSamplesHistory", FLOAT, 2000.0)
    alpha: float = field("Alpha", FLOAT, 4.0)
    _max_change_per_sample = legacy("MaxChangePerSample", FLOAT)
    _is_gradient = legacy("IsGradient", BOOL, into="is_gradient")
    _update_count = legacy("UpdateCount", DOUBLE)
    _active_scaling_count = legacy("ActiveScalingCount", DOUBLE)
    _max_change_scale_stats = legacy("MaxChangeScaleStats", DOUBLE)

    def initialize(self, options: Options) -> None:
        super().initialize(options)
        self.choose_ranks()

    def details(self) -> list[str]:
        items = super().details() + self.constraint_details() + self.weight_details() + self.bias_details()
        return [*items, *self.preconditioner_details(), f"alpha={self.alpha:g}"]


class LinearComponent(PreconditionedLinearMap):
    """y = x W^T. As in Kaldi, it trains with the natural gradient whatever `use-natural-gradient` says."""

    properties = Property.SIMPLE | Property.PROPAGATE_ADDS | _TRAINED
    linear_params: Matrix = parameter("Params")
    bias_params: Matrix = field(UNSAVED, VECTOR, ())
    orthonormal_constraint: float = field("OrthonormalConstraint", FLOAT, 0.0, omit=True)
    use_natural_gradient: bool = field("UseNaturalGradient", BOOL, True)
    rank_in: int = field("RankInOut", INT, -1)
    rank_out: int = field(None, INT, -1)
    alpha: float = field("Alpha", FLOAT, 4.0)
    num_samples_history: float = field("NumSamplesHistory", FLOAT, 2000.0)
    update_period: int = field("UpdatePeriod", INT, 4)

    def initialize(self, options: Options) -> None:
        if "matrix" in options:
            self.take_matrix(options, with_bias=False)
        else:
            self.draw_weights(options, options.dim("input-dim"))
        self.choose_ranks()

    def details(self) -> list[str]:
        items = super().details() + self.weight_details("params") + self.constraint_details()
        items.append(f"use-natural-gradient={self.use_natural_gradient}".lower())
        return [*items, *self.preconditioner_details(), f"alpha={self.alpha:g}"]


class TdnnComponent(ReadsOffsets, PreconditionedLinearMap):
    """An affine transform of the input at several time offsets, side by side."""

    time_offsets: list[int] = field("TimeOffsets", INTS)
    linear_params: Matrix = parameter("LinearParams")
    bias_params: Matrix = parameter("BiasParams", VECTOR)
    orthonormal_constraint: float = field("OrthonormalConstraint", FLOAT, 0.0)
    use_natural_gradient: bool = field("UseNaturalGradient", BOOL, True)
    num_samples_history: float = field("NumSamplesHistory", FLOAT, 2000.0)
    alpha_in: float = field("AlphaInOut", FLOAT, 4.0, absent=-1.0)
    alpha_out: float = field(None, FLOAT, 4.0, absent=-1.0)
    _alpha = legacy("Alpha", FLOAT, into="alpha_in alpha_out")
    rank_in: int = field("RankInOut", INT, -1)
    rank_out: int = field(None, INT, -1)

    @property
    def properties(self) -> Property:
        return _TRAINED | Property.REORDERS_INDEXES | (Property(0) if self.bias else Property.PROPAGATE_ADDS)

    @property
    def input_dim(self) -> int:
        return self.linear_params.cols // len(self.time_offsets)

    def alphas(self) -> tuple[float, float]:
        return self.alpha_in, self.alpha_out

    def initialize(self, options: Options) -> None:
        self.require(self.time_offsets, "time-offsets is empty")
        self.draw_weights(options, options.dim("input-dim") * len(self.time_offsets))
        self.draw_bias(options)
        if not options.boolean("use-bias", True):
            self.bias_params = self.device.matrix([])
        self.choose_ranks()

    def check(self) -> None:
        super().check()
        self.require(self.linear_params.cols % len(self.time_offsets) == 0, "the weights do not fit the time offsets")

    def details(self) -> list[str]:
        items = [
            *super().details(),
            *self.constraint_details(),
            "time-offsets=" + ",".join(map(str, self.time_offsets)),
        ]
        items += self.weight_details() + self.bias_details()
        if not self.use_natural_gradient:
            return [*items, "use-natural-gradient=false"]
        return [*items, *self.preconditioner_details(), f"alpha-in={self.alpha_in:g}", f"alpha-out={self.alpha_out:g}"]

    def spliced(self, x: Any, rows: int, call: Call) -> Spliced:
        starts = range(0, self.linear_params.cols, x.cols)
        return Spliced(rows, self.linear_params.cols, list(zip(starts, call.at_offsets(x))))

    def fishers(self) -> tuple[Fisher, Fisher] | None:
        return super().fishers() if self.use_natural_gradient else None

    @classmethod
    def random_config(cls, rng: np.random.Generator) -> dict[str, Any]:
        return super().random_config(rng) | {
            "time_offsets": sorted(rng.choice(np.arange(-3, 4), rng.integers(1, 4), replace=False)),
            "use_bias": rng.random() < 0.5,
            "use_natural_gradient": rng.random() < 0.7,
            "alpha_out": rng.choice([2, 4]),
        }
