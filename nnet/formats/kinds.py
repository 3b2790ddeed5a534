"""Tell what kind of file some bytes begin, for errors that say "this is a X, not a Y"."""

from __future__ import annotations

import re

_HEADER = rb"(?:\0B|\xef\xbb\xbf)?\s*"
_MODEL = _HEADER + rb"(?:<TransitionModel>.*</TransitionModel>\s*)?"
_KEY = rb"(?:\xef\xbb\xbf)?\s*[^\x00-\x20]+[ \t]+"

# The first match wins.
_KINDS = [
    (rb"\x1f\x8b", "a gzip file (read it through 'gunzip -c FILE |')"),
    (rb"BZh[1-9]1AY", "a bzip2 file"),
    (rb"\xfd7zXZ", "an xz file"),
    (rb"\x28\xb5\x2f\xfd", "a zstd file"),
    (rb"PK\x03\x04", "a zip file"),
    (rb".{257}ustar", "a tar file"),
    (rb"RIFF.{4}WAVE", "a wav file"),
    (rb"fLaC", "a FLAC file"),
    (rb"\x93NUMPY", "a numpy file"),
    (rb"\x89HDF", "an HDF5 file"),
    (rb"\x89PNG|\xff\xd8\xff", "a picture"),
    (rb"%PDF", "a PDF file"),
    (rb"\x7fELF", "a program"),
    (rb"\x80[\x02-\x05]", "a Python pickle"),
    (rb"\xd6\xfd\xb2\x7e", "an FST"),
    (rb"\xafnnet-checkpoint", "an nnet checkpoint"),
    (rb"\x08[\x01-\x20][\x12\x1a\x22\x28\x32\x3a]", "an ONNX model"),
    (rb"\xff\xfe|\xfe\xff", "UTF-16 text (save it as UTF-8)"),
    (rb"version https://git-lfs", "a Git LFS pointer (fetch the real file with 'git lfs pull')"),
    (_HEADER + rb"(?i:<!doctype html|<html)", "a web page"),
    (_MODEL + rb"<Nnet3>", "an nnet3 model"),
    (_MODEL + rb"<Nnet>\s*<NumComponents>", "an nnet2 model"),
    (_MODEL + rb"<(?:Nnet|AffineTransform|Splice)>", "an nnet1 model"),
    (_MODEL + rb"<(?:DIMENSION|DiagGMM|FullGMM)>", "a GMM model"),
    (_MODEL + rb"<SGMM2?>", "an SGMM model"),
    (_HEADER + rb"<TransitionModel>", "a Kaldi acoustic model"),
    (_HEADER + rb"<Topology>", "an HMM topology"),
    (_HEADER + rb"<IvectorExtractor>", "an i-vector extractor"),
    (_HEADER + rb"<Plda>", "a PLDA model"),
    (_HEADER + rb"ContextDependency ", "a decision tree"),
    (rb"\0B(?:[FD]M|CM[23]?) ", "a single matrix"),
    (rb"\0B[FD]V ", "a single vector"),
    (_HEADER + rb"\[\s", "a single matrix or vector"),
    (_KEY + rb"(?:\0B)?<Nnet3Eg>", "an archive of egs"),
    (_KEY + rb"(?:\0B)?<Nnet3ChainEg>", "an archive of chain egs"),
    (_KEY + rb"(?:\0B)?<Nnet3DiscriminativeEg>", "an archive of discriminative egs"),
    (_KEY + rb"(?:\0B)?<NnetExample>", "an archive of nnet2 egs"),
    (_KEY + rb"(?:\0B)?\xd6\xfd\xb2\x7e", "an archive of FSTs or lattices"),
    (_KEY + rb"RIFF", "an archive of wav files"),
    (_KEY + rb"(?:\0B|\[\s|rows=\d)", "an archive"),
    (_HEADER + rb"(?:#[^\n]*\n\s*)*+(?:--[\w-]+=|[\w-]+[ \t]+[\w-]+=)", "config text"),
    (_KEY + rb"[^\n\0]+(?::\d+(?:\[[\d:,]+\])?|\||\.wav)[ \t\r]*(?:\n|\Z)", "an scp file"),
]


def describe(first_bytes: bytes) -> str | None:
    """The kind of the file, with its article ("a GMM model"), or None if it is not known.

    What follows a transition model is recognised too, since that is where acoustic models differ.
    """
    if not first_bytes:
        return "an empty file"
    return next((kind for pattern, kind in _KINDS if re.match(pattern, first_bytes, re.DOTALL)), None)
