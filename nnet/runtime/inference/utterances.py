"""Running a network on utterances, as nnet3-compute does. Chunks of like size share a batch, across utterances."""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from nnet.devices import Matrix
from nnet.errors import ConfigError, NnetError, located
from nnet.integers import ceil_div
from nnet.runtime.inference.chunks import Chunk, Chunker
from nnet.runtime.inference.packing import Filled, PackedUtterances
from nnet.runtime.inference.scaling import OutputScaling
from nnet.runtime.inputs import check_ivector_use
from nnet.runtime.inputs import checked_array as checked_array
from nnet.runtime.inputs import ivectors_of_batch as ivectors_of_batch
from nnet.runtime.options import ComputeOptions
from nnet.runtime.runner import Runner

CACHED_ROWS = 2300  # of input in a batch; with more, a layer's matrices would leave a CPU's cache
_MANY_ROWS = 4 * CACHED_ROWS
_MAX_NUMBERS = 7 << 20  # in a batch's widest matrix, and in the outputs that wait for their turn
_LEAST_FILL = 0.85  # of its batch's length, for a chunk that could as well run in another batch
_IVECTOR_SLACK = 50  # frames by which online i-vectors may end early

# (key, feats) or (key, feats, ivector). That is one vector, or a row for every `online_ivector_period` frames.
KeyedInput: TypeAlias = tuple[str, ArrayLike] | tuple[str, ArrayLike, ArrayLike | None]


@dataclass(eq=False)
class _Job:
    """An utterance, and the array that its chunks fill."""

    key: str
    feats: np.ndarray
    ivector: np.ndarray | None
    output: np.ndarray
    outputs_to_start: int
    downloads: list[Callable[[], object]] = field(default_factory=list)  # each waits for some rows of `output`

    def download(self, rows: Matrix, first: int) -> None:
        self.downloads.append(rows.device.start_download(rows, self.output[first : first + rows.rows]))
        self.outputs_to_start -= rows.rows

    def result(self) -> tuple[str, np.ndarray]:
        for wait in self.downloads:
            wait()
        return self.key, self.output


_Work: TypeAlias = list[tuple[_Job, Chunk]]


class _BatchKind(NamedTuple):
    """Chunks of one kind may share a batch. `exact_size` is None for those that can be padded."""

    exact_size: int | None
    left: int
    right: int


def compute_outputs(
    runner: Runner, utterances: Iterable[KeyedInput], options: ComputeOptions, scaling: OutputScaling
) -> Iterator[tuple[str, np.ndarray]]:
    """(key, output) for each utterance, in order."""
    return _Computer(runner, options, scaling).run(utterances)


