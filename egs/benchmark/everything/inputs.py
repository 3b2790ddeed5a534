"""The files and arrays that the jobs take, made from a model folder and some recordings."""

import os
import shutil
import wave
from functools import cached_property
from pathlib import Path

import numpy as np

import nnet
from nnet.speech import Recording


class Inputs:
    """The files are in `scratch`: 16-bit WAVs at the model's rate, which every peer can read, and their tables."""

    def __init__(self, model: Path, recordings: list[Recording], scratch: Path) -> None:
        self.model, self.scratch, self.out = model, scratch, scratch / "out"
        self.folder = nnet.read_folder(model, dither=0)
        self.rate, self.subsampling = self.folder.sample_rate, self.folder.frame_subsampling_factor
        self.corpus = scratch / "corpus"
        self.corpus.mkdir(parents=True)
        self.samples = [self._add(recording, f"{number:06}") for number, recording in enumerate(recordings)]
        self.wavs = sorted(self.corpus.glob("*.wav"))
        self.wav_scp = self.write("wav.scp", [f"{path.stem} {path}" for path in self.wavs])
        self.spk2utt = self.write("spk2utt", [f"{path.stem} {path.stem}" for path in self.wavs])
        self.seconds = sum(map(len, self.samples)) / self.rate

    def _add(self, recording: Recording, key: str) -> np.ndarray:
        sound = recording.read()
        samples = self.folder.resample(sound.samples, sound.rate).round().clip(-32768, 32767).astype(np.int16)
        self.write_wav(self.corpus / f"{key}.wav", samples)
        if (transcript := Path(recording.source).with_suffix(".txt")).exists():
            shutil.copy(transcript, self.corpus / f"{key}.txt")
        return samples

    def write(self, name: str, lines: list[str]) -> Path:
        (self.scratch / name).write_text("".join(f"{line}\n" for line in lines), encoding="utf-8")
        return self.scratch / name

    def write_wav(self, path: Path, samples: np.ndarray) -> None:
        with wave.open(os.fspath(path), "wb") as file:
            file.setparams((1, 2, self.rate, 0, "NONE", ""))
            file.writeframes(samples.tobytes())

    def write_table(self, name: str, matrices: list[np.ndarray]) -> str:
        table = f"ark:{self.scratch / name}"
        with nnet.TableWriter(table) as writer:
            for path, matrix in zip(self.wavs, matrices):
                writer[path.stem] = matrix
        return table

    def clear_output(self) -> None:
        for path in self.scratch.glob("out*"):
            shutil.rmtree(path) if path.is_dir() else path.unlink()

    @cached_property
    def utterances(self) -> list[tuple[np.ndarray, np.ndarray]]:
        """The features and online i-vectors of each recording."""
        return [self.folder.inputs(path) for path in self.wavs]

    @cached_property
    def feats(self) -> str:
        return self.write_table("feats.ark", [feats for feats, _ in self.utterances])
