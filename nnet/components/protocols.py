"""All that the rest of nnet may ask of a component beyond its flags. Ask with `isinstance`.

`across_time` has two more: `ReadsOffsets` and `ReadsWindow`.
"""

from __future__ import annotations

from typing import Any, ClassVar, Protocol, runtime_checkable

from nnet.components.base import Component, defining_class
from nnet.devices import Matrix


@runtime_checkable
class HasTestMode(Protocol):
    """In test mode it does in training what it does at inference. A field of this name declares it."""

    test_mode: bool


@runtime_checkable
class HasDropout(Protocol):
    """Edits and the dropout schedule set its proportion. A field of this name declares it."""

    dropout_proportion: float


class RunningStatistics(Component, registered=False):
    """Its stored statistics decide its output at inference and in test mode, as batch-norm's do.

    So the trainer lets them decay at each step, and computes them afresh at the end.
    """

    test_mode: bool


class LinearMap(Component, registered=False):
    """It multiplies by `linear_params`, and adds `bias_params` unless that is empty.

    If it `is_plain`, it does nothing else, and its x and dx may be `Spliced`. The executor then copies no Append
    together, and in a recurrence it multiplies the columns that come from outside for all frames at once.
    """

    linear_params: Matrix
    bias_params: Matrix
    orthonormal_constraint: float = 0.0  # the trainer keeps W / this semi-orthogonal; if negative, at any scale
    is_plain: ClassVar[bool] = False

    def __init_subclass__(cls, registered: bool = True) -> None:
        super().__init_subclass__(registered)
        cls.is_plain = cls.is_plain and _speaks_for(cls, "is_plain", "propagate", "backprop")

    @property
    def bias(self) -> Matrix | None:
        return self.bias_params if self.bias_params.size else None


class Container(Component, registered=False):
    """It is made of other components, which hold its parameters and statistics."""

    children: list[Component]


class OnnxGraph(Protocol):
    def __call__(self, op: str, *inputs: Any, **attributes: Any) -> str:
        """Add an operator, and give the name of its output. An input is such a name, a number or an array."""


class ExportsItself(Component, registered=False):
    """It writes its own ONNX operators, where running its propagate on symbols would fail or be slow."""

    export_is_current: ClassVar[bool] = False  # not in a subclass that changes propagate and leaves export

    def __init_subclass__(cls, registered: bool = True) -> None:
        super().__init_subclass__(registered)
        cls.export_is_current = _speaks_for(cls, "export", "propagate", "function")

    def export(self, graph: OnnxGraph, inputs: list[str]) -> str:
        """From its input as a tensor [rows, input-dim], or one for each offset, to its output in row order."""
        raise NotImplementedError


def _speaks_for(cls: type, promise: str, *methods: str) -> bool:
    """Whether no subclass has redefined the methods since the promise about them was made."""
    return all(issubclass(defining_class(cls, promise), defining_class(cls, method)) for method in methods)


def leaves(component: Component) -> list[Component]:
    """The component itself, or the children of a container."""
    return component.children if isinstance(component, Container) else [component]
