"""Cutting utterances into chunks as nnet3-compute does, and finding where another cut gives the same answer."""

from __future__ import annotations

import math
from typing import NamedTuple
from weakref import WeakKeyDictionary

from nnet.components.contract.across_time import ReadsOffsets
from nnet.graph import descriptor as d
from nnet.graph.graph import Graph
from nnet.graph.topology import Topology
from nnet.indexes import Keys, frames
from nnet.integers import ceil_div, round_up, round_up_coarsely
from nnet.runtime.inputs import input_keys
from nnet.runtime.options import ComputeOptions
from nnet.runtime.planning.plan import Plan

_FREE_FRAMES = 2048  # in a chunk whose size cannot change the answer
_CONTEXTS_PER_CHUNK = 8  # such a chunk is at least this many times the context
_SIZES_PER_CHECK = 256  # see `Chunker.can_be_padded`


class Chunk(NamedTuple):
    """`size` outputs from number `first`, which see `left` and `right` more frames of input."""

    first: int
    size: int
    left: int
    right: int

    def middle(self, step: int) -> int:
        """The frame whose online i-vector the chunk takes, if there is an output every `step` frames."""
        return self.first * step + (self.size - 1) * step // 2


class _Structure:
    """What every `Chunker` of one network needs to know. Finding it out takes as long as a short utterance does."""

    def __init__(self, network: Graph) -> None:
        topology = network.topology
        self.modulus = network.modulus()
        self.is_recurrent = any(stage.recurrent for stage in topology.stages(["output"]))
        self.is_uniform = _ignores_chunks(topology)
        self.widest = max(map(topology.dim, topology.nodes))
        self.ignores_later_input: dict[tuple[Chunk, int, int], bool] = {}  # by chunk, step and full size


_structures: WeakKeyDictionary[Topology, _Structure] = WeakKeyDictionary()


class Chunker:
    """Cuts utterances into chunks. A chunk's size counts outputs, of which there is one every `step` frames.

    `is_free` means that no cut can change the outputs. The options are then ignored, and chunks are long, for speed.
    `widest` is the largest dimension of a node.
    """

    def __init__(self, network: Graph, options: ComputeOptions) -> None:
        self._network = network
        self._options = options
        self._left, self._right = network.context()
        self.step = options.frame_subsampling_factor
        self._structure = _structures.get(network.topology) or _Structure(network)
        _structures[network.topology] = self._structure
        self.is_recurrent, self.widest = self._structure.is_recurrent, self._structure.widest
        self.is_free = self._structure.is_uniform and not options.online_ivector_period

        period = math.lcm(self.step, self._structure.modulus)
        length = (
            max(_FREE_FRAMES, _CONTEXTS_PER_CHUNK * (self._left + self._right))
            if self.is_free
            else options.frames_per_chunk
        )
        self.full_size = round_up(length, period) // self.step
        self._outputs_per_period = period // self.step

    def chunks(self, length: int) -> list[Chunk]:
        """The chunks of an utterance of this many frames."""
        outputs = ceil_div(length, self.step)
        chunks = []
        for first in range(0, outputs, self.full_size):
            size = min(self.full_size, outputs - first)
            left, right = self._extra_context(is_first=first == 0, is_last=first + size == outputs)
            chunks.append(Chunk(first, size, self._left + left, self._right + right))
        return chunks

    def _extra_context(self, is_first: bool, is_last: bool) -> tuple[int, int]:
        if self.is_free:
            return 0, 0
        options = self._options
        left, right = options.extra_left_context, options.extra_right_context
        if is_first and options.extra_left_context_initial >= 0:
            left = options.extra_left_context_initial
        if is_last and options.extra_right_context_final >= 0:
            right = options.extra_right_context_final
        return left, right

    def keys(self, chunk: Chunk) -> tuple[dict[str, Keys], dict[str, Keys]]:
        """The keys of a chunk's inputs and output. Time starts at 0 in every chunk."""
        last = (chunk.size - 1) * self.step
        inputs = input_keys(self._network.topology, -chunk.left, last + chunk.right + 1)
        return inputs, {"output": frames(0, last + 1, self.step)}

    def frames(self, chunk: Chunk) -> int:
        """How many frames of input a chunk takes."""
        return chunk.left + (chunk.size - 1) * self.step + 1 + chunk.right

    def full_chunk(self, rows: int) -> Chunk:
        """A free chunk of about this many frames, or more if the context is wide."""
        return Chunk(
            0, ceil_div(max(rows, _CONTEXTS_PER_CHUNK * (self._left + self._right)), self.step), self._left, self._right
        )

    def padded_size(self, size: int) -> int:
        """A slightly larger size, so that a few plans serve all lengths."""
        return min(round_up_coarsely(size), self.full_size)

    def can_be_padded(self, chunk: Chunk) -> bool:
        """Whether a chunk gives the same outputs as the start of a longer chunk, and so may share its batch.

        That holds for a forward LSTM, and not for a backward one. Finding out takes a plan, which is too slow for
        every size. So two sizes that end at the same point of the network's period stand for this one: the shortest,
        and one near the next multiple of _SIZES_PER_CHECK. With a period of 1, sizes 1 and 257 stand for 1 to 255.
        """
        if self._structure.is_uniform or chunk.size == self.full_size:
            return True
        period = self._outputs_per_period
        shortest = (chunk.size - 1) % period + 1
        next_multiple = min(round_up(chunk.size + 1, _SIZES_PER_CHECK), self.full_size)
        longest = next_multiple // period * period + shortest
        return all(self._ignores_later_input(Chunk(0, size, chunk.left, chunk.right)) for size in (shortest, longest))

    def _ignores_later_input(self, chunk: Chunk) -> bool:
        """Offer the chunk's outputs more input than it has, and see whether they read any of that."""
        answers, key = self._structure.ignores_later_input, (chunk, self.step, self.full_size)
        if key not in answers:
            inputs, outputs = self.keys(chunk)
            longer = chunk._replace(size=chunk.size + min(self.full_size, 2 * _SIZES_PER_CHECK))
            more_inputs, _ = self.keys(longer)
            used = Plan(self._network.topology, more_inputs, outputs).used_keys("input")
            answers[key] = not len(used) or used[-1] <= inputs["input"][-1]
        return answers[key]


def _ignores_chunks(topology: Topology) -> bool:
    """Whether every frame is computed alike, from inputs that are all required."""
    for stage in topology.stages(["output"]):
        name = stage.names[0]
        if stage.recurrent:
            return False
        if not all(_is_same_at_every_frame(part) for root in topology.parts(name) for part in root.walk()):
            return False
        component = topology.across_frames.get(name) if topology.reads[name] else None
        if component and (not isinstance(component, ReadsOffsets) or component.has_optional_input):
            return False
    return True


def _is_same_at_every_frame(part: d.Part) -> bool:
    if isinstance(part, d.ReplaceIndex):  # frame 0 differs from chunk to chunk, except for the utterance's i-vector
        return part.variable == "x" or d.Descriptor(part).nodes == ["ivector"]
    return isinstance(part, d.Source | d.Offset | d.Sum | d.Const)
