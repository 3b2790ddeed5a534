"""Online i-vectors, as ivector-extract-online2 estimates them.

Each frame is normalised, spliced and projected by the LDA, and a GMM then shares it among a few Gaussians, with
posteriors p_tg. With x_t the same projection of the frame as it came, the i-vector after frame T is the w that solves

    (s I + sum p_tg M_g' P_g M_g) w = s w_0 + sum p_tg M_g' P_g x_t,        summed over t <= T and over g.

w_0 is the prior's mean, which is taken off the result. The prior's weight s is 1, or count / max_count if that is more.

Kaldi does not solve this. It takes 15 steps of conjugate gradients from the i-vector of the period before, which can
leave it 0.03 from the solution, and much further at the start of an utterance that carries a speaker's statistics. We
take the same steps. But a network reads only one i-vector in five or so, and finding them all would be costly. So where
some are left out, the steps start from the exact solution of the period before, which is close to Kaldi's start.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from nnet.speech.features.cmvn import CmvnStream
from nnet.speech.forks import fork_waits
from nnet.speech.ivectors.extractor import IvectorExtractor, require_sizes

_BLOCK = 512  # frames whose likelihoods are held at once
_SUMMED_TOGETHER = 4096  # frames
_SOLVED_TOGETHER = 64  # i-vectors
_GRADIENT_STEPS = 15
_NEGLIGIBLE_ERROR = 1e-10  # the squared residual; the i-vector is then within 1e-5, since no eigenvalue is under 1
_SETTLING_PERIODS = 5  # in which Kaldi's steps get from the prior's mean to a known speaker's i-vector


class Statistics(NamedTuple):
    """The sums of the equation above, without the prior. Each may have a row for each of several moments."""

    quadratic: np.ndarray  # the lower triangle
    linear: np.ndarray
    total: np.ndarray  # of the posteriors


@dataclass
class Speaker:
    """What a speaker's utterances hand on to the next. Each one that it is given to updates it."""

    ivector_stats: Statistics | None = None
    ivector_cmvn: np.ndarray | None = None
    input_cmvn: np.ndarray | None = None  # for a network that takes normalised features
    input_cmvn_is_complete: bool = False  # whether that counts all the speaker's utterances already


class _Frames(NamedTuple):
    """Frames that wait to be summed."""

    feats: np.ndarray  # x_t, and then a 1
    gaussians: np.ndarray
    posteriors: np.ndarray


