"""Train for some epochs, as a conf says. A conf holds --option=value lines and the network's lines.

The command line overrides the conf. A path in a conf is relative to the conf.
"""

from __future__ import annotations

import logging
from argparse import Namespace
from contextlib import ExitStack
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

import nnet
from nnet.cli.audio_training import add_audio_options, save_feature_conf, tables_from_audio
from nnet.cli.parsing.audio_flags import add_front_end_options
from nnet.cli.parsing.conf import read_conf
from nnet.cli.parsing.device_flags import add_device_options, device_of_rank, profiled
from nnet.cli.parsing.flags import Flags, split, to_input, to_path, to_table
from nnet.cli.parsing.flags import keywords as given
from nnet.cli.parsing.output_flags import OutputFlags, add_output_choices
from nnet.devices import Device
from nnet.errors import ConfigError
from nnet.formats.io.files import input_name
from nnet.formats.text.config import ConfigLine, read_config
from nnet.objectives.chain.options import ChainOptions
from nnet.training.options import EGS, RESULTS, TABLES, TrainOptions
from nnet.training.ranks import join_job

_TABLES = {
    "feats": "the features",
    "targets": "alignments, posteriors, dense rows, or a label or name for each utterance",
    "ivectors": "an i-vector for each utterance or speaker",
    "utt2spk": "each utterance's speaker, if --ivectors is by speaker",
    "online-ivectors": "a matrix of i-vectors for each utterance",
    "valid-feats": "a validation set, which is measured after each epoch",
    "valid-targets": "its targets, if --targets lacks them",
    "valid-ivectors": "its i-vectors, likewise",
}
_PREDICTIONS = 10


def add_options(flags: Flags) -> None:
    """All that --help lists. For those of the front end, it points to nnet-compute's."""
    with flags.group("the network"):
        flags.option("network", "", "a config or xconfig, which comes before the conf's own lines", to_input)
        flags.option("model", "", "a .raw or .mdl to start from; network lines are added to it", to_input)
        flags.option("edits", "", "edit directives to apply first, separated by semicolons", metavar="TEXT")
        add_output_choices(flags)
    with flags.group(TABLES):
        for name, help in _TABLES.items():
            flags.option(name, "", help, to_table)
    with flags.group(EGS):
        flags.option("egs", "", "in place of --feats and --targets: archives, such as 'egs/egs.*.ark'", to_table)
        flags.option("valid-egs", "", "a validation set", to_table)
        flags.option("den-fst", "", "a denominator graph; the egs are then chain egs", to_input)
    flags.options(TrainOptions, ChainOptions)
    with flags.group(RESULTS):
        flags.option("out", None, "the folder for the results (default: exp/<conf name>)", to_path)
        flags.option("print-predictions", False, "at the end, print the output for the first few utterances")
    add_audio_options(flags)
    add_device_options(flags)
    with flags.group(TABLES):
        flags.table_options()


def main(argv: list[str]) -> None:
    """It joins any MPI job first, so that a rank that cannot even read its conf does not leave the others waiting."""
    ranks = join_job()
    with ExitStack() as stack:
        with ranks.starting():
            args, lines, outputs = _parse(argv)
            if ranks.rank:
                logging.getLogger("nnet").setLevel(logging.ERROR)
            features = tables_from_audio(args, stack)
            _check_data_flags(args, outputs)
            network = _network(args, lines, device_of_rank(args, ranks))
            keywords = _keywords(args, stack) | outputs.keywords(args, network)
        with profiled(network, args):
            nnet.train(network, args.feats or None, mpi=True, **keywords)
        if ranks.rank == 0:
            save_feature_conf(features, args.frame_subsampling_factor, Path(keywords["out"]))
        if args.print_predictions and ranks.rank == 0:
            _print_predictions(network, args, next(iter(keywords["outputs"] or ["output"])))


def _parse(argv: list[str]) -> tuple[Namespace, list[ConfigLine], OutputFlags]:
    typed, arguments = split(argv)
    settings, lines = read_conf(arguments[0]) if len(arguments) == 1 else ([], [])
    flags = Flags("nnet-train", __doc__)
    flags.argument("conf", "options and the network")
    add_options(flags)
    add_front_end_options(flags)
    outputs = OutputFlags(flags, [*settings, *typed])
    return flags.parse(argv, settings), lines, outputs


def _check_data_flags(args: Namespace, outputs: OutputFlags) -> None:
    if not args.egs:
        for name, is_given in (("feats", args.feats), ("targets", args.targets or outputs.have_targets)):
            if not is_given:
                raise ConfigError(f"{input_name(args.conf)}: --{name} is required, in the conf or on the command line")
    if bool(args.online_ivectors) != bool(args.online_ivector_period) or (args.online_ivectors and args.ivectors):
        raise ConfigError("--online-ivectors and --online-ivector-period go together, and not with --ivectors")
    if args.print_predictions and (args.egs or args.ivectors or args.online_ivectors):
        raise ConfigError("--print-predictions needs --feats, and cannot supply i-vectors; use nnet-compute")


def _keywords(args: Namespace, stack: ExitStack) -> dict[str, Any]:
    """Those of `nnet.train`, but for the features and what concerns the outputs."""
    files = ("valid_feats", "valid_ivectors", "egs", "valid_egs", "den_fst")
    keywords: dict[str, Any] = {name: getattr(args, name) or None for name in files}
    keywords["ivectors"] = args.ivectors or args.online_ivectors or None
    keywords["utt2spk"] = args.utt2spk if args.ivectors else None
    keywords["allow_pipes"] = args.allow_pipes
    keywords["model_name"] = input_name(args.model or args.network or args.conf)
    keywords["out"] = args.out or Path("exp", Path(args.conf).stem)
    return keywords | given(args, TrainOptions, ChainOptions)


def _network(args: Namespace, lines: list[ConfigLine], device: Device) -> nnet.Network:
    rng = np.random.default_rng(args.srand % 2**64)
    if args.network:
        lines = [*read_config(args.network, Path(args.network).parent), *lines]
    if args.model:
        network = nnet.read(args.model, device)
        if lines:
            network.add_config(lines, rng)
    elif lines:
        network = nnet.Network.from_config(lines, device, rng)
    else:
        raise ConfigError(f"{input_name(args.conf)}: there is no network: give its lines, --network or --model")
    if args.edits:
        network.edit(args.edits)
    return network


def _print_predictions(network: nnet.Network, args: Namespace, node: str) -> None:
    for key, feats in islice(nnet.read_table(args.feats, allow_pipes=args.allow_pipes), _PREDICTIONS):
        given = np.array2string(feats[0], threshold=6, formatter={"all": "{:g}".format})
        output = network.compute(feats, node=node)[0]
        answer = f"{output[0]:.4f}" if len(output) == 1 else f"class {output.argmax()}"
        print(f"{key}: {given} -> {answer}")
