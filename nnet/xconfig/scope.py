"""What the words in a layer's `input=` stand for."""

from __future__ import annotations

import re
from collections.abc import Mapping

from nnet import limits
from nnet.errors import ConfigError, suggest
from nnet.graph.descriptor import Descriptor
from nnet.graph.descriptor_parser import parse_descriptor
from nnet.xconfig.layer import Layer
from nnet.xconfig.parts import Signal, offset

_FRAMES = re.compile(r"[-+]?[0-9]{1,18}")
_LAYERS_BACK = re.compile(r"\[-([0-9]{1,18})\]")


def _without_inner_spaces(text: str) -> str:
    """Make one word of `[ -2 ] @ 3`."""
    single_spaced = " ".join(text.split())
    return re.sub(r" ?@ ?|\[ | \]", lambda match: match[0].strip(), single_spaced)


class Scope:
    """The layers so far, and the nodes of the model that they build upon."""

    def __init__(self, existing: Mapping[str, int], names: set[str]) -> None:
        self.names = names  # the names of all layers in the file, later ones included
        self.existing = set(existing)  # the nodes of the model that is built upon
        self.dims = dict(existing)  # the dimension of every node
        self.outputs: dict[str, Signal | None] = {}  # by layer, in the order of the file
        self.made: set[str] = set()  # the nodes that layers have added
        self.read: set[str] = set()  # the nodes that layers have named in `input=`

    def declare(self, name: str, dim: int) -> None:
        """Record a node of the existing model, from a line `existing name=NODE dim=N`."""
        if self.dims.setdefault(name, dim) != dim:
            raise ConfigError(f"the node '{name}' has dimension {self.dims[name]}, not {dim}")
        self.existing.add(name)

    def add(self, layer: Layer, output: Signal | None) -> None:
        if layer.name in self.outputs:
            raise ConfigError(f"an earlier layer is already named '{layer.name}'")
        if twice := self.made.intersection(layer.dims):
            raise ConfigError(f"an earlier layer already makes the node '{min(twice)}'")
        self.outputs[layer.name] = output
        self.made.update(layer.dims)
        self.dims.update(layer.dims)

    def resolve(self, text: str) -> Signal:
        """The descriptor that the text of an `input=` stands for."""
        descriptor = parse_descriptor(_without_inner_spaces(text), self._word)
        self.read.update(descriptor.nodes)
        dim = descriptor.dim(self.dims.__getitem__)
        if dim > limits.MAX_DIM:
            raise ConfigError(f"the input's dimension, {dim}, is past the limit of {limits.MAX_DIM}")
        return Signal(str(descriptor), dim)

    def _word(self, word: str) -> Descriptor:
        """Resolve one word: `layer`, `layer.node` or `[-2]`, perhaps with `@frames`; or `-3`, short for `[-1]@-3`."""
        name, at, frames = (f"[-1]@{word}" if _FRAMES.fullmatch(word) else word).partition("@")
        if at and not _FRAMES.fullmatch(frames):
            raise ConfigError(f"expected an integer after the @ of '{word[:80]}'")
        if back := _LAYERS_BACK.match(name):
            layers, steps = list(self.outputs), int(back[1])
            if not 1 <= steps <= len(layers):
                raise ConfigError(f"'{word[:80]}' needs an earlier layer, and there are {len(layers)} so far")
            name = layers[-steps] + name[back.end() :]
        return parse_descriptor(offset(self._lookup(name), int(frames or 0)).text)

    def _lookup(self, name: str) -> Signal:
        if name in self.outputs:
            output = self.outputs[name]
            if output is None:
                raise ConfigError(f"the layer '{name}' is an output, which no layer can read; give another input=")
            if name in self.existing and output.text != name:  # Kaldi would read the old node, and skip the layer
                raise ConfigError(f"'{name}' is both a new layer and a node of the existing model; rename the layer")
            return output
        if name in self.dims:
            return Signal(name, self.dims[name])
        if name in self.names:
            raise ConfigError(f"the layer '{name}' is read before it is defined")
        raise ConfigError(f"unknown input '{name[:80]}'{suggest(name, [*self.outputs, *self.dims])}")
