"""The options of the chain objective, with Kaldi's names and defaults."""

from __future__ import annotations

from nnet.options import Options, option

_GROUP = "chain objective"


def _weight(default: float, help: str) -> float:
    return option(default, help, at_least=0, group=_GROUP)


class ChainOptions(Options):
    IGNORED_FLAGS = frozenset({"numerator-graph-threads"})

    l2_regularize: float = _weight(0.0, "adds -0.5 times this times the squares of the chain output")
    leaky_hmm_coefficient: float = option(
        1e-5, "the chance of a jump between any two denominator states; often 0.1", above=0, below=1, group=_GROUP
    )
    xent_regularize: float = _weight(0.0, "the weight of output-xent's cross-entropy with the numerator; often 0.1")
    out_of_range_regularize: float = _weight(0.01, "like l2-regularize, for the part of an output beyond +-30")
    apply_deriv_weights: bool = option(True, "scale each frame's derivative by its weight in the egs", group=_GROUP)
    lwf_scale: float = _weight(0.0, "learning without forgetting: the pull towards the egs' __LWF-posteriors")
    lwf_den_scale: float = _weight(0.0, "the same, with as much more of the denominator to balance it")
