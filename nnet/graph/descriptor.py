"""Descriptors: the expressions that say which rows of which nodes a node reads.

They are held in Kaldi's normal form, which has three levels. A `Descriptor` appends `Part`s. A part is a tree of Sum,
Failover and IfDefined. Its leaves are constants or `Forward`s, which send each index to one index of one node. So

    Offset(Sum(Append(a, b), Append(c, d)), 1)

is held, and written, as

    Append(Sum(Offset(a, 1), Offset(c, 1)), Sum(Offset(b, 1), Offset(d, 1)))
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from nnet.errors import ConfigError
from nnet.indexes import Keys, Mask, pack, time_of, x_of

DimOf = Callable[[str], int]
Rename = Callable[[str], str]
HasKeys = Callable[[str, Keys], Mask]  # which of a node's keys can be computed


class SumTerm(NamedTuple):
    """One summand of a part: row i gains `scale * node[keys[i]]` where `used[i]`. With no node, just `scale`."""

    node: str | None
    scale: float
    keys: Keys
    used: Mask


class Part:
    """A block of columns of a descriptor."""

    children: tuple[Part, ...] = ()

    def __init__(self, *children: Part) -> None:
        self.children = children

    def resolve(self, keys: Keys, has: HasKeys) -> tuple[Mask, list[SumTerm]]:
        """Which keys can be computed, and the terms whose sum they are.

        If `a` has frames 0 and 1, then at frames 0 and 1 `Failover(Offset(a, 1), Const(5, 1))` gives two terms: `a` at
        frames [1, 2], used at [True, False], and the constant, used at [False, True].
        """
        raise NotImplementedError

    def with_children(self, children: list[Part]) -> Part:
        """The same expression around other children."""
        return type(self)(*children)

    def walk(self) -> Iterator[Part]:
        """This expression, and all those inside it."""
        yield self
        for child in self.children:
            yield from child.walk()

    def reads(self, keys: Keys) -> Iterator[tuple[str, Keys]]:
        """Each node, with every key of it that these keys might read."""
        for child in self.children:
            yield from child.reads(keys)

    def dim(self, dim_of: DimOf) -> int:
        first, *others = (child.dim(dim_of) for child in self.children)
        if any(dim != first for dim in others):
            raise ConfigError(f"the terms of {self} have different dimensions: {[first, *others]}")
        return first

    def modulus(self) -> int:
        """The period of the shifts in time that leave this expression alone, as Kaldi reports it."""
        return math.lcm(*(child.modulus() for child in self.children))

    def reach(self) -> int:
        """A bound on how far in t or x this expression moves an index."""
        return max((child.reach() for child in self.children), default=0)

    def renamed(self, rename: Rename) -> Part:
        return self.with_children([child.renamed(rename) for child in self.children])

    def scaled(self, scale: float) -> Part:
        return self.with_children([child.scaled(scale) for child in self.children])

    def mapped(self, wrap: Callable[[Forward], Forward]) -> Part:
        """The same expression with `wrap`, such as an Offset, around each `Forward` in it."""
        return self.with_children([child.mapped(wrap) for child in self.children])

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(map(str, self.children))})"


def _used_only_at(terms: list[SumTerm], mask: Mask) -> list[SumTerm]:
    return [term._replace(used=term.used & mask) for term in terms]


class Sum(Part):
    """The sum of two children, which can be computed only where both can."""

    def resolve(self, keys: Keys, has: HasKeys) -> tuple[Mask, list[SumTerm]]:
        (first_ok, first), (second_ok, second) = (child.resolve(keys, has) for child in self.children)
        ok = first_ok & second_ok
        return ok, _used_only_at(first + second, ok)


class Failover(Part):
    """The first of two children where it can be computed, and elsewhere the second."""

    def resolve(self, keys: Keys, has: HasKeys) -> tuple[Mask, list[SumTerm]]:
        (first_ok, first), (second_ok, second) = (child.resolve(keys, has) for child in self.children)
        return first_ok | second_ok, first + _used_only_at(second, ~first_ok)


class IfDefined(Part):
    """Its child where that can be computed, and elsewhere zero."""

    def resolve(self, keys: Keys, has: HasKeys) -> tuple[Mask, list[SumTerm]]:
        return np.ones(len(keys), bool), self.children[0].resolve(keys, has)[1]


class Const(Part):
    def __init__(self, value: float, width: int) -> None:
        self.value, self.width = value, width

    def resolve(self, keys: Keys, has: HasKeys) -> tuple[Mask, list[SumTerm]]:
        ok = np.ones(len(keys), bool)
        return ok, [SumTerm(None, self.value, keys, ok)]

    def with_children(self, children: list[Part]) -> Part:
        return self

    def dim(self, dim_of: DimOf) -> int:
        return self.width

    def scaled(self, scale: float) -> Part:
        return Const(self.value * scale, self.width)

    def __repr__(self) -> str:
        return f"Const({self.value:g}, {self.width})"


class Forward(Part):
    """An expression that sends each index to one index of one node."""

    def route(self, keys: Keys, chosen: Mask) -> Iterator[SumTerm]:
        """Where the `chosen` keys go, whether or not the node has them. Only a Switch gives several terms."""
        raise NotImplementedError

    def resolve(self, keys: Keys, has: HasKeys) -> tuple[Mask, list[SumTerm]]:
        ok, terms = np.zeros(len(keys), bool), []
        every_key = ~ok
        for term in self.route(keys, every_key):
            used = term.used & has(str(term.node), term.keys)
            terms.append(SumTerm(term.node, term.scale, term.keys, used))
            ok = ok | used
        return ok, terms

    def reads(self, keys: Keys) -> Iterator[tuple[str, Keys]]:
        for term in self.route(keys, np.ones(len(keys), bool)):
            yield str(term.node), term.keys[term.used]

    def mapped(self, wrap: Callable[[Forward], Forward]) -> Part:
        return wrap(self)


class Source(Forward):
    """A node, times a number."""

    def __init__(self, node: str, scale: float = 1.0) -> None:
        self.node, self.scale = node, scale

    def route(self, keys: Keys, chosen: Mask) -> Iterator[SumTerm]:
        yield SumTerm(self.node, self.scale, keys, chosen)

    # Most descriptors are a bare node. Passing on the same array of keys lets the planner skip its searches.

    def resolve(self, keys: Keys, has: HasKeys) -> tuple[Mask, list[SumTerm]]:
        ok = has(self.node, keys)
        return ok, [SumTerm(self.node, self.scale, keys, ok)]

    def reads(self, keys: Keys) -> Iterator[tuple[str, Keys]]:
        yield self.node, keys

    def dim(self, dim_of: DimOf) -> int:
        return dim_of(self.node)

    def renamed(self, rename: Rename) -> Part:
        return Source(rename(self.node), self.scale)

    def scaled(self, scale: float) -> Part:
        return Source(self.node, self.scale * scale)

    def __repr__(self) -> str:
        return self.node if self.scale == 1 else f"Scale({self.scale:g}, {self.node})"


class Switch(Forward):
    """At frame t, the child whose number is t modulo the number of children."""

    children: tuple[Forward, ...]

    def route(self, keys: Keys, chosen: Mask) -> Iterator[SumTerm]:
        child_numbers = time_of(keys) % len(self.children)
        for number, child in enumerate(self.children):
            yield from child.route(keys, chosen & (child_numbers == number))

    def modulus(self) -> int:
        return math.lcm(len(self.children), super().modulus())


class IndexMap(Forward):
    """Changes the index, then passes it to its child. `settings` are the other arguments, as they are written."""

    def __init__(self, child: Forward, *settings: int | str) -> None:
        self.child = child
        self.children = (child,)
        self.settings = settings

    def move(self, keys: Keys) -> Keys:
        raise NotImplementedError

    def route(self, keys: Keys, chosen: Mask) -> Iterator[SumTerm]:
        return self.child.route(self.move(keys), chosen)

    def with_children(self, children: list[Part]) -> Part:
        assert isinstance(children[0], Forward)
        return type(self)(children[0], *self.settings)

    def reach(self) -> int:
        return super().reach() + max(abs(setting) for setting in self.settings if isinstance(setting, int))

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.child}, {', '.join(map(str, self.settings))})"


class Offset(IndexMap):
    """Frame u reads the child at frame u + t."""

    def __init__(self, child: Forward, t: int, x: int = 0) -> None:
        settings = (t, x) if x else (t,)  # Kaldi does not write an x of 0
        super().__init__(child, *settings)
        self.t, self.x = t, x
        self._shift = int(pack(t, x))

    @staticmethod
    def of(child: Forward, t: int, x: int = 0) -> Forward:
        """An offset in normal form: nested offsets merge, and an offset of zero vanishes."""
        if isinstance(child, Offset):
            return Offset.of(child.child, t + child.t, x + child.x)
        return Offset(child, t, x) if t or x else child

    def move(self, keys: Keys) -> Keys:
        return keys + self._shift


class Round(IndexMap):
    """Frame t reads the child at t rounded down to a multiple of the period."""

    def __init__(self, child: Forward, period: int) -> None:
        super().__init__(child, period)
        self.period = period

    def move(self, keys: Keys) -> Keys:
        return keys - pack(time_of(keys) % self.period)

    def modulus(self) -> int:
        return self.period


class ReplaceIndex(IndexMap):
    """Every index reads the child with its t, or its x, replaced by a constant."""

    def __init__(self, child: Forward, variable: str, value: int) -> None:
        super().__init__(child, variable, value)
        self.variable, self.value = variable, value

    def move(self, keys: Keys) -> Keys:
        return pack(self.value, x_of(keys)) if self.variable == "t" else pack(time_of(keys), self.value)

    def modulus(self) -> int:
        return 1


class Descriptor:
    """Parts side by side. `str()` gives the text that Kaldi writes."""

    def __init__(self, *parts: Part) -> None:
        self.parts = parts
        sources = (leaf for part in parts for leaf in part.walk() if isinstance(leaf, Source))
        self.nodes = list(dict.fromkeys(source.node for source in sources))  # in order, without repeats

    def dim(self, dim_of: DimOf) -> int:
        return sum(part.dim(dim_of) for part in self.parts)

    def renamed(self, rename: Rename) -> Descriptor:
        return Descriptor(*(part.renamed(rename) for part in self.parts))

    def __repr__(self) -> str:
        return str(self.parts[0]) if len(self.parts) == 1 else f"Append({', '.join(map(str, self.parts))})"
