"""Training for some epochs. `train` takes tables, arrays or egs, and `fit` any source. See docs/training.md."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Collection, Mapping
from contextlib import ExitStack
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any, Unpack

from nnet.errors import ConfigError
from nnet.formats.io.jobs import job
from nnet.network import Network
from nnet.objectives.base import Objective
from nnet.objectives.chain.options import ChainOptions
from nnet.objectives.framewise import Framewise, ObjectiveChoice
from nnet.options import split_keywords
from nnet.training.data.dataset import Data
from nnet.training.data.egs_source import EgsNames
from nnet.training.data.formats import egs_format, refuse_chain_keywords
from nnet.training.data.inputs import Outputs, Tables, from_egs, from_tables, objective_of, output_weights
from nnet.training.data.source import MinibatchSource
from nnet.training.options import TABLES, TrainOptions
from nnet.training.ranks import Ranks, join_job
from nnet.training.run import checkpoint
from nnet.training.run.folder import RunFolder, label_files
from nnet.training.run.identity import (
    RECOMPUTED,
    changes_since,
    network_digest,
    require_one_job,
    take_first_ranks_weights,
)
from nnet.training.run.loop import Callback, Outcome, RunSetup, Trainer
from nnet.training.run.metrics import Metrics

if TYPE_CHECKING:
    from nnet.keywords import ChainKeywords, TrainKeywords

    class _Keywords(TrainKeywords, ChainKeywords): ...


__all__ = ["Metrics", "Outcome", "fit", "train"]


@job()
def train(
    network: Network,
    feats: Data | None = None,
    targets: Data | None = None,
    *,
    ivectors: Data | None = None,
    utt2spk: str | Path | None = None,
    valid_feats: Data | None = None,
    valid_targets: Data | None = None,
    valid_ivectors: Data | None = None,
    egs: EgsNames | None = None,
    valid_egs: EgsNames | None = None,
    den_fst: str | Path | None = None,
    outputs: Outputs = None,
    objective: ObjectiveChoice | Objective[Any] = None,
    out: str | Path | None = None,
    files: Mapping[str, str] | None = None,
    callback: Callback | None = None,
    mpi: bool = False,
    allow_pipes: bool | None = None,
    model_name: str = "the model",
    recomputed: bool = False,
    **options: Unpack[_Keywords],
) -> list[Metrics]:
    """Train the network in place, and return each epoch's metrics. The other keywords are nnet-train's options.

    Args:
        feats, targets, ivectors: each a table's specifier, a mapping from keys to arrays, or a sequence of arrays.
            For several outputs, `targets` may map each one's name to such data.
        utt2spk: a table of each utterance's speaker, if the tables of i-vectors are by speaker.
        egs: instead of those, archives of Kaldi's egs, such as "egs/egs.*.ark". With `den_fst` they are chain egs.
        outputs: the output node to train, or several, or a mapping from their names to weights.
        objective: "linear", "quadratic" or `f(y, target) -> (value, dy)`; or a mapping from outputs to those.
        out: the folder for the model, metrics and checkpoints. An unfinished run in it is resumed.
        files: the text of further files to write beside the model, by name.
        callback: it gets each epoch's metrics. If it returns True, training ends there.
        model_name: what to call the network in a message about egs that do not fit it.
        recomputed: whether nnet computed these features, in a way that differs slightly from earlier releases.
    """
    ranks = join_job() if mpi else Ranks()
    tables = Tables(feats, targets, ivectors, utt2spk)
    valid_tables = Tables(valid_feats, valid_targets, valid_ivectors, utt2spk)
    with ExitStack() as stack:
        with ranks.starting():
            own, chain = split_keywords(options, TrainOptions, ChainOptions)
            settings, weights = TrainOptions(**own), output_weights(outputs)
            if egs is None:
                if valid_egs is not None or den_fst is not None:
                    raise ConfigError("valid-egs and den-fst go with egs, and not with tables")
                refuse_chain_keywords(chain)
                inputs = from_tables(network, tables, valid_tables, weights, objective, settings, stack, allow_pipes)
            else:
                _refuse_table_options([*tables, *valid_tables], settings)
                if den_fst is not None and (weights or objective is not None):
                    raise ConfigError("with den-fst, the objective is the chain one, and the egs choose the outputs")
                reader = egs_format(network, model_name, den_fst, chain, objective_of(network, objective, weights))
                inputs = from_egs(reader, egs, valid_egs, settings, stack, allow_pipes)
            described = _describe_objective(network, inputs.objective, den_fst, chain)
            if inputs.ivector_digest:
                described["ivectors"] = inputs.ivector_digest
            if recomputed:
                described[RECOMPUTED] = True
            labels = {} if out is None else label_files(Path(out), inputs.label_names)
        return fit(
            network,
            inputs.data,
            inputs.objective,
            settings,
            valid=inputs.valid,
            outputs=inputs.outputs,
            out=out,
            files={**labels, **(files or {})},
            callback=callback,
            ranks=ranks,
            settings=described,
            contents=lambda: inputs.contents(with_validation=settings.compares_epochs),
        ).history


def _refuse_table_options(tables: list[Data | None], options: TrainOptions) -> None:
    if any(table is not None for table in tables):
        raise ConfigError("egs hold the features, targets and i-vectors, so they take no tables of those")
    for name, declared in options.declared().items():
        is_set = declared.group == TABLES and getattr(options, name) != declared.default
        if is_set and name != "frame_subsampling_factor":  # Kaldi's recipes state it, though the egs know it
            raise ConfigError(f"{declared.flag} is for tables; egs are cut already")


def _describe_objective(
    network: Network, objective: Objective[Any], den_fst: str | Path | None, chain: Mapping[str, Any]
) -> dict[str, object]:
    """The objective as settings of the run. There are none for `output` alone, trained by its node's objective."""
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
        described |= ChainOptions(**chain).shaping_result()
        if Path(den_fst).is_file():
            described["den_fst"] = hashlib.sha256(Path(den_fst).read_bytes()).hexdigest()
    return described


