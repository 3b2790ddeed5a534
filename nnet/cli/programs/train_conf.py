"""Train for some epochs, as a conf says. A conf holds --option=value lines and the network's lines.

The command line overrides the conf. A path in a conf is relative to the conf.
"""

from __future__ import annotations

import logging
import os
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

import nnet
from nnet.cli.parsing.conf import read_conf
from nnet.cli.parsing.device_flags import add_device_options, device_of_rank
from nnet.cli.parsing.flags import Arguments, Flags, keywords, split, to_input, to_path, to_table
from nnet.cli.parsing.output_flags import OutputFlags, add_output_choices
from nnet.devices import Device
from nnet.errors import ConfigError
from nnet.formats.io.files import input_name
from nnet.formats.text.config import ConfigLine, read_config
from nnet.objectives.chain.options import ChainOptions
from nnet.options import Options, option
from nnet.speech.audio.options import AUDIO_HELP, RecordingOptions
from nnet.speech.features.options import FEATURE_TYPES
from nnet.speech.folders.options import FRONT_END_OPTIONS, FileOptions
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
    "valid-ivectors": "its i-vectors, if --ivectors lacks them",
}
_PREDICTIONS = 10


class _FeatureType(Options):
    feature_type: str | None = option(None, "mfcc (the default), fbank or plp", choices=list(FEATURE_TYPES))


def add_options(flags: Flags) -> None:
    """All that --help lists. For the flags of the front end, it points to nnet-compute's."""
    with flags.group("the network"):
        flags.option("network", "", "a config or xconfig, which comes before the conf's own lines", to_input)
        flags.option("model", "", "a .raw, .mdl or model folder to start from; network lines are added", to_input)
        flags.option("edits", "", "edit directives to apply first, separated by semicolons", metavar="TEXT")
        add_output_choices(flags)
    with flags.group(TABLES):
        for name, help in _TABLES.items():
            flags.option(name, "", help, to_table)
        flags.table_options()
    with flags.group("audio"):
        flags.option("audio", "", f"in place of --feats: {AUDIO_HELP}", to_input)
        flags.option("valid-audio", "", "in place of --valid-feats", to_input)
        flags.option("valid-segments", "", "the --segments of --valid-audio", to_input)
        flags.options(_FeatureType)
    with flags.group(EGS):
        flags.option("egs", "", "in place of --feats and --targets: archives, such as 'egs/egs.*.ark'", to_table)
        flags.option("valid-egs", "", "a validation set", to_table)
        flags.option("den-fst", "", "a denominator graph; the egs are then chain egs", to_input)
    flags.options(RecordingOptions, TrainOptions, ChainOptions)
    with flags.group(RESULTS):
        flags.option("out", None, "the folder for the results (default: exp/<conf name>)", to_path)
        flags.option("print-predictions", False, "at the end, print the output for the first few utterances")
    add_device_options(flags)


def main(argv: list[str]) -> None:
    """Join any MPI job first, so that a rank that cannot even read its conf does not leave the others waiting."""
    ranks = join_job()
    with ranks.starting():
        args, lines, outputs = _parse(argv)
        if ranks.rank:
            logging.getLogger("nnet").setLevel(logging.ERROR)
        _check_data_flags(args, outputs)
        network, defaults = _starting_network(args, lines, device_of_rank(args, ranks))
        if args.print_predictions and (args.egs or "ivector" in network.input_dims):
            raise ConfigError("--print-predictions needs --feats, and cannot supply i-vectors; use nnet-compute")
        options = defaults | _keywords(args) | outputs.keywords(args, network)
    with network.profiled(args.profile):
        if args.audio:
            from nnet.speech.training import train_from_audio  # a run from features needs none of this

            train_from_audio(network, args.audio, mpi=True, **options, **_audio_keywords(args))
        else:
            nnet.train(network, args.feats or None, mpi=True, **options)
    if args.print_predictions and ranks.rank == 0:
        _print_predictions(network, args, next(iter(options["outputs"] or ["output"])))


