"""Making, editing and averaging model files, as nnet3-init, nnet3-copy, nnet3-am-copy and nnet3-average do."""

from __future__ import annotations

import logging
import os
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Unpack

from nnet import limits
from nnet.components import RunningStatistics
from nnet.errors import ConfigError, located
from nnet.formats.io.files import files_named_in, input_name, output_name
from nnet.formats.io.jobs import allow_replacing, job
from nnet.formats.text.config import read_config
from nnet.graph.descriptor import Offset, Part, ReplaceIndex, Source
from nnet.network import Network, read, read_acoustic_model
from nnet.tasks.options import AmCopyOptions, CopyOptions, InitOptions

if TYPE_CHECKING:
    from nnet.keywords import AmCopyKeywords, CopyKeywords, InitKeywords

log = logging.getLogger("nnet")


@job()
def init_model(
    config: str | Path, raw_out: str | Path, *, existing: str | Path | None = None, **options: Unpack[InitKeywords]
) -> None:
    """nnet-init: write the network of a file of config lines or xconfig layers, or add those to an `existing` one."""
    settings, lines = InitOptions.from_keywords(options), read_config(config)
    if existing:
        _allow_editing_in_place(existing)
        network = read(existing)
        network.add_config(lines, settings.srand % 2**64)
    elif lines:
        network = Network.from_config(lines, rng=settings.srand % 2**64)
    else:
        raise ConfigError(f"{input_name(config)}: the config is empty")
    with located(input_name(config)):
        _require_within_limits(network)
    network.write(raw_out, settings.binary, raw=not _is_same_file(existing, raw_out))
    log.info("Initialized raw neural net and wrote it to %s", output_name(raw_out))


@job()
def copy_model(model_in: str | Path, raw_out: str | Path, **options: Unpack[CopyKeywords]) -> None:
    """nnet-copy: convert or edit a network. Of a .mdl, only the network is written, unless it is edited in place."""
    settings = CopyOptions.from_keywords(options)
    _allow_editing_in_place(model_in)
    network = read(model_in)
    _add_config(network, settings)
    _apply_changes(network, settings, scale_first=True)
    network.write(raw_out, settings.binary, raw=not _is_same_file(model_in, raw_out))
    log.info("Copied raw neural net from %s to %s", input_name(model_in), output_name(raw_out))


@job()
def copy_acoustic_model(mdl_in: str | Path, model_out: str | Path, **options: Unpack[AmCopyKeywords]) -> None:
    """nnet-am-copy: convert or edit a .mdl, perhaps in place. Its transition model and priors are kept."""
    from nnet.graph.edits.collapse import convert_repeated_to_block

    settings = AmCopyOptions.from_keywords(options)
    _allow_editing_in_place(mdl_in)
    network = read_acoustic_model(mdl_in)
    if settings.set_raw_nnet:
        other = read(settings.set_raw_nnet)
        network.rebuild(other.nodes.values(), other.components)
    _add_config(network, settings)
    if settings.convert_repeated_to_block:
        convert_repeated_to_block(network)
    _apply_changes(network, settings, scale_first=False)
    network.write(model_out, settings.binary, settings.raw)
    log.info("Copied neural net from %s to %s", input_name(mdl_in), output_name(model_out))


@job()
def average_models(
    models: Sequence[str | Path], raw_out: str | Path, *, weights: Sequence[float] | None = None, binary: bool = True
) -> None:
    """nnet-average: write the mean of the models' parameters and statistics. `weights` are scaled to sum to 1."""
    weights = [1.0] * len(models) if weights is None else weights
    if len(weights) != len(models) or not sum(weights):
        raise ConfigError(f"--weights needs {len(models)} numbers, whose sum is not zero")
    shares = [weight / sum(weights) for weight in weights]
    average = read(models[0])
    average.scale(shares[0])
    for path, share in zip(models[1:], shares[1:]):
        with located(input_name(path)):
            average.add(share, read(path))
    average.write(raw_out, InitOptions(binary=binary).binary, raw=True)
    log.info("Averaged parameters of %d neural nets, and wrote to %s", len(models), output_name(raw_out))


def _allow_editing_in_place(model: str | Path) -> None:
    for path in files_named_in(model):  # Kaldi's scripts often give a model as a command
        allow_replacing(path)


def _is_same_file(model: str | Path | None, out: str | Path) -> bool:
    """A .mdl that is edited in place keeps its transition model, which would otherwise be lost."""
    return bool(model and os.path.isfile(model) and os.path.isfile(out) and os.path.samefile(model, out))


def _add_config(network: Network, settings: CopyOptions) -> None:
    if settings.nnet_config:
        network.add_config(read_config(settings.nnet_config), settings.srand % 2**64)
        with located(input_name(settings.nnet_config)):
            _require_within_limits(network)


def _apply_changes(network: Network, settings: CopyOptions, scale_first: bool) -> None:
    """nnet3-copy scales the parameters before the edits, and nnet3-am-copy after them."""
    if settings.learning_rate >= 0:
        network.set_learning_rate(settings.learning_rate)
    if settings.scale != 1 and scale_first:
        network.scale(settings.scale)
    if settings.edits_config:
        from nnet.graph.edits.directives import read_edits

        network.edit(read_edits(settings.edits_config))
    if settings.edits:
        network.edit(settings.edits)
    if settings.scale != 1 and not scale_first:
        network.scale(settings.scale)
    if settings.prepare_for_test:
        from nnet.graph.edits.collapse import collapse, set_test_mode

        set_test_mode(network)
        collapse(network)
    elif settings.batchnorm_test_mode is not None:
        for component in network.components.values():
            if isinstance(component, RunningStatistics):
                component.test_mode = settings.batchnorm_test_mode


def _require_within_limits(network: Network) -> None:
    """Refuse now what nnet-info and nnet-compute would refuse later. They begin by finding the context."""
    if not network.is_simple:
        return
    try:
        network.context()
    except ConfigError as error:
        parts = (each for name in network.nodes for part in network.topology.parts(name) for each in part.walk())
        if network.modulus() > limits.MAX_MODULUS or not any(map(_may_need_egs, parts)):
            raise
        log.warning("this network can run only on egs, because %s", error)


def _may_need_egs(part: Part) -> bool:
    """Whether it reads another x or a fixed t. An example can hold those, but a window of features may not."""
    if isinstance(part, ReplaceIndex):
        return not any(isinstance(each, Source) and each.node == "ivector" for each in part.walk())
    return isinstance(part, Offset) and part.x != 0
