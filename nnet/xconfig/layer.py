"""The registry of layer types, and the `Layer` through which each reads its options and adds its nodes."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Callable, Container, Mapping
from typing import Any, NamedTuple

from nnet import limits
from nnet.errors import ConfigError, suggest
from nnet.formats.config import ConfigLine, to_bool, to_float, to_int
from nnet.graph.descriptor_parser import NAME
from nnet.xconfig.parts import Settings, Signal, Step

Build = Callable[["Layer"], Signal | None]
Options = Mapping[str, Any]  # each a bool, int, float or str

_KEY = re.compile(r"""\s([^\s=]++)=(?:"[^"]*+"|'[^']*+')?""")
_CONVERTERS: dict[type, Callable[[str], Any]] = {bool: to_bool, int: to_int, float: to_float, str: str.strip}


class LayerType(NamedTuple):
    build: Build
    defaults: Options


LAYER_TYPES: dict[str, LayerType] = {}


def layer(keywords: str, defaults: Options, reads_input: bool = True) -> Callable[[Build], Build]:
    """Register a function under each of `keywords`. It returns the layer's output, or None if nothing may read it.

    An option has the type of its default. One whose default is "" is text, left for the component to check.
    """

    def register(build: Build) -> Build:
        for keyword in keywords.split():
            LAYER_TYPES[keyword] = LayerType(build, {"input": "[-1]", **defaults} if reads_input else defaults)
        return build

    return register


def unset(keys: str) -> Options:
    """Options that reach the component only when they are given."""
    return dict.fromkeys(keys.split(), "")


def _format(first: str, *groups: Settings) -> str:
    fields: dict[str, str] = {}
    for group in groups:
        for key, value in group.items():
            text = str(value).lower() if isinstance(value, bool) else str(value)
            quote = "'" if '"' in text else '"' if "'" in text or "=" in text else ""
            fields.setdefault(key, f"{key}={quote}{text}{quote}")
    return " ".join([first, *fields.values()])


def _check_keys(line: ConfigLine, defaults: Options) -> None:
    for key in line.values:
        if key != "name" and key not in defaults:
            raise ConfigError(f"{line.first} has no option '{key[:80]}'{suggest(key, defaults)}")
    for key, count in Counter(_KEY.findall(line.text)).items():
        if count > 1:  # a plain config line would keep the first in silence
            raise ConfigError(f"{key}= is given {count} times")


class Layer:
    """One xconfig line as it is expanded. `x["dim"]` is an option, and `x.input` the resolved `input=`."""

    input: Signal

    def __init__(self, line: ConfigLine, defaults: Options) -> None:
        self.line, self.words = line, line.first.split("-")[:-1]
        self.name = line.values.get("name", "").strip()
        self.require(bool(self.name), f"{line.first} needs a name=")
        self.require(bool(NAME.fullmatch(self.name)), f"'{self.name[:80]}' is not a valid name")
        _check_keys(line, defaults)
        self.options = {key: line.take(key, _CONVERTERS[type(value)], value) for key, value in defaults.items()}
        self.dims: dict[str, int] = {}  # of the nodes that other layers may read
        self._nodes: dict[str, str] = {}
        self._components: dict[str, str] = {}
        self._spare: set[str] = set()

    def __getitem__(self, key: str) -> Any:
        return self.options[key]

    def pick(self, keys: str) -> Settings:
        """Those of these options that this layer has and that are not empty, as settings of the same names."""
        return {key: self[key] for key in keys.split() if self.options.get(key, "") != ""}

    def nested(self, key: str) -> Settings:
        """The settings inside an option such as `ng-affine-options="rank-in=10 rank-out=20"`."""
        return ConfigLine.parse(f"{key} {self[key]}", self.line.place, self.line.folder).values

    def l2(self) -> Settings:
        return self.pick("l2-regularize") if self.options.get("l2-regularize") else {}

    def width(self, key: str = "dim") -> int:
        """A dimension that is the input's unless it is given."""
        return self[key] if self[key] > 0 else self.input.dim

    @staticmethod
    def require(holds: bool, cause: str) -> None:
        if not holds:
            raise ConfigError(cause)

    def positive(self, key: str) -> Any:
        self.require(self[key] > 0 or key in self.line.values, f"{self.line.first} needs {key}=")
        self.require(self[key] > 0, f"{key}={self[key]} must be above 0")
        return self[key]

    def between(self, key: str, low: float, high: float) -> Any:
        self.require(low <= self[key] <= high or key in self.line.values, f"{self.line.first} needs {key}=")
        self.require(low <= self[key] <= high, f"{key}={self[key]} must be from {low} to {high}")
        return self[key]

    def choice(self, key: str, choices: str) -> str:
        value, known = self[key], choices.split()
        if value not in known:
            raise ConfigError(f"{key}={value[:80]} must be one of {', '.join(known)}{suggest(value, known)}")
        return value

    def own(self, suffix: str, dim: int) -> Signal:
        """One of this layer's nodes, which may be added later."""
        return Signal(self._full(suffix), dim)

    def add(self, suffix: str, step: Step, component: str | None = None) -> Signal:
        """Add the node `NAME.suffix` and its component, named alike unless `component` gives another suffix."""
        return self.add_named(self._full(suffix), step, self._full(component or suffix))

    def add_named(self, name: str, step: Step, component: str | None = None) -> Signal:
        component = component or name
        self._components[component] = _format("component", {"name": component, "type": step.kind}, *step.settings)
        return self.add_node("component-node", name, step.dim, {"component": component, "input": step.source.text})

    def columns(self, suffix: str, source: Signal, start: int, dim: int, spare: bool = False) -> Signal:
        """Add a range of a node's columns. A `spare` one is left out unless a later layer reads it."""
        if spare:
            self._spare.add(self._full(suffix))
        return self.columns_named(self._full(suffix), source, start, dim)

    def columns_named(self, name: str, source: Signal, start: int, dim: int) -> Signal:
        self.require(bool(NAME.fullmatch(source.text)), f"the input must be a single node, not {source.text[:80]}")
        return self.add_node("dim-range-node", name, dim, {"input-node": source.text, "dim-offset": start, "dim": dim})

    def add_node(self, kind: str, name: str, dim: int, settings: Settings) -> Signal:
        self.require(dim <= limits.MAX_DIM, f"the dimension of '{name}', {dim}, is past the limit of {limits.MAX_DIM}")
        self._nodes[name] = _format(kind, {"name": name}, settings)
        if kind != "output-node":
            self.dims[name] = dim
        return Signal(name, dim)

    def list_first(self, suffixes: str) -> None:
        """Put those of these components that exist before the others: their order is part of a model's file."""
        names = [name for name in map(self._full, suffixes.split()) if name in self._components]
        self._components = dict.fromkeys(names, "") | self._components

    def config_lines(self, read: Container[str]) -> list[ConfigLine]:
        nodes = [text for name, text in self._nodes.items() if name in read or name not in self._spare]
        texts = [*self._components.values(), *nodes]
        return [ConfigLine.parse(text, self.line.place, self.line.folder) for text in texts]

    def _full(self, suffix: str) -> str:
        return f"{self.name}.{suffix}" if suffix else self.name
