"""The registry of layer types, and the `Layer` through which each reads its options and adds its nodes."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Callable, Container, Mapping
from typing import Any, NamedTuple

import numpy as np

from nnet import limits
from nnet.errors import ConfigError, suggest
from nnet.formats.text.config import ConfigLine
from nnet.graph.descriptor_parser import NAME
from nnet.scalars import plain, to_bool, to_float, to_int
from nnet.xconfig.parts import LayerStep, Settings, Signal

Build = Callable[["Layer"], Signal | None]
Defaults = Mapping[str, bool | int | float | str]  # a layer's options, each with its default

_KEY = re.compile(r"""\s([^\s=]++)=(?:"[^"]*+"|'[^']*+')?""")
_CONVERTERS: dict[type, Callable[[str], object]] = {bool: to_bool, int: to_int, float: to_float, str: str.strip}


class LayerType(NamedTuple):
    build: Build
    defaults: Defaults


LAYER_TYPES: dict[str, LayerType] = {}
INPUT: Defaults = {"input": "[-1]"}  # the previous layer


def layer_type(keywords: str, defaults: Defaults, reads_input: bool = True) -> Callable[[Build], Build]:
    """Register a function under each of `keywords`. It returns the layer's output, or None if nothing may read it.

    An option has the type of its default. One whose default is "" is text, left for the component to check.
    """
    options: dict[str, Any] = {key: plain(default) for key, default in defaults.items()}
    if reads_input:
        options = {**INPUT, **options}

    def register(build: Build) -> Build:
        for keyword in keywords.split():
            LAYER_TYPES[keyword] = LayerType(build, options)
        return build

    return register


def unset(keys: str) -> Defaults:
    """Options that reach the component only when they are given."""
    return dict.fromkeys(keys.split(), "")


def _config_text(first: str, *groups: Settings) -> str:
    """The text of a config line. Where groups of settings share a key, the first wins."""
    fields: dict[str, str] = {}
    for group in groups:
        for key, value in group.items():
            fields.setdefault(key, f"{key}={_value_text(value)}")
    return " ".join([first, *fields.values()])


def _value_text(value: object) -> str:
    if isinstance(value, bool | np.bool_):
        return "true" if value else "false"
    text = str(value)
    if '"' in text:
        return f"'{text}'"
    if "'" in text or "=" in text:
        return f'"{text}"'
    return text


def _check_keys(line: ConfigLine, defaults: Defaults) -> None:
    for key in line.values:
        if key != "name" and key not in defaults:
            raise ConfigError(f"{line.first} has no option '{key[:80]}'{suggest(key, defaults)}")
    for key, count in Counter(_KEY.findall(line.text)).items():
        if count > 1:  # a plain config line would keep the first in silence
            raise ConfigError(f"{key}= is given {count} times")


