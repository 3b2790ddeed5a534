"""Fine-tune a chain model's folder on audio and transcripts, and write a new folder that Vosk and Kaldi load.

nnet-finetune vosk-model-small-en-us recordings tuned
nnet-finetune --general=podcasts --test=calls.csv model recordings tuned
nnet-finetune tuning.conf
mpiexec -n 4 nnet-finetune --device=cuda model data/train tuned

A conf holds --option=value lines, among them --model-dir, --data and --out-dir; its paths are relative to it.
The run's records go beside the new folder, in tuned.run. The same command resumes a run that was stopped.
"""

from __future__ import annotations

import logging

from nnet.cli.parsing.conf import read_conf
from nnet.cli.parsing.corpus_flags import DATA_HELP, MODEL_HELP
from nnet.cli.parsing.device_flags import add_device_options, device_of_rank
from nnet.cli.parsing.flags import Arguments, Flags, keywords, split, to_path
from nnet.errors import ConfigError, NnetError
from nnet.finetuning.options import FinetuneOptions
from nnet.finetuning.run import finetune
from nnet.training.ranks import join_job

_PLACES = {"model-dir": MODEL_HELP, "data": DATA_HELP, "out-dir": "the new model folder"}


def make_flags() -> Flags:
    flags = Flags("nnet-finetune", __doc__)
    flags.argument("path", "the model folder, the data and the new folder; or a conf", "*")
    for name, help in _PLACES.items():
        flags.option(name, None, help, to_path)
    flags.options(FinetuneOptions)
    add_device_options(flags)
    return flags


def main(argv: list[str]) -> int:
    ranks = join_job()
    try:
        with ranks.starting():
            args, places = _parse(argv)
            device = device_of_rank(args, ranks)
        if ranks.rank:
            logging.getLogger("nnet").setLevel(logging.ERROR)
        finetune(*places, device=device, mpi=True, **keywords(args, FinetuneOptions))
    except NnetError:
        if ranks.rank == 0:
            raise
        return 1  # the first rank has the same error, and reports it
    return 0


def _parse(argv: list[str]) -> tuple[Arguments, list[str]]:
    """The options, and the three places."""
    paths = split(argv)[1]
    settings, network_lines = read_conf(paths[0]) if len(paths) == 1 else ([], [])
    if network_lines:
        raise network_lines[0].error("expected --option=value; fine-tuning keeps the model's own network")
    args = make_flags().parse(argv, settings)
    places = paths if len(paths) == len(_PLACES) else [args.model_dir, args.data, args.out_dir]
    if len(paths) not in (0, 1, len(_PLACES)) or not all(places):
        raise ConfigError("expected <model-dir> <data> <out-dir>, or a conf with --model-dir, --data and --out-dir")
    if args.profile:
        raise ConfigError("--profile is for nnet-train and nnet-compute")
    return args, places
