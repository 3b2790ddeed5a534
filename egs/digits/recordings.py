"""The Free Spoken Digit Dataset: files named digit_speaker_index.wav, at 8 kHz."""

import re
from pathlib import Path

import numpy as np

import nnet
from nnet.speech import Features, MfccOptions

CONTEXT = 8  # frames that the network of conf/digits.conf needs on each side of those that it pools
MIN_FRAMES = 25
FEATURES = Features(MfccOptions(sample_frequency=8000, dither=0, snip_edges=False, num_ceps=23, high_freq=3800))


def find(folder: Path) -> list[Path]:
    paths = sorted(path for path in folder.glob("*.wav") if re.fullmatch(r"\d_[^_\s]+_\d+", path.stem))
    if not paths:
        raise nnet.FormatError(f"{folder}: there are no files named digit_speaker_index.wav")
    return paths


def digit(key: str) -> int:
    return int(key[0])


def speaker(key: str) -> str:
    return key.split("_")[1]


def index(key: str) -> int:
    return int(key.split("_")[2])


def mfcc(path: Path) -> np.ndarray:
    """With the ends repeated, so that the pooling covers every frame."""
    frames = FEATURES.compute(path)
    if not len(frames):
        raise nnet.FormatError(f"{path}: there is no sound in it")
    return np.pad(frames, ((CONTEXT, CONTEXT), (0, 0)), "edge")


def write_tables(stem: Path, feats: dict[str, np.ndarray]) -> list[str]:
    """STEM-feats.ark and STEM-labels.txt, and the flags that train on them."""
    tables = f"ark:{stem}-feats.ark", f"ark,t:{stem}-labels.txt"
    stem.parent.mkdir(parents=True, exist_ok=True)
    with nnet.TableWriter(tables[0]) as matrices, nnet.TableWriter(tables[1], "ints") as labels:
        for key, matrix in feats.items():
            matrices[key], labels[key] = matrix, [digit(key)]
    return [f"--feats={tables[0]}", f"--targets={tables[1]}"]


def confusions(model: Path, feats: dict[str, np.ndarray], device: str) -> np.ndarray:
    """How often each digit (a row) is heard as each (a column)."""
    network, counts = nnet.read(model, device), np.zeros((10, 10), int)
    for key, matrix in feats.items():
        counts[digit(key), network.embed(matrix, min_chunk_size=MIN_FRAMES).argmax()] += 1
    return counts
