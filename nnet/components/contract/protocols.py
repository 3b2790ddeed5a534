"""All that the rest of nnet may ask of a component beyond its flags. Ask with `isinstance`.

`across_time` has two more: `ReadsOffsets` and `ReadsWindow`.
"""

from __future__ import annotations

import inspect
from collections.abc import Mapping
from functools import cache, cached_property, partialmethod
from itertools import chain
from typing import ClassVar, Protocol, Self, runtime_checkable

from numpy.typing import ArrayLike

from nnet.components.contract.base import Component
from nnet.components.contract.call import Call
from nnet.components.contract.flags import Property
from nnet.components.contract.inheritance import is_built_in, still_describes
from nnet.devices import Matrix, Spliced

# What a user's class may define and still be replayed: it is traced or planned once, or is no part of a pass.
_OUTSIDE_PASSES = {
    *("function", "properties", "input_dim", "output_dim", "inexact_derivative", "heeds_exact"),
    *("time_offsets", "required_time_offsets", "needs", "computable", "arrange", "layout"),
    *("initialize", "check", "details", "info", "write", "copy", "scale", "add", "zero_stats", "export"),
    *("random_config", "random_input", "fixed_columns"),
}
_DESCRIPTORS = property, cached_property, classmethod, partialmethod


@runtime_checkable
class HasTestMode(Protocol):
    """In test mode it does in training what it does at inference. A field of this name declares it."""

    test_mode: bool


@runtime_checkable
class HasDropout(Protocol):
    """Edits and the dropout schedule set its proportion. A field of this name declares it."""

    dropout_proportion: float


def is_exact_on_request(component: Component) -> bool:
    """Whether its backprop is the true derivative when `call.exact` is set."""
    if not component.inexact_derivative:
        return True
    described = "propagate", "backprop", "inexact_derivative"
    return component.heeds_exact and still_describes(type(component), "heeds_exact", *described)


class RunningStatistics(Component, registered=False):
    """Its stored statistics decide its output at inference and in test mode, as batch-norm's do.

    So the trainer lets them decay at each step, and computes them afresh at the end.
    """

    test_mode: bool


class RecomputesOutput(Component, registered=False):
    """Its backprop needs y, but works that out again from x and the memo if it is given x and no y.

    So where x is kept anyway, as a ReLU's output is, the executor can free y or overwrite it.
    """

    can_recompute: ClassVar[bool] = True  # False in a subclass that redefines propagate or backprop

    def __init_subclass__(cls, registered: bool = True) -> None:
        super().__init_subclass__(registered)
        cls.can_recompute = cls.can_recompute and still_describes(cls, "can_recompute", "propagate", "backprop")


class LinearMap(Component, registered=False):
    """It multiplies by `linear_params`, and adds `bias_params` unless that is empty.

    If it `is_plain`, it does nothing else, and its x and dx may be `Spliced`. The executor then copies no Append
    together, and in a recurrence it multiplies the columns that come from outside for all frames at once.
    """

    linear_params: Matrix
    bias_params: Matrix
    orthonormal_constraint: float = 0.0  # the trainer keeps W / this semi-orthogonal; if negative, at any scale
    is_plain: ClassVar[bool] = True  # it becomes False in a subclass that redefines propagate or backprop

    def __init_subclass__(cls, registered: bool = True) -> None:
        super().__init_subclass__(registered)
        cls.is_plain = cls.is_plain and still_describes(cls, "is_plain", "propagate", "backprop")

    @property
    def bias(self) -> Matrix | None:
        return self.bias_params if self.bias_params.size else None

    @property
    def input_dim(self) -> int:
        return self.linear_params.cols

    @property
    def output_dim(self) -> int:
        return self.linear_params.rows

    def check(self) -> None:
        super().check()
        if Property.PROPAGATE_ADDS not in self.properties:  # a map without a bias adds to y
            biases = self.bias_params.cols
            self.require(biases == self.output_dim, f"{biases} biases do not fit {self.output_dim} outputs")

    def propagate(self, x: Matrix | Spliced, y: Matrix, call: Call) -> None:
        self._spliced(x, y.rows, call).project(y, self.linear_params, plus=self.bias or y)

    def backprop(
        self,
        x: Matrix | Spliced,
        y: Matrix,
        dy: Matrix,
        dx: Matrix | Spliced | None,
        to_update: Self | None,
        call: Call,
    ) -> None:
        if dx is not None:
            self._spliced(dx, dy.rows, call).add_product(dy, self.linear_params)
        if to_update is not None:
            to_update._update(x, dy, call)

    def _spliced(self, x: Matrix | Spliced, rows: int, call: Call) -> Spliced:
        """The blocks of x or dx that stand side by side against the weights."""
        return Spliced.of(x)

    def _update(self, x: Matrix | Spliced, dy: Matrix, call: Call) -> None:
        """Add the gradient of the weights and the bias. A map that is not trained does nothing."""


