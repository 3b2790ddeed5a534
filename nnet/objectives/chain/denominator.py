"""The denominator: the total probability of all pdf sequences, by a graph that every sequence shares.

With x(t, pdf) = exp(output), p the probability of an arc, and `initial` the probabilities of the states:

    alpha(0, j)     = (1 + leak) * initial(j)
    u(t, j)         = sum over the arcs i -> j of alpha(t, i) * p * x(t, pdf),     total(t) = sum over j of u(t, j)
    alpha(t + 1, j) = u(t, j) / total(t) + leak * initial(j)

The last term is the leaky HMM: between frames, any state may jump to any other. Every state is final, so the
log-probability is log(1 + leak) + the sum of log total(t). Beta runs the other way, and is kept at a scale where
its mean under `initial` is 1, so that its leak is a constant too:

    v(t, i)    = sum over the arcs i -> j of p * x(t, pdf) * beta(t + 1, j)
    beta(t, i) = v(t, i) / (sum over k of initial(k) * v(t, k)) + leak

A pdf's posterior at frame t is proportional to x(t, pdf) * the sum over its arcs of alpha(t, i) * p * beta(t + 1, j).

Past the end of a short sequence x is 0. Beta is then the same in every state, just as it is at an end.
"""

from __future__ import annotations

import math
from functools import cache, lru_cache, partial
from typing import NamedTuple

import numpy as np

from nnet.devices import (
    PROBABILITIES,
    Arcs,
    Device,
    Expr,
    Items,
    Matrix,
    Selection,
    added,
    assign,
    clip,
    exp,
    fill,
    gather_columns,
    kernel,
    log,
    recur,
    row,
    row_sum,
    sum_arcs,
    total,
    where,
)
from nnet.errors import ConfigError
from nnet.formats.fst import Fst
from nnet.objectives.chain.layout import side_by_side

OUTPUT_LIMIT = 30.0  # outputs are clipped to this before exp, which keeps the sums within float32
_WARM_UP_FRAMES = 100
_MAX_LEAVING_PROBABILITY = 100.0
# Numbers in the frames that are worked on at once. A CPU's should stay in its cache; a GPU's only bound the memory.
_CPU_BLOCK, _GPU_BLOCK = 1 << 20, 1 << 25


class DenominatorGraph:
    """Kaldi's den.fst, for an output of `pdfs` columns: an acceptor without epsilons, labelled with pdf + 1."""

    def __init__(self, fst: Fst, pdfs: int, model_name: str = "the model") -> None:
        _check(fst, pdfs, model_name)
        self.pdfs, self.states = pdfs, fst.num_states
        self.source, self.destination = fst.source, np.asarray(fst.nextstate)
        self.used_pdfs, self.used_pdf_of_arc = np.unique(fst.ilabel - 1, return_inverse=True)
        with np.errstate(over="ignore"):
            self.probabilities = np.exp(-fst.weight.astype(np.float64))
            self.initial_probs = self._usual_states(fst.start, np.exp(-fst.final.astype(np.float64)))

    def _usual_states(self, start: int, final_probs: np.ndarray) -> np.ndarray:
        """A chunk may begin anywhere in an utterance, so it starts in each state as often as a random walk is there."""
        leaving = final_probs + np.bincount(self.source, self.probabilities, self.states)
        if (wrong := (leaving <= 0) | (leaving >= _MAX_LEAVING_PROBABILITY)).any():
            state = wrong.argmax()
            raise ConfigError(f"the probabilities of leaving state {state} add up to {leaving[state]:g}, not about 1")
        steps = self.probabilities / leaving[self.source]
        current, visits = np.zeros(self.states), np.zeros(self.states)
        current[start] = 1
        for frame in range(_WARM_UP_FRAMES):
            visits += current
            current[:] = np.bincount(self.destination, current[self.source] * steps, self.states)
            if not current.any():
                raise ConfigError(f"no path of the denominator graph is longer than {frame} frames")
            current /= current.sum()
        return visits / _WARM_UP_FRAMES


