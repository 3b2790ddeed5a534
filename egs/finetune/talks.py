"""Fine-tune Vosk's small Korean model on one speaker over a telephone band, and measure what it learns and forgets.

python egs/finetune/talks.py MODEL_DIR CORPUS --out=exp/talks

CORPUS is a copy of the Pansori TEDxKR corpus. This prints character error rates, with spaces ignored.
"""

import argparse
import sys
from collections import defaultdict
from pathlib import Path

import numpy as np
import soundfile

import nnet
from nnet.cli import run

RATE = 16000
RUNS = {"defaults": [], "general": ["--general={out}/general"], "adapt-lm": ["--general={out}/general", "--adapt-lm"]}


def by_phone(samples, rng):
    """300 to 3,400 Hz at half the rate, with noise 20 dB down."""
    samples = samples[: len(samples) // 2 * 2]
    hertz = np.fft.rfftfreq(len(samples), 1 / RATE)
    band = 1 / np.sqrt((1 + (300 / np.maximum(hertz, 1)) ** 8) * (1 + (hertz / 3400) ** 16))
    samples = np.fft.irfft(np.fft.rfft(samples) * band, len(samples) // 2) / 2
    return samples + rng.normal(0, 0.1 * samples.std(), len(samples))


def sentences_by_speaker(corpus):
    """The audio file and the text of each sentence."""
    sentences = defaultdict(list)
    for listing in sorted(corpus.glob("data/*/*/*.trans.txt")):
        for line in listing.read_text("utf-8").splitlines():
            key, text = line.split(" ", 1)
            sentences[listing.parts[-3]].append((listing.with_name(f"{key}.flac"), text.strip()))
    return sentences


def prepare(corpus, speaker, out):
    """`train` and `test` are the speaker's. The other speakers are divided between `others` and `general`."""

    def put(folder, path, samples, rate, text):
        (out / folder).mkdir(parents=True, exist_ok=True)
        soundfile.write(out / folder / f"{path.stem}.wav", samples.clip(-1, 1), rate)
        if folder != "general":
            (out / folder / f"{path.stem}.txt").write_text(text + "\n", "utf-8")

    sentences, rng = sentences_by_speaker(corpus), np.random.default_rng(0)
    own = sentences.pop(speaker)
    for number, (path, text) in enumerate(own):
        folder = "train" if number < len(own) * 7 // 10 else "test"
        put(folder, path, by_phone(soundfile.read(path)[0], rng), RATE // 2, text)
    rest = [each for _, each in sorted(sentences.items()) if len(each) > 10]
    for folder, speakers, count in (("others", rest[::2], 4), ("general", rest[1::2], 9)):
        for said in speakers:
            for path, text in (said[number] for number in rng.choice(len(said), count, replace=False)):
                put(folder, path, soundfile.read(path)[0], RATE, text)


def print_errors(name, model, out):
    rates = (f"{part} {nnet.score(model, out / part).characters.rate:.1f}" for part in ("test", "others"))
    print(f"{name}: {', '.join(rates)}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other options go to nnet-finetune.")
    parser.add_argument("model", type=Path, help="the folder of Vosk's small Korean model")
    parser.add_argument("corpus", type=Path, help="the corpus's folder, which holds data/")
    parser.add_argument("--out", type=Path, default=Path("exp/talks"))
    parser.add_argument("--speaker", default="6rmA7Zic7KCV", help="the name of a folder in data/")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--runs", nargs="+", choices=RUNS, default=list(RUNS))
    args, options = parser.parse_known_args()

    prepare(args.corpus, args.speaker, args.out)
    print_errors("the original", args.model, args.out)
    for seed in args.seeds:
        for name in args.runs:  # adapt-lm shares its folder with general, and so uses that run's training
            tuned = args.out / f"{'general' if RUNS[name] else 'special'}-{seed}"
            flags = [f"--srand={seed}", "--score=false", *(flag.format(out=args.out) for flag in RUNS[name]), *options]
            if status := run(["finetune", *flags, str(args.model), str(args.out / "train"), str(tuned)]):
                sys.exit(status)
            print_errors(f"{name}, seed {seed}", tuned, args.out)


if __name__ == "__main__":
    main()
