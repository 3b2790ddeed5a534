"""Train from tables, as a conf says. A conf holds --option=value lines and the network's lines.

nnet-train conf/xor.conf
nnet-train --num-epochs=2 --model=final.mdl --out=exp/tuned tuning.conf
mpiexec -n 4 nnet-train conf/digits.conf

The command line overrides the conf. A path in a conf is relative to the conf.
"""

from __future__ import annotations

import logging
import os
import re
from argparse import Namespace
from contextlib import ExitStack
from dataclasses import fields
from itertools import islice
from pathlib import Path

import numpy as np

import nnet
from nnet.cli.device_flags import add_device_options, open_device, profiled
from nnet.cli.flags import Flags, Setting, split, to_input, to_path, to_table
from nnet.cli.step_flags import add_step_options, step_options
from nnet.devices import Device
from nnet.errors import ConfigError
from nnet.formats.config import ConfigLine, parse_config, read_config, to_float
from nnet.formats.files import input_name, read_text
from nnet.training.options import TrainOptions
from nnet.training.ranks import Ranks, join_job

_OWN = [option for option in fields(TrainOptions) if option.metadata]
_TABLES = {
    "feats": "the features",
    "targets": "alignments, posteriors, dense rows, or one label for each utterance",
    "ivectors": "an i-vector for each utterance or speaker",
    "utt2spk": "the speaker of each utterance, if --ivectors is by speaker",
    "online-ivectors": "a matrix of i-vectors for each utterance",
    "valid-feats": "the features of a validation set, which is measured after each epoch",
    "valid-targets": "its targets, if --targets lacks them",
    "valid-ivectors": "its i-vectors, likewise",
}


def make_flags() -> Flags:
    flags = Flags("nnet-train", __doc__)
    flags.argument("conf", "options and the network")
    for name, help in _TABLES.items():
        flags.option(name, "", help, to_table, "TABLE")
    flags.option(
        "network", "", "a config or xconfig, which comes before any network lines of the conf", to_input, "FILE"
    )
    flags.option("model", "", "a .raw or .mdl to start from; network lines are added to it", to_input, "FILE")
    flags.option("edits", "", "edit directives to apply before training, separated by semicolons", metavar="TEXT")
    flags.option("out", None, "the folder for the results (default: exp/<conf name>)", to_path)
    flags.option("print-predictions", False, "at the end, print the output for the first few utterances")
    for option in _OWN:
        flags.option(
            option.name.replace("_", "-"),
            option.default,
            option.metadata["help"],
            to_float if option.default is None else None,
        )
    add_step_options(flags)
    add_device_options(flags)
    flags.table_options()
    return flags


def read_conf(name: str) -> tuple[list[Setting], list[ConfigLine]]:
    folder = Path(name).parent if os.path.isfile(name) else None
    lines = re.split(r"\r\n?|\n", read_text(name))
    settings = [
        Setting.parse(line.partition("#")[0], f"{input_name(name)}:{number}", folder)
        for number, line in enumerate(lines, 1)
        if line.lstrip().startswith("--")
    ]
    network = "\n".join("" if line.lstrip().startswith("--") else line for line in lines)
    return settings, parse_config(network, input_name(name), folder)


def main(argv: list[str]) -> None:
    arguments = split(argv)[1]
    settings, lines = read_conf(arguments[0]) if len(arguments) == 1 else ([], [])
    args = make_flags().parse(argv, settings)
    for needed in ("feats", "targets"):
        if not getattr(args, needed):
            raise ConfigError(f"{input_name(args.conf)}: --{needed} is required, in the conf or on the command line")
    if bool(args.online_ivectors) != bool(args.online_ivector_period) or (args.online_ivectors and args.ivectors):
        raise ConfigError("--online-ivectors and --online-ivector-period go together, and not with --ivectors")
    ranks = join_job()
    if ranks.rank:
        logging.getLogger("nnet").setLevel(logging.ERROR)
    with ranks.failing_together(), ExitStack() as stack:
        network = _network(args, lines, _device(args, ranks))
        data = {name: getattr(args, name) or None for name in ("valid_feats", "valid_targets", "valid_ivectors")}
        data["ivectors"] = args.ivectors or args.online_ivectors or None
        for name in ("ivectors", "valid_ivectors") if args.utt2spk and args.ivectors else ():
            if table := data[name]:
                data[name] = stack.enter_context(
                    nnet.RandomAccessTable(table, "vector", args.utt2spk, args.allow_pipes)
                )
        options = vars(step_options(args)) | {option.name: getattr(args, option.name) for option in _OWN}
        out = args.out or Path("exp", Path(args.conf).stem)
        with profiled(network, args):
            nnet.train(
                network, args.feats, args.targets, out=out, mpi=True, allow_pipes=args.allow_pipes, **data, **options
            )
        if args.print_predictions and not ranks.rank:
            _print_predictions(network, args)


def _device(args: Namespace, ranks: Ranks) -> Device:
    """Ranks on one machine take its GPUs in turn, and divide any cores that they share."""
    device = open_device(args, ranks.local)
    if ranks.neighbours > 1 and not args.num_threads and hasattr(device, "threads"):
        device.threads = max(1, min(device.threads, (os.cpu_count() or 1) // ranks.neighbours))
    return device


def _network(args: Namespace, lines: list[ConfigLine], device: Device) -> nnet.Network:
    rng = np.random.default_rng(args.srand % 2**64)
    lines = [*(read_config(args.network, Path(args.network).parent) if args.network else []), *lines]
    if not args.model and not lines:
        raise ConfigError(f"{input_name(args.conf)}: there is no network: give its lines, --network or --model")
    network = nnet.read(args.model, device) if args.model else nnet.Network.from_config(lines, device, rng)
    if args.model and lines:
        network.add_config(lines, rng)
    if args.edits:
        network.edit(args.edits)
    return network


def _print_predictions(network: nnet.Network, args: Namespace) -> None:
    if "ivector" in network.input_dims:
        raise ConfigError("--print-predictions cannot supply i-vectors; use nnet-compute")
    for key, feats in islice(nnet.read_table(args.feats, allow_pipes=args.allow_pipes), 10):
        given, output = feats[0], network.compute(feats)[0]
        answer = f"{output[0]:.4f}" if len(output) == 1 else f"class {output.argmax()}"
        print(f"{key}: {np.array2string(given, threshold=6, formatter={'all': '{:g}'.format})} -> {answer}")