class _Computer:
    def __init__(self, runner: Runner, options: ComputeOptions, scaling: OutputScaling) -> None:
        self._runner, self._scaling = runner, scaling
        network = runner.graph
        self._options = options
        self._device = network.device
        self._chunker = Chunker(network, options)
        self._input_dims = network.input_dims
        self._output_dim = network.dim("output")

        # A recurrence gets larger batches, as each of its steps has only one row of each chunk.
        is_recurrent = any(stage.recurrent for stage in network.topology.stages(["output"]))
        most_rows = _MAX_NUMBERS // max(map(network.dim, network.nodes))
        usual_rows, many_rows = (min(rows, most_rows) * self._device.batch_factor for rows in (CACHED_ROWS, _MANY_ROWS))
        self._batch_rows = many_rows if is_recurrent else usual_rows
        # Long free chunks need little company. Short ones wait for many, so that those of like size meet.
        self._enough_rows = usual_rows // 4 if self._chunker.is_free else many_rows
        self._most_waiting_rows = 2 * many_rows
        self._ribbon: PackedUtterances[_Job] | None = None
        if self._chunker.is_free and "ivector" not in self._input_dims:
            # Half a batch repeats more context, but stays in the cache better. It is as fast, and takes less memory.
            self._ribbon = PackedUtterances(self._chunker.full_chunk(usual_rows // 2), self._chunker.step)
        self._waiting: deque[_Job] = deque()  # all that have not been handed back, in order
        self._unbatched: list[_Job] = []
        self._waiting_rows = self._unbatched_rows = 0

    def run(self, utterances: Iterable[KeyedInput]) -> Iterator[tuple[str, np.ndarray]]:
        try:
            for utterance in utterances:
                self._add(self._job(*utterance))
                yield from self._finished()
        except NnetError:  # those before a bad one still get their outputs
            self._flush()
            yield from self._finished()
            raise
        self._flush()
        yield from self._finished()

    def _add(self, job: _Job) -> None:
        """A long utterance joins the ribbon. The others wait until there are enough for a batch."""
        self._waiting.append(job)
        self._waiting_rows += len(job.feats)
        if self._ribbon and self._ribbon.suits(len(job.feats)):
            self._run_ribbon(self._ribbon.add(job, len(job.output)))
        else:
            self._unbatched.append(job)
            self._unbatched_rows += len(job.feats)
        if self._unbatched_rows >= self._enough_rows:
            self._run_unbatched()
        elif self._waiting_rows - len(job.feats) >= self._most_waiting_rows:  # one kind is holding up the other
            self._flush()
        if job.outputs_to_start:  # the caller may refill its arrays to make the next utterance
            job.feats = job.feats.copy()
            job.ivector = None if job.ivector is None else job.ivector.copy()

    def _flush(self) -> None:
        self._run_unbatched()
        if self._ribbon:
            self._run_ribbon(self._ribbon.finish())

    def _finished(self) -> Iterator[tuple[str, np.ndarray]]:
        """It keeps none, so that an output is freed as soon as the caller drops it."""
        while self._waiting and not self._waiting[0].outputs_to_start:
            self._waiting_rows -= len(self._waiting[0].feats)
            yield self._waiting.popleft().result()

    def _job(self, key: str, feats: ArrayLike, ivector: ArrayLike | None = None) -> _Job:
        with located(_place(key)):
            feats = checked_array(feats, "the features", 2, self._input_dims["input"])
            ivector = self._checked_ivector(ivector)
        output = np.empty((ceil_div(len(feats), self._chunker.step), self._output_dim), self._device.dtype)
        job = _Job(key, feats, ivector, output, len(output))
        if self._options.online_ivector_period and ivector is not None:
            self._ivector(job, self._chunker.chunks(len(feats))[-1])  # finds too few before it joins a batch
        return job

    def _checked_ivector(self, ivector: ArrayLike | None) -> np.ndarray | None:
        check_ivector_use(self._input_dims, is_given=ivector is not None)
        if ivector is None:
            return None
        ndim = 2 if self._options.online_ivector_period else 1
        return checked_array(ivector, "the i-vector", ndim, self._input_dims["ivector"])

    def _run_ribbon(self, chunks: list[Filled[_Job]]) -> None:
        for shape, pieces in chunks:
            feats = np.zeros((self._chunker.frames(shape), self._input_dims["input"]), self._device.dtype)
            for job, first, count, row in pieces:
                frames = self._frames(job, shape._replace(first=first, size=count))
                feats[row * self._chunker.step :][: len(frames)] = frames
            with self._outputs(shape, {"input": feats}, sequences=1) as y:
                for job, first, count, row in pieces:
                    job.download(y.row_range(row, count), first)

    def _run_unbatched(self) -> None:
        jobs, self._unbatched, self._unbatched_rows = self._unbatched, [], 0
        by_kind: dict[_BatchKind, _Work] = defaultdict(list)
        for job in jobs:
            for chunk in self._chunker.chunks(len(job.feats)):
                exact_size = None if self._chunker.can_be_padded(chunk) else chunk.size
                by_kind[_BatchKind(exact_size, chunk.left, chunk.right)].append((job, chunk))
        for kind, work in by_kind.items():
            work.sort(key=lambda item: item[1].size, reverse=True)
            start = 0
            while start < len(work):
                _, longest = work[start]
                shape = longest._replace(size=kind.exact_size or self._chunker.padded_size(longest.size))
                stop = start + self._batch_size(shape, work, start)
                self._run_batch(shape, work[start:stop])
                start = stop

    def _batch_size(self, shape: Chunk, work: _Work, start: int) -> int:
        """How many chunks, from `start` on, run together in this shape."""
        rows_each = shape.left + shape.size * self._chunker.step + shape.right
        most = max(1, self._batch_rows // rows_each)
        if self._chunker.is_free:  # with no recurrence whose steps they could share, they are not worth much padding
            return max(1, sum(chunk.size > _LEAST_FILL * shape.size for _, chunk in work[start : start + most]))
        remaining = len(work) - start
        return ceil_div(remaining, ceil_div(remaining, most))  # even sizes: 50 and 50, not 90 and 10

    def _run_batch(self, shape: Chunk, batch: _Work) -> None:
        sequences = len(batch)
        feats = np.stack([self._frames(job, shape._replace(first=chunk.first)) for job, chunk in batch], axis=1)
        inputs = {"input": feats.reshape(len(feats) * sequences, -1)}
        if "ivector" in self._input_dims:
            inputs["ivector"] = np.array([self._ivector(job, chunk) for job, chunk in batch])
        with self._outputs(shape, inputs, sequences) as y:
            for sequence, (job, chunk) in enumerate(batch):
                job.download(y[sequence : chunk.size * sequences : sequences], chunk.first)

    def _frames(self, job: _Job, chunk: Chunk) -> np.ndarray:
        """Clipping repeats the first and last frame, for the context and for any padding."""
        start = chunk.first * self._chunker.step - chunk.left
        return job.feats.take(np.arange(start, start + self._chunker.frames(chunk)), 0, mode="clip")

    @contextmanager
    def _outputs(self, shape: Chunk, inputs: dict[str, np.ndarray], sequences: int) -> Iterator[Matrix]:
        with self._runner.computation(*self._chunker.keys(shape), sequences).inferred(inputs) as outputs:
            y = outputs["output"]
            self._scaling.apply(y)
            yield y

    def _ivector(self, job: _Job, chunk: Chunk) -> np.ndarray:
        """Of online i-vectors, a chunk gets the one at its middle."""
        assert job.ivector is not None
        period, step = self._options.online_ivector_period, self._chunker.step
        if not period:
            return job.ivector
        middle = chunk.first * step + (chunk.size - 1) * step // 2
        row, last_row = middle // period, len(job.ivector) - 1
        if (row - last_row) * period > _IVECTOR_SLACK:
            with located(_place(job.key)):
                given = f"{len(job.ivector)} online i-vectors, one every {period} frames"
                raise ConfigError(f"{given}, do not cover {len(job.feats)} frames")
        return job.ivector[min(row, last_row)]


def _place(key: str) -> str:
    return f"key '{key}'" if key else ""