def _check(fst: Fst, pdfs: int, model_name: str) -> None:
    size = f"{fst.num_states} states and {fst.num_arcs} arcs"
    if fst.start < 0 or not fst.num_arcs:
        raise ConfigError(f"the denominator graph is empty ({size})")
    if not fst.is_acceptor or fst.ilabel.min() == 0:
        fault = "has epsilons" if fst.is_acceptor else "has output labels that differ from its input labels"
        raise ConfigError(
            f"this graph ({size}) {fault}, as a decoding graph does; the denominator comes from chain-make-den-fst"
        )
    if fst.ilabel.max() > pdfs:
        raise ConfigError(f"the denominator graph has at least {fst.ilabel.max()} pdfs, but {model_name} has {pdfs}")


class DenominatorForward(NamedTuple):
    """What the forward recursion leaves. The matrices have a row for each frame, in the device's layout."""

    log_prob: Matrix  # 1 x 1, summed over the sequences
    likelihoods: Matrix
    alpha: Matrix
    sequences: int


@kernel
def _likelihoods(output: Expr, live: Expr) -> Expr:
    return where(live, exp(clip(output, -OUTPUT_LIMIT, OUTPUT_LIMIT)), 0)


@kernel
def _log_prob(totals: Expr, live: Expr, last_leak: Expr) -> Expr:
    return total(where(live, log(totals), 0) + where(row() < 1, last_leak, 0))


@kernel
def _product(a: Expr, b: Expr) -> Expr:
    return a * b


def _normalized(occupancy: Expr, live: Expr) -> tuple[Expr, Expr]:
    """The posteriors, and a number that is above 0 if a frame has none."""
    mass = row_sum(occupancy)
    is_sound = (mass > 0) * (mass < math.inf)
    return where(is_sound, occupancy * (1 / mass), 0), total(live * (1 - is_sound))


_posteriors = kernel(_normalized)


@kernel
def _posteriors_of_product(sums: Expr, likelihoods: Expr, live: Expr) -> tuple[Expr, Expr]:
    return _normalized(sums * likelihoods, live)


class _DenominatorArcs(NamedTuple):
    forward: Arcs
    backward: Arcs
    by_pdf: Arcs


def _arcs(graph: DenominatorGraph, leak: float, are_side_by_side: bool) -> _DenominatorArcs:
    """Sequences in turn lie as in the output. To set them side by side takes a copy, which leaves out unused pdfs."""
    source, destination = Items(graph.source, graph.states), Items(graph.destination, graph.states)
    pdf = Items(graph.used_pdf_of_arc, len(graph.used_pdfs))
    if not are_side_by_side:
        pdf = Items(graph.used_pdfs[pdf.numbers], graph.pdfs)
    weights, initial = graph.probabilities, graph.initial_probs
    return _DenominatorArcs(
        Arcs(PROBABILITIES, destination, source, pdf, weights, leaks=leak * initial),
        Arcs(PROBABILITIES, source, destination, pdf, weights, shares=initial, leaks=leak),
        Arcs(PROBABILITIES, pdf, source, destination, weights),
    )


def _selection(used_pdfs: np.ndarray, pdfs: int, sequences: int) -> Selection:
    return side_by_side(np.tile(used_pdfs, (sequences, 1)), pdfs)


