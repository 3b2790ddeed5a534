"""What every component is. docs/components.md shows how to write one."""

from __future__ import annotations

import importlib
import io
from collections.abc import Callable
from functools import cached_property
from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import ArrayLike

from nnet import limits
from nnet.components.arithmetic import blended, scaled, summed
from nnet.components.call import Call
from nnet.components.catalog import MODULES
from nnet.components.fields import INT, Field, Role, field, implied_dim
from nnet.components.flags import IN_PLACE, Property
from nnet.components.function import BoundFunction, argument_names
from nnet.components.options import Options
from nnet.components.standalone import forward_alone
from nnet.devices import Device, Matrix, get_device
from nnet.devices.kernels.kernel import Kernel
from nnet.errors import ConfigError, FormatError, located, suggest
from nnet.formats.config import ConfigLine
from nnet.formats.stream import Reader, Writer
from nnet.indexes import Indexes, Keys, Mask

_types: dict[str, type[Component]] = {}


def component_types() -> dict[str, type[Component]]:
    """Every component class by name: ours, and any that the program has defined."""
    for module in MODULES.values():
        importlib.import_module(module)
    return dict(sorted(_types.items()))


def find_type(name: str, error: Callable[[str], Exception]) -> type[Component]:
    if name not in _types and name in MODULES:
        importlib.import_module(MODULES[name])
    if name not in _types:
        hint = suggest(name, [*MODULES, *_types])
        raise error(f"unknown component type '{name[:80]}' (a type of your own needs --import=FILE){hint}")
    return _types[name]


def defining_class(cls: type, attribute: str) -> type:
    """The class from which `cls` gets an attribute, or `object` if it has none."""
    return next((ancestor for ancestor in cls.__mro__ if attribute in vars(ancestor)), object)


def _field_table(cls: type) -> list[Field]:
    """The fields of a class and its ancestors. One that is declared again moves to its new place."""
    table: dict[str, Field] = {}
    for ancestor in reversed(cls.__mro__):
        for name, value in vars(ancestor).items():
            table.pop(name, None)
            if isinstance(value, Field):
                table[name] = value
    return list(table.values())


def _declare_dim(cls: type) -> None:
    """Give the config key `dim` to a class that is its function alone. A trained vector saves it a token."""
    vectors = [entry.name for entry in _field_table(cls) if entry.initial is not None]
    dim = implied_dim(vectors[0]) if vectors else field("Dim", INT)
    dim.__set_name__(cls, "dim")
    cls.dim = dim  # type: ignore[attr-defined]


