"""Train a digit classifier without one speaker, then fine-tune it on a few of that speaker's recordings."""

import argparse
import os
import sys
from pathlib import Path

HERE = Path(__file__).resolve().parent
sys.path.insert(0, str(HERE.parent / "digits"))
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # numpy's threads would spin against nnet's

import recordings  # noqa: E402

import nnet.cli  # noqa: E402


def train(conf: Path, feats: dict, out: Path, *options: str) -> Path:
    tables = recordings.write_tables(out / "train", feats)
    if status := nnet.cli.run(["train", str(conf), *tables, f"--out={out}", *options]):
        sys.exit(status)
    return out / "final.raw"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("recordings", type=Path, help="the folder of digit_speaker_index.wav files")
    parser.add_argument("--speaker", default="nicolas")
    parser.add_argument("--examples", type=int, default=2, help="recordings of each digit to adapt on")
    parser.add_argument("--out", type=Path, default=Path("exp/adapt"))
    parser.add_argument("--device", default="cpu")
    args, options = parser.parse_known_args()

    feats = {path.stem: recordings.mfcc(path) for path in recordings.find(args.recordings)}
    rest = {key: feats.pop(key) for key in list(feats) if recordings.speaker(key) == args.speaker}
    few = {key: rest.pop(key) for key in list(rest) if 0 <= recordings.index(key) - 5 < args.examples}
    if not (feats and few and rest):
        sys.exit(f"error: {args.recordings} needs other speakers, and several recordings of '{args.speaker}'")

    options.append(f"--device={args.device}")
    general = train(HERE.parents[1] / "conf" / "digits.conf", feats, args.out / "general", *options)
    options.append(f"--model={general}")
    adapted = train(HERE / "adapt.conf", few, args.out / "adapted", "--keep-batchnorm-stats=false", *options)
    kept = train(HERE / "adapt.conf", few, args.out / "kept", *options)

    def right(model: Path) -> int:
        return recordings.confusions(model, rest, args.device).trace()

    print(f"before: {right(general)}/{len(rest)} right")
    print(f"after {len(few)} recordings: {right(adapted)}/{len(rest)} right, with new batch-norm statistics")
    print(f"keeping the old statistics: {right(kept)} right")


if __name__ == "__main__":
    try:
        main()
    except (nnet.NnetError, OSError) as error:
        sys.exit(f"error: {error}")
