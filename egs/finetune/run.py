"""Teach Vosk's small Korean model to hear English digits as the Korean words that are borrowed from them.

python egs/finetune/run.py MODEL_DIR RECORDINGS --out=exp/finetune
"""

import argparse
import csv
import sys
from pathlib import Path

from nnet.cli import run

WORDS = ["제로", "원", "투", "쓰리", "포", "파이브", "식스", "세븐", "에이트", "나인"]  # the model spells the last
TEST, TRAIN = range(5), range(5, 20)  # the indices of the recordings


def write_manifest(path, recordings, indices, digits):
    with path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["audio", "text", "speaker"])
        for audio in sorted(recordings.glob("[0-9]_*_*.wav")):
            digit, speaker, index = audio.stem.split("_")
            if int(index) in indices and int(digit) in digits:
                writer.writerow([audio.resolve(), WORDS[int(digit)], speaker])


def nnet(*arguments):
    if status := run([str(argument) for argument in arguments]):
        sys.exit(status)


def main():
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other options go to nnet-finetune.")
    parser.add_argument("model", type=Path, help="the folder of Vosk's small Korean model")
    parser.add_argument("recordings", type=Path, help="the Free Spoken Digit Dataset's recordings/")
    parser.add_argument("--out", type=Path, default=Path("exp/finetune"))
    args, options = parser.parse_known_args()

    train, test, grammar, tuned = (args.out / name for name in ("train.csv", "test.csv", "grammar.txt", "tuned"))
    args.out.mkdir(parents=True, exist_ok=True)
    write_manifest(train, args.recordings, TRAIN, digits=range(10))
    write_manifest(test, args.recordings, TEST, digits=range(9))
    grammar.write_text("\n".join(WORDS[:9]) + "\n", encoding="utf-8")

    nnet("finetune", f"--grammar={grammar}", *options, args.model, train, tuned)
    for name, folder in (("before", args.model), ("after", tuned)):
        print(f"{name}, with the grammar:", end=" ", flush=True)
        nnet("score", f"--grammar={grammar}", folder, test)
        print(f"{name}, with the full language model:", end=" ", flush=True)
        nnet("score", folder, test)


if __name__ == "__main__":
    main()
