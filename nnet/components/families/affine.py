"""y = x W^T + b, in its several forms."""

from __future__ import annotations

import numpy as np

from nnet.components.config_keys import config_key
from nnet.components.contract.across_time import ReadsOffsets
from nnet.components.contract.call import Call
from nnet.components.contract.flags import Property
from nnet.components.contract.protocols import LinearMap
from nnet.components.contract.updatable import UpdatableComponent
from nnet.components.fields import BOOL, DOUBLE, FLOAT, INT, INTS, MATRIX, UNSAVED, VECTOR, field, legacy, parameter
from nnet.components.options import Keywords, Options
from nnet.components.summary import parameter_stats, settings, weight_stats
from nnet.devices import Matrix, Spliced
from nnet.optim.gradients import Fisher, OuterProduct

Fishers = tuple[Fisher, Fisher]  # for the natural gradient: that of x, and that of dy

_TRAINED = Property.UPDATABLE | Property.BACKPROP_NEEDS_INPUT | Property.BACKPROP_ADDS
_UNLESS_MATRIX = "required, unless there is a matrix"
_MATRIX_WITH_BIAS = "a file or an array to start from, whose last column is the bias"
_RANK_IN = "which means half of the weights' columns, up to 20"
_RANK_OUT = "which means half of output-dim, up to 80"


def _take_matrix(component: LinearMap, options: Options, with_bias: bool = True) -> None:
    matrix = options.matrix("matrix")
    component.linear_params = component.device.matrix(matrix[:, :-1] if with_bias else matrix)
    component.bias_params = component.device.matrix(matrix[:, -1] if with_bias else [])
    for key, dim in (("input-dim", component.input_dim), ("output-dim", component.output_dim)):
        component.require(options.integer(key, dim) == dim, f"{key} disagrees with the matrix, which gives {dim}")


def _random_weights(options: Options, columns: int) -> np.ndarray:
    stddev = options.number("param-stddev", -1.0)
    return options.normal((options.dim("output-dim"), columns), stddev if stddev >= 0 else columns**-0.5)


def _random_bias(options: Options) -> np.ndarray:
    return options.normal((options.dim("output-dim"),), options.number("bias-stddev"), options.number("bias-mean"))


