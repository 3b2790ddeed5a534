"""What every component is. docs/components.md shows how to write one."""

from __future__ import annotations

import inspect
import io
from collections.abc import Callable
from functools import cached_property
from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import ArrayLike

from nnet import limits
from nnet.components import catalog
from nnet.components.arithmetic import add_fields, scale_fields
from nnet.components.config_keys import ConfigKey, keys_help
from nnet.components.contract.call import Call
from nnet.components.contract.flags import IN_PLACE, Property
from nnet.components.contract.function import Analysis, TracedFunction
from nnet.components.contract.inheritance import defining_class, is_built_in, is_older, replaces
from nnet.components.fields import (
    Field,
    Role,
    config_keys_of,
    dim_field,
    read_fields,
    table_of,
    vectors_with_initial_values,
)
from nnet.components.options import Keywords, Options, Seed
from nnet.components.standalone import forward_alone, require_alike
from nnet.components.summary import settings
from nnet.devices import Device, Matrix, get_device
from nnet.errors import ConfigError, located, suggest
from nnet.formats.io.files import FileOrName, read_object, write_object
from nnet.formats.io.stream import Reader, Writer
from nnet.formats.text.config import ConfigLine
from nnet.indexes import Indexes, Keys, Mask

_NOTHING_TO_RUN = "it needs a @kernel `function`, or else both `propagate` and `backprop`"

_types: dict[str, type[Component]] = {}


def component_types() -> dict[str, type[Component]]:
    """Every component class by name: ours, and any that the program has defined."""
    for name in catalog.BUILT_IN:
        catalog.load(name)
    return dict(sorted(_types.items()))


def find_type(name: str, error: Callable[[str], Exception]) -> type[Component]:
    if name not in _types and name in catalog.BUILT_IN:
        catalog.load(name)
    if name not in _types:
        hint = suggest(name, [*catalog.BUILT_IN, *_types])
        raise error(f"unknown component type '{name[:80]}' (a type of your own needs --import=FILE){hint}")
    return _types[name]


def defines(cls: type, attribute: str) -> bool:
    """Whether the class has an attribute of its own, in place of the default of `Component`."""
    definer = defining_class(cls, attribute)
    return definer not in (Component, object) and attribute not in vars(definer).get("_restored_defaults", ())


def picks_frames(cls: type[Component]) -> bool:
    """Whether the class reads other frames than the one that it computes, or wants its rows in an order of its own."""
    return defines(cls, "needs") or defines(cls, "arrange")


