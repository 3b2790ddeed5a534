"""Trains a small network with Kaldi. Run as a script, it remakes tests/data/training/step."""

import os
import subprocess
from pathlib import Path

import numpy as np

from nnet.formats.egs import NnetIo
from nnet.formats.sparse import SparseMatrix
from nnet.formats.tables.table import TableWriter

STORED = Path(__file__).parents[1] / "data" / "training" / "step"

CONFIG = """
input-node name=input dim=4
input-node name=ivector dim=2
component name=first type=NaturalGradientAffineComponent input-dim=6 output-dim=7 max-change=0.05 l2-regularize=0.1
component-node name=first component=first input=Append(input, ReplaceIndex(ivector, t, 0))
component name=tanh type=TanhComponent dim=7
component-node name=tanh component=tanh input=first
component name=norm type=BatchNormComponent dim=7
component-node name=norm component=norm input=tanh
component name=tdnn type=TdnnComponent input-dim=7 output-dim=5 time-offsets=-1,1 l2-regularize=0.05
component-node name=tdnn component=tdnn input=norm
component name=scores type=LogSoftmaxComponent dim=5
component-node name=scores component=scores input=tdnn
output-node name=output input=scores
component name=side type=AffineComponent input-dim=7 output-dim=2 learning-rate-factor=0.5
component-node name=side component=side input=Offset(norm, -1)
output-node name=side-output input=side objective=quadratic
"""

RUNS = {
    "plain": [],
    "momentum": ["--momentum=0.7", "--max-param-change=0.03"],
    "decay": ["--l2-regularize-factor=3", "--batchnorm-stats-scale=0.5", "--max-param-change=0"],
    "backstitch": ["--backstitch-training-scale=0.3", "--max-param-change=0.1"],
    "limits": ["--optimization.min-deriv-time=1", "--optimization.max-deriv-time-relative=-1"],
}


def io(name, times, values):
    return NnetIo(name, np.array([(0, t, 0) for t in times], np.int32), values)


def write_egs(wspecifier, count, seed=0):
    """Single examples, with one or two weighted labels in a frame."""
    rng = np.random.default_rng(seed)
    with TableWriter(wspecifier, "example") as table:
        for number in range(count):
            labels = [sorted(rng.choice(5, rng.integers(1, 3), replace=False)) for _ in range(4)]
            soft = SparseMatrix.from_rows([[(label, rng.uniform(0.2, 1)) for label in row] for row in labels], 5)
            table[f"eg{number}"] = [
                io("input", range(-1, 5), rng.standard_normal((6, 4))),
                io("ivector", [0], rng.standard_normal((1, 2))),
                io("output", range(4), soft),
                io("side-output", range(4), rng.standard_normal((4, 2))),
            ]


def make(kaldi, folder, seed=0):
    """start.raw and merged.egs; then a model and a log for each of RUNS, and the log of nnet3-compute-prob."""

    def run(*args, **options):
        return kaldi(*args, cwd=folder, **options)

    write_egs(f"ark:{folder}/single.egs", 3 * 16, seed)
    run("nnet3-merge-egs", "--minibatch-size=3", "ark:single.egs", "ark:merged.egs")
    (folder / "single.egs").unlink()
    run("nnet3-init", f"--srand={seed}", "-", "start.raw", input=CONFIG.encode())
    run("nnet3-copy", "--learning-rate=0.01", "start.raw", "start.raw")
    logs = {}
    for name, flags in RUNS.items():
        logs[name] = run("nnet3-train", "--use-gpu=no", *flags, "start.raw", "ark:merged.egs", f"{name}.raw")
    logs["prob"] = run("nnet3-compute-prob", "plain.raw", "ark:merged.egs")
    logs["prob-batch"] = run("nnet3-compute-prob", "--batchnorm-test-mode=false", "plain.raw", "ark:merged.egs")
    for name, done in logs.items():
        lines = [line for line in done.stderr.decode().splitlines(True) if "Overall" in line or "enforced" in line]
        (folder / f"{name}.txt").write_text("".join(line.partition(") ")[2] for line in lines))


if __name__ == "__main__":
    programs = Path(os.environ["KALDI_BIN"].split(":")[0])
    STORED.mkdir(exist_ok=True)
    make(
        lambda name, *args, **how: subprocess.run([programs / name, *args], capture_output=True, check=True, **how),
        STORED,
    )