def _chosen_ranks(rank_in: int, rank_out: int, weights: Matrix) -> tuple[int, int]:
    if rank_in < 0:
        rank_in = min(20, (weights.cols + 1) // 2)
    if rank_out < 0:
        rank_out = min(80, (weights.rows + 1) // 2)
    return rank_in, rank_out


def _check_fishers(component: LinearMap, fishers: Fishers) -> None:
    for fisher in fishers:
        component.require(fisher.rank > 0 and fisher.update_period > 0, "ranks and period must be positive")
        component.require(fisher.alpha >= 0, "alpha cannot be negative")
        component.require(0 < fisher.num_samples_history < 1e6, "num-samples-history must be between 0 and 1e6")


def _bias_details(component: LinearMap) -> list[str]:
    return parameter_stats("bias", component.bias, mean=True) if component.bias else settings(has_bias=False)


def _constraint_details(component: LinearMap) -> list[str]:
    constraint = component.orthonormal_constraint
    return settings(orthonormal_constraint=constraint) if constraint else []


def _fisher_details(fishers: Fishers) -> list[str]:
    of_x, of_dy = fishers
    ranks = settings(rank_in=of_x.rank, rank_out=of_dy.rank)
    return ranks + settings(num_samples_history=of_x.num_samples_history, update_period=of_x.update_period)


def _random_dims(rng: np.random.Generator) -> Keywords:
    return {"input_dim": rng.integers(1, 70), "output_dim": rng.integers(1, 70)}


def _random_training(rng: np.random.Generator) -> Keywords:
    return {
        "rank_in": rng.choice([-1, 3]),
        "num_samples_history": rng.choice([500, 2000]),
        "orthonormal_constraint": rng.choice([0, 1, -1]),
        "max_change": rng.choice([0, 0.75]),
        "l2_regularize": rng.choice([0, 0.01]),
        "learning_rate_factor": rng.choice([1, 0.5]),
    }


class FixedAffineComponent(LinearMap):
    """An affine transform that is not trained, such as an LDA matrix."""

    properties = Property.SIMPLE | Property.BACKPROP_ADDS
    linear_params: Matrix = field("LinearParams", MATRIX)
    bias_params: Matrix = field("BiasParams", VECTOR)
    _matrix = config_key(about="a file or an array, whose last column is the bias; by default random")
    _input_dim = config_key(about=_UNLESS_MATRIX)
    _output_dim = config_key(about=_UNLESS_MATRIX)

    def initialize(self, options: Options) -> None:
        if "matrix" in options:
            _take_matrix(self, options)
        else:
            shape = options.dim("output-dim"), options.dim("input-dim")
            self.linear_params = self.device.matrix(options.normal(shape))
            self.bias_params = self.device.matrix(options.normal(shape[:1]))

    def details(self) -> list[str]:
        return super().details() + parameter_stats("linear-params", self.linear_params) + _bias_details(self)

    @classmethod
    def random_config(cls, rng: np.random.Generator) -> Keywords:
        return _random_dims(rng)


class TrainedAffineMap(LinearMap, UpdatableComponent, registered=False):
    """A trained linear map of each frame by itself."""

    properties = Property.SIMPLE | _TRAINED
    _input_dim = config_key(about=_UNLESS_MATRIX)
    _output_dim = config_key(about=_UNLESS_MATRIX)
    _matrix = config_key(about=_MATRIX_WITH_BIAS)
    _param_stddev = config_key(about="by default 1 / sqrt(input-dim)")
    _bias_stddev = config_key(1.0)
    _bias_mean = config_key(0.0)

    def initialize(self, options: Options) -> None:
        if "matrix" in options:
            _take_matrix(self, options)
        else:
            self.linear_params = self.device.matrix(_random_weights(options, options.dim("input-dim")))
            self.bias_params = self.device.matrix(_random_bias(options))

    def _fishers(self) -> Fishers | None:
        return None

    def _update(self, x: Matrix | Spliced, dy: Matrix, call: Call) -> None:
        if self.learning_rate:
            self.add_gradient(OuterProduct(self.linear_params, self.bias, Spliced.of(x), dy, self._fishers()))

    @classmethod
    def random_config(cls, rng: np.random.Generator) -> Keywords:
        return _random_dims(rng)


class AffineComponent(TrainedAffineMap):
    """y = x W^T + b, trained with the plain gradient."""

    linear_params: Matrix = parameter("LinearParams")
    bias_params: Matrix = parameter("BiasParams", VECTOR)
    _is_gradient = legacy("IsGradient", BOOL, into="is_gradient")
    orthonormal_constraint: float = field("OrthonormalConstraint", FLOAT, 0.0, omit=True)

    def details(self) -> list[str]:
        weights = weight_stats("linear-params", self.linear_params)
        return super().details() + _constraint_details(self) + weights + _bias_details(self)


class NaturalGradientMap(TrainedAffineMap, registered=False):
    """Trained with the natural gradient: a low-rank Fisher matrix on the input side, and one on the output side."""

    rank_in: int
    rank_out: int
    alpha: float
    num_samples_history: float
    update_period: int

    def check(self) -> None:
        super().check()
        _check_fishers(self, self._fishers())

    def _fishers(self) -> Fishers:
        shared = self.update_period, self.alpha, self.num_samples_history
        return Fisher("in", self.rank_in, *shared), Fisher("out", self.rank_out, *shared)

    @classmethod
    def random_config(cls, rng: np.random.Generator) -> Keywords:
        return _random_dims(rng) | _random_training(rng)


class NaturalGradientAffineComponent(NaturalGradientMap):
    """y = x W^T + b, trained with the natural gradient."""

    linear_params: Matrix = parameter("LinearParams")
    bias_params: Matrix = parameter("BiasParams", VECTOR)
    rank_in: int = field("RankIn", INT, -1, about=_RANK_IN)
    rank_out: int = field("RankOut", INT, -1, about=_RANK_OUT)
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
        self.rank_in, self.rank_out = _chosen_ranks(self.rank_in, self.rank_out, self.linear_params)

    def details(self) -> list[str]:
        items = super().details() + _constraint_details(self)
        items += weight_stats("linear-params", self.linear_params) + _bias_details(self)
        return items + _fisher_details(self._fishers()) + settings(alpha=self.alpha)


class LinearComponent(NaturalGradientMap):
    """y = x W^T. As in Kaldi, it trains with the natural gradient whatever `use-natural-gradient` says."""

    properties = Property.SIMPLE | Property.PROPAGATE_ADDS | _TRAINED
    linear_params: Matrix = parameter("Params")
    bias_params: Matrix = field(UNSAVED, VECTOR, ())
    orthonormal_constraint: float = field("OrthonormalConstraint", FLOAT, 0.0, omit=True)
    use_natural_gradient: bool = field("UseNaturalGradient", BOOL, True)
    rank_in: int = field("RankInOut", INT, -1, about=_RANK_IN)
    rank_out: int = field(None, INT, -1, about=_RANK_OUT)
    alpha: float = field("Alpha", FLOAT, 4.0)
    num_samples_history: float = field("NumSamplesHistory", FLOAT, 2000.0)
    update_period: int = field("UpdatePeriod", INT, 4)
    _matrix = config_key(about="a file or an array to start from")
    _bias_stddev = _bias_mean = None  # type: ignore[assignment]  # it has no such keys

    def initialize(self, options: Options) -> None:
        if "matrix" in options:
            _take_matrix(self, options, with_bias=False)
        else:
            self.linear_params = self.device.matrix(_random_weights(options, options.dim("input-dim")))
        self.rank_in, self.rank_out = _chosen_ranks(self.rank_in, self.rank_out, self.linear_params)

    def details(self) -> list[str]:
        items = super().details() + weight_stats("params", self.linear_params) + _constraint_details(self)
        items += settings(use_natural_gradient=self.use_natural_gradient)
        return items + _fisher_details(self._fishers()) + settings(alpha=self.alpha)


class TdnnComponent(ReadsOffsets, LinearMap, UpdatableComponent):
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
    rank_in: int = field("RankInOut", INT, -1, about=_RANK_IN)
    rank_out: int = field(None, INT, -1, about=_RANK_OUT)
    _input_dim = config_key()
    _output_dim = config_key()
    _use_bias = config_key(True)
    _param_stddev = config_key(about="by default 1 / sqrt(input-dim * the number of offsets)")
    _bias_stddev = config_key(1.0)
    _bias_mean = config_key(0.0)
    update_period = 4  # which neither a config line nor a file can change

    @property
    def properties(self) -> Property:
        flags = _TRAINED | Property.REORDERS_INDEXES
        return flags if self.bias else flags | Property.PROPAGATE_ADDS

    @property
    def input_dim(self) -> int:
        return self.linear_params.cols // len(self.time_offsets)

    def initialize(self, options: Options) -> None:
        self.require(self.time_offsets, "time-offsets is empty")
        columns = options.dim("input-dim") * len(self.time_offsets)
        self.linear_params = self.device.matrix(_random_weights(options, columns))
        bias = _random_bias(options)  # Kaldi takes its keys even if there is no bias
        self.bias_params = self.device.matrix(bias if options.boolean("use-bias") else [])
        self.rank_in, self.rank_out = _chosen_ranks(self.rank_in, self.rank_out, self.linear_params)

    def check(self) -> None:
        super().check()
        _check_fishers(self, self._fishers())
        self.require(self.time_offsets, "time-offsets is empty")
        self.require(self.linear_params.cols % len(self.time_offsets) == 0, "the weights do not fit the time offsets")

    def details(self) -> list[str]:
        items = super().details() + _constraint_details(self)
        items += settings(time_offsets=",".join(map(str, self.time_offsets)))
        items += weight_stats("linear-params", self.linear_params) + _bias_details(self)
        if not self.use_natural_gradient:
            return items + settings(use_natural_gradient=False)
        return items + _fisher_details(self._fishers()) + settings(alpha_in=self.alpha_in, alpha_out=self.alpha_out)

    def _spliced(self, x: Matrix, rows: int, call: Call) -> Spliced:  # type: ignore[override]  # it is not SIMPLE
        starts = range(0, self.linear_params.cols, x.cols)
        return Spliced(rows, self.linear_params.cols, list(zip(starts, call.layout.views(x))))

    def _fishers(self) -> Fishers:
        return (
            Fisher("in", self.rank_in, self.update_period, self.alpha_in, self.num_samples_history),
            Fisher("out", self.rank_out, self.update_period, self.alpha_out, self.num_samples_history),
        )

    def _update(self, x: Matrix, dy: Matrix, call: Call) -> None:  # type: ignore[override]
        if self.learning_rate:
            fishers = self._fishers() if self.use_natural_gradient else None
            self.add_gradient(OuterProduct(self.linear_params, self.bias, self._spliced(x, dy.rows, call), dy, fishers))

    @classmethod
    def random_config(cls, rng: np.random.Generator) -> Keywords:
        return {
            **_random_dims(rng),
            **_random_training(rng),
            "time_offsets": sorted(rng.choice(np.arange(-3, 4), rng.integers(1, 4), replace=False)),
            "use_bias": rng.random() < 0.5,
            "use_natural_gradient": rng.random() < 0.7,
            "alpha_out": rng.choice([2, 4]),
        }