def extract_ivectors(
    extractor: IvectorExtractor,
    feats: np.ndarray,
    speaker: Speaker | None = None,
    weights: np.ndarray | None = None,
    every_frame: bool = False,
) -> np.ndarray:
    """An i-vector for frame 0, and for every `ivector_period` frames after it. Each frame may have a weight."""
    require_sizes(extractor.mismatches(feats.shape[1]))
    stream, blocks = IvectorStream(extractor, speaker, weights), []
    for start in range(0, max(len(feats), 1), _SUMMED_TOGETHER):
        is_last = start + _SUMMED_TOGETHER >= len(feats)
        stream.push(feats[start : start + _SUMMED_TOGETHER], is_last)
        blocks.append(stream.of_new_periods(is_last))
    stream.update_speaker(every_frame)
    ivectors = np.concatenate(blocks)
    return ivectors[np.arange(len(feats)) // extractor.options.ivector_period] if every_frame else ivectors


class IvectorStream:
    """The i-vectors of one utterance, whose features come in pieces of any length."""

    def __init__(
        self, extractor: IvectorExtractor, speaker: Speaker | None = None, weights: np.ndarray | None = None
    ) -> None:
        self._extractor, self._speaker, self._weights = extractor, speaker, weights
        self._cmvn = CmvnStream(extractor.cmvn, speaker.ivector_cmvn if speaker else None)
        if speaker and speaker.ivector_stats:
            self._stats = speaker.ivector_stats
        else:
            triangle_size = extractor.projections.quadratic.shape[1]
            self._stats = Statistics(np.zeros(triangle_size), np.zeros(extractor.dim), np.zeros(()))
        self._context: np.ndarray | None = None  # [normalised or not, frames, dim], which the next frames splice
        self._waiting: list[_Frames] = []
        self._num_summed = self._num_periods = 0
        self._period = extractor.options.ivector_period
        self._num_settling = _SETTLING_PERIODS * self._period if self._stats.total else 0  # frames
        self._estimate, self._estimated_at = np.zeros(extractor.dim), -self._period  # the last i-vector, and its frame
        self.num_frames = 0  # that have their whole context, and so can have an i-vector

    def push(self, feats: np.ndarray, last: bool = False) -> None:
        extractor, splice = self._extractor, self._extractor.splice
        if self._context is None and not len(feats):
            return
        both = np.array([self._cmvn.push(feats), feats], np.float32)
        if self._context is None:  # the first and last frames are repeated
            self._context = both[:, :1].repeat(splice.left_context, axis=1)
        both = np.concatenate([self._context, both], axis=1)
        if last:
            both = np.concatenate([both, both[:, -1:].repeat(splice.right_context, axis=1)], axis=1)
        overlap = extractor.num_spliced - 1
        count = max(both.shape[1] - overlap, 0)
        with extractor.refusing_overflow():
            for start in range(0, count, _BLOCK):
                self._score(*both[:, start : start + _BLOCK + overlap])
        self._context = both[:, count:].copy()

    def _score(self, normalized: np.ndarray, raw: np.ndarray) -> None:
        extractor = self._extractor
        for_gmm = extractor.project(normalized)
        feats = for_gmm if extractor.options.online_cmvn_iextractor else extractor.project(raw)
        ones = np.ones(len(feats), np.float32)
        weights = ones if self._weights is None else self._weights[self.num_frames : self.num_frames + len(feats)]
        gaussians, posteriors = extractor.posteriors(for_gmm, weights)
        self._waiting.append(_Frames(np.column_stack([feats, ones]), gaussians, extractor.require_finite(posteriors)))
        self.num_frames += len(feats)

    def of_new_periods(self, last: bool) -> np.ndarray:
        """The i-vector of each period that has begun since the call before. A greedy extractor waits for the last."""
        is_waiting = self._extractor.options.greedy_ivector_extractor and not last
        starts = np.arange(self._num_periods * self._period, 0 if is_waiting else self.num_frames, self._period)
        self._num_periods += len(starts)
        return self.estimate(self.frames_used_at(starts))

    def estimate(self, frames: np.ndarray) -> np.ndarray:
        """The i-vector after each of these frames, which `frames_used_at` gives. They must never go back."""
        with self._extractor.refusing_overflow():
            return self._extractor.require_finite(self._solve_at(frames))

    def _solve_at(self, frames: np.ndarray) -> np.ndarray:
        ivectors = np.empty((len(frames), self._extractor.dim), np.float32)
        ivectors[frames == self._estimated_at] = self._estimate
        is_greedy = self._extractor.options.greedy_ivector_extractor
        visited = np.unique(frames) if is_greedy else self._with_starting_points(frames)
        for frame, matrix, right_side in self._equations(visited[visited > self._estimated_at]):
            if is_greedy or frame == self._estimated_at + self._period:
                self._estimate = _conjugate_gradients(matrix, right_side, self._estimate)
            else:
                self._estimate = _solution(matrix, right_side)
            self._estimated_at = frame
            ivectors[frames.searchsorted(frame) : frames.searchsorted(frame, "right")] = self._estimate
        return ivectors

    def _with_starting_points(self, frames: np.ndarray) -> np.ndarray:
        settling = np.arange(0, min(self._num_settling, frames.max(initial=0)), self._period)
        return np.unique(np.concatenate([settling, frames - self._period, frames]))

    def frames_used_at(self, frames: np.ndarray) -> np.ndarray:
        """The frames to `estimate`, for the i-vectors that are in force at these."""
        options = self._extractor.options
        if options.greedy_ivector_extractor:
            return np.full(len(frames), self.num_frames - 1)
        return frames // options.ivector_period * options.ivector_period

    def latest(self) -> np.ndarray:
        """The exact i-vector from all the frames so far. A stream uses either this or `estimate`."""
        with self._extractor.refusing_overflow():
            ((_, matrix, right_side),) = self._equations(np.array([self.num_frames - 1]))
            return self._extractor.require_finite(_solution(matrix, right_side).astype(np.float32))

    @fork_waits()
    def update_speaker(self, every_frame: bool = False) -> None:
        """At the utterance's end. As in Kaldi, frames are handed on up to the last that got an i-vector."""
        if self._speaker is None or not self.num_frames:
            return
        options = self._extractor.options
        period = 1 if every_frame else self._period
        self._sum_until((self.num_frames - 1) // period * period + 1, leaving=0)
        scale = _shrinkage(float(self._stats.total), options.max_remembered_frames * options.posterior_scale)
        self._speaker.ivector_stats = Statistics(*(scale * sums for sums in self._stats))
        cmvn = self._cmvn.speaker_stats
        self._speaker.ivector_cmvn = _shrinkage(cmvn[0, -1], options.max_remembered_frames) * cmvn

    def _sum_until(self, stop: int, leaving: int) -> None:
        """Sum frames until at most `leaving` are left before `stop`."""
        while stop - self._num_summed > leaving:
            self._sum(np.array([min(stop, self._num_summed + _SUMMED_TOGETHER)]))

    def _sum(self, stops: np.ndarray) -> Statistics:
        """Add waiting frames to the statistics, and give those as they were on reaching each of `stops`."""
        lengths = np.diff(stops, prepend=self._num_summed)
        self._num_summed = int(stops[-1])
        if lengths.any():
            added = _sum_spans(self._extractor, self._take(int(lengths.sum())), lengths)
        else:
            added = Statistics(*(np.zeros((len(stops), *sums.shape)) for sums in self._stats))
        running = Statistics(*(_running_sums(*pair) for pair in zip(self._stats, added)))
        self._stats = Statistics(*(sums[-1].copy() for sums in running))
        return running

    def _take(self, count: int) -> _Frames:
        taken = []
        while count:
            first = self._waiting.pop(0)
            if len(first.feats) > count:
                self._waiting.insert(0, _Frames(*(array[count:] for array in first)))
            taken.append(_Frames(*(array[:count] for array in first)))
            count -= len(taken[-1].feats)
        return _Frames(*(np.concatenate(arrays) for arrays in zip(*taken)))

    def _equations(self, frames: np.ndarray) -> Iterator[tuple[int, np.ndarray, np.ndarray]]:
        """Each frame, with the matrix and the right side of its equation for w - w_0, in which s w_0 cancels."""
        projections, max_count = self._extractor.projections, self._extractor.options.max_count
        while len(frames):
            self._sum_until(int(frames[0]) + 1, leaving=_BLOCK)
            count = min(frames.searchsorted(self._num_summed + _SUMMED_TOGETHER), _SOLVED_TOGETHER)
            batch, frames = frames[:count], frames[count:]
            # One at a time, a matrix stays in the cache from its unpacking to its solution.
            for frame, triangle, linear, total in zip(batch.tolist(), *self._sum(batch + 1)):
                matrix = triangle.take(projections.unpack)
                right_side = linear - projections.prior_offset * matrix[0]
                prior_weight = max(total / max_count, 1) if max_count else 1
                matrix.ravel()[:: len(matrix) + 1] += prior_weight
                yield frame, matrix, right_side


def _solution(matrix: np.ndarray, right_side: np.ndarray) -> np.ndarray:
    return np.linalg.solve(matrix.T, right_side)  # it is symmetric, and LAPACK goes by columns


def _conjugate_gradients(matrix: np.ndarray, right_side: np.ndarray, start: np.ndarray) -> np.ndarray:
    """Take steps from `start` towards the solution, each along a direction that spoils none of those before."""
    estimate = start.copy()
    residual = right_side - matrix.dot(start)
    direction = residual.copy()
    error = residual.dot(residual)
    for _ in range(_GRADIENT_STEPS):
        if error < _NEGLIGIBLE_ERROR:
            break
        change = matrix.dot(direction)
        step = error / direction.dot(change)
        estimate += step * direction
        residual -= step * change
        previous_error, error = error, residual.dot(residual)
        direction *= error / previous_error
        direction += residual
    return estimate


def _sum_spans(extractor: IvectorExtractor, frames: _Frames, lengths: np.ndarray) -> Statistics:
    """The statistics of each span of frames, from two large products."""
    projections = extractor.projections
    is_active = np.zeros(projections.num_gaussians, bool)
    is_active[frames.gaussians[frames.posteriors > 0]] = True
    # A few frames touch a few Gaussians. Copying out their matrices is then cheaper than reading everyone's.
    active = np.flatnonzero(is_active) if 3 * np.count_nonzero(is_active) < len(is_active) else slice(None)
    linear, quadratic = projections.linear[active], projections.quadratic[active]

    moments = np.empty((len(lengths), len(linear), frames.feats.shape[1]), np.float32)  # sum p_tg [x_t, 1]
    for span, (stop, length) in enumerate(zip(np.cumsum(lengths), lengths)):
        feats, gaussians, posteriors = (array[stop - length : stop] for array in frames)
        dense = np.zeros((projections.num_gaussians, length), np.float32)
        dense[gaussians, np.arange(length)[:, None]] = posteriors
        np.matmul(dense[active], feats, out=moments[span])
    counts = np.ascontiguousarray(moments[:, :, -1])
    sums = moments[:, :, :-1].reshape(len(lengths), -1)
    return Statistics(counts @ quadratic, sums @ linear.reshape(-1, extractor.dim), counts.sum(axis=1))


def _running_sums(start: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """In float64. Adding row to row is several times faster than numpy's cumsum down the columns."""
    sums = np.empty(rows.shape)
    for number, row in enumerate(rows):
        start = sums[number] = start + row
    return sums


def _shrinkage(count: float, most: float) -> float:
    return most / count if count > most else 1.0
