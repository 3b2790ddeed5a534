"""The chain objective: log p(the right pdf sequences) - log p(all pdf sequences), with Kaldi's regularisers.

Its derivative by an output is the pdf's posterior in the numerator, less its posterior in the denominator.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Mapping
from functools import partial
from typing import NamedTuple

import numpy as np

from nnet.devices import Device, Expr, Matrix, added, assign, clip, contiguous, kernel, total, where
from nnet.devices.arcs.packing import ArcRoom
from nnet.errors import ConfigError
from nnet.indexes import Keys
from nnet.objectives.base import FAILURES, ObjectiveResult, Staged, Supervision, Term, array_name
from nnet.objectives.chain.denominator import OUTPUT_LIMIT, Denominator, DenominatorGraph
from nnet.objectives.chain.numerator import Numerator, NumeratorTables
from nnet.objectives.chain.options import ChainOptions
from nnet.objectives.chain.supervision import ChainSupervision

# Added to an output's name, these name its cross-entropy branch and its L2 term.
XENT, L2 = "-xent", " l2"
FAILED_VALUE = -10.0  # for each frame of a minibatch whose forward-backward fails

Lap = Callable[[str, str], None]  # is told which part, and which direction, has just run


class _Outcome(NamedTuple):
    """1 x 1 matrices, so that a failure is handled without waiting for the device."""

    value: Matrix
    failed: Matrix
    l2_scale: Matrix


class _Scales(NamedTuple):
    """A minibatch's numbers, as 1 x 1 matrices, since they differ from one replay to the next."""

    weight: Matrix
    numerator_weight: Matrix
    denominator_weight: Matrix  # of its posteriors in the derivative
    failed_value: Matrix


class _OutputWork(NamedTuple):
    """What the host has made ready for one supervised output."""

    name: str
    tables: NumeratorTables
    arrays: dict[str, np.ndarray | Matrix]
    total_weight: float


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


