"""The options that override a model folder's own settings. Listing them loads none of the code that obeys them."""

from __future__ import annotations

from pathlib import Path

from nnet.errors import ConfigError
from nnet.limits import MAX_CONTEXT
from nnet.options import Options, option
from nnet.runtime.options import EmbedOptions
from nnet.speech.features.options import FEATURE_TYPES
from nnet.speech.features.vad import VadOptions
from nnet.speech.ivectors.options import IvectorOptions


class FileOptions(Options):
    """Files to use in place of a folder's own."""

    mfcc_config: Path | None = option(None, "a file of MFCC options, in place of the folder's")
    fbank_config: Path | None = option(None, "a file of filterbank options, in place of the folder's")
    online_pitch_config: Path | None = option(None, "a file of pitch options, in place of the folder's")
    ivector_extraction_config: Path | None = option(None, "an ivector_extractor.conf, in place of the folder's")
    vad_config: Path | None = option(None, "a file of compute-vad's options, in place of the folder's")
    mean_vec: Path | None = option(None, "the mean of the x-vectors, in place of the folder's mean.vec")
    transform_mat: Path | None = option(None, "the x-vectors' transform, in place of the folder's transform.mat")

    def check(self) -> None:
        if self.mfcc_config and self.fbank_config:
            raise ConfigError("--mfcc-config cannot go with --fbank-config")

    @property
    def feature_type(self) -> str | None:
        return "mfcc" if self.mfcc_config else "fbank" if self.fbank_config else None


class XvectorOptions(EmbedOptions):
    """The steps of extract_xvectors.sh, with its defaults."""

    chunk_size: int = option(10_000, "average the embeddings of chunks of so many frames; -1 is the most", at_least=-1)
    min_chunk_size: int = option(25, "the fewest frames in a chunk", at_least=1, at_most=MAX_CONTEXT)
    cmn_window: int = option(300, "subtract the mean of this many frames around each; 0 for none", at_least=0)
    vad: bool = option(True, "use only the frames that are loud enough to be speech")
    whiten: bool = option(False, "subtract mean.vec, multiply by transform.mat, and normalise the length")
    normalize_length: bool = option(True, "with --whiten, make the length the square root of the dimension")


FRONT_END_OPTIONS = (*FEATURE_TYPES.values(), IvectorOptions, FileOptions)
XVECTOR_OPTIONS = (XvectorOptions, VadOptions)
