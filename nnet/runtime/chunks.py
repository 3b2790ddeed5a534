"""Cutting utterances into chunks as nnet3-compute does, and finding where another cut gives the same answer."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import NamedTuple, TypedDict

from nnet import limits
from nnet.components.across_time import ReadsOffsets
from nnet.errors import ConfigError
from nnet.graph import descriptor as d
from nnet.indexes import Keys, frames
from nnet.runtime.plan import Plan
from nnet.runtime.runnable import RunnableGraph
from nnet.scalars import convert_fields

_FREE_FRAMES = 2048  # in a chunk whose size cannot change the answer
_TRIAL = 256  # chunks that differ by fewer outputs share the trial of whether they can be extended


class ComputeKeywords(TypedDict, total=False):
    """`ComputeOptions` as keywords, for type checkers."""

    frames_per_chunk: int
    frame_subsampling_factor: int
    extra_left_context: int
    extra_right_context: int
    extra_left_context_initial: int
    extra_right_context_final: int
    online_ivector_period: int
    acoustic_scale: float
    apply_exp: bool
    use_priors: bool
    node: str


@dataclass(frozen=True)
class ComputeOptions:
    """The flags of nnet3-compute, with its defaults. docs/programs.md explains them."""

    frames_per_chunk: int = 50
    frame_subsampling_factor: int = 1
    extra_left_context: int = 0
    extra_right_context: int = 0
    extra_left_context_initial: int = -1
    extra_right_context_final: int = -1
    online_ivector_period: int = 0
    acoustic_scale: float = 1.0
    apply_exp: bool = False
    use_priors: bool = False
    node: str = "output"

    def __post_init__(self) -> None:
        convert_fields(self)
        lowest = {"frames_per_chunk": 1, "frame_subsampling_factor": 1, "online_ivector_period": 0}
        lowest |= {"extra_left_context": 0, "extra_right_context": 0}
        for name, low in (lowest | {"extra_left_context_initial": -1, "extra_right_context_final": -1}).items():
            high = math.inf if name == "frames_per_chunk" else limits.MAX_CONTEXT
            if not low <= getattr(self, name) <= high:
                bounds = f"at least {low}" + f" and at most {high}" * (high < math.inf)
                raise ConfigError(f"{name.replace('_', '-')} must be {bounds}, not {getattr(self, name)}")


class Chunk(NamedTuple):
    """`size` outputs from number `first`, which see `left` and `right` more frames of input."""

    first: int
    size: int
    left: int
    right: int


class Chunker:
    def __init__(self, network: RunnableGraph, options: ComputeOptions) -> None:
        self._network, self._options, self.step = network, options, options.frame_subsampling_factor
        self._left, self._right = network.context()
        self.is_free = not options.online_ivector_period and _ignores_chunks(network)
        period = math.lcm(self.step, network.modulus())
        wanted = max(_FREE_FRAMES, 8 * (self._left + self._right)) if self.is_free else options.frames_per_chunk
        self._size = -(-wanted // period) * period // self.step
        self._period = period // self.step  # in outputs
        self._verdicts: dict[Chunk, bool] = {}

    def chunks(self, length: int) -> list[Chunk]:
        options, outputs = self._options, -(-length // self.step)
        size = self._size
        chunks = []
        for first in range(0, outputs, size):
            left, right = options.extra_left_context, options.extra_right_context
            if first == 0 and options.extra_left_context_initial >= 0:
                left = options.extra_left_context_initial
            if first + size >= outputs and options.extra_right_context_final >= 0:
                right = options.extra_right_context_final
            left, right = (0, 0) if self.is_free else (left, right)
            chunks.append(Chunk(first, min(size, outputs - first), self._left + left, self._right + right))
        return chunks

    def keys(self, chunk: Chunk) -> tuple[dict[str, Keys], dict[str, Keys]]:
        """Those of the inputs and the output. Time starts at 0 in every chunk."""
        last = (chunk.size - 1) * self.step
        inputs = {"input": frames(-chunk.left, last + chunk.right + 1)}
        inputs |= {"ivector": frames(0, 1)} if "ivector" in self._network.input_dims else {}
        return inputs, {"output": frames(0, last + 1, self.step)}

    def can_extend(self, chunk: Chunk) -> bool:
        """Whether it would give the same outputs as the start of a longer chunk."""
        if self.is_free or chunk.size == self._size:
            return True
        shortest = (chunk.size - 1) % self._period + 1
        longest = min(chunk.size // _TRIAL * _TRIAL + _TRIAL, self._size) // self._period * self._period + shortest
        return all(self._ignores_later_input(Chunk(0, count, *chunk[2:])) for count in (shortest, longest))

    def _ignores_later_input(self, chunk: Chunk) -> bool:
        if chunk not in self._verdicts:
            inputs, outputs = self.keys(chunk)
            ample = self.keys(chunk._replace(size=chunk.size + min(self._size, 2 * _TRIAL)))[0]
            used = Plan(self._network.topology, ample, outputs).used_keys("input")
            self._verdicts[chunk] = not len(used) or used[-1] <= inputs["input"][-1]
        return self._verdicts[chunk]

    def padded_count(self, count: int) -> int:
        """Rounded up by at most a sixteenth, so that a few plans serve all lengths."""
        grain = 1 << max(count.bit_length() - 5, 0)
        return min(-(-count // grain) * grain, self._size)


def _ignores_chunks(network: RunnableGraph) -> bool:
    """Whether every frame is computed alike, from inputs that are all required."""
    topology = network.topology
    for stage in topology.stages(["output"]):
        name = stage.names[0]
        if stage.recurrent or not all(_is_uniform(part) for root in topology.parts(name) for part in root.walk()):
            return False
        component = topology.across_frames.get(name) if topology.reads[name] else None
        if component and (not isinstance(component, ReadsOffsets) or component.has_optional_input):
            return False
    return True


def _is_uniform(part: d.Part) -> bool:
    if isinstance(part, d.ReplaceIndex):
        return part.variable == "x" or d.Descriptor(part).nodes == ["ivector"]
    return isinstance(part, d.Source | d.Offset | d.Sum | d.Const)
