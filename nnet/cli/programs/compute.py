"""Run a model folder on audio, or a network on a table of features.

nnet-compute vosk-model/ speech.wav ark:out.ark
nnet-compute final.raw scp:feats.scp ark:out.ark
nnet-compute --frame-subsampling-factor=3 --online-ivectors=scp:iv.scp --online-ivector-period=10 \\
    final.mdl scp:feats.scp ark:-
"""

from __future__ import annotations

import os
from argparse import Namespace
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import fields

import nnet
from nnet.cli.parsing.device_flags import add_device_options, add_precision_option, open_device, profiled
from nnet.cli.parsing.flags import COMPUTATION_FLAGS, Flags, to_table
from nnet.cli.utterances import Utterances, may_take_audio, refuse_audio
from nnet.errors import ConfigError, located
from nnet.formats.io.files import input_name
from nnet.formats.tables.table import RandomAccessTable, TableWriter
from nnet.graph.edits.collapse import collapsed
from nnet.network import compute_all, read_acoustic_model
from nnet.overlap import writing_behind
from nnet.runtime.inference.chunks import ComputeOptions

_HELP = {
    "frames_per_chunk": "frames of input that are computed together, apart from context",
    "frame_subsampling_factor": "output one frame in this many; 3 for most chain models",
    "extra_left_context": "frames before each chunk, beyond what the network needs; for recurrent networks",
    "extra_right_context": "frames after each chunk, likewise",
    "extra_left_context_initial": "if not negative, the extra left context of the first chunk",
    "extra_right_context_final": "if not negative, the extra right context of the last chunk",
    "online_ivector_period": "frames between the rows of --online-ivectors",
    "acoustic_scale": "multiply the output by this",
    "apply_exp": "output the exponential",
    "use_priors": "subtract the log priors of a .mdl",
    "node": "the node to output, which may be any inner one",
}


def main(argv: list[str]) -> None:
    flags = Flags("nnet-compute", __doc__)
    flags.argument("model", "a .raw or .mdl, or a model folder")
    flags.argument(
        "feats", "a table of matrices, such as scp:feats.scp; for a folder, audio: a file, a folder or scp:wav.scp"
    )
    flags.argument("output", "a table to write, such as ark:out.ark")
    for option in fields(ComputeOptions):
        flags.option(option.name.replace("_", "-"), option.default, _HELP[option.name])
    flags.option("ivectors", "", "a table with an i-vector for each utterance or speaker", to_table)
    flags.option(
        "utt2spk", "", "the speaker of each utterance, for a model folder, or if --ivectors is by speaker", to_table
    )
    flags.option("online-ivectors", "", "a table with a matrix of i-vectors for each utterance", to_table)
    add_precision_option(flags)
    add_device_options(flags)
    flags.table_options()
    flags.ignore(*COMPUTATION_FLAGS)
    if may_take_audio(argv):
        from nnet.cli.parsing.audio_flags import add_folder_options

        add_folder_options(flags)
    args = flags.parse(argv)

    if os.path.isdir(args.model):
        from nnet.cli import folders

        given = (option.name for option in fields(ComputeOptions) if option.name.replace("_", "-") in args.given)
        folders.compute(args, {name: getattr(args, name) for name in given})
        return

    if args.online_ivectors and (args.ivectors or args.online_ivector_period <= 0):
        raise ConfigError("--online-ivectors needs a positive --online-ivector-period, and cannot go with --ivectors")
    if not args.online_ivectors:
        args.online_ivector_period = 0
    options = ComputeOptions(**{option.name: getattr(args, option.name) for option in fields(ComputeOptions)})
    read = read_acoustic_model if args.use_priors else nnet.read
    network = read(args.model, open_device(args))
    with located(input_name(args.model)):
        network = collapsed(network.with_output(args.node))
        network.context()  # this refuses a network that cannot run, before any table is opened
        network = network.with_precision(args.precision)
    refuse_audio(args.feats)
    _compute(network, vars(options) | {"node": "output"}, args)


def _compute(network: nnet.Network, options: dict, args: Namespace) -> None:
    with ExitStack() as stack:
        writer = stack.enter_context(TableWriter(args.output, "matrix", args.allow_pipes))
        utterances = stack.enter_context(Utterances(args.feats, args.allow_pipes))
        ivectors = None
        if args.ivectors:
            ivectors = stack.enter_context(RandomAccessTable(args.ivectors, "vector", args.utt2spk, args.allow_pipes))
        elif args.online_ivectors:
            ivectors = stack.enter_context(RandomAccessTable(args.online_ivectors, "matrix", None, args.allow_pipes))
        with profiled(network, args), located(utterances.name), writing_behind(writer.write) as write:
            for key, output in compute_all(network, _with_ivectors(utterances, ivectors), **options):
                write(key, output)


def _with_ivectors(utterances: Utterances, ivectors: RandomAccessTable | None) -> Iterator[tuple]:
    for key, feats in utterances:
        if ivectors is None:
            yield key, feats, None
        elif key in ivectors:
            yield key, feats, ivectors[key]
        else:
            utterances.skip(f"No iVector available for utterance {key}")
