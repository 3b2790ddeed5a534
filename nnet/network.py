"""A network: named components, and the nodes that connect them."""

from __future__ import annotations

import logging
import math
from collections.abc import Iterable, Mapping
from functools import lru_cache
from pathlib import Path
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from nnet.components import Component, Property
from nnet.devices import Device, Matrix, get_device
from nnet.errors import ConfigError, located, suggest
from nnet.formats.config import ConfigLine, parse_config, read_config
from nnet.graph.descriptor import Descriptor, Source
from nnet.graph.nodes import InputNode, Node, OutputNode, parse_nodes, to_name
from nnet.graph.topology import Topology
from nnet.indexes import Keys

if TYPE_CHECKING:
    from nnet.formats.transitions import TransitionModel
    from nnet.runtime.executor import Computation
    from nnet.runtime.plan import DerivTimes, Plan
    from nnet.runtime.profile import Profile

Config: TypeAlias = str | Path | list[ConfigLine]
Seed: TypeAlias = "np.random.Generator | int | None"  # a string, as numpy.random is slow to import

_PLANS = 128  # that a network keeps


def config_lines(config: Config) -> list[ConfigLine]:
    """A string is the text itself. In a Path's lines, file names are relative to the working directory."""
    if isinstance(config, str):
        return parse_config(config, "config")
    return read_config(config) if isinstance(config, Path) else config