class Container(Component, registered=False):
    """It is made of other components, which hold its parameters and statistics."""

    children: list[Component]


class OnnxGraph(Protocol):
    def __call__(self, op: str, *inputs: ArrayLike, **attributes: object) -> str:
        """Add an operator, and give the name of its output. An input is such a name, a number or an array."""


class ExportsItself(Component, registered=False):
    """It writes its own ONNX operators, where running its propagate on symbols would fail or be slow."""

    export_is_current: ClassVar[bool] = False  # False in a subclass that changes propagate but not export

    def __init_subclass__(cls, registered: bool = True) -> None:
        super().__init_subclass__(registered)
        cls.export_is_current = still_describes(cls, "export", "propagate", "function")

    def export(self, graph: OnnxGraph, inputs: list[str]) -> str:
        """Add its operators, and name their output. Each input is a tensor [rows, input-dim], one for each offset."""
        raise NotImplementedError


def leaves(component: Component) -> list[Component]:
    """The component itself, or the children of a container."""
    return component.children if isinstance(component, Container) else [component]


def batch_norms(components: Mapping[str, Component]) -> dict[str, RunningStatistics]:
    """The batch-norms by name. The second child of a container `c` is named `c 2`; no other name has a space."""
    return {
        name if leaf is component else f"{name} {number}": leaf
        for name, component in components.items()
        for number, leaf in enumerate(leaves(component), 1)
        if isinstance(leaf, RunningStatistics)
    }


def is_replayable(component: Component) -> bool:
    """Whether its commands may be given again without its Python, for as long as none of its attributes is set.

    That holds if a pass runs only nnet's own code, which the driver checks, and kernels, which are traced once anyway.
    A user's Python may draw random numbers or keep state where no check can see, so it runs at every step.
    """
    if isinstance(component, Container) and not all(map(is_replayable, component.children)):
        return False
    if component._is_function and not vars(component).keys() >= set(component._function.argument_names):
        return False  # an argument is a property, or belongs to the class, and could change unseen
    cls: type = type(component)
    methods = component.propagate, component.store_stats, component.backprop  # any may have been patched
    return all(map(_is_nnets_code, methods)) and not _overrides_code_of_a_pass(cls)


def _is_nnets_code(function: object) -> bool:
    return str(getattr(function, "__globals__", {}).get("__name__")).startswith("nnet.")


@cache
def _overrides_code_of_a_pass(cls: type) -> bool:
    """Whether a user's class puts a method or a property where nnet's code may look during a pass."""
    ours = [ancestor for ancestor in cls.__mro__ if is_built_in(ancestor)]
    names = {name for each in ours for name in chain(vars(each), inspect.get_annotations(each))} - _OUTSIDE_PASSES
    theirs = (vars(ancestor) for ancestor in cls.__mro__[:-1] if not is_built_in(ancestor))
    overrides = (each[name] for each in theirs for name in names & each.keys() if not name.startswith("__"))
    return any((callable(each) or isinstance(each, _DESCRIPTORS)) and not _is_nnets_code(each) for each in overrides)
