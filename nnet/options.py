"""How every option is declared.

    class ChainOptions(Options):
        xent_regularize: float = option(0.0, "the weight of the cross-entropy branch", at_least=0)

That line gives the Python keyword, the flag `--xent-regularize`, the line in a conf, the check, and the entry in
`--help` and in the reference. Every value passes through `Option.read`, so `"false"`, `-1` or `"0.1"` means the
same, or gets the same error, however it comes in.
"""

from __future__ import annotations

import dataclasses
import functools
import operator
import os
import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, Self, TypeVar, dataclass_transform

from nnet.errors import ConfigError, suggest
from nnet.scalars import plain, to_flag, to_float, to_int

T = TypeVar("T")

InputName = str  # a file in Kaldi's extended sense, which may be `-` or `command |`
TableName = str  # a table to read, such as `scp:feats.scp`
Seed = int  # any integer of 64 bits, where an `int` must fit in 32

_BOUNDS = {"at least": operator.ge, "above": operator.gt, "at most": operator.le, "below": operator.lt}


def option(
    default: T,
    help: str,
    *,
    at_least: float | None = None,
    above: float | None = None,
    at_most: float | None = None,
    below: float | None = None,
    choices: Sequence[str] = (),
    group: str = "",
    flag: str = "",
    shapes_result: bool = True,
) -> T:
    """A field of an `Options` class. Its annotation is a key of `_READERS`, or `X | None`, or `tuple[X, ...]`.

    `group` is its heading in --help. `flag` is for a name of Kaldi's that is not the field's. An option that does not
    shape the result, such as how often to save a checkpoint, may change when a run resumes.
    """
    limits = zip(_BOUNDS, (at_least, above, at_most, below))
    bounds = {words: limit for words, limit in limits if limit is not None}
    details = dict(help=help, bounds=bounds, choices=choices, group=group, flag=flag, shapes_result=shapes_result)
    return dataclasses.field(default=default, metadata=details)


class Option(NamedTuple):
    """All that is known of one option."""

    name: str  # the keyword
    flag: str  # without its dashes
    kind: str  # a key of `_READERS`
    optional: bool  # whether None is a value
    repeats: bool  # whether the flag may be given again; the value is then a tuple
    default: Any
    help: str
    bounds: Mapping[str, float]  # by the keys of `_BOUNDS`
    choices: Sequence[str]
    group: str
    shapes_result: bool

    def checked(self, value: object) -> Any:
        """The value in its declared type, from Python's or numpy's types or from text."""
        if value is None and (self.optional or self.default == ""):  # an empty default also means "none"
            return None if self.optional else ""
        if self.repeats:
            return tuple(map(self._checked_item, value if isinstance(value, list | tuple) else [value]))
        return self._checked_item(value)

    def _checked_item(self, given: object) -> Any:
        """A Python value is spelt as a flag would spell it, and then read like one."""
        value = plain(given)
        if isinstance(value, os.PathLike) and self.kind in _FILE_KINDS:
            return Path(value)  # it stays a Path, because a Path is never taken for a command
        if isinstance(value, float) and value.is_integer() and self.kind != "float":
            value = int(value)
        try:
            if not isinstance(value, str) and self.kind in ("str", *_FILE_KINDS):
                raise ValueError("expected a string")
            return self.read(as_text(value))
        except ValueError as cause:
            raise ConfigError(f"--{self.flag}={as_text(value)}: {cause}") from None

    def read(self, text: str) -> Any:
        """One value from text. It raises ValueError with what it expected."""
        if not text and self.optional and self.kind == "Path":  # Kaldi's scripts leave a file out so
            return None
        value = _READERS[self.kind](text)
        if self.choices and value not in self.choices:
            raise ValueError(f"expected one of {', '.join(self.choices)}{suggest(value, self.choices)}")
        if not all(_BOUNDS[words](value, limit) for words, limit in self.bounds.items()):
            limits = (f"{words} {limit:.10g}" for words, limit in self.bounds.items())
            raise ValueError("expected " + " and ".join(limits))
        return value