class Denominator:
    """The forward-backward of one graph. Outputs are contiguous; `live` has a 1 for each row that is not padding."""

    def __init__(self, graph: DenominatorGraph, leak: float) -> None:
        self.graph, self._leak = graph, leak
        self._arcs = cache(partial(_arcs, graph, leak))
        self._selection = lru_cache(maxsize=4)(partial(_selection, graph.used_pdfs, graph.pdfs))

    def _blocks(self, device: Device, frames: int, sequences: int) -> list[slice]:
        numbers = _CPU_BLOCK if device.uses_host_cores else _GPU_BLOCK
        size = max(1, numbers // (sequences * max(self.graph.pdfs, self.graph.states)))
        return [slice(start, min(start + size, frames)) for start in range(0, frames, size)]

    def forward(self, output: Matrix, live: Matrix, sequences: int, room: Matrix | None = None) -> DenominatorForward:
        """The likelihoods may lie in `room`, the matrix that `backward` will fill with posteriors.

        `backward` goes from the last frame to the first, so it overwrites only the likelihoods that it has used.
        """
        graph, device, frames = self.graph, output.device, output.rows // sequences
        arcs = self._arcs(device.sequences_side_by_side).forward
        width = arcs.right_items * sequences
        likelihoods = (room or device.empty(frames, width)).blocks(1)[: frames * width].blocks(width)
        alpha = device.empty(frames + 1, graph.states * sequences)
        if device.sequences_side_by_side:
            self._likelihoods_side_by_side(likelihoods, output, live)
            assign(alpha[:1].blocks(sequences), device.matrix(graph.initial_probs[:, None]), 1 + self._leak)
        else:
            _likelihoods(output, live, out=likelihoods.blocks(graph.pdfs))
            assign(alpha[:1].blocks(graph.states), device.matrix(graph.initial_probs), 1 + self._leak)
        totals, log_prob = recur(alpha, likelihoods, arcs), device.empty(1, 1)
        _log_prob(totals, live.blocks(sequences), math.log1p(self._leak), out=log_prob)
        return DenominatorForward(log_prob, likelihoods, alpha, sequences)

    def _likelihoods_side_by_side(self, likelihoods: Matrix, output: Matrix, live: Matrix) -> None:
        device, sequences = output.device, output.rows // likelihoods.rows
        for block in self._blocks(device, likelihoods.rows, sequences):
            rows = _rows_of(block, sequences)
            in_turn = device.empty(*output[rows].shape)
            _likelihoods(output[rows], live[rows], out=in_turn)
            gather_columns(likelihoods[block], in_turn.blocks(sequences * output.cols), self._selection(sequences))

    def backward(self, forward: DenominatorForward, live: Matrix, posteriors: Matrix) -> Matrix:
        """Fill `posteriors`, which is like the output. The 1 x 1 result is above 0 if the sums left float32's range."""
        _, likelihoods, alpha, sequences = forward
        device = posteriors.device
        arcs = self._arcs(device.sequences_side_by_side)
        faults, later_beta = device.zeros(1, 1), device.empty(1, alpha.cols)
        fill(later_beta, 1.0)
        for block in reversed(self._blocks(device, likelihoods.rows, sequences)):
            beta = device.empty(block.stop - block.start + 1, alpha.cols)
            assign(beta[-1:], later_beta)
            recur(beta, likelihoods[block], arcs.backward, backward=True)
            later_beta = beta[:1]
            sums, rows = device.empty(*likelihoods[block].shape), _rows_of(block, sequences)
            sum_arcs(sums, alpha[block], beta[1:], arcs.by_pdf)
            self._normalize(posteriors[rows], sums, likelihoods[block], live[rows], faults)
        return faults

    def _normalize(self, posteriors: Matrix, sums: Matrix, likelihoods: Matrix, live: Matrix, faults: Matrix) -> None:
        """Some frames' posteriors, from the sums over each pdf's arcs, which may be overwritten."""
        sequences = posteriors.rows // sums.rows
        width = sums.cols // sequences  # rows of this width are more, for the threads to share
        factors = sums.blocks(width), likelihoods.blocks(width)
        if posteriors.device.sequences_side_by_side:
            _product(*factors, out=factors[0])
            gather_columns(posteriors.blocks(sequences * posteriors.cols), sums, self._selection(sequences).T)
            _posteriors(posteriors, live, out=(posteriors, added(faults)))
        else:
            _posteriors_of_product(*factors, live, out=(posteriors, added(faults)))


def _rows_of(frames: slice, sequences: int) -> slice:
    return slice(frames.start * sequences, frames.stop * sequences)
