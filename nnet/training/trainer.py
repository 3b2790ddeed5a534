"""Training for some epochs. `train` takes tables, arrays or egs, and `fit` any source. See docs/training.md."""

from __future__ import annotations

import hashlib
from collections.abc import Collection, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any, Unpack

from nnet.errors import ConfigError, TrainingError, options_of
from nnet.graph.model_file import from_bytes, to_bytes
from nnet.network import Network
from nnet.objectives.base import Objective
from nnet.objectives.framewise import Framewise, ObjectiveChoice
from nnet.training.data.dataset import Data
from nnet.training.data.egs import EgsFormat, OrdinaryEgs
from nnet.training.data.egs_source import EgsNames
from nnet.training.data.inputs import Outputs, Tables, from_egs, from_tables, objective_of, output_weights
from nnet.training.data.source import MinibatchSource
from nnet.training.keywords import ChainKeywords, TrainKeywords
from nnet.training.options import TABLES, TrainOptions
from nnet.training.ranks import Ranks, join_job
from nnet.training.run import checkpoint
from nnet.training.run.folder import RunFolder, check_labels_file, differences, write_label_names
from nnet.training.run.loop import Callback, Job, Outcome, Trainer
from nnet.training.run.metrics import Metrics

__all__ = ["Metrics", "Outcome", "fit", "train"]


def train(
    network: Network,
    feats: Data | None = None,
    targets: Data | None = None,
    *,
    ivectors: Data | None = None,
    valid_feats: Data | None = None,
    valid_targets: Data | None = None,
    valid_ivectors: Data | None = None,
    egs: EgsNames | None = None,
    valid_egs: EgsNames | None = None,
    den_fst: str | Path | None = None,
    outputs: Outputs = None,
    objective: ObjectiveChoice | Objective[Any] = None,
    out: str | Path | None = None,
    callback: Callback | None = None,
    mpi: bool = False,
    allow_pipes: bool | None = None,
    model_name: str = "the model",
    **options: Unpack[TrainKeywords],
) -> list[Metrics]:
    """Train the network in place, and return each epoch's metrics. The other keywords are nnet-train's options.

    Args:
        feats, targets, ivectors: each a table's specifier, a mapping from keys to arrays, or a sequence of arrays.
            For several outputs, `targets` may map each one's name to such data.
        egs: instead of those, archives of Kaldi's egs, such as "egs/egs.*.ark". With `den_fst` they are chain egs.
        outputs: the output node to train, or several, or a mapping from their names to weights.
        objective: "linear", "quadratic" or `f(y, target) -> (value, dy)`; or a mapping from outputs to those.
        out: the folder for the model, metrics and checkpoints. An unfinished run in it is resumed.
        callback: it gets each epoch's metrics. If it returns True, training ends there.
        model_name: what to call the network in a message about egs that do not fit it.
    """
    ranks = join_job() if mpi else Ranks()
    tables, valid_tables = Tables(feats, targets, ivectors), Tables(valid_feats, valid_targets, valid_ivectors)
    chain = {name: value for name, value in options.items() if name in ChainKeywords.__annotations__}
    with ExitStack() as stack:
        with ranks.starting():
            settings = options_of(TrainOptions, {name: value for name, value in options.items() if name not in chain})
            weights = output_weights(outputs)
            if chain and den_fst is None:
                raise ConfigError(f"{_flag(next(iter(chain)))} is for chain training, which needs egs and den-fst")
            if egs is None:
                if valid_egs is not None or den_fst is not None:
                    raise ConfigError("valid-egs and den-fst go with egs, and not with tables")
                inputs = from_tables(network, tables, valid_tables, weights, objective, settings, stack, allow_pipes)
            else:
                _refuse_table_options([*tables, *valid_tables], settings)
                egs_format = _egs_format(network, model_name, den_fst, chain, weights, objective)
                inputs = from_egs(egs_format, egs, valid_egs, settings, stack, allow_pipes)
            described = _describe_objective(network, inputs.objective, den_fst, chain)
            if inputs.ivector_digest:
                described["ivectors"] = inputs.ivector_digest
            if out is not None:
                for output in inputs.label_names:
                    check_labels_file(Path(out), output)
        outcome = fit(
            network,
            inputs.data,
            inputs.objective,
            settings,
            valid=inputs.valid,
            outputs=inputs.outputs,
            out=out,
            callback=callback,
            ranks=ranks,
            settings=described,
        )
    if out is not None and ranks.rank == 0:
        for output, numbers in inputs.label_names.items():
            write_label_names(Path(out), output, numbers)
    return outcome.history


def _flag(name: str) -> str:
    return name.replace("_", "-")


def _refuse_table_options(tables: list[Data | None], options: TrainOptions) -> None:
    if any(table is not None for table in tables):
        raise ConfigError("egs hold the features, targets and i-vectors, so they take no tables of those")
    for name, entry in options.__dataclass_fields__.items():
        is_set = entry.metadata.get("group") == TABLES and getattr(options, name) != entry.default
        if is_set and name != "frame_subsampling_factor":  # Kaldi's recipes state it, though the egs know it
            raise ConfigError(f"{_flag(name)} is for tables; egs are cut already")


