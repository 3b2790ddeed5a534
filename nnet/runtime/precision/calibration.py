"""Which layers can be computed in int8 or bf16, by the error that they cause in the output.

The error is measured on fixed noise, never on the user's input. So the choice belongs to the model and the kind of
processor: it is the same for a stream as for a table, and no first utterance, such as silence, can mislead it.
"""

from __future__ import annotations

import json
import logging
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
from nnet.runtime.precision.precisions import Precisions, input_layers, layers
from nnet.runtime.runner import Runner


class _Budget(NamedTuple):
    """Bounds on the root mean square of the error, as shares of the output's standard deviation."""

    scores: float  # 0.02 changes about one best pdf in fifty
    flat_scores: float  # the most, where scores differ so little that _NEGLIGIBLE_SCORE is the bound
    embedding: float


BUDGETS = {"int8": _Budget(0.02, 0.1, 0.05), "bf16": _Budget(0.01, 0.02, 0.008)}
_NEGLIGIBLE_SCORE = 0.004  # an error in a log-likelihood: 0.4% of the likelihood
_LEAST_WORK = 0.002  # a layer with less than this share of the multiplications has nothing to gain

_SCORED_FRAMES = 96
_POOLED_FRAMES, _EMBEDDINGS = 250, 4  # one embedding would be too small a sample
_FINGERPRINT_FRAMES = 32  # for a network that does not pool

log = logging.getLogger("nnet")


def measured_precisions(graph: Graph, precision: str) -> Precisions:
    """The precision of each layer. To choose them takes a run for each, so the choice is cached on disk."""
    probe = _Probe(graph, precision)
    candidates = layers(graph) - input_layers(graph)
    if not graph.is_simple:
        return probe.precisions(candidates)
    cache = CodeCache()
    key = cache.key("layers", BUDGETS[precision], _NEGLIGIBLE_SCORE, sorted(candidates), probe.fingerprint(candidates))
    choice = cache.get(key)
    if choice is None:
        choice = json.dumps(_choose(probe, candidates)).encode()
        cache.put(key, choice)
    names, share = json.loads(choice)
    message = "%s does %.0f%% of the multiplications; the other layers use %s, to err less"
    log.info(message, precision, 100 * share, probe.finer)
    return probe.precisions(frozenset(names))


def _choose(probe: _Probe, candidates: frozenset[str]) -> tuple[list[str], float]:
    """The layers with most work for their cost, up to a total cost of 1, and their share of all work.

    The *cost* of some layers is the mean square of the error that they cause, as a share of what is allowed. The
    errors of layers are independent, so their costs add.
    """
    exact, work = probe.exact_outputs()
    allowed = probe.allowed_errors(exact)

    @np.errstate(all="ignore")
    def cost(names: list[str]) -> float:
        errors = probe.outputs(frozenset(names)) - exact
        mean_square = np.square(np.where(errors == 0, 0, errors / allowed)).mean()
        return float(mean_square) if np.isfinite(mean_square) else np.inf

    chosen = sorted(name for name in candidates if work.get(name, 0) > _LEAST_WORK)
    if cost(chosen) > 1:
        costs = {name: cost([name]) for name in chosen}
        chosen.sort(key=lambda name: costs[name] / work[name])
        totals = np.cumsum([costs[name] for name in chosen])
        chosen = chosen[: np.count_nonzero(totals <= 1)]
    return chosen, sum(work[name] for name in chosen)


class _Probe:
    """Runs a network on noise, with the named layers in the precision under trial, and the rest in a finer one."""

    def __init__(self, graph: Graph, precision: str) -> None:
        self._graph, self._precision = graph, precision
        self._runner = Runner(graph)  # its own, since it changes the precisions from run to run
        self._pools = _gives_embeddings(self._runner)
        self.finer = "int16" if "int16" in graph.device.precisions else "float32"

    def precisions(self, names: frozenset[str]) -> Precisions:
        return Precisions(self._precision, layers(self._graph) - names, self.finer)

    def fingerprint(self, names: frozenset[str]) -> bytes:
        """One short output, which depends on all the weights, and on how this device rounds them."""
        self._runner.precisions = self.precisions(names)
        length = _POOLED_FRAMES if self._pools else _FINGERPRINT_FRAMES
        return self._run(_noise(length, self._graph.dim("input"))).tobytes()

    def outputs(self, names: frozenset[str]) -> np.ndarray:
        """The outputs with these layers rounded: a row for each frame, or for each embedding."""
        graph = self._graph
        self._runner.precisions = self.precisions(names)
        if self._pools:
            utterances = np.split(_noise(_EMBEDDINGS * _POOLED_FRAMES, graph.dim("input")), _EMBEDDINGS)
            return np.array([self._run(feats) for feats in utterances], np.float64)
        left, right = graph.context()  # the outputs near the ends see one frame repeated, which is not typical
        output = self._run(_noise(left + _SCORED_FRAMES + right, graph.dim("input")))
        return output[left : left + _SCORED_FRAMES].astype(np.float64)

    def exact_outputs(self) -> tuple[np.ndarray, dict[str, float]]:
        """The outputs with every layer in the finer precision, and each layer's share of the multiplications."""
        self._runner.profile = profile = Profile(self._graph)
        outputs = self.outputs(frozenset())
        self._runner.profile = None
        return outputs, {name: flops / max(1, profile.flops.total()) for name, flops in profile.flops.items()}

    @np.errstate(all="ignore")
    def allowed_errors(self, exact: np.ndarray) -> np.ndarray:
        budget = BUDGETS[self._precision]
        if self._pools:
            return budget.embedding * exact.std(axis=1, keepdims=True)
        spread = exact.std()
        return np.clip(_NEGLIGIBLE_SCORE, budget.scores * spread, budget.flat_scores * spread)

    def _run(self, feats: np.ndarray) -> np.ndarray:
        graph, dims = self._graph, self._graph.input_dims
        if self._pools:
            return embed(self._runner, feats, EmbedOptions(min_chunk_size=1))
        ivector = _noise(1, dims["ivector"])[0] if "ivector" in dims else None
        options = ComputeOptions(frames_per_chunk=len(feats))
        ((_, output),) = compute_outputs(self._runner, [("", feats, ivector)], options, OutputScaling(graph, options))
        return output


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
