"""A small job with everything that has state: natural gradient, momentum, dropout, batch-norm and averaging."""

import numpy as np
from support.kaldi_training_runs import io

import nnet
from nnet.formats.sparse import SparseMatrix
from nnet.objectives.framewise import Framewise
from nnet.training.data.dataset import Arrays, Dataset
from nnet.training.data.table_source import TableSource
from nnet.training.options import TrainOptions

NETWORK = """
input name=input dim=3
relu-batchnorm-dropout-layer name=hidden input=Append(-1,0,1) dim=12 l2-regularize=0.01
linear-component name=narrow dim=6 orthonormal-constraint=-1
output-layer name=output dim=2
"""

QUICK = {"num_epochs": 4, "minibatch_size": 4, "frames_per_chunk": 16, "learning_rate": 0.01}

CONF = f"""
--feats=ark:feats.ark
--targets=ark:labels.ark
--num-epochs=3
--minibatch-size=4
--frames-per-chunk=16
--learning-rate=0.01
--final-learning-rate=0.002
--momentum=0.5
--dropout-schedule=0,0.2@0.5,0
--average-last=2
{NETWORK}
"""


# Runs nnet-train, and sends itself a signal at the given call of the given function.
SIGNALLED = """
import itertools, os, signal, sys
import nnet.cli
from nnet.training.step.stepper import Stepper

name, where, when = sys.argv[1:4]
owner, where = {"step": (Stepper, "submit"), "replace": (os, "replace")}[where]
calls = itertools.count(1)
original = getattr(owner, where)

def counted(*args):
    if next(calls) == int(when):
        os.kill(os.getpid(), signal.Signals[name])
    return original(*args)

setattr(owner, where, counted)
sys.exit(nnet.cli.main(["train", *sys.argv[4:]]))
"""


def data(count=24, seed=0):
    """A frame's label is the sign of the next frame's first feature, or of its own at the end."""
    rng = np.random.default_rng(seed)
    feats = {f"utt{n:03}": rng.standard_normal((rng.integers(1, 40), 3)).astype(np.float32) for n in range(count)}
    return feats, {key: (np.append(x[1:, 0], x[-1, 0]) > 0).astype(np.int32) for key, x in feats.items()}


def source(network, feats, labels, **options):
    dataset = Dataset(Arrays(feats, "feats"), {"output": Arrays(labels, "targets")})
    return TableSource(network, dataset, Framewise.of(network).criteria, TrainOptions(**options))


def write_table(path, values, kind="matrix"):
    with nnet.TableWriter(f"ark:{path}", kind) as table:
        for key, value in values.items():
            table[key] = value
    return f"ark:{path}"


def write(folder, count=24):
    feats, labels = data(count)
    write_table(folder / "feats.ark", feats)
    write_table(folder / "labels.ark", labels, "ints")
    (folder / "toy.conf").write_text(CONF)
    return folder / "toy.conf"


def write_egs(path, count, first=0, dim=3):
    """Of 4 or 6 frames. The last feature is the example's number, in thousandths."""
    rng = np.random.default_rng(first)
    with nnet.TableWriter(f"ark:{path}", "example") as table:
        for number in range(first, first + count):
            length = 6 if number % 3 else 4
            x = rng.standard_normal((length + 2, dim))
            x[:, -1] = number / 1000
            labels = SparseMatrix.one_hot(x[2:, 0] > 0, 2)
            table[f"eg{number}"] = [io("input", range(-1, length + 1), x), io("output", range(length), labels)]


def accuracy(network):
    feats, labels = data(seed=1)
    return np.concatenate([network.compute(x).argmax(axis=1) == labels[key] for key, x in feats.items()]).mean()