def _egs_format(
    network: Network,
    model_name: str,
    den_fst: str | Path | None,
    chain: Mapping[str, object],
    weights: Mapping[str, float],
    choice: ObjectiveChoice | Objective[Any],
) -> EgsFormat[Any]:
    if den_fst is None:
        return OrdinaryEgs(network, objective_of(network, choice, weights))
    if weights or choice is not None:
        raise ConfigError("with den-fst, the objective is the chain one, and the egs choose the outputs")
    from nnet.objectives.chain import ChainOptions  # slow to import, and few runs need it
    from nnet.training.data.chain_egs import ChainEgs

    return ChainEgs(network, den_fst, options_of(ChainOptions, chain), model_name)


def _describe_objective(
    network: Network, objective: Objective[Any], den_fst: str | Path | None, chain: Mapping[str, object]
) -> dict[str, object]:
    """What a resumed run must share. For `output` alone with its node's objective there is nothing, as in format 1."""
    described: dict[str, object] = {}
    if isinstance(objective, Framewise):
        if objective.weights not in ({}, {"output": 1.0}):
            described["outputs"] = objective.weights
        own = network.objectives
        if chosen := {name: each.name for name, each in objective.criteria.items() if each.name != own[name]}:
            described["objective"] = chosen
    elif den_fst is None:
        described["objective"] = type(objective).__name__
    if den_fst is not None:
        from nnet.objectives.chain import ChainOptions

        described |= vars(options_of(ChainOptions, chain))
        if Path(den_fst).is_file():
            described["den_fst"] = hashlib.sha256(Path(den_fst).read_bytes()).hexdigest()
    return described


def fit(
    network: Network,
    data: MinibatchSource[Any],
    objective: Objective[Any],
    options: TrainOptions,
    *,
    valid: MinibatchSource[Any] | None = None,
    outputs: Collection[str] | None = None,
    out: str | Path | None = None,
    callback: Callback | None = None,
    ranks: Ranks | None = None,
    settings: Mapping[str, object] | None = None,
) -> Outcome:
    """Train on any source by any objective. Every rank ends with the same network.

    `outputs` are all that the objective will read, if those of the first minibatch are not all. `settings` are any
    plain values, beyond the options, that must not change when the run resumes.
    """
    ranks = ranks or Ranks()
    folder = None if out is None else RunFolder(Path(out), network, options.plot)
    with ranks.starting():
        if valid is None and (options.keep_best or options.patience):
            raise ConfigError("keep-best and patience need a validation set")
        if folder and ranks.rank == 0:
            folder.prepare()
        if outputs is None:
            outputs = list(objective.frames(data.minibatch(data.epoch(0)[0]).supervision))
        lasting = options.lasting() | checkpoint.as_saved(settings or {})
        if folder or ranks.size > 1:
            lasting |= {"data": data.digest(), "network": hashlib.sha256(to_bytes(network)).hexdigest()}
        if valid and folder and (options.keep_best or options.patience):  # its scores are compared across epochs
            lasting["validation data"] = valid.digest()
        valid_digest = valid.digest() if valid and ranks.size > 1 else ""
    if ranks.size > 1:
        _require_one_job(ranks, lasting | {"network": _outline(network), "validation data": valid_digest})
        with ranks.failing_together():
            lasting["network"] = _take_first_ranks_weights(network, str(lasting["network"]), ranks)
    with ranks.starting():
        trainer = Trainer(Job(network, data, valid, objective, outputs, options, lasting, folder, ranks))
    with ranks.failing_together():
        return trainer.run(callback)


def _outline(network: Network) -> list[object]:
    """All but the numbers."""
    components = [(name, each.type, each.input_dim, each.output_dim) for name, each in network.components.items()]
    return [*(node.line() for node in network.nodes.values()), *components, network.num_parameters]


def _require_one_job(ranks: Ranks, settings: Mapping[str, object]) -> None:
    """Ranks that plan different epochs would wait for each other for ever."""
    first, *others = ranks.share(settings)
    with ranks.starting():
        for rank, theirs in enumerate(others, 1):
            if changed := differences(first, theirs):
                raise TrainingError(f"rank {rank} differs from rank 0 in: {changed}; all must have the same")


def _take_first_ranks_weights(network: Network, digest: str, ranks: Ranks) -> str:
    """Ranks that drew their own would average unrelated models. It returns the digest of the first rank's network."""
    digests = ranks.share(digest)
    if len(set(digests)) > 1:
        model = ranks.broadcast(to_bytes(network) if ranks.rank == 0 else b"")
        if ranks.rank:
            first = from_bytes(model, network.device)
            network.rebuild(network.nodes.values(), first.components)
            network.priors = first.priors
    return digests[0]