class Layer:
    """One xconfig line as it is expanded. `layer["dim"]` is an option, of the type of its default."""

    input: Signal  # what `input=` stands for

    def __init__(self, line: ConfigLine, defaults: Defaults) -> None:
        self.line = line
        self.words = line.first.split("-")[:-1]  # relu-batchnorm-layer has the words relu and batchnorm
        self.name = line.values.get("name", "").strip()
        self.require(bool(self.name), f"{line.first} needs a name=")
        self.require(bool(NAME.fullmatch(self.name)), f"'{self.name[:80]}' is not a valid name")
        _check_keys(line, defaults)
        self.options: dict[str, Any] = {}
        for key, default in defaults.items():
            self.options[key] = line.take(key, _CONVERTERS[type(default)], default)
        self.dims: dict[str, int] = {}  # the dimension of each node that other layers may read
        self._nodes: dict[str, str] = {}  # name -> config line
        self._components: dict[str, str] = {}
        self._spare: set[str] = set()  # nodes that are left out unless a later layer reads them

    def __getitem__(self, key: str) -> Any:
        return self.options[key]

    def pick(self, *keys: str) -> Settings:
        """Component settings from the options of these names. An option that is absent or empty is left out.

        One string may hold several keys, with spaces between them.
        """
        return {key: self[key] for key in " ".join(keys).split() if self.options.get(key, "") != ""}

    def nested(self, key: str) -> Settings:
        """The settings inside an option such as `ng-affine-options="rank-in=10 rank-out=20"`."""
        return ConfigLine.parse(f"{key} {self[key]}", self.line.place, self.line.folder).values

    def l2(self) -> Settings:
        """The setting `l2-regularize`, unless it is 0."""
        return self.pick("l2-regularize") if self.options.get("l2-regularize") else {}

    def width(self, key: str = "dim") -> int:
        """The value of a dimension option, which defaults to the input's dimension."""
        return self[key] if self[key] > 0 else self.input.dim

    @staticmethod
    def require(holds: bool, cause: str) -> None:
        if not holds:
            raise ConfigError(cause)

    def positive(self, key: str) -> Any:
        """The value of an option, which must be above 0."""
        return self._checked(key, self[key] > 0, "above 0")

    def between(self, key: str, low: float, high: float) -> Any:
        """The value of an option, which must be in this range, ends included."""
        return self._checked(key, low <= self[key] <= high, f"from {low} to {high}")

    def _checked(self, key: str, is_valid: bool, valid: str) -> Any:
        if is_valid:
            return self[key]
        if key not in self.line.values:  # a default that is not valid makes an option required
            raise ConfigError(f"{self.line.first} needs {key}=")
        raise ConfigError(f"{key}={self[key]} must be {valid}")

    def choice(self, key: str, choices: str) -> str:
        """The value of an option, which must be one of these words."""
        value, known = self[key], choices.split()
        if value not in known:
            raise ConfigError(f"{key}={value[:80]} must be one of {', '.join(known)}{suggest(value, known)}")
        return value

    def own(self, suffix: str, dim: int) -> Signal:
        """A reference to this layer's node `NAME.suffix`, which need not have been added yet."""
        return Signal(self._full_name(suffix), dim)

    def add(self, suffix: str, step: LayerStep, component: str | None = None) -> Signal:
        """Add the node `NAME.suffix` and its component, named alike unless `component` gives another suffix."""
        return self.add_named(self._full_name(suffix), step, self._full_name(component or suffix))

    def add_named(self, name: str, step: LayerStep, component: str | None = None) -> Signal:
        component = component or name
        self._components[component] = _config_text("component", {"name": component, "type": step.kind}, *step.settings)
        return self.add_node("component-node", name, step.dim, {"component": component, "input": step.source.text})

    def columns(self, suffix: str, source: Signal, start: int, dim: int, spare: bool = False) -> Signal:
        """Add a range of a node's columns. A `spare` one is left out unless a later layer reads it."""
        if spare:
            self._spare.add(self._full_name(suffix))
        return self.columns_named(self._full_name(suffix), source, start, dim)

    def columns_named(self, name: str, source: Signal, start: int, dim: int) -> Signal:
        self.require(bool(NAME.fullmatch(source.text)), f"the input must be a single node, not {source.text[:80]}")
        return self.add_node("dim-range-node", name, dim, {"input-node": source.text, "dim-offset": start, "dim": dim})

    def add_node(self, kind: str, name: str, dim: int, settings: Settings) -> Signal:
        """Add a node of any kind. `kind` is the first word of its config line, such as `input-node`."""
        self.require(dim <= limits.MAX_DIM, f"the dimension of '{name}', {dim}, is past the limit of {limits.MAX_DIM}")
        self._nodes[name] = _config_text(kind, {"name": name}, settings)
        if kind != "output-node":
            self.dims[name] = dim
        return Signal(name, dim)

    def list_first(self, suffixes: str) -> None:
        """Move these components, where they exist, to the front: a model file must list them in Kaldi's order."""
        names = [name for name in map(self._full_name, suffixes.split()) if name in self._components]
        self._components = dict.fromkeys(names, "") | self._components

    def config_lines(self, read: Container[str]) -> list[ConfigLine]:
        """The layer's components and nodes. A spare node is included only if it is in `read`."""
        nodes = [text for name, text in self._nodes.items() if name in read or name not in self._spare]
        texts = [*self._components.values(), *nodes]
        return [ConfigLine.parse(text, self.line.place, self.line.folder) for text in texts]

    def _full_name(self, suffix: str) -> str:
        return f"{self.name}.{suffix}" if suffix else self.name
