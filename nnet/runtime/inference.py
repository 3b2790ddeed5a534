"""Running a network on utterances, as nnet3-compute does. Chunks of like size share a batch, across utterances."""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Iterable, Iterator
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from nnet.components.standalone import as_array
from nnet.devices import Expr, Matrix, exp, kernel
from nnet.errors import ConfigError, located
from nnet.integers import ceil_div
from nnet.runtime.chunks import Chunk, Chunker, ComputeOptions
from nnet.runtime.runnable import RunnableGraph

CACHED_ROWS = 2300  # of input in a batch; with more, a layer's matrices would leave a CPU's cache
_MANY_ROWS = 4 * CACHED_ROWS
_MAX_NUMBERS = 7 << 20  # in a batch's widest matrix, and in the outputs that wait for their turn
_LEAST_FILL = 0.85  # of its batch's length, for a chunk that could as well run in another batch
_IVECTOR_SLACK = 50  # frames by which online i-vectors may end early
_FLOAT32_MAX = float(np.finfo(np.float32).max)

# (key, feats) or (key, feats, ivector). That is one vector, or a row for every `online_ivector_period` frames.
KeyedInput: TypeAlias = tuple[str, ArrayLike] | tuple[str, ArrayLike, ArrayLike | None]


class _Waiting(NamedTuple):
    """An utterance, and the array that its chunks fill."""

    key: str
    feats: np.ndarray
    ivector: np.ndarray | None
    output: np.ndarray

    def with_own_arrays(self) -> _Waiting:
        return self._replace(feats=self.feats.copy(), ivector=None if self.ivector is None else self.ivector.copy())


_Work: TypeAlias = list[tuple[_Waiting, Chunk]]


class _BatchKind(NamedTuple):
    """Chunks of one kind may share a batch. `exact_size` is None for those that can be padded."""

    exact_size: int | None
    left: int
    right: int


@kernel
def _scaled_output(y: Expr, log_priors: Expr, scale: Expr, apply_exp: bool) -> Expr:
    scaled = (y - log_priors) * scale
    return exp(scaled) if apply_exp else scaled


def checked_array(values: ArrayLike, what: str, ndim: int, dim: int) -> np.ndarray:
    """Finite numbers of shape [frames, dim] or [dim]. It may be the caller's own array."""
    array = as_array(values, what)
    if array.ndim != ndim or array.dtype.kind not in "fiub" or not len(array):
        form = "[frames, dim]" if ndim == 2 else "[dim]"
        raise ConfigError(f"{what} must be numbers of shape {form}, not {array.dtype} of shape {list(array.shape)}")
    if array.shape[-1] != dim:
        raise ConfigError(f"the dimension of {what} is {array.shape[-1]}, but the network takes {dim}")
    if not (float(array.min()) >= -_FLOAT32_MAX and float(array.max()) <= _FLOAT32_MAX):  # a NaN fails both
        raise ConfigError(f"NaN or infinity in {what}")
    return array


def ivectors_of_batch(ivectors: ArrayLike, sequences: int) -> np.ndarray:
    """With an entry for each sequence."""
    array = np.atleast_2d(as_array(ivectors, "the i-vectors"))
    if len(array) != sequences:
        raise ConfigError(f"there are {len(array)} i-vectors for a batch of {sequences}")
    return array


def log_priors(network: RunnableGraph) -> np.ndarray | None:
    """None if the network has no priors."""
    if not len(network.priors):
        return None
    if len(network.priors) != network.dim("output"):
        raise ConfigError(f"{len(network.priors)} priors do not fit {network.dim('output')} outputs")
    with np.errstate(divide="ignore"):
        return np.log(network.priors)


def compute_outputs(
    network: RunnableGraph, utterances: Iterable[KeyedInput], options: ComputeOptions
) -> Iterator[tuple[str, np.ndarray]]:
    """(key, output) for each utterance, in order."""
    return _Computer(network.ending_at(options.node), options).run(utterances)


