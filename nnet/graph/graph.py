"""What a network is: named components, and the nodes that connect them."""

from __future__ import annotations

import logging
import math
from collections.abc import Iterable, Mapping
from types import MappingProxyType
from typing import TYPE_CHECKING, Self, TypeVar

import numpy as np
from numpy.typing import ArrayLike

from nnet.components import Component, Property, UpdatableComponent
from nnet.components.contract.protocols import RunningStatistics
from nnet.components.fields import Role
from nnet.components.standalone import require_alike
from nnet.devices import Device, Matrix, get_device
from nnet.errors import ConfigError, located, suggest
from nnet.graph.context import find_context
from nnet.graph.descriptor import Descriptor, Source
from nnet.graph.nodes import ComponentNode, InputNode, Node, OutputNode
from nnet.graph.topology import Topology, stages_of
from nnet.scalars import as_float

if TYPE_CHECKING:
    from nnet.formats.transitions import TransitionModel


class Graph:
    """All that a model file holds. An acoustic model (.mdl) also has `transitions`, and perhaps `priors`."""

    def __init__(self, nodes: Iterable[Node], components: Mapping[str, Component], device: Device) -> None:
        self.device = device
        self.transitions: TransitionModel | None = None
        self.priors = np.zeros(0, np.float32)
        self._warned_of: set[str] = set()
        self.rebuild(nodes, components)

    def rebuild(self, nodes: Iterable[Node], components: Mapping[str, Component]) -> None:
        """Replace the nodes and components. If the new ones do not fit together, raise and change nothing."""
        nodes_by_name = {node.name: node for node in nodes}
        self.topology = Topology(MappingProxyType(nodes_by_name), MappingProxyType(dict(components)))
        self.nodes = self.topology.nodes
        self.components = self.topology.components
        self._context: tuple[int, int] | None = None

    def __reduce__(self) -> tuple[object, ...]:
        arguments = list(self.nodes.values()), dict(self.components), self.device
        return type(self), arguments, {"transitions": self.transitions, "priors": self.priors}

    def warn_once(self, topic: str, message: str) -> None:
        """Log a warning, unless this network has given one on the same topic."""
        if topic not in self._warned_of:
            self._warned_of.add(topic)
            logging.getLogger("nnet").warning("%s", message)

    # Copying and changing a network

    def orphans(self) -> tuple[list[str], list[str]]:
        """The nodes that no output depends on, and the components that no node uses."""
        sources = {name: node.sources for name, node in self.nodes.items()}
        used_nodes = {name for stage in stages_of(sources, self.output_dims) for name in stage.names}
        used_components = {node.component for node in self.nodes.values() if isinstance(node, ComponentNode)}
        return (
            [name for name in self.nodes if name not in used_nodes],
            [name for name in self.components if name not in used_components],
        )

    def copy(self, device: str | Device | None = None) -> Self:
        """An independent copy, on another device if one is given."""
        device = get_device(device or self.device)
        components = {name: component.copy(device) for name, component in self.components.items()}
        network = type(self)(self.nodes.values(), components, device)
        network.transitions, network.priors = self.transitions, self.priors.copy()
        return network

    def with_output(self, node: str) -> Self:
        """A network with the same component objects, whose only output, `output`, is this node."""
        if node not in self.nodes:
            raise ConfigError(f"the network has no node '{node}'{suggest(node, self.nodes)}")
        chosen = self.nodes[node]
        descriptor = chosen.input if isinstance(chosen, OutputNode) else Descriptor(Source(node))
        nodes: list[Node] = [
            each.renamed(_inner_name) for each in self.nodes.values() if not isinstance(each, OutputNode)
        ]
        nodes.append(OutputNode("output", descriptor.renamed(_inner_name)))
        network = type(self)(nodes, self.components, self.device)
        network._warned_of = self._warned_of
        if node == "output":
            network.priors = self.priors
        return network

    def set_learning_rate(self, rate: float) -> None:
        """Set each component's learning rate to this rate times the component's learning-rate factor."""
        for component in self.updatable().values():
            component.set_learning_rate(as_float(rate, "the learning rate"))

    def scale(self, factor: float) -> None:
        """Scale all parameters and stored statistics."""
        for component in self.components.values():
            component.scale(as_float(factor, "the factor"))

    def add(self, alpha: float, other: Graph) -> None:
        """Add alpha times the parameters and stored statistics of a network with the same components.

        They are paired by name if both have the same names, and otherwise in order.
        """
        if len(other.components) != len(self.components):
            raise ConfigError(
                f"networks of {len(self.components)} and {len(other.components)} components cannot be added"
            )
        names = self.components if self.components.keys() == other.components.keys() else other.components
        pairs = list(zip(self.components.items(), (other.components[name] for name in names)))
        for (name, mine), theirs in pairs:
            with located(f"component '{name}'"):
                require_alike(mine, theirs)
        for (_, mine), theirs in pairs:
            mine.add(as_float(alpha, "alpha"), theirs)

    # Looking at a network

    def dim(self, node: str) -> int:
        """The number of columns of the node of this name."""
        return self.topology.dim(node)

    @property
    def input_dims(self) -> dict[str, int]:
        """The number of columns of each input node, by name."""
        return {name: node.dim for name, node in self.nodes.items() if isinstance(node, InputNode)}

    @property
    def output_dims(self) -> dict[str, int]:
        """The number of columns of each output node, by name."""
        return {name: self.dim(name) for name, node in self.nodes.items() if isinstance(node, OutputNode)}

    @property
    def objectives(self) -> dict[str, str]:
        """The objective of each output node, by name: `linear` or `quadratic`."""
        return {name: node.objective for name, node in self.nodes.items() if isinstance(node, OutputNode)}

    def updatable(self) -> dict[str, UpdatableComponent]:
        """The components that have trained parameters."""
        return {
            name: each
            for name, each in self.components.items()
            if isinstance(each, UpdatableComponent) and Property.UPDATABLE in each.properties
        }

    @property
    def num_parameters(self) -> int:
        """How many numbers are trained."""
        return sum(component.num_parameters for component in self.updatable().values())

    def modulus(self) -> int:
        """The period, in frames, of the shifts that leave the network alone."""
        return math.lcm(*(part.modulus() for name in self.nodes for part in self.topology.parts(name)))

    @property
    def is_simple(self) -> bool:
        """Whether it has `input`, `output` and no other input but `ivector`, as `compute` needs."""
        return "output" in self.output_dims and set(self.input_dims) - {"ivector"} == {"input"}

    def require_simple(self) -> None:
        if not self.is_simple:
            raise ConfigError(
                "this needs a network with the nodes 'input' and 'output', and no other input but 'ivector'; "
                f"it has inputs {list(self.input_dims)} and outputs {list(self.output_dims)}"
            )

    def context(self) -> tuple[int, int]:
        """How many frames of `input` one frame of `output` needs, to its left and to its right."""
        self.require_simple()
        self._context = self._context or find_context(self.topology, self.modulus())
        return self._context

    def weights(self) -> dict[str, dict[str, np.ndarray]]:
        """Copies of every array, by component and field. A vector is a matrix of one row."""
        return {
            name: {key: matrix.numpy() for key, matrix in arrays.items()}
            for name, component in self.components.items()
            if (arrays := _arrays(component))
        }

    def set_weights(self, weights: Mapping[str, Mapping[str, ArrayLike]]) -> None:
        """Replace some of the arrays that `weights` gives, by others of the same shapes."""
        for name, fields in weights.items():
            if name not in self.components:
                raise ConfigError(f"the network has no component '{name}'{suggest(name, self.components)}")
            component, arrays = self.components[name], _arrays(self.components[name])
            counts = {entry.name: entry.count for entry in component.fields if entry.role in (Role.MEAN, Role.RMS)}
            for key, values in fields.items():
                if key in counts and key not in arrays:  # an untrained component lacks these statistics
                    continue
                with located(f"component '{name}', {key}"):
                    if key not in arrays:
                        raise ConfigError(f"no such array{suggest(key, arrays)}")
                    if not np.isfinite(values).all():
                        raise ConfigError("NaN or infinity")
                    arrays[key].set(values)
                if key in vars(component):  # setting the field drops what was derived from its old values
                    setattr(component, key, arrays[key])
                if isinstance(component, RunningStatistics) and key in counts and np.any(values):
                    # Statistics with a count of 0 would be ignored.
                    setattr(component, counts[key], getattr(component, counts[key]) or 1.0)

    def __repr__(self) -> str:
        shape = f"{self.input_dims} -> {self.output_dims}"
        return f"<{type(self).__name__} {shape}, {self.num_parameters} parameters on {self.device.name}>"


AnyGraph = TypeVar("AnyGraph", bound=Graph)


def _inner_name(name: str) -> str:
    """Rename an inner node that is called `output`, so that `with_output` can give that name to its output node."""
    return "output (inner)" if name == "output" else name


def _arrays(component: Component) -> dict[str, Matrix]:
    """A component's matrix fields and its parameters, by name. A container's parameters are its children's."""
    values = {entry.name: getattr(component, entry.name, None) for entry in component.fields}
    matrices = {name: value for name, value in values.items() if isinstance(value, Matrix) and value.size}
    return matrices | component.parameters()
