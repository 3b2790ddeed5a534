"""The public `Network`: a `Graph`, which is the model, with methods that hand its runs to a `Runner`.

Modules that only some programs use are imported when they are first needed, which saves start-up time.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Self, Unpack

import numpy as np
from numpy.typing import ArrayLike

from nnet.components import Component
from nnet.components.standalone import as_array
from nnet.devices import Device, get_device
from nnet.errors import FormatError, located
from nnet.formats.io.files import FileOrName, input_name, read_object
from nnet.formats.text.config import ConfigLine
from nnet.graph import describe, model_file
from nnet.graph.building import Config, Seed, config_lines, parse_graph, warn_of_orphans
from nnet.graph.graph import AnyGraph, Graph
from nnet.graph.nodes import Node, OutputNode
from nnet.indexes import Keys
from nnet.progress import write_line
from nnet.runtime.inference.scaling import OutputScaling
from nnet.runtime.inputs import ivectors_of_batch
from nnet.runtime.options import ComputeOptions, EmbedOptions, StreamOptions
from nnet.runtime.precision.precisions import FLOAT32, Precisions

if TYPE_CHECKING:
    from nnet.keywords import ComputeKeywords
    from nnet.runtime.execution.gradients import BackwardFunction
    from nnet.runtime.execution.profile import Profile
    from nnet.runtime.inference.utterances import KeyedInput
    from nnet.runtime.planning.plan import DerivTimes
    from nnet.runtime.runner import Computation, Runner
    from nnet.runtime.runners import Runners
    from nnet.runtime.streaming.streams import Stream


class Network(Graph):
    """Made by `nnet.read` or `Network.from_config`. Its components may be changed in place at any time.

    An acoustic model (.mdl) also has `transitions`, and perhaps `priors`.
    """

    precisions: Precisions = FLOAT32  # of a run that names no precision; see `with_precision`
    profile: Profile | None = None  # if set, every run is timed in it

    # Making and changing a network

    def rebuild(self, nodes: Iterable[Node], components: Mapping[str, Component]) -> None:
        super().rebuild(nodes, components)
        vars(self).pop("_runners", None)  # a job that is running keeps the runner that it has

    @classmethod
    def from_config(
        cls,
        config: Config,
        device: str | Device = "cpu",
        rng: Seed = None,
        components: Mapping[str, Component] | None = None,
    ) -> Self:
        """A new network, with random starting weights.

        Args:
            config: Kaldi's config lines or xconfig layers, as text, or a `Path` to a file of them.
            device: where it computes: `cpu`, `cuda[:N]` or `opencl[:N]`.
            rng: the seed or generator of the weights.
            components: objects that its nodes may use, by name.
        """
        device = get_device(device)
        given = {
            name: each if each.device is device else each.copy(device) for name, each in (components or {}).items()
        }
        with located(str(config) if isinstance(config, Path) else ""):
            return cls._grown([], given, _plain_lines(config, {}), device, rng)

    def add_config(self, config: Config, rng: Seed = None) -> None:
        """Add components and nodes, which replace any of the same names."""
        dims = {name: self.dim(name) for name, node in self.nodes.items() if not isinstance(node, OutputNode)}
        grown = self._grown(self.nodes.values(), self.components, _plain_lines(config, dims), self.device, rng)
        self.rebuild(grown.nodes.values(), grown.components)

    @classmethod
    def _grown(
        cls,
        nodes: Iterable[Node],
        components: Mapping[str, Component],
        lines: list[ConfigLine],
        device: Device,
        rng: Seed,
    ) -> Self:
        from nnet.runtime.planning.plan import check_recurrences

        new_nodes, new_components = parse_graph(lines, device, rng)
        kept_nodes = [node for node in nodes if node.name not in new_nodes]
        file_name = lines[0].place.rpartition(":")[0] if lines else ""
        with located(file_name):
            network = cls([*kept_nodes, *new_nodes.values()], {**components, **new_components}, device)
            check_recurrences(network.topology)
        warn_of_orphans(network)
        return network

    def edit(self, edits: Config) -> None:
        """Apply Kaldi's edit directives. Lines or semicolons separate them."""
        from nnet.graph.edits.directives import apply_edits, parse_edits, read_edits

        if isinstance(edits, str):
            edits = parse_edits(edits)
        apply_edits(self, edits if isinstance(edits, list) else read_edits(edits))

    def with_output(self, node: str) -> Self:
        """A network with the same component objects and precision, whose only output, `output`, is this node."""
        network = super().with_output(node)
        network.precisions, network.profile = self.precisions, self.profile
        return network

    def with_precision(self, precision: str | None) -> Self:
        """A network with the same component objects, whose products have this precision. None gives this one.

        Args:
            precision: `float32`, `bf16`, `int8`, or on CUDA `tf32`. See docs/precision.md.
        """
        precisions = self._precisions_named(precision)
        if precisions == self.precisions:
            return self
        network = _shallow_copy(self, type(self))  # so it has the same runners, until either is edited
        network.precisions = precisions
        return network

    # Its runners

    def runner(self, node: str = "output", precision: str | None = None) -> Runner:
        """The runner whose output is this node. It is the same object at each call, until the nodes are edited."""
        runner = self._runners.get(node, self._precisions_named(precision))
        runner.profile = self.profile
        return runner

    def computation(
        self,
        inputs: Mapping[str, Keys],
        outputs: Mapping[str, Keys],
        sequences: int = 1,
        deriv_times: DerivTimes = None,
    ) -> Computation:
        """Short for `runner().computation`."""
        return self.runner().computation(inputs, outputs, sequences, deriv_times)

    @contextmanager
    def profiled(self, enabled: bool = True) -> Iterator[None]:
        """Time each component in the block, and then print the table to standard error."""
        from nnet.runtime.execution.profile import Profile

        before, self.profile = self.profile, Profile(self) if enabled else None
        try:
            yield
            if self.profile:
                write_line(self.profile.report())
        finally:
            self.profile = before

    @cached_property
    def _runners(self) -> Runners:
        from nnet.runtime.runners import Runners

        # Given the network itself, they would see its edits, and the cycle would delay freeing device memory.
        return Runners(_shallow_copy(self, Graph))

    def _precisions_named(self, precision: str | None) -> Precisions:
        if precision is None or precision == self.precisions.usual:
            return self.precisions
        return self._runners.precisions(precision)

    # Using it

    def info(self) -> str:
        """What nnet3-info prints."""
        return describe.info(self)

    def write(self, path: FileOrName, binary: bool = True, raw: bool = False) -> None:
        """Write Kaldi's format: a .mdl if there are transitions, unless `raw`. A failure leaves the old file alone."""
        model_file.write_model(self, path, binary, raw)

    def compute(
        self,
        feats: ArrayLike,
        ivector: ArrayLike | None = None,
        *,
        precision: str | None = None,
        **options: Unpack[ComputeKeywords],
    ) -> np.ndarray:
        """The output for features of [time, dim], or of [batch, time, dim] with an i-vector for each.

        The keywords are nnet-compute's flags. As there, a recurrence starts afresh in each chunk of `frames_per_chunk`.
        """
        feats = as_array(feats, "the features")
        if feats.ndim != 3 or not len(feats):
            return next(compute_all(self, [("", feats, ivector)], precision=precision, **options))[1]
        ivectors = [None] * len(feats) if ivector is None else list(ivectors_of_batch(ivector, len(feats)))
        utterances = zip(map(str, range(len(feats))), feats, ivectors)
        return np.stack([output for _, output in compute_all(self, utterances, precision=precision, **options)])

    def stream(
        self,
        frame_subsampling_factor: int = 1,
        *,
        acoustic_scale: float = 1.0,
        apply_exp: bool = False,
        use_priors: bool = False,
        node: str = "output",
        precision: str | None = None,
    ) -> Stream:
        """A stream, for an utterance that arrives bit by bit: `push` its frames, and then `finish`.

        Its outputs are those of `compute` with the utterance as one chunk, and the keywords mean the same.
        """
        from nnet.runtime.streaming.streams import Stream

        options = StreamOptions(frame_subsampling_factor, acoustic_scale, apply_exp, use_priors, node)
        return Stream(self.runner(options.node, precision), options, OutputScaling(self, options))

    def embed(
        self,
        feats: ArrayLike,
        chunk_size: int = -1,
        min_chunk_size: int = 100,
        pad_input: bool = True,
        *,
        node: str = "output",
        precision: str | None = None,
    ) -> np.ndarray:
        """One vector, [dim], for features of [time, dim], from a network that pools over time.

        As in nnet3-xvector-compute, it is the mean over chunks of `chunk_size` frames (-1 is the whole utterance),
        weighted by their lengths. A chunk under `min_chunk_size` is padded, or without `pad_input` left out.
        """
        from nnet.runtime.inference.embedding import embed

        options = EmbedOptions(chunk_size, min_chunk_size, pad_input, node)
        return embed(self.runner(options.node, precision), feats, options)

    def forward(
        self,
        x: ArrayLike,
        ivector: ArrayLike | None = None,
        training: bool = True,
        *,
        node: str = "output",
        frame_subsampling_factor: int = 1,
        embedding: bool = False,
        rng: Seed = None,
    ) -> tuple[np.ndarray, BackwardFunction]:
        """The output y for x of [time, dim] or [batch, time, dim], and a function from dy to the exact `Gradients`.

        The ends of x are repeated for context, as in `compute`, and each sequence is one chunk. With `embedding`,
        y is one vector for each sequence, as from `embed`. In `training`, dropout draws from `rng`, and batch-norm
        uses and stores the statistics of this batch, unless its layer is frozen.
        """
        from nnet.runtime.execution.gradients import forward

        return forward(self.runner(node), x, ivector, training, frame_subsampling_factor, embedding, rng)


