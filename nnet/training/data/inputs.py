"""From the data that `nnet.train` is given, in tables or in egs, to sources of minibatches and an objective."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

from nnet.errors import ConfigError, located, suggest
from nnet.formats.tables.table import TARGET_KINDS
from nnet.network import Network
from nnet.objectives.base import Objective
from nnet.objectives.framewise import Framewise, ObjectiveChoice
from nnet.scalars import as_float
from nnet.training.data.dataset import Data, Dataset, open_table
from nnet.training.data.egs import EgsFormat
from nnet.training.data.egs_source import EgsNames, EgsSource
from nnet.training.data.table_source import TableSource
from nnet.training.options import TrainOptions

Outputs: TypeAlias = str | Iterable[str] | Mapping[str, float] | None  # the names of output nodes, or their weights


class Tables(NamedTuple):
    feats: Data | None
    targets: Data | None  # for all outputs, or a mapping from outputs to their targets
    ivectors: Data | None
    utt2spk: str | Path | None  # if the i-vectors are by speaker


@dataclass(frozen=True)
class RunData:
    data: TableSource | EgsSource
    valid: TableSource | EgsSource | None
    objective: Objective[Any]
    outputs: list[str]  # all that the objective will read
    label_names: Mapping[str, dict[str, int]] = field(default_factory=dict)  # by output
    ivector_digest: str = ""

    def contents(self, with_validation: bool) -> dict[str, str]:
        """Digests of all the data, by what each is of."""
        valid = self.valid.contents() if self.valid and with_validation else {}
        return self.data.contents() | {f"validation {name}": digest for name, digest in valid.items()}


def output_weights(outputs: Outputs) -> dict[str, float]:
    if not isinstance(outputs, Mapping):
        return dict.fromkeys([outputs] if isinstance(outputs, str) else outputs or [], 1.0)
    weights = {name: as_float(weight, f"the weight of '{name}'") for name, weight in outputs.items()}
    for name, weight in weights.items():
        if not 0 <= weight < math.inf:
            raise ConfigError(f"the weight of '{name}' must be at least 0, not {weight}")
    return weights


def from_tables(
    network: Network,
    tables: Tables,
    valid: Tables,
    weights: Mapping[str, float],
    choice: ObjectiveChoice | Objective[Any],
    options: TrainOptions,
    stack: ExitStack,
    allow_pipes: bool | None,
) -> RunData:
    """Validation takes the training tables of targets and i-vectors, unless it has its own."""
    if tables.feats is None or tables.targets is None:
        raise ConfigError("training needs feats and targets, or egs")
    if valid.feats is None and valid.targets is not None:
        raise ConfigError("validation targets need validation features")
    weights = weights or dict.fromkeys(_own_targets(tables.targets, network) or ["output"], 1.0)
    objective = objective_of(network, choice, weights)
    targets = _by_output(tables.targets, network, weights)
    if missing := [name for name in weights if name not in targets]:
        raise ConfigError(f"there are no targets for the output '{missing[0]}'")

    def dataset(feats: Data, targets: Mapping[str, Data], ivectors: Data | None, like: Dataset | None) -> Dataset:
        target_kind = TARGET_KINDS[options.targets_type]
        ivector_kind = "matrix" if options.online_ivector_period else "vector"
        return Dataset(
            open_table(feats, "feats", "matrix", stack, allow_pipes),
            {name: open_table(targets[name], "targets", target_kind, stack, allow_pipes) for name in weights},
            None
            if ivectors is None
            else open_table(ivectors, "ivectors", ivector_kind, stack, allow_pipes, tables.utt2spk),
            like.label_names if like else None,
        )

    data = dataset(tables.feats, targets, tables.ivectors, None)
    criteria = objective.criteria if isinstance(objective, Framewise) else dict.fromkeys(weights, _AnyTargets())
    source, valid_source = TableSource(network, data, criteria, options), None
    if valid.feats is not None:
        if valid.targets is not None:
            targets = targets | _by_output(valid.targets, network, weights)
        ivectors = tables.ivectors if valid.ivectors is None else valid.ivectors
        valid_source = TableSource(network, dataset(valid.feats, targets, ivectors, data), criteria, options)
    if isinstance(objective, Framewise):
        objective.refuse_unbounded(network, weights)
    return RunData(source, valid_source, objective, list(weights), data.label_names, data.ivector_digest())


def objective_of(
    network: Network, choice: ObjectiveChoice | Objective[Any], weights: Mapping[str, float]
) -> Objective[Any]:
    if not isinstance(choice, Objective):
        return Framewise.of(network, choice, weights)
    if any(weight != 1 for weight in weights.values()):
        raise ConfigError("an Objective weights its outputs itself, so `outputs` may only name them")
    return choice


class _AnyTargets:
    """The needs of a user's own `Objective`: any targets, and no padding."""

    takes_any_targets = True

    def allows_padding(self, are_labels: bool) -> bool:
        return False


def _own_targets(targets: Data, network: Network) -> dict[str, Data]:
    """The targets by output, if their keys are names of outputs; nothing if their keys are utterances."""
    if isinstance(targets, Mapping) and any(name in targets for name in network.output_dims):
        return dict(targets)
    return {}


def _by_output(targets: Data, network: Network, outputs: Mapping[str, float]) -> dict[str, Data]:
    own = _own_targets(targets, network)
    for name in own:
        if name not in outputs:
            hint = suggest(str(name), outputs)
            raise ConfigError(f"there are targets for '{name}', which is not among the outputs to train{hint}")
    return own or dict.fromkeys(outputs, targets)


def from_egs(
    egs_format: EgsFormat[Any],
    egs: EgsNames,
    valid_egs: EgsNames | None,
    options: TrainOptions,
    stack: ExitStack,
    allow_pipes: bool | None,
) -> RunData:
    data = EgsSource(egs, egs_format, options, stack, allow_pipes)
    outputs: dict[str, object] = {}
    for sample in data.samples():
        with located(sample.place):
            outputs.update(egs_format.objective.frames(sample.supervision))
    valid = None
    if valid_egs is not None:
        valid = EgsSource(valid_egs, egs_format, options, stack, allow_pipes, shifts=False)
        for sample in valid.samples():  # so that egs that do not fit are found before the first epoch
            with located(sample.place):
                egs_format.objective.frames(sample.supervision)
    return RunData(data, valid, egs_format.objective, list(outputs))
