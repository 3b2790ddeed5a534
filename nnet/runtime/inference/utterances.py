"""Running a network on utterances, as nnet3-compute does.

Utterances are cut into chunks, which share batches across utterances. The outputs are given in the order of the
inputs. On a GPU the host runs ahead: while the device computes batch k + 1 and copies out batch k, the
caller writes the outputs of batch k - 1, and reads the inputs of batch k + 2.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from functools import lru_cache
from typing import TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from nnet.devices import Matrix
from nnet.devices.operations import copy, gather_rows
from nnet.devices.selection import Selection
from nnet.errors import ConfigError, NnetError, located
from nnet.integers import ceil_div
from nnet.runtime.inference.batches import Batch, FixedBatcher, PackingBatcher, Piece, SortingBatcher, Utterance
from nnet.runtime.inference.chunks import Chunk, Chunker
from nnet.runtime.inference.scaling import OutputScaling
from nnet.runtime.inference.side_by_side import SideBySide
from nnet.runtime.inputs import check_ivector_use, checked_array
from nnet.runtime.options import ComputeOptions
from nnet.runtime.runner import Computation, Runner

CACHED_ROWS = 2300  # of input in a batch; with more, a layer's matrices would leave a CPU's cache
_MANY_ROWS = 4 * CACHED_ROWS
_MAX_NUMBERS = 6 << 20  # in a batch's widest matrix, and in the outputs that wait for earlier ones
_IVECTOR_SLACK = 50  # frames by which online i-vectors may end early

# A packed utterance's context is computed in full at every layer, where a chunk's shrinks from layer to layer.
# So a CPU packs only utterances of at least this many frames, and this many times the context.
_LEAST_PACKED_FRAMES = 100
_LEAST_PACKED_CONTEXTS = 5

# (key, feats) or (key, feats, ivector). The i-vector is one vector, or a row for every `online_ivector_period` frames.
KeyedInput: TypeAlias = tuple[str, ArrayLike] | tuple[str, ArrayLike, ArrayLike | None]


def compute_outputs(
    runner: Runner,
    utterances: Iterable[KeyedInput],
    options: ComputeOptions,
    scaling: OutputScaling,
    page_locked: bool = False,
) -> Iterator[tuple[str, np.ndarray]]:
    """(key, output) for each utterance, in order."""
    return _Computer(runner, options, scaling, page_locked).run(utterances)


class _Computer:
    def __init__(self, runner: Runner, options: ComputeOptions, scaling: OutputScaling, page_locked: bool) -> None:
        self._runner, self._scaling, self._device = runner, scaling, runner.device
        self._page_locked = page_locked
        self._ivector_period = options.online_ivector_period
        self._chunker = Chunker(runner.graph, options)
        self._input_dims, self._output_dim = runner.graph.input_dims, runner.graph.dim("output")
        self._is_gpu = self._device.batch_factor > 1
        self._choose_batchers()
        self._side_by_side = SideBySide(self._device)

        self._waiting: deque[Utterance] = deque()  # in order, from the first whose batches have not all started
        self._waiting_rows = 0
        self._running: deque[tuple[Utterance, int]] = deque()  # earlier ones, each with `_batches_started` then
        self._batches_started = 0
        self._input_rows = np.zeros(0)  # one array serves all batches, as a new one's pages would have to be cleared

    def _choose_batchers(self) -> None:
        graph, chunker = self._runner.graph, self._chunker
        most_rows = _MAX_NUMBERS // chunker.widest
        usual_rows, many_rows = (min(rows, most_rows) * self._device.batch_factor for rows in (CACHED_ROWS, _MANY_ROWS))
        self._most_waiting_rows = 2 * many_rows
        # A recurrence gets larger batches, as each of its steps has only one row of each chunk.
        batch_rows = many_rows if chunker.is_recurrent else usual_rows
        self._batcher: FixedBatcher | SortingBatcher
        if self._is_gpu:
            self._batcher = FixedBatcher(chunker, batch_rows)
            packed_rows, self._least_packed = usual_rows, 0
            # A recurrence's batch is long enough to hide the host's work, and two would hold too much memory.
            self._batches_ahead = 1 if chunker.is_recurrent else 2
        else:
            # Long free chunks need little company. Short ones wait for many, so that those of like size meet.
            self._batcher = SortingBatcher(chunker, batch_rows, usual_rows // 4 if chunker.is_free else many_rows)
            # Half a batch repeats more context, but stays in the cache better. It is as fast, and takes less memory.
            packed_rows = usual_rows // 2
            self._least_packed = max(_LEAST_PACKED_FRAMES, _LEAST_PACKED_CONTEXTS * sum(graph.context()))
            self._batches_ahead = 0
        self._can_pack = chunker.is_free and "ivector" not in self._input_dims
        self._packer = PackingBatcher(chunker.full_chunk(packed_rows), chunker.step)

    def run(self, utterances: Iterable[KeyedInput]) -> Iterator[tuple[str, np.ndarray]]:
        with closing(self._side_by_side):
            try:
                for given in utterances:
                    self._add(self._utterance(*given))
                    yield from self._results(batches_ahead=self._side_by_side.width or self._batches_ahead)
            except NnetError:  # the utterances before a bad one still get their outputs
                self._flush()
                yield from self._results(batches_ahead=0)
                raise
            self._flush()
            yield from self._results(batches_ahead=0)

    # Taking an utterance

    def _utterance(self, key: str, feats: ArrayLike, ivector: ArrayLike | None = None) -> Utterance:
        with located(f"key '{key}'" if key else ""):
            feats = checked_array(feats, "the features", 2, self._input_dims["input"])
            check_ivector_use(self._input_dims, is_given=ivector is not None)
            chunks = self._chunker.chunks(len(feats))
            ivectors = None if ivector is None else self._ivectors_of_chunks(ivector, chunks, len(feats))
        output = self._device.host_array(ceil_div(len(feats), self._chunker.step), self._output_dim)
        return Utterance(key, feats, chunks, ivectors, output, len(output))

    def _ivectors_of_chunks(self, given: ArrayLike, chunks: list[Chunk], num_frames: int) -> np.ndarray:
        """Of online i-vectors, each chunk gets the one at its middle."""
        period = self._ivector_period
        ivectors = checked_array(given, "the i-vector", 2 if period else 1, self._input_dims["ivector"])
        if not period:
            return np.tile(ivectors, (len(chunks), 1))
        rows = [chunk.middle(self._chunker.step) // period for chunk in chunks]
        if (rows[-1] - (len(ivectors) - 1)) * period > _IVECTOR_SLACK:
            too_few = f"{len(ivectors)} online i-vectors, one every {period} frames"
            raise ConfigError(f"{too_few}, do not cover {num_frames} frames")
        return ivectors.take(rows, 0, mode="clip")

    def _add(self, utterance: Utterance) -> None:
        is_packed = self._can_pack and len(utterance.feats) >= self._least_packed
        self._start((self._packer if is_packed else self._batcher).add(utterance))
        self._waiting.append(utterance)
        self._waiting_rows += len(utterance.feats)
        self._note_started()
        if self._waiting_rows - len(utterance.feats) >= self._most_waiting_rows:  # a rare shape holds up the rest
            self._flush()
        if utterance.outputs_to_start:  # the caller may refill its array to make the next utterance
            utterance.feats = utterance.feats.copy()

    def _flush(self) -> None:
        self._start(self._batcher.flush() + self._packer.flush())
        self._note_started()

    # Giving outputs

    def _note_started(self) -> None:
        while self._waiting and not self._waiting[0].outputs_to_start:
            self._waiting_rows -= len(self._waiting[0].feats)
            self._running.append((self._waiting.popleft(), self._batches_started))

    def _results(self, batches_ahead: int) -> Iterator[tuple[str, np.ndarray]]:
        """It keeps no reference to an output, which is thus freed as soon as the caller drops it."""
        while self._running and self._running[0][1] + batches_ahead <= self._batches_started:
            yield self._result(self._running.popleft()[0])

    def _result(self, utterance: Utterance) -> tuple[str, np.ndarray]:
        for wait in utterance.downloads:
            wait()
        must_copy = not utterance.output.flags.owndata and not self._page_locked  # out of the driver's memory
        return utterance.key, utterance.output.copy() if must_copy else utterance.output

    # One batch

    def _start(self, batches: list[Batch]) -> None:
        for batch in batches:
            computation = self._runner.computation(*self._chunker.keys(batch.shape), batch.sequences)
            wait = self._run_batch(batch, computation)
            for piece in batch.pieces:
                piece.utterance.downloads.append(wait)
                piece.utterance.outputs_to_start -= piece.size
            self._batches_started += 1

    def _run_batch(self, batch: Batch, computation: Computation) -> Callable[[], None]:
        """The result waits until the batch's rows are in its utterances' outputs."""
        inputs = self._inputs(batch)
        if started := self._side_by_side.start(computation, inputs, lambda y: self._download(y, batch)()):
            return started.result
        with computation.inferred(inputs) as outputs:
            return self._download(outputs["output"], batch)

    def _inputs(self, batch: Batch) -> dict[str, np.ndarray]:
        """The rows that no piece fills hold zeros or earlier features, which no output that is kept reads."""
        shape, chunker, dtype = batch.shape, self._chunker, self._device.dtype
        rows = chunker.frames(shape) * batch.sequences
        if len(self._input_rows) < rows:
            self._input_rows = np.zeros((rows, self._input_dims["input"]), dtype)
        feats = self._input_rows[:rows].reshape(chunker.frames(shape), batch.sequences, -1)
        ivectors = np.zeros((batch.sequences, self._input_dims.get("ivector", 0)), dtype)
        for utterance, first, size, sequence, row in batch.pieces:
            starts = np.arange(first, first + size, shape.size) * chunker.step - shape.left  # one for each sequence
            times = np.arange(chunker.frames(shape._replace(size=min(size, shape.size))))[:, None] + starts
            sequences = slice(sequence, sequence + len(starts))
            # Clipping repeats the utterance's first and last frame, for context.
            feats[row * chunker.step :][: len(times), sequences] = utterance.feats.take(times, 0, mode="clip")
            if utterance.ivectors is not None:
                ivectors[sequences] = utterance.ivectors[first // chunker.full_size :][: len(starts)]
        inputs = {"input": self._input_rows[:rows], "ivector": ivectors}
        return {name: inputs[name] for name in self._input_dims}

    def _download(self, y: Matrix, batch: Batch) -> Callable[[], None]:
        self._scaling.apply(y)
        if self._is_gpu:
            y, length = _copy_by_sequence(y, batch.sequences), batch.shape.size  # the next batch will overwrite y
            sources = [y.row_range(each.sequence * length + each.row, each.size) for each in batch.pieces]
        else:  # a CPU copies at once
            sources = [y[each.sequence :: batch.sequences].row_range(each.row, each.size) for each in batch.pieces]
        copies = [(source, _output_rows(piece)) for source, piece in zip(sources, batch.pieces)]
        return self._device.start_downloads(copies)


def _output_rows(piece: Piece) -> np.ndarray:
    return piece.utterance.output[piece.first : piece.first + piece.size]


def _copy_by_sequence(y: Matrix, sequences: int) -> Matrix:
    """From rows in the order (time, sequence) to a copy in the order (sequence, time)."""
    if sequences == 1:
        return copy(y)
    reordered = y.device.empty(*y.shape)
    gather_rows(reordered, y, _order_by_sequence(y.rows, sequences))
    return reordered


@lru_cache(maxsize=8)
def _order_by_sequence(rows: int, sequences: int) -> Selection:
    return Selection.of(np.arange(rows).reshape(-1, sequences).T.ravel(), rows)