class Network:
    """Made by `nnet.read` or `Network.from_config`. Its components may be changed in place at any time.

    An acoustic model (.mdl) also has `transitions`, and perhaps `priors`.
    """

    def __init__(self, nodes: Iterable[Node], components: Mapping[str, Component], device: Device) -> None:
        self.device = device
        self.transitions: TransitionModel | None = None
        self.priors = np.zeros(0, np.float32)
        self.profile: Profile | None = None
        self.rebuild(nodes, components)

    def rebuild(self, nodes: Iterable[Node], components: Mapping[str, Component]) -> None:
        """Take these nodes and components, if they fit together."""
        topology = Topology(MappingProxyType({node.name: node for node in nodes}), MappingProxyType(dict(components)))

        @lru_cache(maxsize=_PLANS)
        def plan(inputs: tuple, outputs: tuple, deriv_times: DerivTimes) -> Plan:
            from nnet.runtime.plan import Plan

            given, wanted = ({name: np.frombuffer(data, np.int64) for name, data in each} for each in (inputs, outputs))
            return Plan(topology, given, wanted, deriv_times)

        self.topology, self.nodes, self.components, self._plan = topology, topology.nodes, topology.components, plan
        self._context: tuple[int, int] | None = None

    # Making and changing one

    @classmethod
    def from_config(
        cls,
        config: Config,
        device: str | Device = "cpu",
        rng: Seed = None,
        components: Mapping[str, Component] | None = None,
    ) -> Network:
        """From Kaldi's config lines or xconfig layers. Nodes may also use the `components` that are given."""
        device = get_device(device)
        given = {
            name: each if each.device is device else each.copy(device) for name, each in (components or {}).items()
        }
        return _configured(config_lines(config), device, rng, None, given)

    def add_config(self, config: Config, rng: Seed = None) -> None:
        """Add components and nodes, which replace any of the same names."""
        grown = _configured(config_lines(config), self.device, rng, self, self.components)
        self.rebuild(grown.nodes.values(), grown.components)

    def orphans(self) -> tuple[list[str], list[str]]:
        """The nodes that no output depends on, and the components that no node uses."""
        used, waiting = set(), list(self.output_dims)
        while waiting:
            if (name := waiting.pop()) not in used:
                used.add(name)
                waiting += self.nodes[name].sources
        components = {getattr(node, "component", None) for node in self.nodes.values()}
        return [name for name in self.nodes if name not in used], [c for c in self.components if c not in components]

    def edit(self, edits: Config) -> None:
        """Apply Kaldi's edit directives. In a string, semicolons separate them too."""
        from nnet.graph.edits import apply_edits

        apply_edits(
            self, parse_config(edits.replace(";", "\n"), "edits") if isinstance(edits, str) else config_lines(edits)
        )

    def copy(self, device: str | Device | None = None) -> Network:
        """An independent copy, on another device if one is given."""
        device = get_device(device or self.device)
        twin = Network(self.nodes.values(), {name: c.copy(device) for name, c in self.components.items()}, device)
        twin.transitions, twin.priors = self.transitions, self.priors.copy()
        return twin

    def with_output(self, node: str) -> Network:
        """A network with the same component objects, whose only output, `output`, is this node."""
        if node not in self.nodes:
            raise ConfigError(f"the network has no node '{node}'{suggest(node, self.nodes)}")
        chosen = self.nodes[node]
        descriptor = chosen.input if isinstance(chosen, OutputNode) else Descriptor(Source(node))
        nodes = [*(n for n in self.nodes.values() if not isinstance(n, OutputNode)), OutputNode("", descriptor)]
        names = {"output": "output (inner)", "": "output"}
        twin = Network((n.renamed(lambda name: names.get(name, name)) for n in nodes), self.components, self.device)
        twin.profile = self.profile
        if node == "output":
            twin.priors = self.priors
        return twin

    def set_learning_rate(self, rate: float) -> None:
        """Each component's becomes this times its learning-rate factor."""
        for component in self.updatable().values():
            component.set_learning_rate(rate)

    def scale(self, factor: float) -> None:
        """Scale all parameters and stored statistics."""
        for component in self.components.values():
            component.scale(factor)

    def add(self, alpha: float, other: Network) -> None:
        """Add alpha times the parameters and stored statistics of a network with the same components."""
        if len(other.components) != len(self.components):
            raise ConfigError(
                f"networks of {len(self.components)} and {len(other.components)} components cannot be added"
            )
        pairs = list(zip(self.components.items(), other.components.values()))
        for (name, mine), theirs in pairs:
            with located(f"component '{name}'"):
                mine.require_like(theirs)
        for (_, mine), theirs in pairs:
            mine.add(alpha, theirs)

    # Looking at one

    def dim(self, node: str) -> int:
        return self.topology.dim(node)

    @property
    def input_dims(self) -> dict[str, int]:
        return {name: node.dim for name, node in self.nodes.items() if isinstance(node, InputNode)}

    @property
    def output_dims(self) -> dict[str, int]:
        return {name: self.dim(name) for name, node in self.nodes.items() if isinstance(node, OutputNode)}

    @property
    def objectives(self) -> dict[str, str]:
        """Of each output: `linear` or `quadratic`."""
        return {name: node.objective for name, node in self.nodes.items() if isinstance(node, OutputNode)}

    def updatable(self) -> dict[str, Any]:
        return {name: each for name, each in self.components.items() if Property.UPDATABLE in each.properties}

    @property
    def num_parameters(self) -> int:
        return sum(component.num_parameters for component in self.updatable().values())

    def modulus(self) -> int:
        """The period, in frames, of the shifts that leave the network alone."""
        return math.lcm(*(part.modulus() for name in self.nodes for part in self.topology.parts(name)))

    @property
    def is_simple(self) -> bool:
        """Whether it has `input`, `output` and no other input but `ivector`, as `compute` needs."""
        return "output" in self.output_dims and set(self.input_dims) - {"ivector"} == {"input"}

    def context(self) -> tuple[int, int]:
        """How many frames of `input` one frame of `output` needs, to its left and to its right."""
        from nnet.graph.context import find_context

        if not self.is_simple:
            raise ConfigError(
                "this needs a network with the nodes 'input' and 'output', and no other input but 'ivector'; "
                f"it has inputs {list(self.input_dims)} and outputs {list(self.output_dims)}"
            )
        self._context = self._context or find_context(self.topology, self.modulus())
        return self._context

    def weights(self) -> dict[str, dict[str, np.ndarray]]:
        """Copies of every array, by component and field. A vector is a matrix of one row."""
        arrays = {name: {key: m.numpy() for key, m in _arrays(c).items()} for name, c in self.components.items()}
        return {name: fields for name, fields in arrays.items() if fields}

    def set_weights(self, weights: Mapping[str, Mapping[str, ArrayLike]]) -> None:
        """Replace some of the arrays that `weights` gives, by others of the same shapes."""
        for name, fields in weights.items():
            if name not in self.components:
                raise ConfigError(f"the network has no component '{name}'{suggest(name, self.components)}")
            component, arrays = self.components[name], _arrays(self.components[name])
            for key, values in fields.items():
                with located(f"component '{name}', {key}"):
                    if key not in arrays:
                        raise ConfigError(f"no such array{suggest(key, arrays)}")
                    if not np.isfinite(values).all():
                        raise ConfigError("NaN or infinity")
                    arrays[key].set(values)
                if hasattr(component, key):  # so that it drops what it has derived from the old values
                    setattr(component, key, arrays[key])

    def info(self) -> str:
        """What nnet3-info prints."""
        from nnet.graph.describe import info

        return info(self)

    def __repr__(self) -> str:
        return (
            f"<Network {self.input_dims} -> {self.output_dims}, {self.num_parameters} parameters on {self.device.name}>"
        )

    # Using one

    def write(self, path: str | Path, binary: bool = True, raw: bool = False) -> None:
        """In Kaldi's format: a .mdl if it has transitions, unless `raw`. A failure leaves the old file as it was."""
        from nnet.formats.files import write_object
        from nnet.graph.model_file import write_network

        with write_object(path, binary) as writer:
            write_network(self, writer, raw)

    def compute(self, feats: ArrayLike, ivector: ArrayLike | None = None, **options: Any) -> np.ndarray:
        """The output for one utterance of [frames, dim]. The keywords are nnet-compute's flags."""
        from nnet.runtime.inference import compute_all

        return next(compute_all(self, [("", feats, ivector)], **options))[1]

    def embed(
        self, feats: ArrayLike, chunk_size: int = -1, min_chunk_size: int = 100, pad_input: bool = True
    ) -> np.ndarray:
        """One vector for an utterance, from a network that pools over time. See nnet-xvector-compute."""
        from nnet.runtime.embedding import embed

        return embed(self, feats, chunk_size, min_chunk_size, pad_input)

    def computation(
        self,
        inputs: Mapping[str, Keys],
        outputs: Mapping[str, Keys],
        sequences: int = 1,
        deriv_times: DerivTimes = None,
    ) -> Computation:
        """How to get these keys of the output nodes from these of the input nodes. Plans are cached."""
        from nnet.runtime.executor import Computation

        named = (tuple((name, keys.tobytes()) for name, keys in nodes.items()) for nodes in (inputs, outputs))
        return Computation(self, self._plan(*named, deriv_times), sequences)


