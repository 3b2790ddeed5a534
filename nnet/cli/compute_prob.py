"""Log the objective and accuracy of a network on Kaldi's egs, as nnet3-compute-prob does.

nnet-compute-prob final.raw 'ark:nnet3-merge-egs ark:valid.egs ark:- |'
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import closing
from typing import TYPE_CHECKING

import numpy as np

import nnet
from nnet.cli.device_flags import add_device_options, open_device, profiled
from nnet.cli.flags import COMPUTATION_FLAGS, Flags
from nnet.components import Property
from nnet.errors import ConfigError
from nnet.objectives.framewise import Score
from nnet.progress import track, write_line
from nnet.training.egs import read_egs
from nnet.training.evaluation import Evaluation, evaluate

if TYPE_CHECKING:
    from nnet.network import Network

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

    network, rng = nnet.read(args.model, device=open_device(args)), None
    if not (args.batchnorm_test_mode and args.dropout_test_mode):
        _set_test_modes(network, args.batchnorm_test_mode, args.dropout_test_mode)
        rng = np.random.default_rng(0)
    with closing(read_egs(args.egs, network, args.allow_pipes)) as minibatches, profiled(network, args):
        results = evaluate(network, track(minibatches, "evaluating", "minibatches"), rng)
    if not any(result.objective.weight for result in results.values()):
        raise ConfigError(f"{args.egs}: the targets have no weight")
    for line in _lines(network, results, args.compute_accuracy, args.compute_per_dim_accuracy):
        write_line(f"{_PREFIX} {line}")


def _set_test_modes(network: Network, batchnorm: bool, dropout: bool) -> None:
    for component in network.components.values():
        if hasattr(component, "test_mode") and (dropout if Property.RANDOM in component.properties else batchnorm):
            component.test_mode = True


def _lines(network: Network, results: dict[str, Evaluation], accuracy: bool, per_class: bool) -> Iterator[str]:
    def line(measure: str, name: str, score: Score, value: str = "") -> str:
        return (
            f"Overall {measure} for '{name}' is {value or f'{score.mean:g}'} per frame, over {score.weight:g} frames."
        )

    for name, result in results.items():
        yield line("log-likelihood" if network.objectives[name] == "linear" else "objective", name, result.objective)
    for name, result in results.items() if accuracy else ():
        yield line("accuracy", name, result.accuracy)
        if per_class:
            shares = (f"{right / weight if weight else -1:g}" for right, weight in zip(result.correct, result.weights))
            yield line("per-dim accuracy vector", name, result.accuracy, f"[ {' '.join(shares)} ]")
