"""Which layers can be computed in int8 or bf16, by the error that they cause in the output.

The error is measured on `typical_input`, never on the user's input. So the choice belongs to the model and the kind of
processor: it is the same for a stream as for a table, and no first utterance, such as silence, can mislead it.
"""

from __future__ import annotations

import json
import logging
from bisect import bisect
from collections.abc import Callable, Mapping
from functools import cached_property
from typing import NamedTuple

import numpy as np

from nnet.devices.resources.cache import CodeCache
from nnet.errors import ConfigError
from nnet.graph.graph import Graph
from nnet.runtime.execution.profile import Profile
from nnet.runtime.inference.embedding import embed, first_frame, pools_over_time
from nnet.runtime.inference.scaling import OutputScaling
from nnet.runtime.inference.utterances import compute_outputs
from nnet.runtime.options import ComputeOptions, EmbedOptions
from nnet.runtime.precision.precisions import FLOAT32, Precisions, input_layers, layers
from nnet.runtime.runner import Runner


class _Budget(NamedTuple):
    """Bounds on the root mean square of the error, as shares of the output's standard deviation."""

    scores: float  # 0.045 changes about one best pdf in forty on real speech, where the error is smaller
    flat_scores: float  # the most, where scores differ so little that _NEGLIGIBLE_SCORE is the bound
    embedding: float


BUDGETS = {"int8": _Budget(0.045, 0.1, 0.05), "bf16": _Budget(0.01, 0.02, 0.008)}
_NEGLIGIBLE_SCORE = 0.004  # an error in a log-likelihood: 0.4% of the likelihood
_LEAST_WORK = 0.002  # a layer with less than this share of the multiplications has nothing to gain

_UTTERANCES = 4
_SCORED_FRAMES, _POOLED_FRAMES = 64, 250  # of each utterance
_FINGERPRINT_FRAMES = 32  # for a network that does not pool

log = logging.getLogger("nnet")


def measured_precisions(graph: Graph, precision: str) -> Precisions:
    """The precision of each layer. To choose them takes a run for each, so the choice is cached on disk."""
    finer = "int16" if "int16" in graph.device.precisions else "float32"

    def rounding(names: frozenset[str]) -> Precisions:
        return Precisions(precision, layers(graph) - names, finer)

    candidates = layers(graph) - input_layers(graph)
    if not graph.is_simple:
        return rounding(candidates)
    cache, probe = CodeCache(), Probe(graph)
    fingerprint = probe.fingerprint(rounding(candidates))
    key = cache.key("layers on typical input", BUDGETS[precision], _NEGLIGIBLE_SCORE, sorted(candidates), fingerprint)
    choice = cache.get(key)
    if choice is None:
        exact, work = probe.outputs_and_work(rounding(frozenset()))
        gains = {name: share for name, share in work.items() if name in candidates and share > _LEAST_WORK}
        chosen = probe.choose(gains, precision, exact, lambda names: probe.outputs(rounding(names)))
        choice = json.dumps([chosen, sum(work[name] for name in chosen)]).encode()
        cache.put(key, choice)
    names, share = json.loads(choice)
    log.info(
        "%s does %.0f%% of the multiplications; the other layers use %s, to err less", precision, 100 * share, finer
    )
    return rounding(frozenset(names))


