"""Train the digit x-vector network with an additive-margin softmax, and score it."""

import argparse
import os
import sys
from pathlib import Path

HERE = Path(__file__).resolve().parent
sys.path.insert(0, str(HERE.parent / "digits"))
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # numpy's threads would spin against nnet's

import recordings  # noqa: E402

import nnet  # noqa: E402


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("recordings", type=Path, help="the folder of digit_speaker_index.wav files")
    parser.add_argument("--torch", action="store_true", help="train through PyTorch")
    parser.add_argument("--num-epochs", type=int, default=8)
    parser.add_argument("--srand", type=int, default=0)
    parser.add_argument("--out", type=Path, default=Path("exp/margin_softmax"))
    args = parser.parse_args()
    if args.torch:
        from with_torch import train
    else:
        from with_objective import train

    feats = {path.stem: recordings.mfcc(path) for path in recordings.find(args.recordings)}
    test = {key: feats.pop(key) for key in list(feats) if recordings.index(key) < 5}
    network = nnet.Network.from_config(HERE / "network.xconfig", rng=args.srand)
    train(network, list(feats.values()), [recordings.digit(key) for key in feats], args.num_epochs, args.srand)

    args.out.mkdir(parents=True, exist_ok=True)
    network.write(args.out / "final.raw")
    print(f"{recordings.confusions(args.out / 'final.raw', test, 'cpu').trace()}/{len(test)} right")


if __name__ == "__main__":
    try:
        main()
    except (nnet.NnetError, OSError) as error:
        sys.exit(f"error: {error}")
