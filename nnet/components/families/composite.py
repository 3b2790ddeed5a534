"""A sequence of simple components that acts as one."""

from __future__ import annotations

from typing import Self

import numpy as np

from nnet.components.config_keys import config_key
from nnet.components.contract.base import Component
from nnet.components.contract.call import Call
from nnet.components.contract.flags import Property
from nnet.components.contract.protocols import Container, is_exact_on_request
from nnet.components.contract.updatable import UpdatableComponent, trained_leaves
from nnet.components.fields import INT, Kind, Role, field
from nnet.components.options import Keywords, Options
from nnet.devices import Device, Matrix
from nnet.errors import located
from nnet.formats.io.stream import Reader, Writer
from nnet.formats.text.config import ConfigLine

_NESTED = "a CompositeComponent cannot hold another"


def _read_children(reader: Reader) -> list[Component]:
    children = []
    for _ in range(reader.read_count("the components")):
        if reader.peek_token() == "<CompositeComponent>":
            raise reader.error(_NESTED)
        children.append(Component.read(reader))
    return children


def _write_children(writer: Writer, children: list[Component]) -> None:
    writer.write_int(len(children))
    for child in children:
        child.write(writer)


def _place_children(children: list[Component], device: Device) -> list[Component]:
    return [child.copy(device) for child in children]


_CHILDREN = Kind(_read_children, _write_children, place=_place_children)


def _output_for(child: Component, rows: int) -> Matrix:
    make = child.device.zeros if Property.PROPAGATE_ADDS in child.properties else child.device.empty
    return make(rows, child.output_dim)


class CompositeComponent(Container, UpdatableComponent):
    """Applies `component1`, `component2`, ... in turn, to at most `max-rows-process` rows at a time.

    Backprop computes the inner values again, which saves keeping them.
    """

    max_rows_process: int = field("MaxRowsProcess", INT, 4096)
    children: list[Component] = field("NumComponents", _CHILDREN)
    _num_components = config_key()
    _component1 = config_key(about="required, as are component2 and so on: a config line in quotes, without a name")

    @property
    def properties(self) -> Property:
        first, last = self.children[0].properties, self.children[-1].properties
        flags = Property.SIMPLE | Property.BACKPROP_NEEDS_INPUT
        if trained_leaves(self):
            flags |= Property.UPDATABLE
        flags |= first & (Property.BACKPROP_ADDS | Property.INPUT_CONTIGUOUS)
        flags |= last & (Property.PROPAGATE_ADDS | Property.OUTPUT_CONTIGUOUS)
        return flags

    @property
    def input_dim(self) -> int:
        return self.children[0].input_dim

    @property
    def output_dim(self) -> int:
        return self.children[-1].output_dim

    @property
    def inexact_derivative(self) -> str:
        return next((child.inexact_derivative for child in self.children if child.inexact_derivative), "")

    @property
    def heeds_exact(self) -> bool:
        return all(map(is_exact_on_request, self.children))

    def initialize(self, options: Options) -> None:
        self.children = []
        for number in range(1, options.dim("num-components") + 1):
            text = options.take(f"component{number}", str)
            with located(f"component{number}"):
                line = ConfigLine.parse(text, folder=options.line.folder)
                self.children.append(Component.from_config(line, self.device, options.rng))

    def check(self) -> None:
        self.require(self.children, "it holds no components")
        for child in self.children:
            self.require(not isinstance(child, Container), _NESTED)
            usable = Property.SIMPLE in child.properties and Property.RANDOM not in child.properties
            self.require(usable, f"it cannot hold a {child.type}, which is random or works across frames")
        for before, after in zip(self.children, self.children[1:]):
            self.require(before.output_dim == after.input_dim, f"{before!r} does not fit {after!r}")

    def info(self) -> str:
        items = (f"sub-component{number} = {{ {child.info()} }}" for number, child in enumerate(self.children, 1))
        return f"{self.type} {', '.join(items)}"

    def set_learning_rate(self, rate: float) -> None:
        super().set_learning_rate(rate)
        for member in trained_leaves(self):
            member.set_learning_rate(self.learning_rate)

    def parameters(self) -> dict[str, Matrix]:
        numbered = enumerate(self.children, 1)
        return {f"{number}.{name}": value for number, child in numbered for name, value in child.parameters().items()}

    def _scale_fields(self, factor: float, roles: tuple[Role, ...]) -> None:
        for child in self.children:
            child._scale_fields(factor, roles)

    def zero_stats(self) -> None:
        for child in self.children:
            child.zero_stats()

    def add(self, alpha: float, other: Self) -> None:
        self.require(type(other) is type(self) and len(other.children) == len(self.children), "the two differ in shape")
        for mine, theirs in zip(self.children, other.children):
            mine.add(alpha, theirs)

    def _takes_whole(self, x: Matrix) -> bool:
        return not 0 < self.max_rows_process < x.rows

    def _pieces(self, rows: int) -> list[slice]:
        return [slice(start, start + self.max_rows_process) for start in range(0, rows, self.max_rows_process)]

    def _forward(self, x: Matrix, y: Matrix, call: Call) -> tuple[list[Matrix], list[Call]]:
        """x, the output of each child, and each child's call."""
        values = [x, *(_output_for(child, x.rows) for child in self.children[:-1]), y]
        calls = [Call(call.training, call.rng, exact=call.exact) for _ in self.children]
        for child, child_x, child_y, child_call in zip(self.children, values, values[1:], calls):
            child.propagate(child_x, child_y, child_call)
        return values, calls

    def propagate(self, x: Matrix, y: Matrix, call: Call) -> None:
        if self._takes_whole(x) or not call.training:  # at inference rows do not interact, and pieces are no different
            self._forward(x, y, call)
            return
        for piece in self._pieces(x.rows):
            self._forward(x[piece], y[piece], call)

    def backprop(self, x: Matrix, y: Matrix, dy: Matrix, dx: Matrix | None, to_update: Self | None, call: Call) -> None:
        if self._takes_whole(x):
            self._backprop_piece(x, dy, dx, to_update, call)
            return
        for piece in self._pieces(x.rows):
            self._backprop_piece(x[piece], dy[piece], dx[piece] if dx else None, to_update, call)

    def _backprop_piece(self, x: Matrix, dy: Matrix, dx: Matrix | None, to_update: Self | None, call: Call) -> None:
        values, calls = self._forward(x, _output_for(self.children[-1], x.rows), call)
        for number in reversed(range(len(self.children))):
            child, child_x, child_y = self.children[number], values[number], values[number + 1]
            twin = to_update.children[number] if to_update else None
            if twin and call.training and Property.STORES_STATS in child.properties:
                twin.store_stats(child_x, child_y, calls[number])
            if number == 0:
                child.backprop(child_x, child_y, dy, dx, twin, calls[number])
            else:
                child_dx = self.device.zeros(*child_x.shape)
                child.backprop(child_x, child_y, dy, child_dx, twin, calls[number])
                dy = child_dx

    @classmethod
    def random_config(cls, rng: np.random.Generator) -> Keywords:
        a, b, c = rng.integers(1, 30, 3)
        lines = [
            f"type=NaturalGradientAffineComponent input-dim={a} output-dim={b}",
            f"type={rng.choice(['Tanh', 'Sigmoid'])}Component dim={b}",
            f"type={rng.choice(['Affine', 'Linear'])}Component input-dim={b} output-dim={c}",
        ][: rng.integers(1, 4)]
        config: Keywords = {"num_components": len(lines), "max_rows_process": rng.choice([7, 4096])}
        return config | {f"component{number}": line for number, line in enumerate(lines, 1)}
