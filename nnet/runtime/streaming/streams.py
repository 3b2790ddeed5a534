"""Running a network on frames as they arrive. docs/streams.md is the manual, and `stream_plan` the method."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from nnet.components.standalone import as_array
from nnet.devices import Matrix
from nnet.errors import ConfigError, located
from nnet.integers import ceil_div
from nnet.runtime.inference.scaling import OutputScaling
from nnet.runtime.inference.utterances import CACHED_ROWS
from nnet.runtime.inputs import check_ivector_use, checked_array
from nnet.runtime.options import StreamOptions
from nnet.runtime.planning.plan import Plan, state_in, state_out
from nnet.runtime.runner import Computation, Runner
from nnet.runtime.streaming.stream_plan import StreamPlanner

_MAX_EXACT_COUNT = 64  # outputs; a longer advance is cut into powers of two, so that few plans serve all lengths
_MAX_COUNT = 512


class Stream:
    """One utterance on its way through a network. Made by `Network.stream`.

    All that `push` and `finish` return, in order, is what `compute` gives for the whole utterance as one chunk.
    """

    def __init__(self, runner: Runner, options: StreamOptions, scaling: OutputScaling) -> None:
        self._runner, self._scaling = runner, scaling
        self._planner = runner.stream_planner(options.frame_subsampling_factor)
        self._dtype = runner.device.dtype
        self._dims = {**runner.graph.input_dims, "output": runner.graph.dim("output")}

        self._frames_pushed = 0
        self._outputs_given = 0
        self._is_finished = False
        self._is_mid_call = False  # true during a call, and so after one that was interrupted
        self._waiting = np.zeros((0, self._dims["input"]), self._dtype)  # frames that no plan has been fed yet
        self._last_frame = self._waiting
        self._ivector: np.ndarray | None = None
        self._state = np.zeros(0, self._dtype)  # the carried rows of every node, end to end

    def push(self, frames: ArrayLike, ivector: ArrayLike | None = None) -> np.ndarray:
        """Take any number of frames, [frames, dim], and return the output rows that they complete.

        An i-vector serves for all that is computed from this push on, until another is given.
        """
        return push_all([self], [frames], [ivector])[0]

    def finish(self) -> np.ndarray:
        """End the utterance, and return the rest of its output."""
        return finish_all([self])[0]

    def _checked(self, frames: ArrayLike, ivector: ArrayLike | None) -> tuple[np.ndarray, np.ndarray | None]:
        array = as_array(frames, "the features")
        if array.shape[:1] == (0,):
            array = self._waiting[:0]
        else:
            array = checked_array(array, "the features", 2, self._dims["input"])
        if ivector is None:
            self._check_can_give(self._planner.complete_outputs(self._frames_pushed + len(array)))
            return array, self._ivector
        check_ivector_use(self._dims, is_given=True)
        self._check_can_give(0)
        return array, checked_array(ivector, "the i-vector", 1, self._dims["ivector"]).astype(self._dtype)

    def _check_can_give(self, outputs: int) -> None:
        if self._is_mid_call:
            raise ConfigError("the stream was interrupted, and has lost some output; make another")
        if self._is_finished:
            raise ConfigError("the stream has finished; make another for the next utterance")
        if outputs:
            check_ivector_use(self._dims, is_given=self._ivector is not None)

    def _receive(self, frames: np.ndarray, ivector: np.ndarray | None) -> _Advance:
        self._ivector = ivector
        if len(frames):
            if not self._frames_pushed:  # as in `compute`, the first frame is repeated for the left context
                self._waiting = np.repeat(frames[:1], self._planner.left_context, axis=0)
            self._waiting = np.concatenate([self._waiting, frames], dtype=self._dtype)
            self._last_frame = self._waiting[-1:].copy()
            self._frames_pushed += len(frames)
        return self._advance_to(self._planner.complete_outputs(self._frames_pushed))

    def _total_outputs(self) -> int:
        return ceil_div(self._frames_pushed, self._planner.subsampling)

    def _close(self) -> _Advance:
        self._is_finished = True
        padding = np.repeat(self._last_frame, self._planner.right_context, axis=0)
        self._waiting = np.concatenate([self._waiting, padding])
        return self._advance_to(self._total_outputs())

    def _advance_to(self, outputs: int) -> _Advance:
        count = outputs - self._outputs_given
        self._is_mid_call = True
        return _Advance(self, np.empty((count, self._dims["output"]), self._dtype), count)


@dataclass
class _Advance:
    """The output `rows` of one stream in one call. The last `remaining` of them have yet to be computed."""

    stream: Stream
    rows: np.ndarray
    remaining: int


def push_all(
    streams: Sequence[Stream], frames: Iterable[ArrayLike], ivectors: Iterable[ArrayLike | None] | None = None
) -> list[np.ndarray]:
    """`push` to each stream, with the work done in batches. They may be of any age, and get any number of frames.

    If any of the arguments is refused, no stream has changed.
    """
    _check_streams(streams)
    frames = list(frames)
    ivectors = [None] * len(streams) if ivectors is None else list(ivectors)
    for given, what in ((frames, "arrays of frames"), (ivectors, "i-vectors")):
        if len(given) != len(streams):
            raise ConfigError(f"there are {len(given)} {what} for {len(streams)} streams")
    checked = []
    for number, stream in enumerate(streams):
        with located(_place(number, streams)):
            checked.append(stream._checked(frames[number], ivectors[number]))
    return _run([stream._receive(*arrays) for stream, arrays in zip(streams, checked)], is_last=False)


def finish_all(streams: Sequence[Stream]) -> list[np.ndarray]:
    """`finish` each stream, with the work done in batches."""
    _check_streams(streams)
    for number, stream in enumerate(streams):
        with located(_place(number, streams)):
            stream._check_can_give(stream._total_outputs())
    return _run([stream._close() for stream in streams], is_last=True)


def _check_streams(streams: Sequence[Stream]) -> None:
    if not all(isinstance(stream, Stream) for stream in streams):
        raise ConfigError("the streams must be those that `Network.stream` makes")
    if len(set(streams)) < len(streams):
        raise ConfigError("a stream can be given only once in a call")


def _place(number: int, streams: Sequence[Stream]) -> str:
    return f"stream {number}" if len(streams) > 1 else ""


def _run(advances: list[_Advance], is_last: bool) -> list[np.ndarray]:
    """Streams at the same position of the same planner can share a plan. Rounds go on until none has work left."""
    while unfinished := [advance for advance in advances if advance.remaining]:
        groups: dict[tuple[StreamPlanner, int], list[_Advance]] = defaultdict(list)
        for advance in unfinished:
            planner = advance.stream._planner
            groups[planner, planner.position(advance.stream._outputs_given)].append(advance)
        for (planner, position), group in groups.items():
            counts = {advance.remaining for advance in group}
            count = max(counts) if is_last else _outputs_of_round(counts)
            takers = [advance for advance in group if advance.remaining >= count]
            plan = planner.plan(position, count, is_last)
            for batch in _batches(takers, count * planner.subsampling):
                _run_batch(plan, batch)
    for advance in advances:
        advance.stream._is_mid_call = False
    return [advance.rows for advance in advances]


def _outputs_of_round(counts: set[int]) -> int:
    """How many outputs the next round computes, for the streams that want at least so many.

    Streams that want 6 or 7 take two rounds as they are. Those that want anything from 1 to 30 would take thirty, so
    they go by binary digits, and take five: 16, 8, 4, 2 and 1.
    """
    most = max(counts)
    if len(counts) <= 2 and most <= _MAX_EXACT_COUNT:
        return most
    return min(2 ** (most.bit_length() - 1), _MAX_COUNT)


def _batches(advances: list[_Advance], frames_each: int) -> list[list[_Advance]]:
    """Batches of even size, each small enough to stay in the cache."""
    most = max(CACHED_ROWS * advances[0].stream._runner.device.batch_factor // frames_each, 1)
    count = ceil_div(len(advances), most)
    return [advances[start::count] for start in range(count)]


def _run_batch(plan: Plan, batch: list[_Advance]) -> None:
    streams = [advance.stream for advance in batch]
    computation = Computation(streams[0]._runner, plan, len(streams))
    with computation.inferred(_inputs(plan, streams)) as outputs:
        _deliver(plan, outputs, batch)


# A matrix has the rows of all streams for its first key, then those for its second: it is [keys, streams, dim].


def _inputs(plan: Plan, streams: list[Stream]) -> dict[str, np.ndarray]:
    inputs = {}
    if "input" in plan.inputs:
        count = len(plan.inputs["input"])
        frames = np.stack([stream._waiting[:count] for stream in streams], axis=1)
        inputs["input"] = frames.reshape(count * len(streams), -1)
    if "ivector" in plan.inputs:
        inputs["ivector"] = np.array([stream._ivector for stream in streams])
    states, start = np.stack([stream._state for stream in streams]), 0
    for name, keys in plan.state.before.items():
        dim = plan.dim(name)
        stop = start + len(keys) * dim
        inputs[state_in(name)] = states[:, start:stop].reshape(len(streams), -1, dim).swapaxes(0, 1).reshape(-1, dim)
        start = stop
    return inputs


def _deliver(plan: Plan, outputs: Mapping[str, Matrix], batch: list[_Advance]) -> None:
    """Give each stream its output rows and its next state."""
    sequences = len(batch)
    states = [np.zeros((sequences, 0), outputs["output"].device.dtype)]
    for name, keys in plan.state.after.items():
        rows = outputs[state_out(name)].numpy().reshape(len(keys), sequences, -1)
        states.append(rows.swapaxes(0, 1).reshape(sequences, -1))
    count, frames_fed = len(plan.outputs["output"]), len(plan.inputs.get("input", ()))
    downloads = []  # all are started before any is waited for, so that a GPU is waited for once
    for number, (advance, state) in enumerate(zip(batch, np.concatenate(states, axis=1))):
        start = len(advance.rows) - advance.remaining
        stream, y = advance.stream, outputs["output"][number::sequences]
        stream._scaling.apply(y)  # after the states are read, as one of them may be a view of these rows
        downloads.append(y.device.start_download(y, advance.rows[start : start + count]))
        advance.remaining -= count
        stream._outputs_given += count
        stream._state = state.copy()  # a view would keep the states of the whole batch alive
        stream._waiting = stream._waiting[frames_fed:]
        if not advance.remaining:
            stream._waiting = stream._waiting.copy()  # a view would keep all of a long push alive
    for wait in downloads:
        wait()
