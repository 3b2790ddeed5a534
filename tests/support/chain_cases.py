"""Small graphs for the chain objective, and a way to run it on arrays."""

import math

import numpy as np

from nnet.formats.fst import Fst
from nnet.indexes import frames
from nnet.objectives.base import Supervision
from nnet.objectives.chain import ChainObjective, ChainOptions, ChainSupervision, DenominatorGraph

PDFS = 5
USUAL = ChainOptions(l2_regularize=0.01, leaky_hmm_coefficient=0.1, xent_regularize=0.2)


def acceptor(arcs, final, start=0):
    """From (source, destination, pdf, cost)."""
    source, destination, pdf, cost = np.array(arcs).T
    return Fst.from_arcs(start, final, source, pdf + 1, pdf + 1, cost, destination)


def random_graph(rng, states, arcs, pdfs=PDFS - 1):
    """A ring, so that it has paths of every length, and more arcs at random."""
    ends = [(state, (state + 1) % states) for state in range(states)] + rng.integers(states, size=(arcs, 2)).tolist()
    costs = rng.uniform(0.2, 2, len(ends) + states)
    arcs = [(*pair, rng.integers(pdfs), cost) for pair, cost in zip(ends, costs)]
    return acceptor(arcs, costs[-states:], start=rng.integers(states))


def transcript(pdfs):
    """These pdfs in order, each for one frame or more."""
    onwards = [(state, state + 1, pdf, 0.7) for state, pdf in enumerate(pdfs)]
    loops = [(state + 1, state + 1, pdf, 0.7) for state, pdf in enumerate(pdfs)]
    return acceptor(onwards + loops, [math.inf] * len(pdfs) + [0])


def judge(device, objective, target, y, xent=None, differentiate=True):
    """`y` is [frame, sequence, pdf]. The values by name, and the derivatives in the shape of `y`."""
    arrays = {"output": y, "output-xent": y if xent is None else xent}
    outputs = {name: device.matrix(array.reshape(-1, y.shape[2])) for name, array in arrays.items()}
    supervision = {"output": Supervision(frames(0, len(y)), y.shape[1], target)}
    terms, derivatives = objective(outputs, supervision, differentiate)
    values = {name: term.value.item() for name, term in terms.items()}
    return values, {name: derivative.numpy().reshape(y.shape) for name, derivative in derivatives.items()}


def random_case(seed, length, sequences, options=USUAL):
    rng = np.random.default_rng(seed)
    objective = ChainObjective(DenominatorGraph(random_graph(rng, 12, 40), PDFS), options)
    acceptors = [random_graph(rng, rng.integers(1, 7), 5) for _ in range(sequences)]
    target = ChainSupervision(acceptors, length, PDFS, rng.integers(1, length + 1, sequences), weight=0.7)
    return objective, target, rng.normal(0, 3, (length, sequences, PDFS))
