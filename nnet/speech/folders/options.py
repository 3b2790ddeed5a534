"""The flags that override a model folder's own settings. Listing them loads none of the code that obeys them."""

from __future__ import annotations

from dataclasses import dataclass

from nnet.speech.options import FlagSet, option


@dataclass(frozen=True)
class IvectorOptions(FlagSet):
    IGNORED = FlagSet.IGNORED | {"use_most_recent_ivector"}  # as ivector-extract-online2 ignores it

    ivector_period: int = option(10, "frames between i-vectors", 1)
    num_gselect: int = option(5, "the most Gaussians that share a frame", 1)
    min_post: float = option(0.025, "drop smaller posteriors", 0, 0.5)
    posterior_scale: float = option(0.1, "what one frame counts for", 0, 1)
    max_count: float = option(0.0, "if positive, the data never counts for more than this against the prior", 0)
    max_remembered_frames: float = option(1000.0, "the most frames that are carried to a speaker's next utterance", 0)
    online_cmvn_iextractor: bool = option(False, "normalise the extractor's features too, not only the GMM's")
    greedy_ivector_extractor: bool = option(False, "estimate every i-vector from the whole utterance")


@dataclass(frozen=True)
class FileOptions(FlagSet):
    """Files to use in place of a folder's own."""

    mfcc_config: str = option("", "a file of MFCC options, in place of the folder's")
    fbank_config: str = option("", "likewise, for filterbank features")
    ivector_extraction_config: str = option("", "an ivector_extractor.conf, in place of the folder's extractor")
    vad_config: str = option("", "a file of compute-vad's options, in place of the folder's")
    mean_vec: str = option("", "the mean of the x-vectors, in place of the folder's mean.vec")
    transform_mat: str = option("", "their transform, in place of the folder's transform.mat")
