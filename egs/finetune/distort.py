"""Pass recordings through a bad channel: faster, band-limited, with echoes and noise.

python egs/finetune/distort.py IN_DIR OUT_DIR

IN_DIR has WAV files, with a .txt beside each. The channel is the same for all of them.
"""

import shutil
import sys
import zlib
from pathlib import Path

import numpy as np
import soundfile

from nnet.speech.resample import resample

SPEED = 1.15
BAND = 500, 2500  # in Hz
ECHOES = {0.0: 1.0, 0.035: 0.5, 0.09: 0.3}  # the gain at each delay in seconds
SIGNAL_TO_NOISE = 12  # in dB


def distort(samples, rate, rng):
    samples = resample(samples, round(rate * SPEED), rate)
    size = 2 * len(samples)  # room for the echoes
    hertz = np.fft.rfftfreq(size, 1 / rate)
    band = (hertz / BAND[0]) ** 2 / np.sqrt((1 + (hertz / BAND[0]) ** 4) * (1 + (hertz / BAND[1]) ** 8))
    room = sum(gain * np.exp(-2j * np.pi * hertz * delay) for delay, gain in ECHOES.items())
    samples = np.fft.irfft(np.fft.rfft(samples, size) * band * room)[: len(samples)]
    return samples + rng.normal(0, samples.std() / 10 ** (SIGNAL_TO_NOISE / 20), len(samples))


def main(source, target):
    target.mkdir(parents=True, exist_ok=True)
    for path in sorted(source.glob("*.wav")):
        samples, rate = soundfile.read(path)
        rng = np.random.default_rng(zlib.crc32(path.name.encode()))
        soundfile.write(target / path.name, distort(samples, rate, rng).clip(-1, 1), rate)
        shutil.copy(path.with_suffix(".txt"), target)


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
