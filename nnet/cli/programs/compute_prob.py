"""Log the objective and accuracy of a network on Kaldi's egs, as nnet3-compute-prob does.

nnet-compute-prob final.raw 'ark:nnet3-merge-egs ark:valid.egs ark:- |'
"""

from __future__ import annotations

from contextlib import closing

import numpy as np

import nnet
from nnet.cli.parsing.device_flags import add_device_options, open_device, profiled
from nnet.cli.parsing.flags import COMPUTATION_FLAGS, Flags
from nnet.errors import ConfigError
from nnet.network import Network
from nnet.progress import track, write_line
from nnet.training.data.egs import OrdinaryEgs, read_egs
from nnet.training.step.evaluation import Evaluation, evaluate, set_test_modes

# Kaldi's log_parse.py skips any line that does not name nnet3, this function and this source file.
_PREFIX = "LOG (nnet3-style nnet-compute-prob:PrintTotalStats():nnet-diagnostics.cc:0)"


def main(argv: list[str]) -> None:
    flags = Flags("nnet-compute-prob", __doc__)
    flags.argument("model", "a .raw or .mdl")
    flags.argument("egs", "a table of examples, such as ark:valid.egs")
    flags.option("batchnorm-test-mode", True, "normalise by the stored statistics, not by each minibatch's")
    flags.option("dropout-test-mode", True, "turn dropout off")
    flags.option("compute-accuracy", True, "log the accuracy too")
    flags.option("compute-per-dim-accuracy", False, "and that of each class; -1 for a class without frames")
    add_device_options(flags)
    flags.table_options()
    flags.ignore("collapse-model", *COMPUTATION_FLAGS)
    args = flags.parse(argv)

    network = nnet.read(args.model, device=open_device(args))
    egs, rng = OrdinaryEgs(network), None
    if not (args.batchnorm_test_mode and args.dropout_test_mode):
        set_test_modes(network, args.batchnorm_test_mode, args.dropout_test_mode)
        rng = np.random.default_rng(0)
    with closing(read_egs(args.egs, egs, args.allow_pipes)) as minibatches, profiled(network, args):
        result = evaluate(network, track(minibatches, "evaluating", "minibatches"), egs.objective, rng)
    if not any(score.weight for score in result.scores.values()):
        raise ConfigError(f"{args.egs}: the targets have no weight")
    _print_objectives(network, result)
    if args.compute_accuracy:
        _print_accuracies(result, args.compute_per_dim_accuracy)


def _print_objectives(network: Network, result: Evaluation) -> None:
    for name, score in result.scores.items():
        measure = "log-likelihood" if network.objectives[name] == "linear" else "objective"
        _print(measure, name, f"{score.mean:g}", score.weight)


def _print_accuracies(result: Evaluation, per_class: bool) -> None:
    for name, accuracy in result.accuracies.items():
        _print("accuracy", name, f"{accuracy.score.mean:g}", accuracy.score.weight)
        if per_class:
            shares = [right / weight if weight else -1 for right, weight in zip(accuracy.correct, accuracy.weights)]
            vector = " ".join(f"{share:g}" for share in shares)
            _print("per-dim accuracy vector", name, f"[ {vector} ]", accuracy.score.weight)


def _print(measure: str, output: str, value: str, frames: float) -> None:
    write_line(f"{_PREFIX} Overall {measure} for '{output}' is {value} per frame, over {frames:g} frames.")
