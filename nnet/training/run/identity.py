"""Whether two runs are the same: a stopped run and the one that would resume it, or the ranks of an MPI job.

A run is known by its *settings*, a map of plain values: its options, and digests of its network and data. Digests that
take a reading of all the data are its *contents*. They are made only when a checkpoint is saved or resumed.
"""

from __future__ import annotations

import hashlib
from collections.abc import Mapping

from nnet.errors import TrainingError
from nnet.graph.model_file import from_bytes, to_bytes
from nnet.network import Network
from nnet.training.options import TrainOptions
from nnet.training.ranks import Ranks

RECOMPUTED = "recomputed"  # a setting of runs whose features an earlier release would not have made to the last bit

_FEATURE_DIGESTS = ("data", "ivectors", "validation data")
_MOST_NAMED = 8
_ONLY_IF_CHOSEN = ("outputs", "objective")  # a run that leaves these at their defaults has no such settings


def network_digest(network: Network) -> str:
    return hashlib.sha256(to_bytes(network)).hexdigest()


def changes_since(saved: Mapping[str, object], settings: Mapping[str, object]) -> str:
    """The settings that differ from a checkpoint's, as a list to read.

    A checkpoint of an earlier release lacks some. An option then had its default, and a digest is taken on trust.
    """
    if RECOMPUTED in settings and RECOMPUTED not in saved:
        saved = {name: value for name, value in saved.items() if name not in _FEATURE_DIGESTS}
    unchosen = dict.fromkeys(_ONLY_IF_CHOSEN)
    now = {**unchosen, **settings}
    then = {**settings, **unchosen, **TrainOptions(keep_batchnorm_stats=False).shaping_result(), **saved}
    return differences(now, {name: then[name] for name in now})


def differences(first: Mapping[str, object], second: Mapping[str, object]) -> str:
    """The first few settings that differ, as a list to read."""
    # `is not True`, because a damaged checkpoint may hold an array, whose comparison gives no single answer.
    names = [name for name in {**first, **second} if (first.get(name) == second.get(name)) is not True]
    return ", ".join(name.replace("_", "-") for name in names[:_MOST_NAMED])


def require_one_job(ranks: Ranks, network: Network, settings: Mapping[str, object]) -> None:
    """Ranks that plan different epochs would wait for each other for ever. Only their weights may differ."""
    components = [(name, each.type, each.input_dim, each.output_dim) for name, each in network.components.items()]
    outline = [*(node.line() for node in network.nodes.values()), *components, network.num_parameters]
    first, *others = ranks.share({**settings, "network": outline})
    with ranks.starting():
        for rank, theirs in enumerate(others, 1):
            if changed := differences(first, theirs):
                raise TrainingError(f"rank {rank} differs from rank 0 in: {changed}; all must have the same")


def take_first_ranks_weights(network: Network, ranks: Ranks) -> None:
    """Ranks that each drew their own starting weights would average unrelated models."""
    if len(set(ranks.share(network_digest(network)))) > 1:
        model = ranks.broadcast(to_bytes(network) if ranks.rank == 0 else b"")
        if ranks.rank:
            first = from_bytes(model, network.device)
            network.rebuild(network.nodes.values(), first.components)
            network.priors = first.priors
