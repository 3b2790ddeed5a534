"""Tell what kind of file some bytes begin, for errors that say "this is a X, not a Y"."""

from __future__ import annotations

import re

from nnet.errors import FormatError

HEAD_SIZE = 4096  # bytes that are enough to tell any table's kind
FST_MAGIC = b"\xd6\xfd\xb2\x7e"  # OpenFst's

# Of sound files. Those of phones, browsers and videos come last: people often keep a conversion beside one.
CONTAINER_SUFFIXES = (
    *(".m4a", ".m4b", ".aac", ".wma", ".amr", ".3gp", ".webm", ".weba", ".mka", ".wv", ".ape", ".wv1", ".wv2"),
    *(".mp4", ".mov", ".mkv", ".avi"),
)
SOUND_SUFFIXES = (
    *(".wav", ".wave", ".flac", ".ogg", ".oga", ".opus", ".mp3"),
    *(".aif", ".aiff", ".aifc", ".au", ".sph", ".w64", ".rf64", ".caf"),
    *CONTAINER_SUFFIXES,
)

_HEADER = rb"(?:\0B|\xef\xbb\xbf)?\s*"
_MODEL = _HEADER + rb"(?:<TransitionModel>.*</TransitionModel>\s*)?"
_KEY = rb"(?:\xef\xbb\xbf)?\s*[^\x00-\x20]+[ \t]+"

_AUDIO_SUFFIX = rf"\.(?i:{'|'.join(suffix[1:] for suffix in SOUND_SUFFIXES)})"
_AUDIO_PROGRAM = r"(?:sox|ffmpeg|flac|sph2pipe|mpg123|lame|oggdec|opusdec|wav-reverberate|wav-copy)"
_AUDIO_ARCHIVE = "an archive of wav files"
_AUDIO_SCRIPT = "an scp file of audio"
_AUDIO = [
    (rb"(?:RIFF|RIFX|RF64).{4}WAVE", "a wav file"),
    (rb"fLaC", "a FLAC file"),
    (rb"OggS\0", "an Ogg file"),
    (rb"ID3[\2-\4]|\xff[\xfb\xf3\xe3]", "an MP3 file"),
    (rb"NIST_1A\n", "a NIST SPHERE file"),
    (rb"FORM.{4}AIF[FC]", "an AIFF file"),
    (rb".{4}ftypM4A", "an M4A file"),
    (_KEY + rb"RIFF.{4}WAVE", _AUDIO_ARCHIVE),
]

# The first match wins.
_KINDS = [
    (rb"\x1f\x8b", "a gzip file (read it through 'gunzip -c FILE |')"),
    (rb"BZh[1-9]1AY", "a bzip2 file"),
    (rb"\xfd7zXZ", "an xz file"),
    (rb"\x28\xb5\x2f\xfd", "a zstd file"),
    (rb"PK\x03\x04", "a zip file"),
    (rb".{257}ustar", "a tar file"),
    *_AUDIO,
    (rb"\x93NUMPY", "a numpy file"),
    (rb"\x89HDF", "an HDF5 file"),
    (rb"\x89PNG|\xff\xd8\xff", "a picture"),
    (rb"%PDF", "a PDF file"),
    (rb"\x7fELF", "a program"),
    (rb"\x80[\x02-\x05]", "a Python pickle"),
    (FST_MAGIC, "an FST"),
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
    (_KEY + rb"(?:\0B)?" + FST_MAGIC, "an archive of FSTs or lattices"),
    (_KEY + rb"(?:\0B|\[\s|rows=\d)", "an archive"),
    (_HEADER + rb"(?:#[^\n]*\n\s*)*+(?:--[\w-]+=|[\w-]+[ \t]+[\w-]+=)", "config text"),
]


def describe(first_bytes: bytes) -> str | None:
    """The kind of the file, with its article ("a GMM model"), or None if it is not known.

    All acoustic models start with a transition model, so give enough bytes to show what follows it.
    """
    if not first_bytes:
        return "an empty file"
    for pattern, kind in _KINDS:
        if re.match(pattern, first_bytes, re.DOTALL):
            return kind
    if first_line := re.match(_KEY + rb"([^\n\0]+)(?:\n|\Z)", first_bytes):
        location = first_line[1].strip().decode(errors="replace")
        if is_location(location):
            return _AUDIO_SCRIPT if names_audio(location) else "an scp file"
    return None


def may_be_archive(first_bytes: bytes) -> bool:
    """False for most scp files. It is far quicker than a first call of `describe`, which compiles every pattern."""
    return any(mark in first_bytes for mark in (b"\0", b"<", b"[", b"rows=", FST_MAGIC))


def is_archive(kind: str) -> bool:
    """Whether a file that `describe` calls `kind` is an archive of values, and not one of audio."""
    return kind.startswith("an archive") and kind != _AUDIO_ARCHIVE


def is_audio(kind: str) -> bool:
    return kind == _AUDIO_SCRIPT or any(kind == audio for _, audio in _AUDIO)


def is_location(text: str) -> bool:
    """Whether the text looks like the second field of an scp line: `file:offset`, a command or an audio file."""
    return bool(re.search(rf".(?::\d+(?:\[[\d:,]+\])?|\||{_AUDIO_SUFFIX})$", text))


def names_audio(location: str) -> bool:
    """Whether this file or `command |` gives audio, to judge by its name alone."""
    if not location.endswith("|"):
        return bool(re.search(rf"{_AUDIO_SUFFIX}$", location))
    last_command = location[:-1].rpartition("|")[2].strip()
    return bool(re.match(rf"(?:\S*/)?(?:{_AUDIO_PROGRAM}\s|(?:cat|zcat|gunzip)\s.*{_AUDIO_SUFFIX}\b)", last_command))


def table_error(name: str, kind: str, wanted: str) -> FormatError:
    """The error for a file that `describe` calls `kind`, where a table of the form `wanted` should be."""
    if is_audio(kind):
        return audio_error(name, f"audio ({kind})")
    return FormatError(f"{name}: this is {kind}, not {wanted}")


def audio_error(name: str, audio: str = "audio") -> FormatError:
    remedy = "nnet-features makes features from audio, and a model folder takes audio directly"
    return FormatError(f"{name}: this is {audio}, not features; {remedy}")
