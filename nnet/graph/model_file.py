"""Kaldi's model files: a .raw is a network, and a .mdl wraps one in a transition model and priors."""

from __future__ import annotations

import io
import logging

import numpy as np

from nnet.components import Component
from nnet.devices import Device, get_device
from nnet.errors import ConfigError, FormatError, located
from nnet.formats.io.files import FileOrName, write_object
from nnet.formats.io.stream import Reader, Writer
from nnet.formats.text.config import ConfigLine
from nnet.graph.graph import AnyGraph, Graph
from nnet.graph.model_check import are_valid_priors, check_network
from nnet.graph.nodes import parse_nodes

log = logging.getLogger("nnet")


def read_network(reader: Reader, device: Device, kind: type[AnyGraph]) -> AnyGraph:
    """Either kind of file, as a `kind`: Graph, or a subclass such as Network."""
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
    if not are_valid_priors(network.priors):
        raise reader.error("a prior is negative, NaN or infinite")
    return network


def _read_raw(reader: Reader, device: Device, kind: type[AnyGraph]) -> AnyGraph:
    if not reader.accept("<Nnet3>"):
        raise reader.kind_error("an nnet3 model")
    lines = _graph_lines(reader)
    components = _read_components(reader, device)
    reader.expect("</Nnet3>")
    try:
        with located(reader.name):
            parsed = (ConfigLine.parse(text, f"{reader.name}: graph line {n}") for n, text in enumerate(lines, 1))
            return kind(parse_nodes(parsed).values(), components, device)
    except ConfigError as error:  # a bad graph in a model means a damaged file
        raise FormatError(str(error)) from None


def _read_components(reader: Reader, device: Device) -> dict[str, Component]:
    reader.expect("<NumComponents>")
    components = {}
    for _ in range(reader.read_count("the components")):
        reader.expect("<ComponentName>")
        name = reader.token("a component's name")
        if name in components:
            raise reader.error(f"there are two components named '{name}'")
        try:
            components[name] = Component.read(reader, device)
        except FormatError as error:
            raise FormatError(f"{error}, in component '{name}'") from None
    return components


def _graph_lines(reader: Reader) -> list[str]:
    """The graph is text even in a binary file."""
    lines = []
    reader.skip_space()
    while not reader.peek(2).startswith(b"<"):
        lines.append(reader.line().partition("#")[0])
        reader.skip_space()
    return [line for line in lines if line.strip()]


def write_model(network: Graph, path: FileOrName, binary: bool = True, raw: bool = False) -> None:
    """The output is not opened until the model is known to be sound: opening `| gzip > old.gz` loses old.gz."""
    _check(network, raw)
    with write_object(path, binary) as writer:
        _write(network, writer, raw)


def _check(network: Graph, raw: bool) -> None:
    """Refuse what could not be read back, and warn of an acoustic model that could not decode."""
    with located("the model was not written"):
        check_network(network)
        if raw or network.transitions is None:
            return
        network.context()
        if not are_valid_priors(_fitting_priors(network)):
            raise ConfigError("a prior is negative, NaN or infinite")
    outputs, pdfs = network.dim("output"), network.transitions.num_pdfs
    if outputs != pdfs:
        log.warning(
            "the model has %d outputs, but its transition model has %d pdfs, so it cannot decode", outputs, pdfs
        )
    if len(network.priors) not in (0, outputs):
        log.warning("dropping the priors, as the output's dimension is no longer %d", len(network.priors))


def _fitting_priors(network: Graph) -> np.ndarray:
    """Those of an earlier output, of another dimension, are left out."""
    fit = len(network.priors) == network.dim("output")
    return np.asarray(network.priors if fit else [], np.float32)


def _write(network: Graph, writer: Writer, raw: bool) -> None:
    if raw or network.transitions is None:
        _write_raw(network, writer)
        return
    left, right = network.context()
    network.transitions.write(writer)
    _write_raw(network, writer)
    writer.token("<LeftContext>")
    writer.write_int(left)
    writer.token("<RightContext>")
    writer.write_int(right)
    writer.token("<Priors>")
    writer.write_vector(_fitting_priors(network))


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
    _write(network, Writer.open(file, binary=True), raw=False)
    return file.getvalue()


def from_bytes(data: bytes, device: str | Device = "cpu") -> Graph:
    return read_network(Reader.from_bytes(data, "the model"), get_device(device), Graph)
