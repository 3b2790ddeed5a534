"""Merged egs for the model, cut from the recordings. Each frame's label is the pdf that the model likes best."""

import numpy as np
from inputs import Inputs

import nnet
from nnet.formats.chain_egs import ChainExample, ChainOutput, StoredSupervision
from nnet.formats.egs import NnetIo
from nnet.formats.fst import Fst, write_fst
from nnet.formats.sparse import SparseMatrix

OUTPUTS, SEQUENCES = 50, 16  # of a chunk, and of a minibatch


def _indexes(sequences: int, times: range) -> np.ndarray:
    return np.array([(n, t, 0) for n in range(sequences) for t in times], np.int32)


def _minibatches(data: Inputs):
    """The inputs, and the labels [sequence, frame]. The audio repeats to fill the last minibatch."""
    network, step = data.folder.network, data.subsampling
    (left, right), ivector = network.context(), data.utterances[0][1][-1]
    feats = np.concatenate([feats for feats, _ in data.utterances])
    labels = network.compute(feats, ivector, frame_subsampling_factor=step).argmax(axis=1)
    times = range(-left, OUTPUTS * step + right)
    for first in range(0, len(labels), OUTPUTS * SEQUENCES):
        starts = first + OUTPUTS * np.arange(SEQUENCES)[:, None]
        inputs = [
            NnetIo("input", _indexes(SEQUENCES, times), feats.take((starts * step + times).ravel(), 0, mode="wrap")),
            NnetIo("ivector", _indexes(SEQUENCES, range(1)), np.tile(ivector, (SEQUENCES, 1))),
        ]
        yield inputs, labels.take(starts + np.arange(OUTPUTS), mode="wrap")


def _written(data: Inputs, kind: str, examples: list) -> str:
    with nnet.TableWriter(table := f"ark:{data.scratch / kind}.ark", kind) as writer:
        for number, example in enumerate(examples):
            writer[f"batch{number}"] = example
    return table


def labelled_egs(data: Inputs) -> str:
    indexes, pdfs = _indexes(SEQUENCES, range(OUTPUTS)) * [1, data.subsampling, 1], data.folder.network.dim("output")
    examples = [
        [*inputs, NnetIo("output", indexes, SparseMatrix.one_hot(labels.ravel(), pdfs))]
        for inputs, labels in _minibatches(data)
    ]
    return _written(data, "example", examples)


def chain_egs(data: Inputs) -> str:
    """Constrained supervision, with one path."""
    indexes = np.array([(n, t * data.subsampling, 0) for t in range(OUTPUTS) for n in range(SEQUENCES)], np.int32)
    states, examples = np.arange(OUTPUTS * SEQUENCES), []
    for inputs, labels in _minibatches(data):
        arcs = states, labels.ravel() + 1, labels.ravel() + 1, 0 * states, states + 1
        path = Fst.from_arcs(0, [*[np.inf] * len(states), 0], *arcs)
        supervision = StoredSupervision(1.0, SEQUENCES, OUTPUTS, data.folder.network.dim("output"), [path])
        examples.append(ChainExample(inputs, [ChainOutput("output", indexes, supervision)]))
    return _written(data, "chain", examples)


def denominator(data: Inputs) -> str:
    """A random graph of the usual size: a state for each pdf, with eight arcs."""
    pdfs = data.folder.network.dim("output")
    source = np.arange(pdfs).repeat(8)
    target = np.random.default_rng(0).permutation(source)
    costs = np.full(len(source), np.log(8))
    graph = Fst.from_arcs(0, np.zeros(pdfs), source, target + 1, target + 1, costs, target)
    write_fst(path := data.scratch / "den.fst", graph)
    return str(path)