def _parse(argv: list[str]) -> tuple[Arguments, list[ConfigLine], OutputFlags]:
    typed, arguments = split(argv)
    settings, lines = read_conf(arguments[0]) if len(arguments) == 1 else ([], [])
    flags = Flags("nnet-train", __doc__)
    flags.argument("conf", "options and the network")
    add_options(flags)
    flags.options(*FRONT_END_OPTIONS)
    outputs = OutputFlags(flags, [*settings, *typed])
    return flags.parse(argv, settings), lines, outputs


def _check_data_flags(args: Arguments, outputs: OutputFlags) -> None:
    if (args.audio or args.valid_audio) and (not args.audio or args.feats or args.valid_feats):
        raise ConfigError("give either --audio and perhaps --valid-audio, or --feats and perhaps --valid-feats")
    if not args.egs:
        for name, is_given in (("feats", args.feats or args.audio), ("targets", args.targets or outputs.have_targets)):
            if not is_given:
                raise ConfigError(f"{input_name(args.conf)}: --{name} is required, in the conf or on the command line")
    if bool(args.online_ivectors) != bool(args.online_ivector_period) or (args.online_ivectors and args.ivectors):
        raise ConfigError("--online-ivectors and --online-ivector-period go together, and not with --ivectors")


def _starting_network(args: Arguments, lines: list[ConfigLine], device: Device) -> tuple[nnet.Network, dict[str, Any]]:
    """The network, and the options for which a model folder has its own defaults."""
    rng, defaults = np.random.default_rng(args.srand % 2**64), {}
    if args.network:
        lines = [*read_config(args.network, Path(args.network).parent), *lines]
    if not args.model and not lines:
        raise ConfigError(f"{input_name(args.conf)}: there is no network: give its lines, --network or --model")
    if os.path.isdir(args.model):
        from nnet.speech.folders.layouts import find_layout

        layout = find_layout(Path(args.model), FileOptions())
        network = nnet.read(layout.network, device)
        if not args.audio:
            defaults["frame_subsampling_factor"] = layout.subsampling_factor(network)
    else:
        network = nnet.read(args.model, device) if args.model else nnet.Network.from_config(lines, device, rng)
    if args.model and lines:
        network.add_config(lines, rng)
    if args.edits:
        network.edit(args.edits)
    return network, defaults


def _keywords(args: Arguments) -> dict[str, Any]:
    """The keywords of `nnet.train`, but for the features and what concerns the outputs."""
    files = {name: getattr(args, name) for name in ("valid_feats", "valid_ivectors", "egs", "valid_egs", "den_fst")}
    files["ivectors"] = args.ivectors or args.online_ivectors
    files["utt2spk"] = args.utt2spk if args.ivectors or args.audio else None
    return {
        **{name: value for name, value in files.items() if value},
        **keywords(args, TrainOptions, ChainOptions),
        "allow_pipes": args.allow_pipes,
        "model_name": input_name(args.model or args.network or args.conf),
        "out": args.out or Path("exp", Path(args.conf).stem),
    }


def _audio_keywords(args: Arguments) -> dict[str, Any]:
    return {
        **{name: getattr(args, name) for name in ("feature_type", "valid_audio", "valid_segments")},
        **keywords(args, RecordingOptions, *FRONT_END_OPTIONS),
        "model_dir": args.model if os.path.isdir(args.model) else None,
    }


def _print_predictions(network: nnet.Network, args: Arguments, node: str) -> None:
    if args.audio:
        folder = nnet.read_folder(args.model if os.path.isdir(args.model) else _keywords(args)["out"])
        recordings = nnet.speech.find_recordings(args.audio, args.segments, args.channel, args.allow_pipes)
        utterances = ((each.key, folder.inputs(each).feats) for each in recordings)
    else:
        utterances = (each for each in nnet.read_table(args.feats, allow_pipes=args.allow_pipes))
    for key, feats in islice(utterances, _PREDICTIONS):
        given = np.array2string(feats[0], threshold=6, formatter={"all": "{:g}".format})
        output = network.compute(feats, node=node)[0]
        answer = f"{output[0]:.4f}" if len(output) == 1 else f"class {output.argmax()}"
        print(f"{key}: {given} -> {answer}")
