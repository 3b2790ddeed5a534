"""The jobs whose cost is predicted. Each is a function that does some units: minibatches, or 100,000 frames each."""

import time
from pathlib import Path

import numpy as np

import nnet
from nnet.formats.chain_egs import ChainExample, ChainOutput, StoredSupervision
from nnet.formats.egs import NnetIo
from nnet.formats.fst import Fst, write_fst
from nnet.formats.sparse import SparseMatrix
from nnet.objectives.chain import ChainOptions
from nnet.training.data.chain_egs import ChainEgs
from nnet.training.data.egs import OrdinaryEgs, read_egs
from nnet.training.step.options import StepOptions
from nnet.training.step.stepper import Stepper

HERE = Path(__file__).parent
SEQUENCES, FRAMES = 128, 50
CHAIN_CONTEXT, CHAIN_SUBSAMPLING = 41, 3
STATES, ARCS, PHONES_IN_CHUNK = 3600, 96_000, 24  # of the made-up denominator, and of each numerator
COPIES = 8  # of the minibatch, in the archive whose reading is timed


def load(name, device):
    folder = HERE if name.startswith("chain") else HERE.parent
    return nnet.Network.from_config(folder / f"{name}.xconfig", device, rng=0)


def indexes(times, by_frame=False):
    grid = np.stack(np.broadcast_arrays(np.arange(SEQUENCES)[:, None], np.array(times), 0), axis=-1)
    return (grid.swapaxes(0, 1) if by_frame else grid).reshape(-1, 3).astype(np.int32)


def features(network, times, rng):
    values = rng.standard_normal((SEQUENCES * len(times), network.dim("input")), np.float32)
    return NnetIo("input", indexes(times), values)


def ordinary_example(network, rng, is_whole_utterance):
    """A speaker's network gets 200 frames and one label, if it is given whole utterances."""
    left, right = network.context()
    inputs, outputs = (range(200), range(1)) if is_whole_utterance else (range(-left, FRAMES + right), range(FRAMES))
    classes = network.dim("output")
    labels = SparseMatrix.one_hot(rng.integers(classes, size=SEQUENCES * len(outputs)), classes)
    return [features(network, inputs, rng), NnetIo("output", indexes(outputs), labels)]


def denominator(pdfs, rng):
    source, labels = np.arange(ARCS) % STATES, 1 + np.arange(ARCS) % pdfs
    costs = np.full(ARCS, np.log(ARCS / STATES))
    return Fst.from_arcs(0, np.zeros(STATES), source, labels, labels, costs, rng.integers(STATES, size=ARCS))


def numerator(pdfs, rng):
    """A line of states, each with a loop."""
    source = np.arange(PHONES_IN_CHUNK).repeat(2)
    labels, destination = rng.integers(1, pdfs + 1, len(source)), source + np.tile([0, 1], PHONES_IN_CHUNK)
    final = np.append(np.full(PHONES_IN_CHUNK, np.inf), 0)
    return Fst.from_arcs(0, final, source, labels, labels, np.zeros(len(source)), destination)


def chain_example(network, rng):
    pdfs, length = network.dim("output"), FRAMES * CHAIN_SUBSAMPLING
    graphs = tuple(numerator(pdfs, rng) for _ in range(SEQUENCES))
    supervision = StoredSupervision(1.0, SEQUENCES, FRAMES, pdfs, graphs, e2e=True)
    output = ChainOutput("output", indexes(range(0, length, CHAIN_SUBSAMPLING), by_frame=True), supervision)
    return ChainExample([features(network, range(-CHAIN_CONTEXT, length + CHAIN_CONTEXT), rng)], [output])


def training(name, device, precision, folder, den_fst=None, chain_egs=None):
    """The job, and the CPU seconds that reading a minibatch took. The chain files are made up unless given."""
    network, rng = load(name.removesuffix("-chunks"), device), np.random.default_rng(0)
    if name.startswith("chain"):
        if not den_fst:
            write_fst(den_fst := folder / "den.fst", denominator(network.dim("output"), rng))
        options = ChainOptions(xent_regularize=0.1, leaky_hmm_coefficient=0.1, l2_regularize=5e-5)
        egs = ChainEgs(network, den_fst, options)
        example = next(nnet.read_table(chain_egs, "chain"))[1] if chain_egs else chain_example(network, rng)
    else:
        egs, example = OrdinaryEgs(network), ordinary_example(network, rng, is_whole_utterance=name == "xvector")
    with nnet.TableWriter(f"ark:{folder}/egs", egs.kind) as table:
        for number in range(COPIES):
            table[f"minibatch{number}"] = example
    for _ in range(2):  # the first time warms the caches
        start = time.process_time()
        for minibatch in read_egs(f"ark:{folder}/egs", egs):  # noqa: B007
            pass
    reading = (time.process_time() - start) / COPIES
    stepper = Stepper(network, StepOptions(precision=precision), 0, egs.objective)

    def train(units):
        for _ in range(units):
            stepper.submit(minibatch)

    return train, reading


def inference(name, device, precision):
    """A unit is 125 utterances of 3 to 13 s. The units make one table, as in a long run of nnet-compute."""
    network, rng = load(name, device).with_precision(precision), np.random.default_rng(0)
    lengths = rng.permutation(np.linspace(300, 1300, 125).round().astype(int))
    utterances = [(str(length), rng.standard_normal((length, network.dim("input")), np.float32)) for length in lengths]
    options = {"extra_left_context": 40} if name == "lstm" else {"frame_subsampling_factor": 3}

    def compute(units):
        if name == "xvector":
            for _, feats in utterances * units:
                network.embed(feats, min_chunk_size=25)
        else:
            for _ in nnet.compute_all(network, utterances * units, frames_per_chunk=150, page_locked=True, **options):
                pass

    return compute
