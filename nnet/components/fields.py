"""The field table: one declaration gives a value its place in files, its config key, its copy and its arithmetic."""

from __future__ import annotations

from collections.abc import Callable
from enum import Enum
from typing import Any, NamedTuple

import numpy as np

from nnet.components.options import REQUIRED, Options
from nnet.components.tally import Tally
from nnet.devices import Device, Matrix
from nnet.formats.stream import Reader, Writer


def _unchanged(value: Any, device: Device) -> Any:
    return value


class Kind(NamedTuple):
    """How a value is read, written, taken from a config line, and put on a device (which also copies it)."""

    read: Callable[[Reader], Any]
    write: Callable[[Writer, Any], None]
    take: Callable[[Options, str, Any], Any] | None = None
    place: Callable[[Any, Device], Any] = _unchanged


def _finite(read: Callable[[Reader], Any]) -> Callable[[Reader], Any]:
    def checked(reader: Reader) -> Any:
        value = read(reader)
        if np.size(value) and not np.maximum(np.max(value), -np.min(value)) <= np.finfo(np.float32).max:
            raise reader.error("NaN or infinity")
        return value

    return checked


def _read_number(reader: Reader) -> float:
    """Infinity is a fair threshold."""
    if np.isnan(value := reader.read_float()):
        raise reader.error("NaN")
    return value


def _place_array(value: Any, device: Device) -> Matrix:
    return device.matrix(value.numpy() if isinstance(value, Matrix) else value)


class _Rounded(Matrix):
    """A matrix that remembers the doubles that it was read from, and gives them back until it changes."""

    __slots__ = ("doubles",)
    doubles: np.ndarray

    def __reduce__(self) -> tuple[object, ...]:
        return _place_doubles, (_doubles(self), self.device)


def _doubles(matrix: Matrix) -> np.ndarray:
    values = matrix.numpy()
    unchanged = isinstance(matrix, _Rounded) and np.array_equal(matrix.doubles.astype(values.dtype), values)
    return matrix.doubles if unchanged else values.astype(np.float64)  # type: ignore[attr-defined]


def _place_doubles(value: Any, device: Device) -> Matrix:
    doubles = _doubles(value) if isinstance(value, Matrix) else np.atleast_2d(np.asarray(value, np.float64))
    matrix = _Rounded(device.matrix(doubles).buffer, 0, *doubles.shape, doubles.shape[1])  # type: ignore[call-arg]
    matrix.doubles = doubles
    return matrix


def _floats(matrix: Matrix) -> np.ndarray:
    return matrix.numpy().astype(np.float32, copy=False)


def _place_tally(value: Any, device: Device) -> Tally:
    return Tally(float(value))


INT = Kind(Reader.read_int, Writer.write_int, Options.integer)
FLOAT = Kind(_read_number, Writer.write_float, Options.number)
DOUBLE = Kind(_finite(Reader.read_float), Writer.write_double, Options.number)
BOOL = Kind(Reader.read_bool, Writer.write_bool, Options.boolean)
FLAG = Kind(lambda reader: True, lambda writer, value: None, Options.boolean)  # a bare token; use with omit=True
INTS = Kind(Reader.read_ints, Writer.write_ints, Options.integers, lambda values, device: list(values))
INT_PAIRS = Kind(Reader.read_int_pairs, Writer.write_int_pairs, None, lambda values, device: list(values))
VECTOR = Kind(_finite(Reader.read_vector), lambda w, v: w.write_vector(_floats(v)[0]), None, _place_array)  # one row
MATRIX = Kind(_finite(Reader.read_matrix), lambda w, m: w.write_matrix(_floats(m)), None, _place_array)
DOUBLE_VECTOR = Kind(VECTOR.read, lambda w, v: w.write_vector(_doubles(v)[0]), None, _place_doubles)
DOUBLE_MATRIX = Kind(MATRIX.read, lambda w, m: w.write_matrix(_doubles(m)), None, _place_doubles)
TALLY = Kind(DOUBLE.read, lambda writer, tally: writer.write_double(float(tally)), None, _place_tally)


class Role(Enum):
    SETTING = "untouched by scale and add"
    PARAMETER = "trained; part of the parameter vector"
    SUM = "a statistic that is scaled and added"
    MEAN = "a statistic kept as Kaldi writes it, divided by a count: add weighs it, and scale leaves it"
    RMS = "like a mean, but the root of a mean square"
    LEGACY = "read from older files, and never written"