class Component:
    """A function from a matrix to a matrix, with its derivative. Keywords are its config keys, with underscores.

    A subclass defines `function`, a kernel of x and of any attributes that it names. Or it defines `properties`,
    `propagate` and `backprop`. Defining it registers it under its name, unless it says `registered=False`.
    """

    fields: ClassVar[list[Field]] = []
    function: ClassVar[Any]  # a kernel, whose arguments each subclass chooses
    picks_frames: ClassVar[bool] = False  # whether it has its own `needs` or `arrange`
    inexact_derivative: Any = ""  # why backprop departs from the true derivative by design, if it does
    device: Device

    def __init_subclass__(cls, registered: bool = True) -> None:
        def inherits(*attributes: str) -> bool:
            return all(defining_class(cls, name) in (Component, object) for name in attributes)

        if not inherits("function") and inherits("propagate", "dim", "input_dim"):
            _declare_dim(cls)
        cls.fields = _field_table(cls)
        cls.picks_frames = not inherits("needs", "arrange")
        replaced_by_user = cls.__name__ in _types and cls.__module__ == MODULES.get(cls.__name__)
        if registered and not replaced_by_user:
            _types[cls.__name__] = cls

    def __init__(
        self, *, device: str | Device = "cpu", rng: np.random.Generator | int | None = None, **options: Any
    ) -> None:
        with located(self.type):
            self._configure(Options.of(options, rng), get_device(device))

    # What a subclass defines

    @property
    def properties(self) -> Property:
        """By default, they follow from what the derivative of `function` reads."""
        if self._num_offsets():
            flags = Property.REORDERS_INDEXES | Property.BACKPROP_ADDS
        elif self.input_dim == self.output_dim:
            flags = Property.SIMPLE | IN_PLACE
        else:
            flags = Property.SIMPLE
        reads = self._bound_function().reads
        if reads.x:
            flags |= Property.BACKPROP_NEEDS_INPUT
        if reads.y:
            flags |= Property.BACKPROP_NEEDS_OUTPUT
        if self.parameters():
            flags |= Property.UPDATABLE
        return flags

    @property
    def input_dim(self) -> int:
        return self.dim  # type: ignore[attr-defined]

    @property
    def output_dim(self) -> int:
        return self.input_dim

    def initialize(self, options: Options) -> None:
        """Set the fields that no config key sets directly. Arrays may be numpy's; they are moved to the device."""

    def check(self) -> None:
        """`require` whatever the fields must satisfy. It runs after both a config line and a file."""

    def details(self) -> list[str]:
        """The items of `info` after the type."""
        return [f"input-dim={self.input_dim}", f"output-dim={self.output_dim}"]

    @classmethod
    def random_config(cls, rng: np.random.Generator) -> dict[str, Any]:
        """Keywords for a small component, for the test driver."""
        return {"dim": rng.integers(1, 50)}

    def random_input(self, rng: np.random.Generator, rows: int) -> np.ndarray:
        """Rows on which it is smooth, for the test driver: no two values are close, and none is close to zero."""
        size = rows * self.input_dim
        values = rng.permutation(size) - size // 2 + rng.uniform(0.25, 0.75, size)
        return (values * 4 / max(size, 1)).reshape(rows, self.input_dim)

    def fixed_columns(self) -> list[int]:
        """Input columns, such as masks and counts, to which backprop gives no derivative."""
        return []

    def propagate(self, x: Matrix, y: Matrix, call: Call) -> None:
        self._bound_function().propagate(call.at_offsets(x) if self._num_offsets() else x, y)

    def store_stats(self, x: Matrix, y: Matrix, call: Call) -> None:
        """In training, after propagate. x may have been overwritten, if backprop does not need it."""

    def backprop(self, x: Matrix, y: Matrix, dy: Matrix, dx: Matrix | None, to_update: Self | None, call: Call) -> None:
        """Compute dx if it is wanted, and add learning rate * gradient to `to_update`, which may be self.

        x and y are None unless the flags ask for them. dy must not be changed, except as dx.
        """

        def views(matrix: Matrix | None) -> list[Matrix] | None:
            if matrix is None:
                return None
            return call.at_offsets(matrix) if self._num_offsets() else [matrix]

        gradients = to_update._gradient_rows(dy.rows) if to_update else {}
        self._bound_function().backprop(views(x), y, dy, views(dx), gradients)
        if to_update and gradients:
            to_update._add_gradient_rows(gradients)

    # Running `function`

    def _bound_function(self) -> BoundFunction:
        function = getattr(type(self), "function", None)
        if not isinstance(function, Kernel):
            raise ConfigError(
                f"{self.type}: it needs a @kernel `function`, or `properties`, `propagate` and `backprop`"
            )
        try:
            arguments = {name: getattr(self, name) for name in argument_names(function)}
        except AttributeError as error:
            raise ConfigError(f"{self.type}: its function takes '{error.name}', which is not a field") from None
        return BoundFunction(function, arguments, set(self.parameters()), self._num_offsets())

    def _num_offsets(self) -> int:
        """At how many offsets `function` gets its input; 0 for the frame itself."""
        return 0

    def _gradient_rows(self, rows: int) -> dict[str, Matrix]:
        """A matrix for the gradient of each trained argument of `function`."""
        return {}

    def _add_gradient_rows(self, gradients: dict[str, Matrix]) -> None:
        """Take those matrices, once they are filled."""

    # What a component that is not SIMPLE may also define

    def needs(self, outputs: Keys) -> Keys:
        """A row for each output, of the input keys that it uses if they exist."""
        return outputs[:, None]

    def computable(self, outputs: Keys, present: Mask) -> Mask:
        """Which outputs can be computed, given which of their `needs` exist."""
        return np.asarray(present.all(axis=1))

    def arrange(self, inputs: Keys, outputs: Keys) -> tuple[Keys, Keys]:
        """The order of rows that it wants for these sorted keys. Keys that it adds get rows of padding."""
        return inputs, outputs

    def layout(self, inputs: Indexes, outputs: Indexes) -> Any:
        """Whatever is worth working out once for matrices with these rows; it comes back as `call.layout`."""
        return None

    # Making one

    @property
    def type(self) -> str:
        return self.__class__.__name__

    @staticmethod
    def from_config(
        line: str | ConfigLine, device: str | Device = "cpu", rng: np.random.Generator | int | None = None
    ) -> Component:
        """From a line such as `type=SigmoidComponent dim=10`."""
        line = ConfigLine.parse(line) if isinstance(line, str) else line
        line.take("name", str, "")
        cls = find_type(line.take("type", str), line.error)
        component = cls.__new__(cls)
        with located(line.place):
            component._configure(Options(line, rng), get_device(device))
        return component

    def _configure(self, options: Options, device: Device) -> None:
        self.device = device
        for entry in self.fields:
            entry.configure(self, options)
        for entry in self.fields:
            if entry.initial is not None:
                entry.put(self, np.full(max(0, min(self.input_dim, limits.MAX_DIM)), entry.initial))
        self.initialize(options)
        options.line.finish()
        for entry in self._stored():
            if isinstance(getattr(self, entry.name), np.ndarray):
                entry.put(self, getattr(self, entry.name))
        self._validate()

    def _validate(self) -> None:
        self.check()
        dims = self.input_dim, self.output_dim
        self.require(
            all(0 < dim <= limits.MAX_DIM for dim in dims), f"dimensions {dims} must be from 1 to {limits.MAX_DIM}"
        )

    def require(self, condition: object, cause: str) -> None:
        if not condition:
            raise ConfigError(f"{self.type}: {cause}")

    def _stored(self) -> list[Field]:
        return [entry for entry in self.fields if entry.role is not Role.LEGACY]

    def copy(self, device: str | Device | None = None) -> Self:
        """An independent copy of the fields, on another device if one is given."""
        twin = self.__class__.__new__(self.__class__)
        twin.device = get_device(device or self.device)
        for entry in self._stored():
            entry.put(twin, getattr(self, entry.name))
        return twin

    def __getstate__(self) -> dict[str, object]:
        """For pickle and deepcopy: everything but caches and the optimiser's state."""
        kind = type(self)
        return {name: v for name, v in vars(self).items() if not isinstance(getattr(kind, name, None), cached_property)}

    # Kaldi's formats

    @staticmethod
    def read(reader: Reader, device: str | Device = "cpu") -> Component:
        tag = reader.token()
        cls = find_type(tag.removeprefix("<").removesuffix(">"), reader.error)
        component = cls.__new__(cls)
        component.device = get_device(device)
        component._read_fields(reader)
        if not reader.accept(f"<{component.type}>"):  # older files close without the slash
            reader.expect(f"</{component.type}>")
        try:
            component._validate()
        except ConfigError as error:
            raise reader.error(str(error)) from None
        return component

    def _read_fields(self, reader: Reader) -> None:
        present = True
        for entry in self.fields:
            try:
                present = entry.read(self, reader, present)
            except FormatError as error:
                raise FormatError(f"{error} (reading {entry.name.strip('_')} of a {self.type})") from None

    def write(self, writer: Writer) -> None:
        writer.token(f"<{self.type}>")
        for entry in self.fields:
            entry.write(self, writer)
        writer.token(f"</{self.type}>")

    def to_bytes(self, binary: bool = True) -> bytes:
        file = io.BytesIO()
        self.write(Writer.open(file, binary))
        return file.getvalue()

    @staticmethod
    def from_bytes(data: bytes, device: str | Device = "cpu") -> Component:
        return Component.read(Reader.from_bytes(data), device)

    def info(self) -> str:
        return ", ".join([self.type, *self.details()])

    def __repr__(self) -> str:
        return f"<{self.type} {self.input_dim} -> {self.output_dim} on {self.device.name}>"

    # Arithmetic

    def scale(self, factor: float) -> None:
        """Scale the parameters and the stored statistics."""
        self._scale(factor, (Role.PARAMETER, Role.SUM))

    def zero_stats(self) -> None:
        self._scale(0.0, (Role.SUM,))

    def _scale(self, factor: float, roles: tuple[Role, ...]) -> None:
        for entry in self.fields:
            if entry.role in roles or (not factor and entry.role in (Role.MEAN, Role.RMS)):
                setattr(self, entry.name, scaled(getattr(self, entry.name), factor))

    def add(self, alpha: float, other: Self) -> None:
        """Add alpha times the other's parameters and stored statistics."""
        self.require_like(other)
        for entry in self.fields:  # the means first, while their counts are the old ones
            if entry.role in (Role.MEAN, Role.RMS):
                mine = getattr(self, entry.name), getattr(self, entry.count)
                theirs = getattr(other, entry.name), alpha * getattr(other, entry.count)
                setattr(self, entry.name, blended(*mine, *theirs, rms=entry.role is Role.RMS))
        for entry in self.fields:
            if entry.role in (Role.PARAMETER, Role.SUM):
                setattr(self, entry.name, summed(getattr(self, entry.name), alpha, getattr(other, entry.name)))

    def require_like(self, other: Component) -> None:
        def outline(component: Component) -> list[Any]:
            shapes = [matrix.shape for matrix in component.parameters().values()]
            return [component.type, component.input_dim, component.output_dim, shapes]

        if outline(self) != outline(other):
            raise ConfigError(f"{self!r} and {other!r} differ in type or shape")

    def parameters(self) -> dict[str, Matrix]:
        """The trained matrices, in the order of the parameter vector."""
        matrices = {entry.name: getattr(self, entry.name) for entry in self.fields if entry.role is Role.PARAMETER}
        return {name: matrix for name, matrix in matrices.items() if matrix.size}

    # Use with numpy arrays

    def __call__(self, x: ArrayLike) -> np.ndarray:
        """The output at inference for x of shape [time, dim] or [batch, time, dim].

        A component that works across frames gives those frames for which x has enough context.
        """
        return self.forward(x, training=False)[0]

    def forward(
        self, x: ArrayLike, training: bool = True, rng: np.random.Generator | int | None = None
    ) -> tuple[np.ndarray, Callable[..., np.ndarray]]:
        """The output, and a function `backward(dy, to_update=None)` that returns dx."""
        return forward_alone(self, np.asarray(x), training, rng)
