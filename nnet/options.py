"""How every option is declared.

    class ChainOptions(Options):
        xent_regularize: float = option(0.0, "the weight of the cross-entropy branch", at_least=0)

That line gives the Python keyword, the flag `--xent-regularize`, the line in a conf, the check, and the entry in
`--help` and in the reference. Every value passes through `Option.checked`, so `"false"`, `-1` or `"0.1"` means the
same, or gets the same error, however it comes in.
"""

from __future__ import annotations

import dataclasses
import functools
import operator
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, Self, TypeVar, dataclass_transform

from nnet.errors import ConfigError, suggest
from nnet.scalars import as_bool, as_float, as_int, plain, to_flag, to_float, to_int

T = TypeVar("T")

InputName = str  # a file in Kaldi's extended sense, which may be `-` or `command |`
TableName = str  # a table to read, such as `scp:feats.scp`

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
        if value is None and self.optional:
            return None
        if self.repeats:
            return tuple(map(self._checked_item, value if isinstance(value, list | tuple) else [value]))
        return self._checked_item(value)

    def _checked_item(self, given: object) -> Any:
        value = plain(given)
        from_text, from_python = _READERS[self.kind]
        try:
            value = from_text(value) if isinstance(value, str) else from_python(value, f"--{self.flag}")
            self._require_allowed(value)
        except ValueError as cause:
            raise ConfigError(f"--{self.flag}={given}: {cause}") from None
        return value

    def _require_allowed(self, value: Any) -> None:
        if self.choices and value not in self.choices:
            raise ValueError(f"expected one of {', '.join(self.choices)}{suggest(value, self.choices)}")
        if not all(_BOUNDS[words](value, limit) for words, limit in self.bounds.items()):
            raise ValueError("expected " + " and ".join(f"{words} {limit:g}" for words, limit in self.bounds.items()))


@dataclass_transform(frozen_default=True)
class Options:
    """A subclass is a frozen dataclass of `option` fields. Rules that tie several together go in `check`."""

    __dataclass_fields__: ClassVar[dict[str, dataclasses.Field[Any]]]
    IGNORED_FLAGS: ClassVar[frozenset[str]] = frozenset()  # Kaldi's, which are accepted and change nothing

    def __init_subclass__(cls) -> None:
        dataclasses.dataclass(frozen=True)(cls)

    def __post_init__(self) -> None:
        for name, declared in self.declared().items():
            object.__setattr__(self, name, declared.checked(getattr(self, name)))
        self.check()

    def check(self) -> None:
        """Raise ConfigError if options that are each allowed do not go together."""

    @classmethod
    @functools.cache
    def declared(cls) -> dict[str, Option]:
        """The class's options, by keyword."""
        return {field.name: _described(field) for field in dataclasses.fields(cls)}

    @classmethod
    def from_keywords(cls, keywords: Mapping[str, Any]) -> Self:
        """From a caller's keywords, which may be misspelt."""
        return cls(**split_keywords(keywords, cls)[0])

    def shaping_result(self) -> dict[str, Any]:
        """What a checkpoint remembers: the values that must not change when a run resumes."""
        return {name: getattr(self, name) for name, declared in self.declared().items() if declared.shapes_result}

    def as_conf(self) -> str:
        """A `--flag=value` line for each option that is not at its default."""
        lines = []
        for name, declared in self.declared().items():
            if (value := getattr(self, name)) != declared.default:
                lines += [f"--{declared.flag}={as_text(item)}\n" for item in (value if declared.repeats else [value])]
        return "".join(lines)


def split_keywords(keywords: Mapping[str, Any], *classes: type[Options]) -> list[dict[str, Any]]:
    """For a function that takes the options of several classes: the keywords of each. Any other is refused."""
    known = [name for options in classes for name in options.declared()]
    for name in keywords:
        if name not in known:
            raise ConfigError(f"unknown option '{name}'{suggest(name, known)}")
    return [{name: keywords[name] for name in options.declared() if name in keywords} for options in classes]


def as_text(value: object) -> str:
    """A value as a flag spells it."""
    return str(value).lower() if isinstance(value, bool) else str(value)


def _described(field: dataclasses.Field[Any]) -> Option:
    annotation = field.type.__name__ if isinstance(field.type, type) else str(field.type)
    kind = annotation.removesuffix(" | None").removeprefix("tuple[").removesuffix(", ...]")
    details = {**field.metadata, "flag": field.metadata["flag"] or field.name.replace("_", "-")}
    optional, repeats = annotation.endswith(" | None"), annotation.startswith("tuple[")
    return Option(field.name, kind=kind, optional=optional, repeats=repeats, default=field.default, **details)


def _as_finite(value: object, name: str) -> float:
    return to_float(repr(as_float(value, name)))


def _as_small_int(value: object, name: str) -> int:
    return to_int(str(as_int(value, name)))


def _as_file_name(value: object, name: str) -> Path:
    """A Path stays one, since a Path is never taken for a command."""
    if not isinstance(value, os.PathLike):
        raise ValueError("expected a file name")
    return Path(value)


def _refuse_other_than_text(value: object, name: str) -> str:
    raise ValueError("expected a string")


def _to_path(text: str) -> Path:
    if not text:
        raise ValueError("expected a path")
    return Path(text)


# For each annotation: how to read a value from text, and from any other Python object.
_READERS: dict[str, tuple[Callable[[str], Any], Callable[[object, str], Any]]] = {
    "bool": (to_flag, as_bool),
    "int": (to_int, _as_small_int),
    "float": (to_float, _as_finite),
    "str": (str, _refuse_other_than_text),
    "Path": (_to_path, _as_file_name),
    "InputName": (str, _as_file_name),
    "TableName": (str, _as_file_name),
}