@dataclass_transform(frozen_default=True)
class Options:
    """A subclass is a frozen dataclass of `option` fields. Rules that tie several together go in `check`."""

    __dataclass_fields__: ClassVar[dict[str, dataclasses.Field[Any]]]
    IGNORED_FLAGS: ClassVar[frozenset[str]] = frozenset()  # Kaldi's, which are accepted and change nothing

    def __init_subclass__(cls) -> None:
        # The methods below serve every subclass, because generating them for each would slow every program's start.
        cls.__doc__ = cls.__doc__ or cls.__name__
        dataclasses.dataclass(init=False, repr=False, eq=False)(cls)

    def __init__(self, *values: Any, **keywords: Any) -> None:
        declared = self.declared()
        (given,) = split_keywords(dict(zip(declared, values), **keywords), type(self))
        for name, each in declared.items():
            vars(self)[name] = each.checked(given[name]) if name in given else each.default
        self.check()

    def __setattr__(self, name: str, value: object) -> None:
        raise dataclasses.FrozenInstanceError(f"cannot assign to field '{name}'")

    def _values(self) -> tuple[Any, ...]:
        return tuple(getattr(self, name) for name in self.declared())

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and self._values() == other._values()

    def __hash__(self) -> int:
        return hash(self._values())

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(f'{name}={getattr(self, name)!r}' for name in self.declared())})"

    def check(self) -> None:
        """Raise ConfigError if options that are each allowed do not go together."""

    @classmethod
    @functools.cache
    def declared(cls) -> dict[str, Option]:
        """The class's options, by keyword."""
        return {field.name: _described(field) for field in dataclasses.fields(cls)}

    @classmethod
    def from_keywords(cls, keywords: Mapping[str, Any]) -> Self:
        """From a caller's keywords, of any types."""
        return cls(**keywords)

    def shaping_result(self) -> dict[str, Any]:
        """What a checkpoint remembers: the values that must not change when a run resumes."""
        return {name: getattr(self, name) for name, declared in self.declared().items() if declared.shapes_result}

    def as_conf(self) -> str:
        """A `--flag=value` line for each option that is not at its default."""
        lines = []
        for name, declared in self.declared().items():
            if (value := getattr(self, name)) != declared.default:
                items = value if declared.repeats else [value]
                lines += [f"--{declared.flag}={_quoted(as_text(item))}\n" for item in items]
        return "".join(lines)


def split_keywords(
    keywords: Mapping[str, Any], *parts: type[Options] | tuple[type[Options], ...]
) -> list[dict[str, Any]]:
    """For a function that takes the options of several classes: the keywords of each class, or tuple of classes.

    Any other keyword is refused.
    """
    groups = [part if isinstance(part, tuple) else (part,) for part in parts]
    names = [[name for options in group for name in options.declared()] for group in groups]
    known = [name for group in names for name in group]
    for name in keywords:
        if name not in known:
            raise ConfigError(f"unknown option '{name}'{suggest(name, known)}")
    return [{name: keywords[name] for name in group if name in keywords} for group in names]


def as_text(value: object) -> str:
    """A value as a flag spells it."""
    return str(value).lower() if isinstance(value, bool) else str(value)


def _described(field: dataclasses.Field[Any]) -> Option:
    annotation = field.type.__name__ if isinstance(field.type, type) else str(field.type)
    kind = annotation.removesuffix(" | None").removeprefix("tuple[").removesuffix(", ...]")
    details = {**field.metadata, "flag": field.metadata["flag"] or field.name.replace("_", "-")}
    optional, repeats = annotation.endswith(" | None"), annotation.startswith("tuple[")
    return Option(field.name, kind=kind, optional=optional, repeats=repeats, default=field.default, **details)


def _quoted(text: str) -> str:
    """Text that a conf would otherwise cut short, at a `#` or a space, goes between quotes."""
    quote = "'" if '"' in text else '"'
    return f"{quote}{text}{quote}" if re.search(r"""[#\s"']""", text) else text


def _to_path(text: str) -> Path:
    if not text:
        raise ValueError("expected a path")
    return Path(text)


_FILE_KINDS = ("Path", "InputName", "TableName")

# For each annotation, how to read a value from text.
_READERS: dict[str, Callable[[str], Any]] = {
    "bool": to_flag,
    "int": to_int,
    "Seed": functools.partial(to_int, bits=64),
    "float": to_float,
    "str": str,
    "Path": _to_path,
    "InputName": str,
    "TableName": str,
}
