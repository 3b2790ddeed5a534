"""Log the chain objective of a network on Kaldi's chain egs, as nnet3-chain-compute-prob does.

nnet-chain-compute-prob final.mdl den.fst 'ark:nnet3-chain-merge-egs ark:valid.cegs ark:- |'
"""

from __future__ import annotations

from contextlib import closing

import numpy as np

import nnet
from nnet.cli.chain_log import values_as_text, warn_of_failures
from nnet.cli.parsing.chain_flags import add_chain_options, chain_options
from nnet.cli.parsing.device_flags import add_device_options, open_device, profiled
from nnet.cli.parsing.flags import COMPUTATION_FLAGS, Flags
from nnet.errors import ConfigError
from nnet.formats.io.files import input_name
from nnet.progress import track, write_line
from nnet.training.data.chain_egs import ChainEgs
from nnet.training.data.egs import read_egs
from nnet.training.step.evaluation import evaluate, set_test_modes

# Kaldi's log_parse.py skips any line that does not name nnet3, this function and this source file.
_PREFIX = "LOG (nnet3-style nnet-chain-compute-prob:PrintTotalStats():nnet-chain-diagnostics.cc:0)"


def main(argv: list[str]) -> None:
    flags = Flags("nnet-chain-compute-prob", __doc__)
    flags.argument("model", "a .raw or .mdl")
    flags.argument("den-fst", "the denominator graph, from chain-make-den-fst")
    flags.argument("egs", "a table of chain examples, such as ark:valid.cegs")
    flags.option("batchnorm-test-mode", True, "normalise by the stored statistics, not by each minibatch's")
    flags.option("dropout-test-mode", True, "turn dropout off")
    add_chain_options(flags)
    add_device_options(flags)
    flags.table_options()
    flags.ignore("compute-accuracy", "compute-per-dim-accuracy", *COMPUTATION_FLAGS)
    args = flags.parse(argv)

    options = chain_options(args)
    network = nnet.read(args.model, device=open_device(args))
    egs, rng = ChainEgs(network, args.den_fst, options, input_name(args.model)), None
    if not (args.batchnorm_test_mode and args.dropout_test_mode):
        set_test_modes(network, args.batchnorm_test_mode, args.dropout_test_mode)
        rng = np.random.default_rng(0)
    with closing(read_egs(args.egs, egs, args.allow_pipes)) as minibatches, profiled(network, args):
        scores = evaluate(network, track(minibatches, "evaluating", "minibatches"), egs.objective, rng).scores
    texts = values_as_text(scores)
    if not any(scores[name].weight for name in texts):
        raise ConfigError(f"{args.egs}: the supervision has no weight")
    warn_of_failures(scores)
    for name, text in texts.items():
        frames = scores[name].weight
        write_line(f"{_PREFIX} Overall log-probability for '{name}' is {text} per frame, over {frames:g} frames.")