def _configured(
    lines: list[ConfigLine], device: Device, rng: Seed, base: Network | None, given: Mapping[str, Component]
) -> Network:
    from nnet.graph.context import check_recurrences
    from nnet.xconfig import expand, is_xconfig

    source, old = lines[0].place.rpartition(":")[0] if lines else "", list(base.nodes.values()) if base else []
    if is_xconfig(lines):
        lines = expand(lines, {n.name: base.dim(n.name) for n in old if base and not isinstance(n, OutputNode)})
    nodes, components = _parsed(lines, device, np.random.default_rng(rng))
    with located(source):
        network = Network([*(n for n in old if n.name not in nodes), *nodes.values()], {**given, **components}, device)
        check_recurrences(network.topology)
    for kind, names in zip(("node", "component"), network.orphans()):
        for name in names:
            logging.getLogger("nnet").warning("%s '%s' is never used to compute any output", kind, name)
    return network


def _parsed(lines: list[ConfigLine], device: Device, rng: Seed) -> tuple[dict[str, Node], dict[str, Component]]:
    components: dict[str, Component] = {}
    for line in (line for line in lines if line.first == "component"):
        if (name := line.take("name", to_name)) in components:
            raise line.error(f"there are two components named '{name}'")
        components[name] = Component.from_config(line, device, rng)
    return parse_nodes(line for line in lines if line.first != "component"), components


def _arrays(component: Component) -> dict[str, Matrix]:
    values = {entry.name: getattr(component, entry.name, None) for entry in component.fields}
    return {name: m for name, m in values.items() if isinstance(m, Matrix) and m.size} | component.parameters()
