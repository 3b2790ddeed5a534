"""The chain objective: log p(the right pdf sequences) - log p(all pdf sequences), with Kaldi's regularisers.

Its derivative by an output is the pdf's posterior in the numerator, less its posterior in the denominator.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np

from nnet.devices import Expr, Matrix, assign, clip, contiguous, kernel, total, where
from nnet.errors import ConfigError
from nnet.indexes import Keys
from nnet.objectives.base import FAILURES, ObjectiveResult, Supervision, Term
from nnet.objectives.chain.denominator import OUTPUT_LIMIT, Denominator, DenominatorGraph
from nnet.objectives.chain.options import ChainOptions
from nnet.objectives.chain.supervision import ChainSupervision

# Added to an output's name, these name its cross-entropy branch and its L2 term.
XENT, L2 = "-xent", " l2"
FAILED_VALUE = -10.0  # for each frame of a minibatch whose forward-backward fails

Lap = Callable[[str, str], None]  # is told which part, and which direction, has just run


class _OutputResult(NamedTuple):
    """1 x 1 matrices, so that a failure is handled without waiting for the device."""

    value: Matrix
    failed: Matrix
    l2_scale: Matrix


def _is_finite(x: Expr) -> Expr:
    return abs(x) < math.inf


@kernel
def _outcome(
    numerator: Expr, numerator_weight: Expr, denominator: Expr, weight: Expr, faults: Expr, fallback: Expr, l2: Expr
) -> tuple[Expr, Expr, Expr]:
    value = numerator_weight * numerator - weight * denominator
    is_sound = _is_finite(value) * (faults < 1)
    return where(is_sound, value, fallback), 1 - is_sound, where(_is_finite(numerator), weight * l2, 0)


@kernel
def _scaled_unless(x: Expr, scale: Expr, failed: Expr) -> Expr:
    return where(failed, 0, x * scale)


@kernel
def _l2_term(output: Expr, live: Expr, scale: Expr) -> Expr:
    return total(where(live * scale, -0.5 * scale * output * output, 0))


@kernel
def _derivative(
    output: Expr, denominator: Expr, row_weight: Expr, failed: Expr, weight: Expr, penalty: Expr, l2_scale: Expr
) -> Expr:
    """All but the numerator's part, which touches few columns."""
    excess = output - clip(output, -OUTPUT_LIMIT, OUTPUT_LIMIT)
    pull = where(failed, 0, weight * denominator + penalty * excess) + where(l2_scale, l2_scale * output, 0)
    return where(row_weight, -row_weight * pull, 0)


@kernel
def _weighted_sum(posteriors: Expr, log_probs: Expr) -> Expr:
    return total(where(posteriors, posteriors * log_probs, 0))


