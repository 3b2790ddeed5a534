"""The chain (LF-MMI) objective. See docs/chain.md."""

from nnet.objectives.chain.denominator import DenominatorGraph
from nnet.objectives.chain.objective import ChainObjective
from nnet.objectives.chain.options import ChainOptions
from nnet.objectives.chain.supervision import ChainSupervision

__all__ = ["ChainObjective", "ChainOptions", "ChainSupervision", "DenominatorGraph"]
