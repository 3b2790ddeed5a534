"""Components whose output is a trained vector, whatever their input."""

from __future__ import annotations

from typing import Self

import numpy as np

from nnet.components.config_keys import config_key
from nnet.components.contract.call import Call
from nnet.components.contract.flags import Property
from nnet.components.contract.updatable import UpdatableComponent
from nnet.components.fields import BOOL, INT, VECTOR, Role, field, parameter
from nnet.components.options import Keywords, Options
from nnet.components.summary import parameter_stats
from nnet.devices import Matrix, assign
from nnet.indexes import Keys
from nnet.optim.gradients import Fisher, RowSum


class ConstantOutput(UpdatableComponent, registered=False):
    """Every row of y is `output`, which is trained if `is-updatable`."""

    output: Matrix
    is_updatable: bool
    use_natural_gradient: bool
    _output_dim = config_key()
    _output_mean = config_key(0.0)
    _output_stddev = config_key(0.0)

    @property
    def output_dim(self) -> int:
        return self.output.cols

    def initialize(self, options: Options) -> None:
        stddev, mean = options.number("output-stddev"), options.number("output-mean")
        self.output = self.device.matrix(options.normal((options.dim("output-dim"),), stddev, mean))

    def _output_details(self) -> list[str]:
        items = self._info_of("output_dim", "is_updatable", "use_natural_gradient")
        return items + parameter_stats("output", self.output, mean=True)

    def parameters(self) -> dict[str, Matrix]:
        return super().parameters() if self.is_updatable else {}

    def _scale_fields(self, factor: float, roles: tuple[Role, ...]) -> None:
        if self.is_updatable:
            super()._scale_fields(factor, roles)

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
    def random_config(cls, rng: np.random.Generator) -> Keywords:
        flags: Keywords = {"is_updatable": rng.random() < 0.7, "use_natural_gradient": rng.random() < 0.7}
        return flags | {"output_dim": rng.integers(1, 70), "output_stddev": 1}


class ConstantFunctionComponent(ConstantOutput):
    """Outputs a trained vector at every frame of its input, whose values it ignores."""

    input_dim: int = field("InputDim", INT)
    output: Matrix = parameter("Output", VECTOR)
    is_updatable: bool = field("IsUpdatable", BOOL, True)
    use_natural_gradient: bool = field("UseNaturalGradient", BOOL, True)

    @property
    def properties(self) -> Property:
        flags = Property.SIMPLE | Property.BACKPROP_ADDS
        if self.is_updatable:
            flags |= Property.UPDATABLE
        if self.input_dim == self.output_dim:
            flags |= Property.PROPAGATE_IN_PLACE
        return flags

    def details(self) -> list[str]:
        """Kaldi prints the type and the dims twice."""
        return [*super().details(), self.type, *self._info_of("input_dim"), *self._output_details()]

    @classmethod
    def random_config(cls, rng: np.random.Generator) -> Keywords:
        config = super().random_config(rng)
        return config | {"input_dim": config["output_dim"] if rng.random() < 0.5 else 7}


class ConstantComponent(ConstantOutput):
    """Outputs a trained vector at any frame, and reads no input."""

    output: Matrix = parameter("Output", VECTOR)
    is_updatable: bool = field("IsUpdatable", BOOL, True)
    use_natural_gradient: bool = field("UseNaturalGradient", BOOL, True)

    @property
    def properties(self) -> Property:
        return Property.UPDATABLE if self.is_updatable else Property(0)

    @property
    def input_dim(self) -> int:
        return self.output_dim

    def details(self) -> list[str]:
        return [*super().details(), self.type, *self._output_details()]

    def needs(self, outputs: Keys) -> Keys:
        return np.empty((len(outputs), 0), np.int64)