class _Computer:
    def __init__(self, network: RunnableGraph, options: ComputeOptions) -> None:
        self._network = network
        self._options = options
        self._device = network.device
        self._chunker = Chunker(network, options)
        self._input_dims = network.input_dims
        self._output_dim = network.dim("output")
        priors = log_priors(network) if options.use_priors else None
        self._log_priors: Matrix | float = 0.0 if priors is None else self._device.matrix(priors)

        # A recurrence gets larger batches, as each of its steps has only one row of each chunk.
        is_recurrent = any(stage.recurrent for stage in network.topology.stages(["output"]))
        most_rows = _MAX_NUMBERS // max(map(network.dim, network.nodes))
        usual_rows, many_rows = (min(rows, most_rows) * self._device.batch_factor for rows in (CACHED_ROWS, _MANY_ROWS))
        self._batch_rows = many_rows if is_recurrent else usual_rows
        # Long free chunks need little company. Short ones wait for many, so that those of like size meet.
        self._enough_rows = usual_rows // 4 if self._chunker.is_free else many_rows

    def run(self, utterances: Iterable[KeyedInput]) -> Iterator[tuple[str, np.ndarray]]:
        """Utterances wait until there are enough for a batch."""
        jobs: deque[_Waiting] = deque()
        rows = 0
        for utterance in utterances:
            jobs.append(self._job(*utterance))
            rows += len(jobs[-1].feats)
            if rows >= self._enough_rows:
                yield from self._run_jobs(jobs)
                rows = 0
            else:  # the caller may refill its arrays to make the next utterance
                jobs[-1] = jobs[-1].with_own_arrays()
        yield from self._run_jobs(jobs)

    def _job(self, key: str, feats: ArrayLike, ivector: ArrayLike | None = None) -> _Waiting:
        with located(_place(key)):
            feats = checked_array(feats, "the features", 2, self._input_dims["input"])
            ivector = self._checked_ivector(ivector)
        output = np.empty((ceil_div(len(feats), self._chunker.step), self._output_dim), self._device.dtype)
        return _Waiting(key, feats, ivector, output)

    def _checked_ivector(self, ivector: ArrayLike | None) -> np.ndarray | None:
        if "ivector" not in self._input_dims:
            if ivector is not None:
                raise ConfigError("the network takes no i-vector")
            return None
        if ivector is None:
            raise ConfigError("the network needs an i-vector")
        ndim = 2 if self._options.online_ivector_period else 1
        return checked_array(ivector, "the i-vector", ndim, self._input_dims["ivector"])

    def _run_jobs(self, jobs: deque[_Waiting]) -> Iterator[tuple[str, np.ndarray]]:
        """It empties `jobs` as it goes, so that an output is freed as soon as the caller drops it."""
        self._fill_outputs(jobs)
        while jobs:
            job = jobs.popleft()
            yield job.key, job.output

    def _fill_outputs(self, jobs: Iterable[_Waiting]) -> None:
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
        options, step, sequences = self._options, self._chunker.step, len(batch)
        input_keys, output_keys = self._chunker.keys(shape)
        times = np.arange(len(input_keys["input"])) - shape.left
        # Clipping repeats the first and last frame, for the context and for any padding.
        feats = np.stack([job.feats.take(chunk.first * step + times, 0, mode="clip") for job, chunk in batch], axis=1)
        inputs = {"input": self._device.matrix(feats.reshape(len(times) * sequences, -1))}
        if "ivector" in input_keys:
            inputs["ivector"] = self._device.matrix([self._ivector(job, chunk) for job, chunk in batch])

        y = self._network.computation(input_keys, output_keys, sequences).forward(inputs).outputs["output"]
        if self._log_priors or options.acoustic_scale != 1 or options.apply_exp:
            _scaled_output(y, self._log_priors, options.acoustic_scale, options.apply_exp, out=y)
        for sequence, (job, chunk) in enumerate(batch):
            rows = y[sequence : chunk.size * sequences : sequences]
            rows.numpy(out=job.output[chunk.first : chunk.first + chunk.size])

    def _ivector(self, job: _Waiting, chunk: Chunk) -> np.ndarray:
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