class Field:
    """See `field`. `name` is the attribute, and for a legacy token, `into` lists the attributes that it sets."""

    name = ""
    initial: float | None = None  # of every element of a trained vector

    def __init__(
        self,
        token: str | None,
        kind: Kind,
        role: Role,
        default: Any = REQUIRED,
        key: str | bool = False,
        absent: Any = REQUIRED,
        when: Callable[[Any], bool] | None = None,
        count: str = "",
        into: str = "",
    ) -> None:
        self.token, self.kind, self.role, self.default, self.key = token, kind, role, default, key
        self.absent, self.when, self.count, self.into = absent, when, count, into

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name
        if self.key is True:
            self.key = name.replace("_", "-")

    def configure(self, owner: Any, options: Options) -> None:
        value = self.default(owner) if callable(self.default) else self.default
        if self.key and self.kind.take:
            value = self.kind.take(options, str(self.key), value)
        if value is not REQUIRED:
            self.put(owner, value)

    def put(self, owner: Any, value: Any) -> None:
        for name in self.into.split() if self.role is Role.LEGACY else [self.name]:
            setattr(owner, name, self.kind.place(value, owner.device))

    def read(self, owner: Any, reader: Reader, follows: bool) -> bool:
        """Whether the file has this field. One without a token is there if the field that it `follows` was."""
        if self.token and self.absent is REQUIRED:
            reader.expect(f"<{self.token}>")
        elif not (reader.accept(f"<{self.token}>") if self.token else follows and self.token is None):
            if self.role is not Role.LEGACY:
                self.put(owner, self.absent(owner) if callable(self.absent) else self.absent)
            return False
        self.put(owner, self.kind.read(reader))
        return True

    def write(self, owner: Any, writer: Writer) -> None:
        if self.role is not Role.LEGACY and self.token != UNSAVED and (self.when is None or self.when(owner)):
            if self.token:
                writer.token(f"<{self.token}>")
            self.kind.write(writer, getattr(owner, self.name))


UNSAVED = ""  # the token of a field that files do not hold


def field(
    token: str | None,
    kind: Kind,
    default: Any = REQUIRED,
    *,
    key: str | bool = True,
    absent: Any = REQUIRED,
    omit: bool = False,
    when: Callable[[Any], bool] | None = None,
) -> Any:
    """Declare a setting, in the order of the file. Declaring an inherited name again moves it.

    token: `"Dim"` for `<Dim>`; None for the second value after a token.
    default: its value when a config line does not give one; it may be a function of the component so far.
    key: its config key, by default the attribute's name with hyphens; False leaves it to `initialize`.
    absent: its value (or a function) when a file lacks the token; by default that is an error.
    omit: do not write it when it equals `absent`, which then defaults to `default`.
    when: write it only if this function of the component is true.
    """
    absent = default if absent is REQUIRED and (omit or token == UNSAVED) else absent
    declared = Field(token, kind, Role.SETTING, default, key, absent, when)
    if omit:
        declared.when = lambda owner: getattr(owner, declared.name) != (absent(owner) if callable(absent) else absent)
    return declared


def parameter(token: str, kind: Kind = MATRIX, initial: float | None = None) -> Any:
    """Declare trained numbers. `initialize` sets them, as a numpy array.

    A VECTOR with one number for each input column may instead give their `initial` value.
    """
    if initial is not None and kind is not VECTOR:
        raise ValueError("only a VECTOR can have an initial value; set a matrix in `initialize`")
    declared = Field(token, kind, Role.PARAMETER)
    declared.initial = initial
    return declared


def implied_dim(vector: str) -> Field:
    """A dimension that files do not hold, as it is the length of this vector."""
    return Field(UNSAVED, INT, Role.SETTING, key=True, absent=lambda owner: getattr(owner, vector).cols)


def statistic(token: str | None, kind: Kind = DOUBLE, default: Any = 0.0, *, absent: Any = REQUIRED) -> Any:
    """Declare a count or a sum: a float, a Tally or a Matrix."""
    return Field(token, kind, Role.SUM, default, absent=absent)


def average(
    token: str, count: str, kind: Kind = VECTOR, default: Any = (), *, absent: Any = REQUIRED, rms: bool = False
) -> Any:
    """Declare a mean over as many rows as the float attribute `count` says. It may be empty until it is stored."""
    return Field(token, kind, Role.RMS if rms else Role.MEAN, default, absent=absent, count=count)


def legacy(token: str | None, kind: Kind, into: str = "") -> Any:
    """Declare a token that only older files have. Its value is dropped, or goes `into` other attributes."""
    return Field(token, kind, Role.LEGACY, absent=None, into=into)


class _Repeated(Field):
    def write(self, owner: Any, writer: Writer) -> None:
        writer.token(f"<{self.token}>")
        self.kind.write(writer, getattr(owner, self.into))


def repeated(token: str, kind: Kind, attribute: str) -> Any:
    """Declare a second place in the file for an attribute. It is always written, and optional on reading."""
    return _Repeated(token, kind, Role.LEGACY, absent=None, into=attribute)


def marker(token: str) -> Any:
    """Declare a token with no value, such as the opening tag of a nested record."""
    return Field(token, FLAG, Role.SETTING, default=True)
