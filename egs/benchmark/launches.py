"""What a training step costs the host, on a GPU that does nothing: launches, copies, waits and time.

    python egs/benchmark/launches.py [tdnnf] [--like=opencl] [--steps=100]

Each kernel and each call to cuBLAS is a launch, though on CUDA a whole list of them goes as one graph.
One step in four also updates the natural gradient, whose eigendecompositions are the host's work.
"""

import argparse
import statistics
import time
from collections import Counter
from pathlib import Path
from unittest.mock import patch

import numpy as np

import nnet
from nnet.devices.gpu.counting import CountingDevice
from nnet.optim import fisher
from nnet.optim.fisher import Advance
from nnet.training.step.stepper import Minibatch, Stepper

HERE = Path(__file__).parent
SEQUENCES, FRAMES = 32, 50  # as in `race`


def _never_skewed(spectrum: fisher.Spectrum, rotation: np.ndarray, skewed: bool) -> Advance:
    """The device gives zeros, from which each basis would seem to need repair. With real numbers that is rare."""
    return Advance(spectrum, rotation, False)


@patch.object(fisher, "Advance", _never_skewed)
def measure(name: str, like_cuda: bool, warm_up: int, steps: int) -> tuple[dict[str, list[float]], Counter[str]]:
    """The figures of each step, and the launches of each program in them all."""
    device, rng = CountingDevice(like_cuda), np.random.default_rng(0)
    network = nnet.Network.from_config(HERE / f"{name}.xconfig", device, rng=0)
    left, right = network.context()
    feats = rng.standard_normal((SEQUENCES, left + FRAMES + right, network.dim("input")), np.float32)
    minibatch = Minibatch.from_arrays(feats, rng.integers(network.dim("output"), size=(SEQUENCES, FRAMES)), left)
    stepper = Stepper(network, rng=0)
    for _ in range(warm_up):
        stepper.step(minibatch)
    device.launches.clear()

    def totals() -> dict[str, float]:
        traffic = device.traffic
        return {
            "launches": device.launches.total(),
            "uploads": traffic.uploads,
            "downloads": traffic.downloads,
            "waits for the queue": traffic.synchronizations,
            "waits for early results": traffic.early_waits,
            "host time, ms": 1000 * time.perf_counter(),
        }

    figures: dict[str, list[float]] = {what: [] for what in totals()}
    for _ in range(steps):
        before = totals()
        stepper.step(minibatch)
        for what, total in totals().items():
            figures[what].append(total - before[what])
    return figures, device.launches


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("network", nargs="?", default="tdnnf", choices=["tdnnf", "cnn", "lstm"])
    parser.add_argument("--like", default="cuda", choices=["cuda", "opencl"])
    parser.add_argument("--warm-up", type=int, default=40, help="steps that are not measured")
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--programs", action="store_true", help="list the launches of each program")
    options = parser.parse_args()
    figures, launches = measure(options.network, options.like == "cuda", options.warm_up, options.steps)
    print(f"{'in one step':24}{'median':>9}{'mean':>9}{'most':>9}")
    for what, values in figures.items():
        print(f"{what:24}{statistics.median(values):9.1f}{statistics.mean(values):9.1f}{max(values):9.1f}")
    if options.programs:
        for program, count in launches.most_common():
            print(f"{count / options.steps:9.1f} {program}")


if __name__ == "__main__":
    main()
