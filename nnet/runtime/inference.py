"""Running a network on utterances, as nnet3-compute does. Chunks of like size share a batch, across utterances."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from nnet.devices import Expr, Matrix, exp, kernel
from nnet.errors import ConfigError, located
from nnet.runtime.chunks import Chunk, Chunker, ComputeOptions
from nnet.runtime.runnable import RunnableGraph

_FREE_ROWS = 2300  # of input in a batch; more would only leave the cache
_NUMBERS = 7 << 20  # in a batch's widest matrix, and in the outputs that wait for their turn
_IVECTOR_SLACK = 50  # frames by which online i-vectors may end early


class Utterance(NamedTuple):
    """`ivector` is one vector, or a matrix with a row every `online_ivector_period` frames."""

    key: str
    feats: ArrayLike
    ivector: ArrayLike | None = None


class _Job(NamedTuple):
    key: str
    feats: np.ndarray
    ivector: Any
    output: np.ndarray

    def with_own_arrays(self) -> _Job:
        return self._replace(feats=self.feats.copy(), ivector=None if self.ivector is None else self.ivector.copy())


@kernel
def _finish(y: Expr, log_priors: Expr, scale: Expr, apply_exp: bool) -> Expr:
    scaled = (y - log_priors) * scale
    return exp(scaled) if apply_exp else scaled


def checked_array(values: ArrayLike, what: str, ndim: int, dim: int) -> np.ndarray:
    array = np.asarray(values)
    if array.ndim != ndim or array.dtype.kind not in "fiub" or not len(array):
        form = "[frames, dim]" if ndim == 2 else "[dim]"
        raise ConfigError(f"{what} must be numbers of shape {form}, not {array.dtype} of shape {list(array.shape)}")
    if array.shape[-1] != dim:
        raise ConfigError(f"the dimension of {what} is {array.shape[-1]}, but the network takes {dim}")
    if not max(array.max(), -float(array.min())) <= np.finfo(np.float32).max:
        raise ConfigError(f"NaN or infinity in {what}")
    return array


def compute_outputs(
    network: RunnableGraph, utterances: Iterable[tuple], options: ComputeOptions
) -> Iterator[tuple[str, np.ndarray]]:
    """(key, output) for each `Utterance`, in order."""
    return _Computer(network, options).run(utterances)


class _Computer:
    def __init__(self, network: RunnableGraph, options: ComputeOptions) -> None:
        self._network = network = network.ending_at(options.node)
        self._options, self._chunker, self._device = options, Chunker(network, options), network.device
        self._dims, self._output_dim = network.input_dims, network.dim("output")
        self._widest = max(map(network.dim, network.nodes))
        self._log_priors: Matrix | float = 0.0
        if options.use_priors:
            if len(network.priors) not in (0, self._output_dim):
                raise ConfigError(f"{len(network.priors)} priors do not fit {self._output_dim} outputs")
            with np.errstate(divide="ignore"):
                self._log_priors = self._device.matrix(np.log(network.priors)) if len(network.priors) else 0.0

    def run(self, utterances: Iterable[tuple]) -> Iterator[tuple[str, np.ndarray]]:
        jobs: list[_Job] = []
        rows = 0
        for key, feats, ivector in (Utterance(*each) for each in utterances):
            with located(key and f"key '{key}'"):
                jobs.append(self._job(key, feats, ivector))
            rows += len(jobs[-1].feats)
            if rows >= self._batch_rows() * (0.25 if self._chunker.is_free else 1):
                yield from self._run_all(jobs)
                rows = 0
            else:  # it waits for more utterances, and the caller may refill its arrays to make them
                jobs[-1] = jobs[-1].with_own_arrays()
        yield from self._run_all(jobs)

    def _batch_rows(self) -> int:
        rows = _NUMBERS // self._widest
        return min(rows, _FREE_ROWS if self._chunker.is_free else 4 * _FREE_ROWS) * self._device.batch_factor

    def _job(self, key: str, feats: ArrayLike, ivector: ArrayLike | None) -> _Job:
        feats = checked_array(feats, "the features", 2, self._dims["input"])
        if (ivector is None) == ("ivector" in self._dims):
            raise ConfigError("the network needs an i-vector" if ivector is None else "the network takes no i-vector")
        if ivector is not None:
            ivector = checked_array(
                ivector, "the i-vector", 1 + bool(self._options.online_ivector_period), self._dims["ivector"]
            )
        return _Job(
            key, feats, ivector, np.empty((-(-len(feats) // self._chunker.step), self._output_dim), self._device.dtype)
        )

    def _run_all(self, jobs: list[_Job]) -> Iterator[tuple[str, np.ndarray]]:
        alike: dict[tuple[int, ...], list[tuple[_Job, Chunk]]] = defaultdict(list)
        for job in jobs:
            for chunk in self._chunker.chunks(len(job.feats)):
                alike[0 if self._chunker.can_extend(chunk) else chunk.size, *chunk[2:]].append((job, chunk))
        for (exact, *_), work in alike.items():
            work.sort(key=lambda item: -item[1].size)
            start = 0
            while start < len(work):
                shape = work[start][1]._replace(size=exact or self._chunker.padded_count(work[start][1].size))
                count = self._batch_size(shape, work, start)
                self._run_batch(shape, work[start : start + count])
                start += count
        alike.clear()
        while jobs:
            job = jobs.pop(0)
            yield job.key, job.output

    def _batch_size(self, shape: Chunk, work: list[tuple[_Job, Chunk]], start: int) -> int:
        """Batches are of even size. Without a recurrence to share, they are not worth much padding."""
        most = max(1, self._batch_rows() // (shape.size * self._chunker.step + shape.left + shape.right))
        if self._chunker.is_free:
            return max(1, sum(chunk.size > 0.85 * shape.size for _, chunk in work[start : start + most]))
        rest = len(work) - start
        return -(-rest // -(-rest // most))

    def _run_batch(self, shape: Chunk, batch: list[tuple[_Job, Chunk]]) -> None:
        options, step, n = self._options, self._chunker.step, len(batch)
        input_keys, output_keys = self._chunker.keys(shape)
        times = np.arange(len(input_keys["input"])) - shape.left
        feats = np.stack([job.feats.take(times + chunk.first * step, 0, mode="clip") for job, chunk in batch], axis=1)
        inputs = {"input": self._device.matrix(feats.reshape(-1, feats.shape[-1]))}
        if "ivector" in input_keys:
            inputs["ivector"] = self._device.matrix([self._ivector(job, chunk) for job, chunk in batch])
        y = self._network.computation(input_keys, output_keys, n).forward(inputs).outputs["output"]
        if self._log_priors or options.acoustic_scale != 1 or options.apply_exp:
            _finish(y, self._log_priors, options.acoustic_scale, bool(options.apply_exp), out=y)
        for sequence, (job, chunk) in enumerate(batch):
            y[sequence : chunk.size * n : n].numpy(job.output[chunk.first : chunk.first + chunk.size])

    def _ivector(self, job: _Job, chunk: Chunk) -> np.ndarray:
        """Of online i-vectors, a chunk gets the one at its middle."""
        if not (period := self._options.online_ivector_period):
            return job.ivector
        row = (chunk.first * self._chunker.step + (chunk.size - 1) * self._chunker.step // 2) // period
        if (row - len(job.ivector) + 1) * period > _IVECTOR_SLACK:
            cause = (
                f"{len(job.ivector)} online i-vectors, one every {period} frames, do not cover {len(job.feats)} frames"
            )
            raise ConfigError(f"key '{job.key}': {cause}" if job.key else cause)
        return job.ivector[min(row, len(job.ivector) - 1)]
