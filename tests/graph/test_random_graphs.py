"""Random graphs, against an evaluator that works out one row at a time from the descriptors' definitions."""

from functools import cache

import numpy as np
import pytest
from numpy.testing import assert_allclose

from nnet import Network
from nnet.indexes import frames, pack

DIM, SEQUENCES, TIMES = 2, 2, range(-6, 9)


def text(term):
    return f"{term[0]}({', '.join(map(text, term[1:]))})" if isinstance(term, tuple) else str(term)


class Graph:
    """Each node is tanh(affine(Append(terms))). A term is a node's name, or a tuple of a descriptor and arguments."""

    def __init__(self, seed):
        self.rng, self.terms = np.random.default_rng(seed), {}
        names, step = [f"n{k}" for k in range(self.rng.integers(1, 5))], self.pick(-1, 1)
        recurrent = seed % 2
        for k, name in enumerate(names):
            earlier = ["input", "slice", *names[:k]]
            if recurrent:  # each node ends where its input does, and looks one way in time
                back = ("IfDefined", ("Offset", self.pick(*names), step * self.pick(1, 2, 3)))
                terms = [earlier[-1], ("Offset", self.pick(*earlier), step * self.pick(0, 1)), back]
                self.terms[name] = [*terms, self.summed(["input", "slice"], 2)]
            else:
                self.terms[name] = [earlier[-1], *(self.summed(earlier, 2) for _ in range(self.pick(1, 2)))]
        self.owners = {
            name: self.pick(*(n for n in names if len(self.terms[n]) == len(self.terms[name]))) for name in names
        }
        self.outputs = {"output": names[-1], "side": self.pick(*names)}

    def pick(self, *choices):
        return choices[self.rng.integers(len(choices))]

    def forwarded(self, names, depth):
        kind = self.pick("node", "Scale", *("Offset", "Offset", "Switch", "Round", "ReplaceIndex") * (depth > 0))
        if kind in ("node", "Scale"):
            return self.pick(*names) if kind == "node" else (kind, self.pick(0.5, -2), self.pick(*names))
        inner = self.forwarded(names, depth - 1)
        if kind == "Switch":
            return kind, inner, self.forwarded(names, depth - 1)
        return (
            kind,
            inner,
            *{"Offset": [self.pick(-2, -1, 1, 2)], "Round": [self.pick(2, 3)], "ReplaceIndex": ["t", 1]}[kind],
        )

    def summed(self, names, depth):
        kind = self.pick("plain", "plain", *("Sum", "Failover", "IfDefined", "Const") * (depth > 0))
        if kind == "plain":
            return self.forwarded(names, 2)
        if kind == "Const":
            return kind, 0.5, DIM
        return kind, *(self.summed(names, depth - 1) for _ in range(1 if kind == "IfDefined" else 2))

    def config(self):
        lines = [f"input-node name=input dim={DIM}", f"input-node name=wide dim={DIM + 2}"]
        lines += [f"dim-range-node name=slice input-node=wide dim-offset=1 dim={DIM}"]
        lines += [f"component name=tanh type=TanhComponent dim={DIM}"]
        for name, terms in self.terms.items():
            if name in self.owners.values():
                lines += [f"component name={name} type=AffineComponent input-dim={DIM * len(terms)} output-dim={DIM}"]
            lines += [f"component-node name={name}a component={self.owners[name]} input={text(('Append', *terms))}"]
            lines += [f"component-node name={name} component=tanh input={name}a"]
        return "\n".join(lines + [f"output-node name={name} input={node}" for name, node in self.outputs.items()])

    def evaluator(self, weights, inputs):
        """A function from a term and a time to the rows of every sequence, or to None if they cannot be computed."""

        @cache
        def value(term, t):
            match term:
                case "input" | "wide":
                    return inputs[term][TIMES.index(t)] if t in TIMES else None
                case "slice":
                    return value("wide", t)[:, 1 : 1 + DIM] if t in TIMES else None
                case ("Offset", inner, shift):
                    return value(inner, t + shift)
                case ("Round", inner, period):
                    return value(inner, t // period * period)
                case ("ReplaceIndex", inner, _, fixed):
                    return value(inner, fixed)
                case ("Switch", *inner):
                    return value(inner[t % len(inner)], t)
                case ("Const", number, _):
                    return np.full((SEQUENCES, DIM), number)
                case ("Scale", factor, inner):
                    return None if value(inner, t) is None else factor * value(inner, t)
                case ("IfDefined", inner):
                    return value(("Failover", inner, ("Const", 0.0, DIM)), t)
                case ("Failover", first, second):
                    return value(second if value(first, t) is None else first, t)
                case ("Sum", *inner):
                    return (
                        None if any(value(each, t) is None for each in inner) else sum(value(each, t) for each in inner)
                    )
            if any(value(each, t) is None for each in self.terms[term]):
                return None
            x, affine = np.hstack([value(each, t) for each in self.terms[term]]), weights[self.owners[term]]
            return np.tanh(x @ affine["linear_params"].T + affine["bias_params"])

        return value


def check(seed, device):
    graph = Graph(seed)
    network, rng = Network.from_config(graph.config(), device, seed), graph.rng
    device, weights = network.device, {n: w for n, w in network.weights().items() if n in graph.terms}
    inputs = {name: rng.standard_normal((len(TIMES), SEQUENCES, dim)) for name, dim in network.input_dims.items()}
    value = graph.evaluator(weights, inputs)
    possible = {name: [t for t in TIMES if value(node, t) is not None] for name, node in graph.outputs.items()}
    times = {
        name: [t for t in found if t == found[0] or rng.random() < 0.7] for name, found in possible.items() if found
    }
    dy = {name: rng.standard_normal((len(wanted) * SEQUENCES, DIM)) for name, wanted in times.items()}

    def outputs(value):
        return {name: np.vstack([value(graph.outputs[name], t) for t in wanted]) for name, wanted in times.items()}

    gradient = network.copy()
    gradient.scale(0)
    for component in gradient.updatable().values():
        component.set_as_gradient()
    given = dict.fromkeys(inputs, frames(TIMES.start, TIMES.stop))
    computation = network.computation(given, {name: pack(wanted) for name, wanted in times.items()}, SEQUENCES)
    matrices = {name: device.matrix(x.reshape(-1, x.shape[-1])) for name, x in inputs.items()}
    run = computation.forward(matrices, True, rng, gradient.components, input_derivatives=list(inputs))
    for name, wanted in outputs(value).items():
        assert_allclose(run.outputs[name].numpy(), wanted, atol=1e-5, err_msg=graph.config())
    dx = run.backward({name: device.matrix(rows) for name, rows in dy.items()})

    moves = {n: {key: rng.standard_normal(w.shape) for key, w in arrays.items()} for n, arrays in weights.items()}
    shifts = {name: rng.standard_normal(x.shape) for name, x in inputs.items()}

    def objective(step):
        moved = {n: {key: w + step * moves[n][key] for key, w in arrays.items()} for n, arrays in weights.items()}
        found = outputs(graph.evaluator(moved, {name: x + step * shifts[name] for name, x in inputs.items()}))
        return sum((found[name] * dy[name]).sum() for name in dy)

    terms = [gradient.weights()[n][key] * move for n, arrays in moves.items() for key, move in arrays.items()]
    terms += [dx[name].numpy().ravel() * shifts[name].ravel() for name in inputs]
    slope, size = (objective(1e-6) - objective(-1e-6)) / 2e-6, sum(np.abs(term).sum() for term in terms)
    assert sum(term.sum() for term in terms) == pytest.approx(slope, abs=1e-5 * size), graph.config()


@pytest.mark.parametrize("batch", range(6))
def test_many_graphs_in_float64(batch):
    for seed in range(40 * batch, 40 * batch + 40):
        check(seed, "reference")


def test_graphs_on_each_device(device):
    for seed in range(1000, 1020):
        check(seed, device)
