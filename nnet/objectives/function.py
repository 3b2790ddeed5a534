"""A user's objective: a function of numpy arrays."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import SupportsFloat, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from nnet.devices import Matrix
from nnet.errors import ConfigError, TrainingError
from nnet.objectives.base import Supervision, Term
from nnet.objectives.targets import TargetRows, live_rows

# From rows of outputs and their targets to the sum to maximise, and its derivative by the outputs.
ObjectiveFunction: TypeAlias = Callable[[np.ndarray, np.ndarray], tuple[SupportsFloat, ArrayLike]]


class FunctionCriterion:
    """The function gets copies, without the rows of padding. Labels come as a vector of integers."""

    takes_any_targets = True

    def __init__(self, function: ObjectiveFunction) -> None:
        self._function = function
        self.name = _name_of(function)
        self._has_labels: bool | None = None  # whether the function has been given labels, or dense rows

    def allows_padding(self, are_labels: bool) -> bool:
        return are_labels

    def __call__(self, output: str, y: Matrix, supervision: Supervision[TargetRows], dy: Matrix | None) -> Term:
        live = live_rows(supervision.target)
        derivative = np.zeros(y.shape, y.device.dtype)
        value = 0.0
        if live.any():
            rows = y.numpy()[live]
            if not np.isfinite(rows).all():  # the function is not to blame
                raise TrainingError(f"NaN or infinity in the output '{output}'; try a lower learning rate")
            result = self._function(rows, self._plain_targets(supervision.target, live))
            value, derivative[live] = self._checked(result, rows.shape)
        if dy is not None:
            dy.set(derivative)
        return Term(y.device.matrix([[value]]), float(live.sum()))

    def _plain_targets(self, targets: TargetRows, live: np.ndarray) -> np.ndarray:
        """The targets as labels or as dense rows, in the same form for all minibatches."""
        if isinstance(targets, np.ndarray):
            return targets.copy()
        are_labels = bool(len(targets.columns) == live.sum() and (targets.values == 1).all())
        if self._has_labels is None:
            self._has_labels = are_labels
        if self._has_labels and not are_labels:
            cause = "these targets have weights, or several labels in a row"
            raise ConfigError(f"the objective {self.name}(y, target) has been given plain labels so far, but {cause}")
        return targets.columns.astype(np.int64) if self._has_labels else targets.to_dense()[live]

    def _checked(self, result: object, shape: tuple[int, ...]) -> tuple[float, np.ndarray]:
        who = f"the objective {self.name}(y, target)"
        if not isinstance(result, tuple | list) or len(result) != 2:
            raise ConfigError(f"{who} must return a pair (value, derivative), not {type(result).__name__}")
        value, derivative = np.asarray(result[0]), np.asarray(result[1])
        if value.size != 1 or value.dtype.kind not in "fiu":
            found = f"{value.dtype} of shape {value.shape}"
            raise ConfigError(f"{who} must return one number as its value, the sum over the rows, not {found}")
        if derivative.shape != shape or derivative.dtype.kind not in "fiu":
            found = f"{derivative.dtype} of shape {derivative.shape}"
            raise ConfigError(f"{who} must return a derivative of y's shape, {shape}, not {found}")
        for part, numbers in (("value", value), ("derivative", derivative)):
            if not (np.abs(numbers) <= np.finfo(np.float32).max).all():
                raise TrainingError(f"{who} returned NaN or infinity in its {part}")
        return float(value.item()), derivative


def _name_of(function: Callable[..., object]) -> str:
    """The name that a resumed run must match. A partial's name includes its plain arguments."""
    if not isinstance(function, partial):
        return getattr(function, "__name__", type(function).__name__)
    arguments = [*enumerate(function.args), *function.keywords.items()]
    plain = [f"{name}={value!r}" for name, value in arguments if isinstance(value, int | float | str)]
    return f"{_name_of(function.func)}[{', '.join(plain)}]"
