"""Parsing a descriptor's text into a `Descriptor` in normal form."""

from __future__ import annotations

import re
from collections.abc import Callable
from functools import partial

from nnet import limits
from nnet.errors import ConfigError, suggest
from nnet.graph import descriptor as d

NAME = re.compile(r"[^\W\d][\w.\-]*")
_TOKEN = re.compile(r"[(),]|[^\s(),]+")
_INTEGER = re.compile(r"[-+]?[0-9]{1,18}")
_END = ""  # the token after the last
_FLOAT32_MAX = 3.4e38
_FUNCTIONS = ("Append", "Sum", "Failover", "IfDefined", "Offset", "Switch", "Scale", "Const", "Round", "ReplaceIndex")


def parse_descriptor(text: str, shorthand: Callable[[str], d.Descriptor] | None = None) -> d.Descriptor:
    """Each bare word in the text is a node's name, unless `shorthand` is given to say what it stands for."""
    parser = _DescriptorParser(text, shorthand)
    parts = parser.expression(0)
    parser.expect(_END)
    return d.Descriptor(*parts)


def _sum(parts: tuple[d.Part, ...]) -> d.Part:
    """Sum(a, b, c) is Sum(a, Sum(b, c))."""
    return parts[0] if len(parts) == 1 else d.Sum(parts[0], _sum(parts[1:]))


def _depth(part: d.Part) -> int:
    return 1 + max(map(_depth, part.children), default=0)


class _DescriptorParser:
    """A recursive-descent parser. Every expression gives a list of parts, as any may have an Append inside."""

    def __init__(self, text: str, shorthand: Callable[[str], d.Descriptor] | None) -> None:
        self.text = text
        self.shorthand = shorthand
        self.tokens = [_END, *reversed(_TOKEN.findall(text))]  # a stack, with the next on top
        self.terms = 0  # references to nodes so far

    def error(self, cause: str) -> ConfigError:
        shown = self.text if len(self.text) <= 120 else self.text[:120] + "..."
        return ConfigError(f"{cause}, in the descriptor '{shown}'")

    def unexpected(self, wanted: str, found: str) -> ConfigError:
        return self.error(f"expected {wanted} but found {repr(found[:40]) if found else 'the end'}")

    def take(self) -> str:
        return self.tokens.pop() if len(self.tokens) > 1 else _END

    def accept(self, token: str) -> bool:
        """Take the next token if it is this one."""
        if self.tokens[-1] != token:
            return False
        self.take()
        return True

    def expect(self, token: str) -> None:
        if not self.accept(token):
            raise self.unexpected(repr(token) if token else "the end", self.tokens[-1])

    def integer(self, low: int, high: int) -> int:
        """Consume a comma, and then an integer in this range."""
        self.expect(",")
        token = self.take()
        if not _INTEGER.fullmatch(token) or not low <= int(token) <= high:
            raise self.unexpected(f"an integer from {low} to {high}", token)
        return int(token)

    def number(self) -> float:
        token = self.take()
        try:
            if abs(float(token)) < _FLOAT32_MAX:
                return float(token)
        except ValueError:
            pass
        raise self.unexpected("a finite number", token)

    def expression(self, depth: int) -> list[d.Part]:
        word = self.take()
        if not self.accept("("):
            return self.leaf(word)
        if word not in _FUNCTIONS:
            raise self.error(f"unknown function '{word[:40]}'{suggest(word, _FUNCTIONS)}")
        self.check_nesting(depth + 1)
        parts = self.call(word, depth + 1)
        self.check_nesting(max(map(_depth, parts)))  # normal form may be deeper than the text, as a long Sum is
        self.expect(")")
        return parts

    def check_nesting(self, depth: int) -> None:
        if depth > limits.MAX_NESTING:
            raise self.error(f"nesting is deeper than the limit of {limits.MAX_NESTING}")

    def leaf(self, word: str) -> list[d.Part]:
        if word in (_END, ",", "(", ")") or not (self.shorthand or NAME.fullmatch(word)):
            raise self.unexpected("a node name", word)
        parts: list[d.Part] = list(self.shorthand(word).parts) if self.shorthand else [d.Source(word)]
        self.terms += sum(not node.children for part in parts for node in part.walk())
        if self.terms > limits.MAX_TERMS:
            raise self.error(f"there are more terms than the limit of {limits.MAX_TERMS}")
        return parts

    def call(self, function: str, depth: int) -> list[d.Part]:
        """Parse a function's arguments, between its brackets, and apply the function."""
        if function == "Const":
            return [d.Const(self.number(), self.integer(1, limits.MAX_DIM))]
        if function == "Scale":
            scale = self.number()
            self.expect(",")
            return [part.scaled(scale) for part in self.expression(depth)]
        arguments = [self.expression(depth)]
        if function in ("Offset", "Round", "ReplaceIndex"):
            wrap = self.index_map(function)
            return [part.mapped(wrap) for part in arguments[0]]
        while self.accept(","):
            arguments.append(self.expression(depth))
        if function == "Append":
            return [part for argument in arguments for part in argument]
        if len({len(argument) for argument in arguments}) > 1:
            raise self.error(f"the arguments of {function} append different numbers of terms")
        return [self.combine(function, parts) for parts in zip(*arguments)]

    def index_map(self, function: str) -> Callable[[d.Forward], d.Forward]:
        if function == "Round":
            return partial(d.Round, period=self.integer(1, limits.MAX_CONTEXT))
        if function == "Offset":
            t = self.integer(-limits.MAX_CONTEXT, limits.MAX_CONTEXT)
            x = self.integer(-limits.MAX_X, limits.MAX_X) if self.tokens[-1] == "," else 0
            return partial(d.Offset.of, t=t, x=x)
        self.expect(",")
        variable = self.take()
        if variable not in ("t", "x"):
            raise self.unexpected("t or x", variable)
        bound = limits.MAX_CONTEXT if variable == "t" else limits.MAX_X
        return partial(d.ReplaceIndex, variable=variable, value=self.integer(-bound, bound))

    def combine(self, function: str, parts: tuple[d.Part, ...]) -> d.Part:
        """The function of one part from each argument: Sum(Append(a, b), Append(c, d)) takes (a, c), then (b, d)."""
        if function == "Sum":
            if len(parts) > limits.MAX_NESTING:
                raise self.error(f"a Sum has more terms than the limit of {limits.MAX_NESTING}")
            return _sum(parts)
        if function == "Switch":
            forwards = [part for part in parts if isinstance(part, d.Forward)]
            if len(forwards) < len(parts):
                raise self.error("Sum, Failover, IfDefined and Const cannot stand inside Switch")
            return d.Switch(*forwards)
        count = 2 if function == "Failover" else 1
        if len(parts) != count:
            raise self.error(f"{function} takes {count} argument(s), not {len(parts)}")
        return d.Failover(*parts) if function == "Failover" else d.IfDefined(*parts)
