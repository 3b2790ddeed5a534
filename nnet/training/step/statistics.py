"""What a model stores about its data: the statistics of its components, and an acoustic model's priors."""

from __future__ import annotations

import logging
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np

from nnet.components import Component
from nnet.components.contract.protocols import batch_norms
from nnet.components.fields import STATISTICS
from nnet.network import Network
from nnet.objectives.base import Objective
from nnet.objectives.targets import TargetRows, live_rows
from nnet.runtime.execution.parts import has_statistics
from nnet.training.data.minibatch import Minibatch
from nnet.training.ranks import Ranks
from nnet.training.run import snapshots
from nnet.training.step.evaluation import forward, set_test_modes

_PRIOR_FLOOR = 1e-15  # that of nnet3-am-adjust-priors

log = logging.getLogger("nnet")


class KeptStatistics:
    """The statistics that training must leave as they are: those of frozen layers, or with `keep_all` all batch-norms'.

    A component that has counted nothing yet has none to keep.
    """

    def __init__(self, components: Mapping[str, Component], frozen_layers: Collection[str], keep_all: bool) -> None:
        self._keep_all, self._norms = keep_all, batch_norms(components)
        self._components = components = {**components, **self._norms}
        self._test_modes = {name: each.test_mode for name, each in self._norms.items()}
        counted = {name for name, each in components.items() if has_statistics(each)}
        wanted = {name for name in components if _owner(name) in frozen_layers}
        wanted |= {name for name, each in self._norms.items() if keep_all or each.test_mode}
        self._kept = {name: snapshots.numbers(components[name], STATISTICS) for name in wanted & counted}
        self._trained_norms = [name for name in self._norms if name in counted]
        self.can_infer = len(self._trained_norms) == len(self._norms)  # whether the starting model can be measured
        # The batch-norms that training leaves alone, and those that it gives new statistics.
        self.fixed = {name for name, each in self._norms.items() if name in self._kept or each.test_mode}
        self.renewed = [name for name in self._norms if name not in self.fixed and _owner(name) == name]

    def report(self, computed: Collection[str]) -> None:
        """Say what becomes of the statistics of a trained model, in the components that are computed."""
        norms = [name for name in self._trained_norms if _owner(name) in computed]
        kept = sum(name in self.fixed for name in norms)
        replaced = len(norms) - kept
        if replaced:
            line = f"replacing the statistics of {replaced} components by the new data's"
            if kept:
                line += f", and keeping those of {kept} that are frozen or in test mode"
            log.info("batch-norm: %s; --keep-batchnorm-stats keeps all", line)
        elif kept:
            remedy = "; --keep-batchnorm-stats=false replaces those of layers that learn"
            ending = remedy if self._keep_all else ", as they are frozen or in test mode"
            log.info("batch-norm: keeping the statistics of all %d trained components%s", kept, ending)

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """Inside it, the `fixed` batch-norms are in test mode, so that training sees what inference will."""
        for name, norm in self._norms.items():
            norm.test_mode = name in self.fixed
        try:
            yield
        finally:
            for name, numbers in self._kept.items():
                snapshots.set_numbers(self._components[name], STATISTICS, numbers)
            for name, norm in self._norms.items():
                norm.test_mode = self._test_modes[name]


def _owner(name: str) -> str:
    """The network's component that is, or holds, the one that `batch_norms` gave this name."""
    return name.partition(" ")[0]


def recompute_statistics(
    network: Network, names: Collection[str], minibatches: Iterable[Minibatch], objective: Objective[Any], ranks: Ranks
) -> None:
    """Give these batch-norms the statistics of all ranks' minibatches. There is no dropout, as at inference."""
    twin, rng = network.copy(), np.random.default_rng(0)
    set_test_modes(twin, batchnorm=False, dropout=True)
    norms = [twin.components[name] for name in names]
    for norm in norms:
        norm.zero_stats()
    for minibatch in minibatches:
        minibatch = minibatch.checked(twin.input_dims, twin.output_dims)
        forward(twin, minibatch, objective.frames(minibatch.supervision), rng)
    ranks.average_statistics(norms)
    for name, norm in zip(names, norms):
        snapshots.set_to_multiple(network.components[name], 1.0, norm)


def estimate_priors(network: Network, minibatches: Iterable[Minibatch], ranks: Ranks) -> None:
    """As Kaldi's scripts do: a pdf's prior is its mean posterior, by the final model, over some training frames."""
    sums = np.zeros(network.dim("output"))
    for minibatch in minibatches:
        if "output" in minibatch.supervision:
            keys, _, target = minibatch.supervision["output"]
            run = forward(network, minibatch.checked(network.input_dims, network.output_dims), {"output": keys})
            log_posteriors = run.outputs["output"].numpy()
            if isinstance(target, TargetRows):
                log_posteriors = log_posteriors[live_rows(target)]
            sums += np.exp(log_posteriors).sum(axis=0, dtype=np.float64)
    sums = np.sum(ranks.share(sums), axis=0)
    if sums.any():
        network.priors = np.maximum(sums / sums.sum(), _PRIOR_FLOOR).astype(np.float32)
        log.info("re-estimated the priors of %d pdfs, on %.0f frames", len(sums), sums.sum())
