"""The options of nnet-adapt-lm."""

from __future__ import annotations

from nnet.options import Options, option


class AdaptLmOptions(Options):
    text_weight: float = option(0.5, "the text's share of the language model, if it is long", above=0, below=1)
    text_order: int = option(3, "the longest n-gram that is counted in the text", at_least=1, at_most=5)
