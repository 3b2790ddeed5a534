"""From recordings of spoken digits to a classifier and its score. Other options go to nnet-train."""

import argparse
import os
import sys
import time
from pathlib import Path

os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # numpy's threads would spin against nnet's

import recordings

import nnet.cli
from nnet.training.ranks import join_job

CONF = Path(__file__).resolve().parents[2] / "conf" / "digits.conf"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("recordings", type=Path, help="the folder of digit_speaker_index.wav files")
    parser.add_argument("--out", type=Path, default=Path("exp/digits"))
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--tuning", action="store_true", help="score on indices 5-9, and leave 0-4 unread")
    args, options = parser.parse_known_args()

    scored = range(5, 10) if args.tuning else range(5)
    paths = [path for path in recordings.find(args.recordings) if recordings.index(path.stem) >= scored.start]
    feats = {path.stem: recordings.mfcc(path) for path in paths}
    test = {key: feats.pop(key) for key in list(feats) if recordings.index(key) in scored}
    recordings.write_tables(args.out / "test", test)
    tables = recordings.write_tables(args.out / "train", feats)

    start = time.perf_counter()
    if status := nnet.cli.run(["train", str(CONF), *tables, f"--out={args.out}", f"--device={args.device}", *options]):
        return status
    if join_job().rank == 0:
        print(f"trained in {time.perf_counter() - start:.1f} s")
        counts = recordings.confusions(args.out / "final.raw", test, args.device)
        print("said \\ heard" + "".join(f"{digit:4}" for digit in range(10)))
        for digit, row in enumerate(counts):
            print(f"{digit:<12}" + "".join(f"{count:4}" for count in row))
        print(f"{counts.trace()}/{counts.sum()} right")
    return 0


if __name__ == "__main__":
    try:
        sys.exit(main())
    except (nnet.NnetError, OSError) as error:
        sys.exit(f"error: {error}")