class Probe:
    """Runs a network on typical input, to see how much rounding changes its outputs."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._runner = Runner(graph)  # its own, since it changes the precisions from run to run
        self._pools = _gives_embeddings(self._runner)

    def choose(
        self,
        gains: Mapping[str, float],
        precision: str,
        exact: np.ndarray,
        outputs_if_rounded: Callable[[frozenset[str]], np.ndarray],
    ) -> list[str]:
        """Of the layers that have `gains`, those with most gain for their cost, up to a total cost of 1.

        The *cost* of some layers is the mean square of the error that they cause, as a share of what the precision's
        budget allows. The errors of layers are independent, so their costs add. But a GPU also stores as bf16 what
        only rounded layers read, such as a bypass. No single layer shows that cost, so there the total is measured.
        """
        allowed = self._allowed_errors(exact, BUDGETS[precision])

        @np.errstate(all="ignore")
        def cost(names: list[str]) -> float:
            errors = outputs_if_rounded(frozenset(names)) - exact
            mean_square = np.square(np.where(errors == 0, 0, errors / allowed)).mean()
            return float(mean_square) if np.isfinite(mean_square) else np.inf

        chosen = sorted(gains)
        if cost(chosen) > 1:
            costs = {name: cost([name]) for name in chosen}
            chosen.sort(key=lambda name: costs[name] / gains[name])
            totals = np.cumsum([costs[name] for name in chosen])
            chosen = chosen[: np.count_nonzero(totals <= 1)]
            if precision == "bf16" and self._graph.device.bf16_activations:
                chosen = chosen[: bisect(range(1, len(chosen) + 1), 1.0, key=lambda count: cost(chosen[:count]))]
        return chosen

    def fingerprint(self, precisions: Precisions) -> bytes:
        """One short output, which depends on all the weights, and on how this device rounds them."""
        self._runner.precisions, dims = precisions, self._graph.input_dims
        feats = _noise(_POOLED_FRAMES if self._pools else _FINGERPRINT_FRAMES, dims["input"])
        return self._run(feats[None], _noise(1, dims["ivector"]) if "ivector" in dims else None).tobytes()

    def outputs(self, precisions: Precisions = FLOAT32) -> np.ndarray:
        """Embeddings [utterances, dim], or scores [utterances, frames, dim]."""
        self._runner.precisions = precisions
        outputs = self._run(*self._input).astype(np.float64)
        if self._pools:
            return outputs
        left, _ = self._graph.context()  # the outputs near the ends see one frame repeated, which is not typical
        return outputs[:, left : left + _SCORED_FRAMES]

    def outputs_and_work(self, precisions: Precisions) -> tuple[np.ndarray, dict[str, float]]:
        """`outputs`, and each layer's share of the multiplications."""
        self._runner.profile = profile = Profile(self._graph)
        outputs = self.outputs(precisions)
        self._runner.profile = None
        flops = {name: count for name, count in profile.flops.items() if name in self._graph.components}
        total = max(1, sum(flops.values()))
        return outputs, {name: count / total for name, count in flops.items()}

    @cached_property
    def _input(self) -> tuple[np.ndarray, np.ndarray | None]:
        from nnet.runtime.precision.typical_input import TypicalInput  # slow to import, and a cached choice needs none

        frames = _POOLED_FRAMES if self._pools else _SCORED_FRAMES + sum(self._graph.context())
        return TypicalInput(self._graph).draw(_UTTERANCES, frames)

    @np.errstate(all="ignore")
    def _allowed_errors(self, exact: np.ndarray, budget: _Budget) -> np.ndarray:
        if self._pools:
            return budget.embedding * exact.std(axis=1, keepdims=True)
        spread = exact.std()
        return np.clip(_NEGLIGIBLE_SCORE, budget.scores * spread, budget.flat_scores * spread)

    def _run(self, batch: np.ndarray, ivectors: np.ndarray | None) -> np.ndarray:
        if self._pools:
            return np.array([embed(self._runner, feats, EmbedOptions(min_chunk_size=1)) for feats in batch])
        utterances = [("", feats, None if ivectors is None else ivectors[k]) for k, feats in enumerate(batch)]
        options = ComputeOptions(frames_per_chunk=batch.shape[1])
        results = compute_outputs(self._runner, utterances, options, OutputScaling(self._graph, options))
        return np.array([output for _, output in results])


def _gives_embeddings(runner: Runner) -> bool:
    """An acoustic model may pool too, but it needs frames before the first."""
    if not pools_over_time(runner.graph.topology):
        return False
    try:
        first_frame(runner, _POOLED_FRAMES)
    except ConfigError:
        return False
    return True


def _noise(rows: int, cols: int) -> np.ndarray:
    """Noise of mean 0 and variance 1, without the time that it takes to import numpy.random."""
    return np.sqrt(2) * np.sin(np.arange(rows * cols) ** 2).reshape(rows, cols)