class Component:
    """A function from a matrix to a matrix, with its derivative. Keywords are its config keys, with underscores.

    A subclass defines `function`, a kernel of x and of any attributes that it names. Or it defines `propagate` and
    `backprop`. Defining it registers it under its name, unless it says `registered=False`.
    """

    fields: ClassVar[list[Field]] = []
    function: ClassVar[Any]  # a kernel, whose arguments each subclass chooses
    inexact_derivative: Any = ""  # why backprop departs from the true derivative, if it does: a str or a property
    heeds_exact: Any = False  # whether backprop gives the true derivative all the same, if `call.exact`
    device: Device

    _is_function: ClassVar[bool] = False  # whether propagate is just `function`
    _restored_defaults: ClassVar[list[str]]  # see `_forget_parents_backprop`
    _is_trained: ClassVar[bool] = False  # whether it is an UpdatableComponent
    _varying: ClassVar[tuple[str, ...]] = ()  # attributes, beside counts, that a pass touches only through `on_host`
    _num_offsets = 0  # at how many time offsets `function` gets its input; 0 for the frame itself

    def __init_subclass__(cls, registered: bool = True) -> None:
        cls._is_function = defines(cls, "function") and not defines(cls, "propagate")
        if cls._is_function and replaces(cls, "function"):
            cls._forget_parents_backprop()

        has_width = defines(cls, "dim") or defines(cls, "input_dim")
        if not has_width and (cls._is_function or vectors_with_initial_values(cls)):
            cls.dim = dim_field(cls)  # type: ignore[attr-defined]
        cls.fields = [entry for entry in table_of(cls) if isinstance(entry, Field)]
        if registered:
            cls.__doc__ = f"{inspect.cleandoc(cls.__doc__ or '')}\n\n{keys_help(config_keys_of(cls))}".lstrip()

        replaced_by_user = cls.__name__ in _types and is_built_in(cls)
        if registered and not replaced_by_user:
            _types[cls.__name__] = cls

    @classmethod
    def _forget_parents_backprop(cls) -> None:
        """For a class that replaces its parent's function: what was written for the old function no longer holds.

        A subclass of ReLU with another function must not keep ReLU's backprop. It gets that of `Component` back, and
        `_restored_defaults` tells `defines` that this is not a backprop of its own.
        """
        written_for_it = "properties", "backprop", "store_stats", "inexact_derivative"
        cls._restored_defaults = [name for name in written_for_it if is_older(cls, name, than="function")]
        for name in cls._restored_defaults:
            setattr(cls, name, vars(Component)[name])

    def __init__(self, *, device: str | Device = "cpu", rng: Seed = None, **options: object) -> None:
        with located(self.type):
            self._configure(Options.of(options, rng), get_device(device))

    # What a subclass defines

    @property
    def properties(self) -> Property:
        """Its flags: by default those of the derivative of `function`, or else those that promise least."""
        if self._num_offsets:
            flags = Property.REORDERS_INDEXES | Property.BACKPROP_ADDS
        else:
            flags = Property(0) if picks_frames(type(self)) else Property.SIMPLE
        if self.parameters():
            flags |= Property.UPDATABLE
        if defines(type(self), "store_stats"):
            flags |= Property.STORES_STATS
        if not self._is_function or defines(type(self), "backprop"):
            return flags | Property.BACKPROP_NEEDS_INPUT | Property.BACKPROP_NEEDS_OUTPUT | Property.USES_MEMO

        analysis = self._analyse_function()
        if analysis.backprop_reads_x:
            flags |= Property.BACKPROP_NEEDS_INPUT
        if analysis.backprop_reads_y:
            flags |= Property.BACKPROP_NEEDS_OUTPUT
        if Property.SIMPLE in flags and self.input_dim == self.output_dim:
            flags |= IN_PLACE
        return flags

    @property
    def input_dim(self) -> int:
        """The number of columns of x."""
        return self.dim  # type: ignore[attr-defined]

    @property
    def output_dim(self) -> int:
        """The number of columns of y."""
        return 1 if self._is_function and self._gives_one_column else self.input_dim

    def initialize(self, options: Options) -> None:
        """Set the fields that no config key sets directly. Arrays may be numpy's; they are moved to the device."""

    def check(self) -> None:
        """`require` whatever the fields must satisfy. It runs after both a config line and a file."""

    def details(self) -> list[str]:
        """The items of `info` after the type."""
        return [f"input-dim={self.input_dim}", f"output-dim={self.output_dim}"]

    def _info_of(self, *names: str) -> list[str]:
        """Items of `info` for these attributes. Like Kaldi, it leaves out a field that its file would omit."""
        omitted = {entry.name for entry in self.fields if entry.is_omitted(self)}
        return settings(**{name: getattr(self, name) for name in names if name not in omitted})

    @classmethod
    def random_config(cls, rng: np.random.Generator) -> Keywords:
        """Keywords for a small component, for the test driver."""
        return {"dim": rng.integers(1, 70)}

    def random_input(self, rng: np.random.Generator, rows: int) -> np.ndarray:
        """Rows on which it is smooth, for the test driver: no two values are close, and none is close to zero."""
        size = rows * self.input_dim
        values = rng.permutation(size) - size // 2 + rng.uniform(0.25, 0.75, size)
        return (values * 4 / max(size, 1)).reshape(rows, self.input_dim)

    def fixed_columns(self) -> list[int]:
        """Input columns, such as masks and counts, to which backprop gives no derivative."""
        return []

    def propagate(self, x: Matrix, y: Matrix, call: Call) -> None:
        """Compute y from x."""
        self._function.propagate(self, tuple(call.at_offsets(x)) if self._num_offsets else x, y)

    def store_stats(self, x: Matrix, y: Matrix, call: Call) -> None:
        """Gather statistics in training, after propagate. x may be overwritten, unless backprop needs it."""

    def backprop(self, x: Matrix, y: Matrix, dy: Matrix, dx: Matrix | None, to_update: Self | None, call: Call) -> None:
        """Compute dx if it is wanted, and add learning rate * gradient to `to_update`, which may be self.

        x and y are None unless the flags ask for them. dy must not be changed, except as dx.
        """
        gradients = to_update._gradient_rows(dy.rows) if to_update else {}
        if self._num_offsets:
            x_views, dx_views = (tuple(call.at_offsets(matrix)) if matrix else None for matrix in (x, dx))
            self._function.backprop(self, x_views, y, dy, dx_views, gradients)
        else:
            self._function.backprop(self, x, y, dy, dx, gradients)
        if to_update and gradients:
            to_update._add_gradient_rows(gradients)

    # Running `function`

    @cached_property
    def _function(self) -> TracedFunction:
        with located(self.type):
            if not defines(type(self), "function"):
                raise ConfigError(_NOTHING_TO_RUN)
            return TracedFunction(self, type(self).function, self._num_offsets)

    @cached_property
    def _gives_one_column(self) -> bool:
        return self._analyse_function().gives_one_column

    def _analyse_function(self) -> Analysis:
        trained = [entry.name for entry in self.fields if entry.role is Role.PARAMETER]
        with located(self.type):
            return self._function.analyse(self, trained)

    def _check_names(self) -> None:
        for entry in self.fields:
            hides_method = any(inspect.isfunction(vars(ancestor).get(entry.name)) for ancestor in type(self).__mro__)
            self.require(not hides_method, f"'{entry.name}' is a method of a component, so a field needs another name")

    def _check_function(self) -> None:
        with located(self.type):
            self._function.check_arguments(self, self.input_dim)
        output_dim = 1 if self._gives_one_column else self.input_dim
        self.require(self.output_dim == output_dim, f"its function gives {output_dim} columns, not {self.output_dim}")
        if not defines(type(self), "backprop"):
            for name in self.parameters():
                is_taken = name in self._function.argument_names
                self.require(is_taken, f"its function does not take the parameter '{name}'")
                self.require(self._is_trained, f"to train '{name}', it must be an UpdatableComponent")

    def _gradient_rows(self, rows: int) -> dict[str, Matrix]:
        """A matrix for the gradient of each trained argument of `function`."""
        return {}

    def _add_gradient_rows(self, gradients: dict[str, Matrix]) -> None:
        """Add the matrices of `_gradient_rows` to the parameters, once backprop has filled them."""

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

    # Construction

    @property
    def type(self) -> str:
        """Its name in configs and files, which is that of its class."""
        return self.__class__.__name__

    @staticmethod
    def from_config(line: str | ConfigLine, device: str | Device = "cpu", rng: Seed = None) -> Component:
        """Make a component from a line such as `type=SigmoidComponent dim=10`."""
        line = ConfigLine.parse(line) if isinstance(line, str) else line
        line.take("name", str, "")
        cls = find_type(line.take("type", str), line.error)
        component = cls.__new__(cls)
        with located(line.place):
            component._configure(Options(line, rng), get_device(device))
        return component

    def _configure(self, options: Options, device: Device) -> None:
        self.device = device
        self._check_names()
        options.defaults = {key.name: key.default for key in table_of(type(self)) if isinstance(key, ConfigKey)}
        for entry in self.fields:
            entry.configure(self, options)
        self.initialize(options)
        self._place_arrays()
        self.require(self._is_function or defines(type(self), "propagate"), _NOTHING_TO_RUN)
        options.line.finish()
        self._validate()

    def _place_arrays(self) -> None:
        """Move to the device what `initialize` has set, and fill the vectors that have an initial value."""
        for entry in self._stored():
            if isinstance(getattr(self, entry.name), np.ndarray):
                entry.put(self, getattr(self, entry.name))
        for entry in self.fields:
            if entry.role is Role.PARAMETER and getattr(self, entry.name) is entry:
                self.require(entry.initial is not None, f"set '{entry.name}' in `initialize`, or give it an `initial`")
                self._check_dim(self.input_dim)
                entry.put(self, np.full(self.input_dim, entry.initial))

    def _validate(self) -> None:
        self.check()
        self._check_dim(self.input_dim)
        if self._is_function:
            self._check_function()
        elif "function" in vars(type(self)) and is_built_in(defining_class(type(self), "propagate")):
            raise ConfigError(f"{self.type}: its parent has a `propagate`, which would ignore its `function`")
        self._check_dim(self.output_dim)

    def _check_dim(self, dim: int) -> None:
        self.require(0 < dim <= limits.MAX_DIM, f"dimensions must be from 1 to {limits.MAX_DIM}, not {dim}")

    def require(self, condition: object, cause: str) -> None:
        """Unless the condition holds, raise an error that gives this cause. It is for use in `check`."""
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
        cls = type(self)
        caches = {name for name in vars(self) if isinstance(getattr(cls, name, None), cached_property)}
        return {name: value for name, value in vars(self).items() if name not in caches}

    # Kaldi's formats

    @staticmethod
    def read(reader: Reader | FileOrName, device: str | Device = "cpu") -> Component:
        """Read from a file, which is named or open in binary mode, or from the middle of a model."""
        if not isinstance(reader, Reader):
            with read_object(reader) as opened:
                return Component.read(opened, device)
        tag = reader.token()
        cls = find_type(tag.removeprefix("<").removesuffix(">"), reader.error)
        component = cls.__new__(cls)
        component.device = get_device(device)
        read_fields(component, cls.fields, reader)
        if not reader.accept(f"<{component.type}>"):  # older files close without the slash
            reader.expect(f"</{component.type}>")
        try:
            component._validate()
        except ConfigError as error:
            raise reader.error(str(error)) from None
        return component

    def write(self, writer: Writer | FileOrName, binary: bool = True) -> None:
        """Write to a file, which is named or open in binary mode, or to a `Writer`, which has its own `binary`."""
        if not isinstance(writer, Writer):
            with write_object(writer, binary) as opened:
                self.write(opened)
            return
        writer.token(f"<{self.type}>")
        for entry in self.fields:
            entry.write(self, writer)
        writer.token(f"</{self.type}>")

    def to_bytes(self, binary: bool = True) -> bytes:
        """The component as a model file holds it, in binary or in text."""
        file = io.BytesIO()
        self.write(Writer.open(file, binary))
        return file.getvalue()

    @staticmethod
    def from_bytes(data: bytes, device: str | Device = "cpu") -> Component:
        """The component that `to_bytes` gave, of whatever type."""
        return Component.read(Reader.from_bytes(data), device)

    def info(self) -> str:
        """Its line in nnet3-info."""
        return ", ".join([self.type, *self.details()])

    def __repr__(self) -> str:
        return f"<{self.type} {self.input_dim} -> {self.output_dim} on {self.device.name}>"

    # Arithmetic

    def scale(self, factor: float) -> None:
        """Scale the parameters and the stored statistics."""
        self._scale_fields(float(factor), (Role.PARAMETER, Role.SUM))

    def zero_stats(self) -> None:
        """Clear the stored statistics."""
        self._scale_fields(0.0, (Role.SUM,))

    def _scale_fields(self, factor: float, roles: tuple[Role, ...]) -> None:
        scale_fields(self, self.fields, factor, roles)

    def add(self, alpha: float, other: Self) -> None:
        """Add alpha times the other's parameters and stored statistics."""
        require_alike(self, other)
        add_fields(self, self.fields, float(alpha), other)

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
        self, x: ArrayLike, training: bool = True, rng: Seed = None
    ) -> tuple[np.ndarray, Callable[..., np.ndarray]]:
        """y for x of [time, dim] or [batch, time, dim], and `backward(dy, to_update=None)`, which returns dx."""
        return forward_alone(self, x, bool(training), rng)