@kernel
def _weighted(posteriors: Expr, scale: Expr, row_weight: Expr) -> Expr:
    return scale * posteriors * row_weight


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
        self._rooms: dict[tuple[Device, str], list[ArcRoom]] = {}  # for the numerators of each staged output

    def frames(self, supervision: Mapping[str, Supervision[ChainSupervision]]) -> dict[str, Keys]:
        endings = ("", XENT) if self.options.xent_regularize else ("",)
        return {name + ending: each.keys for name, each in supervision.items() for ending in endings}

    def __call__(
        self,
        outputs: Mapping[str, Matrix],
        supervision: Mapping[str, Supervision[ChainSupervision]],
        differentiate: bool = True,
    ) -> ObjectiveResult:
        device = outputs[next(iter(supervision))].device
        shapes = {name: output.shape for name, output in outputs.items()}
        works = [self._prepare(name, target, shapes, device) for name, (_, _, target) in supervision.items()]
        matrices = {name: x if isinstance(x, Matrix) else device.matrix(x) for name, x in _arrays(works).items()}
        return self._run(works, outputs, matrices, differentiate)

    def stage(
        self, supervision: Mapping[str, Supervision[ChainSupervision]], dims: Mapping[str, int], device: Device
    ) -> Staged | None:
        """See `staged`. Only a GPU gains by a replay, and only its numerators have sizes that repeat."""
        if device.sequences_side_by_side:
            return None
        works: list[_OutputWork] = []
        weights: dict[str, float] = {}
        keys: list[Hashable] = [self.options]
        for name, (frames, sequences, target) in supervision.items():
            shapes = {output: (len(frames) * sequences, dim) for output, dim in dims.items()}
            work = self._prepare(name, target, shapes, device)
            if (device, name) not in self._rooms:
                self._rooms[device, name] = [ArcRoom(device) for _ in range(3)]
            tables, key = work.tables.put_in(self._rooms[device, name])
            works.append(work._replace(tables=tables))
            keys += name, key, tuple(work.arrays)
            weights |= self._term_weights(work)
        return Staged(tuple(keys), _arrays(works), weights, partial(self._run, works))

    # The host's part

    def _prepare(
        self, name: str, target: ChainSupervision, shapes: Mapping[str, tuple[int, int]], device: Device
    ) -> _OutputWork:
        options, rows = self.options, target.frames * target.sequences
        for each in (name, name + XENT) if options.xent_regularize else (name,):
            if each not in shapes:
                raise ConfigError(f"the chain objective needs the output '{each}', but there are only {list(shapes)}")
            if shapes[each] != (shape := (rows, target.pdfs)):
                raise ConfigError(f"'{each}' has the shape {shapes[each]}, but its supervision has {shape}")
        if target.pdfs != self.graph.pdfs:
            raise ConfigError(f"'{name}' has {target.pdfs} pdfs, but the denominator graph has {self.graph.pdfs}")

        live = target.live_rows()
        row_weights = live[:rows]  # they multiply the rows' derivatives
        if options.apply_deriv_weights and target.deriv_weights is not None:
            row_weights = row_weights * target.deriv_weights
        denominator_weight = target.weight * (1 + options.lwf_den_scale)
        scales = target.weight, target.numerator_weight, denominator_weight, FAILED_VALUE * target.total_weight
        tables = target.numerator.tables(device)
        arrays: dict[str, np.ndarray | Matrix] = {"scales": np.array([scales]), **tables.arrays}
        arrays["rows"] = np.concatenate([live, row_weights], dtype=np.float32)
        if target.old_posteriors is not None and options.lwf_scale + options.lwf_den_scale:
            arrays["old posteriors"] = target.old_posteriors
        return _OutputWork(name, tables, arrays, target.total_weight)

    def _term_weights(self, work: _OutputWork) -> dict[str, float]:
        is_on = {"": True, XENT: self.options.xent_regularize, L2: self.options.l2_regularize}
        weights = {work.name + ending: work.total_weight for ending in is_on if is_on[ending]}
        return weights | {work.name + FAILURES: 1.0}

    # The device's part

    def _run(
        self,
        works: list[_OutputWork],
        outputs: Mapping[str, Matrix],
        matrices: Mapping[str, Matrix],
        differentiate: bool = True,
    ) -> ObjectiveResult:
        result = ObjectiveResult({}, {})
        for work in works:
            own = {part: matrices[array_name(work.name, part)] for part in work.arrays}
            values = self._run_output(work, outputs, own, result.derivatives if differentiate else None)
            result.terms.update({name: Term(values[name], weight) for name, weight in self._term_weights(work).items()})
        return result

    def _run_output(
        self,
        work: _OutputWork,
        outputs: Mapping[str, Matrix],
        matrices: Mapping[str, Matrix],
        derivatives: dict[str, Matrix] | None,
    ) -> dict[str, Matrix]:
        """The values of one output's terms. Its derivatives are put in `derivatives`, if that is given."""
        name, options, sequences = work.name, self.options, work.tables.sequences
        output, numerator = contiguous(outputs[name]), Numerator(work.tables, matrices)
        device, scales = output.device, _Scales(*matrices["scales"].split(len(_Scales._fields)))
        live_and_after, row_weights = matrices["rows"][: -output.rows], matrices["rows"][-output.rows :]
        live = live_and_after[: output.rows]
        self._lap("(the rest)", "forward")

        derivative = None if derivatives is None else device.empty(*output.shape)
        denominator_log_prob, faults = self._run_denominator(output, live, sequences, derivative)
        forward = numerator.forward(output, live_and_after)
        outcome = _Outcome(*device.empty(1, 3).split(3))
        sums = forward.log_prob, scales.numerator_weight, denominator_log_prob, scales.weight
        _outcome(*sums, faults, scales.failed_value, options.l2_regularize, out=tuple(outcome))
        values = {name: outcome.value, name + FAILURES: outcome.failed}
        self._lap("(numerator)", "forward")

        if derivative is not None or options.xent_regularize:
            posteriors = numerator.posteriors(forward)
            _scaled_unless(posteriors, scales.weight, outcome.failed, out=posteriors)
            self._lap("(numerator)", "backward")
        if options.xent_regularize:
            values[name + XENT] = _cross_entropy(outputs[name + XENT], posteriors, numerator)
        if options.l2_regularize:
            values[name + L2] = device.empty(1, 1)
            _l2_term(output, live, outcome.l2_scale, out=values[name + L2])

        if derivatives is not None and derivative is not None:
            factors = scales.denominator_weight, options.out_of_range_regularize, outcome.l2_scale
            _derivative(output, derivative, row_weights, outcome.failed, *factors, out=derivative)
            self._pull_to_old_posteriors(derivative, matrices.get("old posteriors"), row_weights)
            assign(posteriors, posteriors, row_weights)
            numerator.spread(derivative, posteriors, add=True)
            derivatives[name] = derivative
            if options.xent_regularize:
                derivatives[name + XENT] = device.empty(*output.shape)
                numerator.spread(derivatives[name + XENT], posteriors, options.xent_regularize)
        self._lap("(chain regularisers)", "forward" if derivatives is None else "backward")
        return values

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

    def _pull_to_old_posteriors(self, derivative: Matrix, old_posteriors: Matrix | None, row_weights: Matrix) -> None:
        if scale := self.options.lwf_scale + self.options.lwf_den_scale:
            if old_posteriors is None:
                raise ConfigError("lwf-scale and lwf-den-scale need egs that have __LWF-posteriors")
            _weighted(old_posteriors, scale, row_weights, out=added(derivative))


def _arrays(works: list[_OutputWork]) -> dict[str, np.ndarray | Matrix]:
    return {array_name(work.name, part): array for work in works for part, array in work.arrays.items()}


def _cross_entropy(log_probs: Matrix, posteriors: Matrix, numerator: Numerator) -> Matrix:
    picked, value = log_probs.device.empty(*posteriors.shape), log_probs.device.empty(1, 1)
    numerator.pick(picked, contiguous(log_probs))
    _weighted_sum(posteriors, picked, out=value)
    return value
