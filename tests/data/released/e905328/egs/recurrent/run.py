"""An LSTM learns to name the last symbol that it saw, through gaps that no fixed window covers."""

import argparse

import numpy as np

import nnet

SYMBOLS, FRAMES = 4, 60
LAYERS = {
    "window of 5 frames": "relu-layer name=window input=Append(-4,-3,-2,-1,0) dim=32",
    "LSTM": "fast-lstm-layer name=lstm cell-dim=32 delay=-1",
}


def sequences(count: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """A symbol is shown in the first frame, and then in one frame in ten. The other frames are zero."""
    symbols, shown = rng.integers(SYMBOLS, size=(count, FRAMES)), rng.random((count, FRAMES)) < 0.1
    shown[:, 0] = True
    last_shown = np.maximum.accumulate(np.arange(FRAMES) * shown, axis=1)
    return np.eye(SYMBOLS)[symbols] * shown[..., None], np.take_along_axis(symbols, last_shown, axis=1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--srand", type=int, default=0)
    args = parser.parse_args()

    rng = np.random.default_rng(args.srand)
    training, (feats, labels) = sequences(512, rng), sequences(100, rng)
    for name, layer in LAYERS.items():
        config = f"input name=input dim={SYMBOLS}\n{layer}\noutput-layer name=output dim={SYMBOLS}"
        network = nnet.Network.from_config(config, args.device, rng)
        rates = {"learning_rate": 0.002, "final_learning_rate": 0.0002}
        nnet.train(network, *training, num_epochs=15, minibatch_size=32, srand=args.srand, **rates)
        answers = [network.compute(sequence, frames_per_chunk=FRAMES).argmax(axis=1) for sequence in feats]
        print(f"{name}: {(answers == labels).mean():.1%} of frames right")


if __name__ == "__main__":
    main()
