"""The options of `stream`, `compute` and `embed`, with the defaults of nnet3-compute and nnet3-xvector-compute."""

from __future__ import annotations

from nnet.errors import ConfigError
from nnet.limits import MAX_CONTEXT
from nnet.options import Options, option


class StreamOptions(Options):
    """Which rows are output, and how they are scaled."""

    frame_subsampling_factor: int = option(
        1, "output one frame in this many; 3 for most chain models", at_least=1, at_most=MAX_CONTEXT
    )
    acoustic_scale: float = option(1.0, "multiply the output by this")
    apply_exp: bool = option(False, "output the exponential")
    use_priors: bool = option(False, "subtract the log priors of a .mdl")
    node: str = option("output", "the node to output, which may be any inner one")


class ComputeOptions(StreamOptions):
    """A stream's options, and how an utterance is cut into chunks."""

    frames_per_chunk: int = option(50, "frames of input that are computed together, apart from context", at_least=1)
    extra_left_context: int = option(
        0, "frames before each chunk, beyond what the network needs; for recurrences", at_least=0, at_most=MAX_CONTEXT
    )
    extra_right_context: int = option(0, "frames after each chunk, likewise", at_least=0, at_most=MAX_CONTEXT)
    extra_left_context_initial: int = option(
        -1, "if not negative, the extra left context of the first chunk", at_least=-1, at_most=MAX_CONTEXT
    )
    extra_right_context_final: int = option(
        -1, "if not negative, the extra right context of the last chunk", at_least=-1, at_most=MAX_CONTEXT
    )
    online_ivector_period: int = option(
        0, "frames between the rows of --online-ivectors", at_least=0, at_most=MAX_CONTEXT
    )


class EmbedOptions(Options):
    chunk_size: int = option(
        -1, "average the embeddings of chunks of this many frames; -1 is the whole utterance", at_least=-1
    )
    min_chunk_size: int = option(100, "the fewest frames in a chunk", at_least=1, at_most=MAX_CONTEXT)
    pad_input: bool = option(True, "pad a shorter chunk by repeating its ends; if false, skip it")
    node: str = option("output", "the node to output, which may be any after the pooling")

    def check(self) -> None:
        if self.chunk_size == 0:
            raise ConfigError("--chunk-size=0: expected a positive number, or -1 for the whole utterance")
