"""Kaldi's model files: a .raw is a network, and a .mdl wraps one in a transition model and priors."""

from __future__ import annotations

import io
import logging
import math

import numpy as np
from numpy.typing import ArrayLike

from nnet import limits
from nnet.components import Component
from nnet.components.contract.protocols import Container
from nnet.components.fields import FLOAT, Field, Role
from nnet.components.tally import Tally
from nnet.devices import Device, Matrix, get_device
from nnet.errors import ConfigError, FormatError, located
from nnet.formats.io.files import FileOrName, write_object
from nnet.formats.io.stream import Reader, Writer, encode
from nnet.formats.text.config import ConfigLine
from nnet.formats.text.quoting import shown
from nnet.graph.graph import AnyGraph, Graph
from nnet.graph.nodes import parse_nodes

log = logging.getLogger("nnet")


def read_network(reader: Reader, device: Device, kind: type[AnyGraph]) -> AnyGraph:
    """Read a .raw or a .mdl into an object of the class `kind`: Graph, or a subclass such as Network."""
    if reader.peek_token() != "<TransitionModel>":
        return _read_raw(reader, device, kind)
    from nnet.formats.transitions import TransitionModel

    transitions = TransitionModel.read(reader)
    network = _read_raw(reader, device, kind)
    for token in ("<LeftContext>", "<RightContext>"):  # the context is computed from the nodes, so these are skipped
        reader.expect(token)
        reader.read_int()
    reader.expect("<Priors>")
    network.transitions, network.priors = transitions, reader.read_vector()
    if not _are_valid_priors(network.priors):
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
    """The config lines of the nodes, which are text even in a binary file."""
    lines = []
    reader.skip_space()
    while not reader.peek(2).startswith(b"<"):
        lines.append(reader.line().partition("#")[0])
        reader.skip_space()
    return [line for line in lines if line.strip()]


def write_model(network: Graph, path: FileOrName, binary: bool = True, raw: bool = False) -> None:
    """Check the model, and then write it. The check comes first, as merely opening `| gzip > old.gz` loses old.gz."""
    _check(network, raw)
    with write_object(path, binary) as writer:
        _write(network, writer, raw)


def _fitting_priors(network: Graph) -> np.ndarray:
    """The priors to write: none if they belong to an earlier output of another dimension."""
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


# The checks before writing


def _check(network: Graph, raw: bool) -> None:
    """Refuse what could not be read back, and warn of an acoustic model that could not decode."""
    with located("the model was not written"):
        _check_nodes_and_components(network)
        if raw or network.transitions is None:
            return
        network.context()
        if not _are_valid_priors(_fitting_priors(network)):
            raise ConfigError("a prior is negative, NaN or infinite")
    outputs, pdfs = network.dim("output"), network.transitions.num_pdfs
    if outputs != pdfs:
        log.warning(
            "the model has %d outputs, but its transition model has %d pdfs, so it cannot decode", outputs, pdfs
        )
    if len(network.priors) not in (0, outputs):
        log.warning("dropping the priors, as the output's dimension is no longer %d", len(network.priors))


def _check_nodes_and_components(network: Graph) -> None:
    for name, component in network.components.items():
        with located(f"component {shown(name)}"):
            if len(encode(name)) > limits.MAX_TOKEN:
                raise ConfigError(f"its name is past the limit of {limits.MAX_TOKEN} bytes")
            _check_numbers(component)
    # A node is written in normal form, in which two nested offsets become one, perhaps past the limit.
    parse_nodes(ConfigLine.parse(node.line(), f"node {shown(name)}") for name, node in network.nodes.items())


def _are_valid_priors(priors: np.ndarray) -> bool:
    return bool((np.isfinite(priors) & (priors >= 0)).all())


def _check_numbers(component: Component) -> None:
    for entry in component.fields:
        if entry.role is not Role.LEGACY and not _is_readable(getattr(component, entry.name, None), entry):
            raise ConfigError(f"{entry.name} holds NaN or infinity")
    if isinstance(component, Container):
        for child in component.children:
            _check_numbers(child)


def _is_readable(value: object, entry: Field) -> bool:
    if isinstance(value, Matrix):
        return _fits_float32(value.numpy())
    if isinstance(value, float | np.floating | Tally):
        is_infinite_setting = entry.kind is FLOAT and math.isinf(float(value))  # as a threshold that is off may be
        return is_infinite_setting or _fits_float32(float(value))
    return True


def _fits_float32(values: ArrayLike) -> bool:
    with np.errstate(over="ignore"):
        return bool(np.isfinite(np.asarray(values, np.float32)).all())