@job()
def fit(
    network: Network,
    data: MinibatchSource[Any],
    objective: Objective[Any],
    options: TrainOptions,
    *,
    valid: MinibatchSource[Any] | None = None,
    outputs: Collection[str] | None = None,
    out: str | Path | None = None,
    files: Mapping[str, str] | None = None,
    callback: Callback | None = None,
    ranks: Ranks | None = None,
    settings: Mapping[str, object] | None = None,
    contents: Callable[[], Mapping[str, str]] = dict,
    tolerance: float = 0.0,
) -> Outcome:
    """Train on any source by any objective. Every rank ends with the same network.

    Args:
        outputs: all that the objective will read, if the first minibatch does not have them all.
        settings: plain values, beyond the options, that must not change when the run resumes.
        contents: gives digests that must not change either, but are slow to make. It is called at most once.
        tolerance: a later epoch counts as the best if its validation objective is within this share of the highest.
    """
    ranks, contents = ranks or Ranks(), cache(contents)
    folder = None if out is None else RunFolder(Path(out), network, options.plot, files or {})
    with ExitStack() as stack:
        with ranks.starting():
            if valid is None and options.compares_epochs:
                raise ConfigError("keep-best and patience need a validation set")
            if folder and ranks.rank == 0:
                stack.enter_context(folder.held())
            if outputs is None:
                outputs = list(objective.frames(data.minibatch(data.epoch(0)[0]).supervision))
            saved = folder.unfinished(ranks.rank) if folder and not options.restart else None
            options = _with_batchnorm_choice(options, saved)
            settings = options.shaping_result() | checkpoint.as_saved(settings or {})
            if folder or ranks.size > 1:
                settings["data"] = data.digest()
            if valid and (ranks.size > 1 or (folder and options.compares_epochs)):
                settings["validation data"] = valid.digest()
        if ranks.size > 1:
            require_one_job(ranks, network, settings)
            if not options.compares_epochs:  # then a resumed run may have another validation set
                settings.pop("validation data", None)
            with ranks.failing_together():
                take_first_ranks_weights(network, ranks)
        with ranks.starting():
            if folder:
                settings["network"] = network_digest(network)
            if folder and saved and ranks.rank == 0:
                folder.refuse_changes(changes_since(saved["settings"], settings))
                folder.refuse_changes(changes_since(saved.get("contents", {}), contents()))
            setup = RunSetup(
                network, data, valid, objective, outputs, options, settings, contents, folder, ranks, tolerance
            )
            trainer = Trainer(setup, saved)
            del saved  # it is several times the size of the model, and the trainer drops it once it has resumed
        with ranks.failing_together():
            return trainer.run(callback)


def _with_batchnorm_choice(options: TrainOptions, saved: checkpoint.State | None) -> TrainOptions:
    """By default, trained batch-norms keep their statistics. An earlier release's run goes on as it began."""
    if options.keep_batchnorm_stats is not None:
        return options
    if saved and "contents" not in saved:
        return replace(options, keep_batchnorm_stats=saved["settings"].get("keep_batchnorm_stats") is True)
    return replace(options, keep_batchnorm_stats=True)
