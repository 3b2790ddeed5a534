"""A long recurrence runs as a loop, with the results of its unrolled steps and Python that does not grow."""

import cProfile
import pstats

import numpy as np
import pytest
from graph.test_random_graphs import Graph
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

from nnet import Network
from nnet.components import TanhComponent
from nnet.graph.computable import Computable
from nnet.indexes import frames
from nnet.runtime.execution import forward as executor
from nnet.runtime.planning import depths
from nnet.runtime.planning.steps import NodePlan

PROJECTED = "cell-dim=6 recurrent-projection-dim=2 non-recurrent-projection-dim=2"
LAYERS = {
    "fast-lstmp-layer": PROJECTED,
    "fast-lstm-layer": "cell-dim=6 decay-time=20",
    "lstmp-layer": PROJECTED,
    "gru-layer": "cell-dim=6",
    "fast-gru-layer": "cell-dim=6",
    "fast-norm-opgru-layer": PROJECTED,
}


def network_of(layer, delay, device="cpu"):
    config = f"""
        input name=input dim=4
        {layer} name=a {LAYERS[layer]} delay={delay}
        output-layer name=output dim=3 param-stddev=0.5
    """
    return Network.from_config(config, device, rng=0)


def features(*shape):
    return np.random.default_rng(0).standard_normal((*shape, 4))


def check_against_unrolled(run, monkeypatch):
    """Returns the share of the steps for which Python ran."""
    taken = []
    take_step = NodePlan.step
    with monkeypatch.context() as patch:
        patch.setattr(NodePlan, "step", lambda node, number: taken.append(number) or take_step(node, number))
        looped = run()
        in_python = len(taken)
        patch.setattr(executor, "is_replayable", lambda component: False)
        assert_array_equal(looped, run())
    return in_python / (len(taken) - in_python)


@pytest.mark.parametrize("layer", LAYERS)
@pytest.mark.parametrize(("delay", "subsampling"), [(-1, 1), (1, 3), (-3, 1), (3, 3), (-2, 3)])
def test_a_loop_gives_what_its_steps_give(layer, delay, subsampling, monkeypatch):
    network, feats = network_of(layer, delay), features(2, 200)

    def run():
        return network.compute(feats, frames_per_chunk=201, frame_subsampling_factor=subsampling)

    assert check_against_unrolled(run, monkeypatch) < 0.2


@pytest.mark.parametrize("sequences", [1, 60])
def test_loops_on_each_device(device, sequences, monkeypatch):
    network, feats = network_of("fast-lstmp-layer", -1, device), features(sequences, 50)
    assert check_against_unrolled(lambda: network.compute(feats), monkeypatch) < 0.2


@pytest.mark.parametrize("seed", range(1, 40, 2))
def test_random_recurrences(seed, monkeypatch):
    graph = Graph(seed)
    network, sequences = Network.from_config(graph.config(), "cpu", seed), graph.pick(1, 2)
    supplied = dict.fromkeys(network.input_dims, frames(-6, 300))
    asked = Computable(network.topology, supplied, {"output": frames(0, 290, graph.pick(1, 3))}).keys["output"]
    computation = network.computation(supplied, {"output": asked}, sequences)
    inputs = {
        name: network.device.matrix(graph.rng.standard_normal((306 * sequences, dim)))
        for name, dim in network.input_dims.items()
    }
    assert check_against_unrolled(lambda: computation.forward(inputs).outputs["output"].numpy(), monkeypatch) < 0.5


@pytest.mark.parametrize(("delay", "subsampling"), [(-1, 1), (3, 1), (-3, 3), (1, 3)])
def test_python_does_no_more_for_a_longer_recurrence(delay, subsampling):
    def calls(length):
        network, feats = network_of("fast-lstmp-layer", delay), features(length)
        with cProfile.Profile() as profile:
            network.compute(feats, frames_per_chunk=length, frame_subsampling_factor=subsampling)
        return pstats.Stats(profile).total_calls

    calls(600)  # compile the kernels
    assert calls(12_000) < 1.1 * calls(600)


@pytest.mark.parametrize("layer", ["fast-lstmp-layer", "gru-layer"])
@pytest.mark.parametrize("delay", [-1, 3])
def test_a_recording_holds_the_loop_and_replays_it(device, layer, delay, monkeypatch):
    lengths, compile_list = [], device.compile
    monkeypatch.setattr(device, "compile", lambda commands: lengths.append(len(commands)) or compile_list(commands))
    network, utterances = network_of(layer, delay, device), features(5, 201)
    outputs = [network.compute(feats, frames_per_chunk=201) for feats in utterances]
    assert network.runner().replays.replays > 0
    assert max(lengths) < 200
    assert_array_equal(outputs[-1], network_of(layer, delay, device).compute(utterances[-1], frames_per_chunk=201))


def test_a_users_component_is_called_for_every_step():
    rows_seen = []

    class Counting(TanhComponent, registered=False):
        def propagate(self, x, y, call):
            rows_seen.append(x.rows)
            super().propagate(x, y, call)

    config = """
        input-node name=input dim=4
        component-node name=h component=counting input=Sum(input, IfDefined(Offset(h, -1)))
        output-node name=output input=h
    """
    Network.from_config(config, components={"counting": Counting(dim=4)}).compute(features(100), frames_per_chunk=100)
    assert rows_seen == [1] * 100


@given(
    hops=st.lists(st.tuples(st.integers(0, 1), st.integers(1, 9), st.integers(2, 3)), min_size=1, max_size=4),
    direction=st.sampled_from([-1, 1]),
    root_spacing=st.integers(1, 7),
    stray_edges=st.lists(st.tuples(st.integers(0, 399), st.integers(0, 399)), max_size=1),
)
def test_stretched_depths_are_those_of_a_full_search(hops, direction, root_spacing, stray_edges):
    """A stray edge breaks the pattern, or makes a cycle, perhaps in the part that is cut out."""
    size = 400
    edges = [(reader, source, 2) for reader, source in stray_edges]
    for node, distance, length in hops:
        edges += [(reader, reader + direction * distance, length) for reader in range(node, size, 2)]
    readers, sources, lengths = np.array([edge for edge in edges if 0 <= edge[1] < size]).T
    graph = depths.Dependencies(size, 2, np.arange(0, size, root_spacing), readers, sources, lengths)
    assert_array_equal(depths.longest_paths(graph), depths._search(graph))