class ChainObjective:
    """LF-MMI for each supervised output, all with one denominator graph.

    The terms of `output` are `output`, `output-xent` and `output l2` where those are on, and `output failures`.
    A minibatch fails if a sequence has no path of its length, or the sums are not finite. It then counts as
    -10 for each frame, and only the L2 term has a derivative.
    """

    def __init__(self, graph: DenominatorGraph, options: ChainOptions | None = None, lap: Lap | None = None) -> None:
        self.graph, self.options = graph, options or ChainOptions()
        self._denominator = Denominator(graph, self.options.leaky_hmm_coefficient)
        self._lap: Lap = lap or (lambda part, direction: None)

    def frames(self, supervision: Mapping[str, Supervision[ChainSupervision]]) -> dict[str, Keys]:
        endings = ("", XENT) if self.options.xent_regularize else ("",)
        return {name + ending: each.keys for name, each in supervision.items() for ending in endings}

    def __call__(
        self,
        outputs: Mapping[str, Matrix],
        supervision: Mapping[str, Supervision[ChainSupervision]],
        differentiate: bool = True,
    ) -> ObjectiveResult:
        for name, (_, _, target) in supervision.items():
            self._check(name, outputs, target)
        verdict = ObjectiveResult({}, {})
        for name, (_, _, target) in supervision.items():
            self._judge(name, outputs, target, differentiate, verdict)
        return verdict

    def _check(self, name: str, outputs: Mapping[str, Matrix], target: ChainSupervision) -> None:
        shape = target.frames * target.sequences, target.pdfs
        for each in (name, name + XENT) if self.options.xent_regularize else (name,):
            if outputs[each].shape != shape:
                raise ConfigError(f"'{each}' has the shape {outputs[each].shape}, but its supervision has {shape}")
        if target.pdfs != self.graph.pdfs:
            raise ConfigError(f"'{name}' has {target.pdfs} pdfs, but the denominator graph has {self.graph.pdfs}")

    def _judge(
        self,
        name: str,
        outputs: Mapping[str, Matrix],
        target: ChainSupervision,
        differentiate: bool,
        verdict: ObjectiveResult,
    ) -> None:
        """Add one output's terms and derivatives to the verdict."""
        options, output, numerator = self.options, contiguous(outputs[name]), target.numerator
        device, total_weight = output.device, target.total_weight
        live_and_after, row_weights = self._row_weights(target, output)
        live = live_and_after[: output.rows]
        self._lap("(the rest)", "forward")

        derivative = device.empty(*output.shape) if differentiate else None
        denominator_log_prob, faults = self._run_denominator(output, live, target.sequences, derivative)
        forward = numerator.forward(output, live_and_after)
        outcome = _OutputResult(*device.empty(1, 3).split(3))
        sums = forward.log_prob, target.numerator_weight, denominator_log_prob, target.weight
        _outcome(*sums, faults, FAILED_VALUE * total_weight, options.l2_regularize, out=tuple(outcome))
        verdict.terms[name] = Term(outcome.value, total_weight)
        self._lap("(numerator)", "forward")

        if differentiate or options.xent_regularize:
            posteriors = numerator.posteriors(forward)
            _scaled_unless(posteriors, target.weight, outcome.failed, out=posteriors)
            self._lap("(numerator)", "backward")
        if options.xent_regularize:
            verdict.terms[name + XENT] = Term(_cross_entropy(outputs[name + XENT], posteriors, target), total_weight)
        if options.l2_regularize:
            verdict.terms[name + L2] = Term(device.empty(1, 1), total_weight)
            _l2_term(output, live, outcome.l2_scale, out=verdict.terms[name + L2].value)
        verdict.terms[name + FAILURES] = Term(outcome.failed, 1.0)

        if derivative is not None:
            assign(posteriors, posteriors, row_weights)
            self._finish_derivative(derivative, output, row_weights, target, outcome)
            numerator.spread(derivative, posteriors, add=True)
            verdict.derivatives[name] = derivative
            if options.xent_regularize:
                verdict.derivatives[name + XENT] = device.empty(*output.shape)
                numerator.spread(verdict.derivatives[name + XENT], posteriors, options.xent_regularize)
        self._lap("(chain regularisers)", "backward" if differentiate else "forward")

    def _row_weights(self, target: ChainSupervision, output: Matrix) -> tuple[Matrix, Matrix]:
        """Two columns: `live_rows`, and what multiplies each row's derivative."""
        live = target.live_rows()
        weights = live[: output.rows]
        if self.options.apply_deriv_weights and target.deriv_weights is not None:
            weights = weights * target.deriv_weights
        both = output.device.matrix(np.concatenate([live, weights]))
        return both[: len(live)], both[len(live) :]

    def _run_denominator(
        self, output: Matrix, live: Matrix, sequences: int, posteriors: Matrix | None
    ) -> tuple[Matrix, Matrix | float]:
        """The log-probability and the faults. Its large matrices are free again before anything else is allocated."""
        forward = self._denominator.forward(output, live, sequences, room=posteriors)
        self._lap("(denominator)", "forward")
        if posteriors is None:
            return forward.log_prob, 0.0
        faults = self._denominator.backward(forward, live, posteriors)
        self._lap("(denominator)", "backward")
        return forward.log_prob, faults

    def _finish_derivative(
        self, derivative: Matrix, output: Matrix, row_weights: Matrix, target: ChainSupervision, outcome: _OutputResult
    ) -> None:
        """From the denominator's posteriors, in place."""
        options = self.options
        scales = target.weight * (1 + options.lwf_den_scale), options.out_of_range_regularize, outcome.l2_scale
        _derivative(output, derivative, row_weights, outcome.failed, *scales, out=derivative)
        if lwf_scale := options.lwf_scale + options.lwf_den_scale:
            if target.old_posteriors is None:
                raise ConfigError("lwf-scale and lwf-den-scale need egs that have __LWF-posteriors")
            assign(derivative, output.device.matrix(lwf_scale * target.old_posteriors), row_weights, add=True)


def _cross_entropy(log_probs: Matrix, posteriors: Matrix, target: ChainSupervision) -> Matrix:
    picked, value = log_probs.device.empty(*posteriors.shape), log_probs.device.empty(1, 1)
    target.numerator.pick(picked, contiguous(log_probs))
    _weighted_sum(posteriors, picked, out=value)
    return value
