"""nnet-compute and nnet-xvector-compute on a model folder and audio."""

from __future__ import annotations

from argparse import Namespace
from typing import Any

from nnet.cli.parsing import audio_flags
from nnet.cli.parsing.device_flags import open_device, profiled
from nnet.cli.parsing.flags import Flags
from nnet.cli.utterances import Outcomes
from nnet.errors import ConfigError, located
from nnet.formats.tables.table import TableWriter
from nnet.graph.edits.collapse import collapsed
from nnet.overlap import writing_behind
from nnet.speech.audio.recordings import read_utt2spk
from nnet.speech.folders.folder import ModelFolder, read_folder
from nnet.speech.folders.options import XVECTOR_OPTIONS


def add_xvector_options(flags: Flags) -> None:
    audio_flags.add_folder_options(flags)
    with flags.group("x-vectors from audio"):
        flags.options(*XVECTOR_OPTIONS)


def compute(args: Namespace, options: dict[str, Any]) -> None:
    """`options` are those of ComputeOptions that were set."""
    if args.ivectors or args.online_ivectors or "online_ivector_period" in options:
        raise ConfigError(f"{args.model}: a folder makes its own i-vectors; to give others, name its network's file")
    recordings = audio_flags.recordings_of(args.feats, args)
    utt2spk = read_utt2spk(args.utt2spk) if args.utt2spk else None
    folder = read_folder(args.model, open_device(args), **audio_flags.given_options(args, *audio_flags.FOLDER_KINDS))
    _prepare_network(folder, options.pop("node", "output"), args.precision)
    with (
        TableWriter(args.output, "matrix", args.allow_pipes) as writer,
        Outcomes(args.feats) as outcomes,
        profiled(folder.network, args),
        writing_behind(writer.write) as write,
    ):
        for key, output in folder.compute_all(outcomes.counted(recordings), utt2spk, outcomes.skip, **options):
            write(key, output)


def embed(args: Namespace) -> None:
    recordings = audio_flags.recordings_of(args.feats, args)
    options = audio_flags.given_options(args, *audio_flags.FOLDER_KINDS, *XVECTOR_OPTIONS)
    options.pop("node", None)
    folder = read_folder(args.model, open_device(args), **options)
    folder.check_embedding(folder.xvector_options)
    _prepare_network(folder, args.node, args.precision)
    with (
        TableWriter(args.output, "vector", args.allow_pipes) as writer,
        Outcomes(args.feats) as outcomes,
        profiled(folder.network, args),
    ):
        for recording in outcomes.counted(recordings):
            with outcomes.skipping():
                writer.write(recording.key, folder.embed(recording))


def _prepare_network(folder: ModelFolder, node: str, precision: str) -> None:
    with located(str(folder.layout.network)):
        folder.network = collapsed(folder.network.with_output(node)).with_precision(precision)
