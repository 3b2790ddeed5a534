"""The Free Spoken Digit Dataset: files named digit_speaker_index.wav, at 8 kHz."""

import re
import wave
from pathlib import Path

import numpy as np

import nnet
from nnet.errors import import_extra

CONTEXT = 8  # frames that the network of conf/digits.conf needs on each side of those that it pools
MIN_FRAMES = 25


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


def samples(path: Path) -> np.ndarray:
    try:
        with wave.open(str(path)) as file:
            if file.getparams()[:3] != (1, 2, 8000) or file.getnframes() < 200:
                raise wave.Error("expected at least 25 ms of 16-bit mono at 8 kHz")
            return np.frombuffer(file.readframes(file.getnframes()), "<i2").astype(np.float32)
    except (wave.Error, EOFError, ValueError) as cause:
        raise nnet.FormatError(f"{path}: {cause or 'the file is cut short'}") from None


def mfcc(path: Path) -> np.ndarray:
    """With the ends repeated, so that the pooling covers every frame."""
    fbank = import_extra("kaldi_native_fbank", "audio")
    options = fbank.MfccOptions()
    options.frame_opts.samp_freq, options.frame_opts.dither, options.frame_opts.snip_edges = 8000, 0, False
    options.num_ceps, options.mel_opts.num_bins, options.mel_opts.high_freq = 23, 23, 3800
    extractor = fbank.OnlineMfcc(options)
    extractor.accept_waveform(8000, samples(path).tolist())
    extractor.input_finished()
    frames = np.array([extractor.get_frame(number) for number in range(extractor.num_frames_ready)], np.float32)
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
