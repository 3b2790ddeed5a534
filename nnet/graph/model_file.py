"""Kaldi's model files: a .raw is a network, and a .mdl wraps one in a transition model and priors."""

from __future__ import annotations

import io
import logging

import numpy as np

from nnet.components import Component
from nnet.devices import Device, get_device
from nnet.errors import ConfigError, FormatError, located
from nnet.formats.config import ConfigLine
from nnet.formats.stream import Reader, Writer
from nnet.graph.graph import AnyGraph, Graph
from nnet.graph.nodes import parse_nodes


def read_network(reader: Reader, device: Device, kind: type[AnyGraph]) -> AnyGraph:
    if reader.peek_token() != "<TransitionModel>":
        return _read_raw(reader, device, kind)
    from nnet.formats.transitions import TransitionModel

    transitions = TransitionModel.read(reader)
    network = _read_raw(reader, device, kind)
    for token in ("<LeftContext>", "<RightContext>"):  # they follow from the network
        reader.expect(token)
        reader.read_int()
    reader.expect("<Priors>")
    network.transitions, network.priors = transitions, reader.read_vector()
    if not (np.isfinite(network.priors) & (network.priors >= 0)).all():
        raise reader.error("a prior is negative, NaN or infinite")
    return network


def _read_raw(reader: Reader, device: Device, kind: type[AnyGraph]) -> AnyGraph:
    if not reader.accept("<Nnet3>"):
        raise reader.kind_error("an nnet3 model")
    lines = _graph_lines(reader)
    reader.expect("<NumComponents>")
    components = {}
    for _ in range(reader.read_count("the components")):
        reader.expect("<ComponentName>")
        if (name := reader.token("a component's name")) in components:
            raise reader.error(f"there are two components named '{name}'")
        try:
            components[name] = Component.read(reader, device)
        except FormatError as error:
            raise FormatError(f"{error}, in component '{name}'") from None
    reader.expect("</Nnet3>")
    try:
        with located(reader.name):
            parsed = (ConfigLine.parse(text, f"{reader.name}: graph line {n}") for n, text in enumerate(lines, 1))
            return kind(parse_nodes(parsed).values(), components, device)
    except ConfigError as error:
        raise FormatError(str(error)) from None


def _graph_lines(reader: Reader) -> list[str]:
    """The graph is text even in a binary file."""
    lines = []
    reader.skip_space()
    while not reader.peek(2).startswith(b"<"):
        lines.append(reader.line().partition("#")[0])
        reader.skip_space()
    return [line for line in lines if line.strip()]


def write_network(network: Graph, writer: Writer, raw: bool = False) -> None:
    if raw or network.transitions is None:
        _write_raw(network, writer)
        return
    context, priors = network.context(), network.priors
    if len(priors) not in (0, network.dim("output")):
        logging.getLogger("nnet").warning("dropping the priors, as the output's dimension is no longer %d", len(priors))
        priors = priors[:0]
    network.transitions.write(writer)
    _write_raw(network, writer)
    for token, frames in zip(("<LeftContext>", "<RightContext>"), context):
        writer.token(token)
        writer.write_int(frames)
    writer.token("<Priors>")
    writer.write_vector(priors.astype(np.float32))


def _write_raw(network: Graph, writer: Writer) -> None:
    writer.token("<Nnet3>")
    writer.raw("".join(f"\n{node.line()}" for node in network.nodes.values()) + "\n\n")
    writer.token("<NumComponents>")
    writer.write_int(len(network.components))
    writer.newline()
    for name, component in network.components.items():
        writer.token("<ComponentName>")
        writer.token(name)
        component.write(writer)
        writer.newline()
    writer.token("</Nnet3>")


def to_bytes(network: Graph) -> bytes:
    file = io.BytesIO()
    write_network(network, Writer.open(file, True))
    return file.getvalue()


def from_bytes(data: bytes, device: str | Device = "cpu") -> Graph:
    return read_network(Reader.from_bytes(data, "the model"), get_device(device), Graph)