def _shallow_copy(network: Network, kind: type[AnyGraph]) -> AnyGraph:
    """`copy.copy` would check the nodes and sort them again, as unpickling does."""
    copy = kind.__new__(kind)
    vars(copy).update(vars(network))
    return copy


def _plain_lines(config: Config, existing_dims: Mapping[str, int]) -> list[ConfigLine]:
    from nnet.xconfig import expand, is_xconfig

    lines = config_lines(config)
    return expand(lines, existing_dims) if is_xconfig(lines) else lines


def read(path: FileOrName, device: str | Device = "cpu") -> Network:
    """A .raw or .mdl, binary or text, by name or from a binary file object.

    A string may also be `-`, `command |` or `file:offset`, as in Kaldi.
    """
    device = get_device(device)
    with read_object(path) as reader:
        return model_file.read_network(reader, device, Network)


def read_acoustic_model(path: FileOrName, device: str | Device = "cpu") -> Network:
    network = read(path, device)
    if network.transitions is None:
        raise FormatError(f"{input_name(path)}: this is a raw network, not an acoustic model (.mdl)")
    return network


def compute_all(
    network: Network,
    utterances: Iterable[KeyedInput],
    *,
    precision: str | None = None,
    page_locked: bool = False,
    **options: Unpack[ComputeKeywords],
) -> Iterator[tuple[str, np.ndarray]]:
    """(key, output) for each (key, feats) or (key, feats, ivector), in order. The keywords are nnet-compute's flags.

    With `page_locked`, a CUDA GPU writes straight into the outputs, which saves a copy. A forked process cannot read
    such arrays.
    """
    from nnet.runtime.inference.utterances import compute_outputs

    chosen = ComputeOptions.from_keywords(options)
    runner = network.runner(chosen.node, precision)
    return compute_outputs(runner, utterances, chosen, OutputScaling(network, chosen), page_locked)
