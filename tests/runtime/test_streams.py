"""A stream gives what `compute` gives for the whole utterance, as early as it can, and with no more work."""

import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose

from nnet import ConfigError, Network
from nnet.components import TanhComponent
from nnet.indexes import frames
from nnet.runtime.execution import forward as executor
from nnet.runtime.planning import plan
from nnet.runtime.streaming.streams import finish_all, push_all

INPUT = "input name=input dim=4\n"
OUTPUT = "output-layer name=output dim=3 include-log-softmax=false param-stddev=0.5\n"
LAYERS = {
    "tdnnf": """
        input name=ivector dim=2
        relu-layer name=first dim=8 input=Append(Offset(input, -1), Offset(input, 1), ReplaceIndex(ivector, t, 0))
        tdnnf-layer name=a dim=8 bottleneck-dim=4 time-stride=1
        tdnnf-layer name=b dim=8 bottleneck-dim=4 time-stride=3
    """,
    "convolution": """
        conv-relu-layer name=a height-in=4 height-out=4 time-offsets=-1,0,1 height-offsets=-1,0,1 num-filters-out=2
        conv-relu-layer name=b height-in=4 height-out=4 time-offsets=-2,0,2 required-time-offsets=0 \
            height-offsets=0 num-filters-out=2
    """,
    "attention": """
        attention-relu-renorm-layer name=a num-heads=2 key-dim=3 value-dim=3 num-left-inputs=4 num-right-inputs=2 \
            num-left-inputs-required=1 num-right-inputs-required=0 time-stride=2
    """,
    "pooling": """
        relu-layer name=a dim=5 input=Append(-1, 0, 1)
        stats-layer name=stats config=mean(-12:1:4:8)
        relu-layer name=b dim=5 input=Append(a, stats)
    """,
    "lstm": """
        relu-layer name=a dim=5 input=Append(-1, 0, 1)
        fast-lstmp-layer name=b cell-dim=6 recurrent-projection-dim=2 non-recurrent-projection-dim=2 delay=-3
        relu-layer name=c dim=5 input=Append(-3, 0, 3)
        fast-lstm-layer name=d cell-dim=4 delay=-2
    """,
    "gru": "fast-gru-layer name=a cell-dim=5 delay=-4\n",
    "no context": "relu-layer name=a dim=5\n",
    "early fallback": """
        relu-layer name=a dim=5 input=Append(input, Failover(Offset(input, -4), IfDefined(Offset(input, 2))))
    """,
    "late fallback": """
        relu-layer name=a dim=5
        relu-layer name=b dim=5 input=Append(a, Failover(Offset(a, 4), IfDefined(Offset(a, -9))))
    """,
}


@cache
def network_of(kind, device="cpu"):
    return Network.from_config(INPUT + LAYERS[kind] + OUTPUT, device, rng=0)


def utterance(network, length, seed=0):
    rng = np.random.default_rng(seed)
    feats = rng.standard_normal((length, network.dim("input"))).astype(np.float32)
    return feats, rng.standard_normal(2) if "ivector" in network.input_dims else None


def whole(network, feats, ivector, subsampling=1, **options):
    if not len(feats):
        return np.zeros((0, network.dim("output")))
    return network.compute(feats, ivector, frames_per_chunk=10_000, frame_subsampling_factor=subsampling, **options)


def streamed(stream, feats, ivector, sizes):
    pieces = np.split(feats, np.cumsum(sizes))[:-1]
    return np.vstack([*(stream.push(piece, ivector) for piece in pieces), stream.finish()])


def check(network, sizes, subsampling):
    feats, ivector = utterance(network, sum(sizes))
    found = streamed(network.stream(subsampling), feats, ivector, sizes)
    assert_allclose(found, whole(network, feats, ivector, subsampling), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("kind", LAYERS)
@settings(max_examples=12)
@given(sizes=st.lists(st.integers(0, 25), max_size=8), subsampling=st.sampled_from([1, 3]))
def test_any_pushes_give_the_whole_utterances_output(kind, sizes, subsampling):
    check(network_of(kind), sizes, subsampling)


@pytest.mark.parametrize("kind", ["tdnnf", "lstm"])
def test_long_pushes_on_each_device(kind, device):
    check(network_of(kind, device), [3, 700, 1, 90], 1)


def descriptors(names):
    leaves = st.recursive(
        st.sampled_from(names),
        lambda inner: st.one_of(
            st.builds("Offset({}, {})".format, inner, st.integers(-5, 4)),
            st.builds("Round({}, {})".format, inner, st.integers(2, 3)),
            st.builds("Switch({}, {})".format, inner, inner),
        ),
        max_leaves=2,
    )
    return st.one_of(
        leaves,
        st.builds("IfDefined({})".format, leaves),
        st.builds("Sum({}, Scale(0.5, {}))".format, leaves, leaves),
        st.builds("Failover({}, {})".format, leaves, leaves),
    )


@given(
    first=descriptors(["input"]),
    second=descriptors(["input", "a"]),
    delay=st.integers(0, 4),
    sizes=st.lists(st.integers(0, 12), min_size=1, max_size=8),
    subsampling=st.integers(1, 3),
)
def test_any_descriptors(first, second, delay, sizes, subsampling):
    loop = f"IfDefined(Offset(b, {-delay}))" if delay else "Const(1, 2)"
    config = f"""
        input-node name=input dim=2
        component name=a type=AffineComponent input-dim=4 output-dim=2
        component name=b type=AffineComponent input-dim=6 output-dim=2 param-stddev=0.2
        component-node name=a component=a input=Append(input, {first})
        component-node name=b component=b input=Append(a, {second}, {loop})
        output-node name=output input=b
    """
    check(Network.from_config(config, rng=0), sizes, subsampling)


@pytest.mark.parametrize("kind", ["tdnnf", "attention", "pooling", "lstm", "late fallback"])
@pytest.mark.parametrize("subsampling", [1, 3])
def test_a_row_comes_as_soon_as_no_later_frame_can_change_it(kind, subsampling):
    network = network_of(kind, "reference")
    (feats, ivector), (other, _) = utterance(network, 24), utterance(network, 30, seed=1)
    stream, given_so_far = network.stream(subsampling), 0
    for length in range(1, len(feats) + 1):
        given_so_far += len(stream.push(feats[length - 1 : length], ivector))
        if length > 18:
            ending_here = whole(network, feats[:length], ivector, subsampling)
            going_on = whole(network, np.vstack([feats[:length], other]), ivector, subsampling)
            is_settled = np.isclose(ending_here, going_on[: len(ending_here)], rtol=0, atol=1e-12).all(axis=1)
            assert given_so_far == [*is_settled, False].index(False)


@pytest.mark.parametrize("kind", ["tdnnf", "attention", "lstm", "gru"])
@pytest.mark.parametrize("subsampling", [1, 3])
def test_no_row_is_computed_twice(kind, subsampling, monkeypatch):
    monkeypatch.setattr("nnet.runtime.planning.links._MANY_TIMES", np.inf)  # so that an i-vector counts in every row
    network = network_of(kind)
    feats, ivector = utterance(network, 100)
    left, right = network.context()
    inputs = {"input": frames(-left, 100 + right)} | ({} if ivector is None else {"ivector": frames(0, 1)})
    at_once = network.computation(inputs, {"output": frames(0, 100, subsampling)})
    matrices = {name: network.device.zeros(len(keys), network.dim(name)) for name, keys in inputs.items()}
    start = network.device.flops
    at_once.forward(matrices)
    middle = network.device.flops
    streamed(network.stream(subsampling), feats, ivector, [1, 7, 2] * 10)
    assert 0 < network.device.flops - middle <= middle - start  # less, where a single chunk has rows of padding


def test_a_steady_stream_plans_nothing_and_does_not_grow(monkeypatch):
    network = network_of("tdnnf")
    stream, (feats, ivector) = network.stream(3), utterance(network, 20)

    def array_bytes_after(pushes):
        for _ in range(pushes):
            stream.push(feats, ivector)
        traces = tracemalloc.take_snapshot().traces
        return sum(trace.size for trace in traces if trace.domain == np.lib.tracemalloc_domain)

    for _ in range(9):
        stream.push(feats, ivector)
    monkeypatch.delattr(plan, "Computable")  # so any planning would fail
    allocations = network.device.pool.allocations
    tracemalloc.start()
    try:
        early, late = array_bytes_after(6), array_bytes_after(60)
    finally:
        tracemalloc.stop()
    assert late == early > 0
    assert network.device.pool.allocations == allocations


@pytest.mark.parametrize("kind", ["tdnnf", "pooling", "gru"])
@settings(max_examples=5)
@given(rounds=st.lists(st.lists(st.integers(0, 30), min_size=5, max_size=5), min_size=1, max_size=5))
def test_streams_of_any_age_advance_together(kind, rounds):
    network = network_of(kind)
    utterances = [utterance(network, length, seed) for seed, length in enumerate(np.sum(rounds, axis=0))]
    streams, starts, outputs = [network.stream(3) for _ in utterances], np.zeros(5, int), []
    for sizes in rounds:
        pieces = [feats[start : start + size] for (feats, _), start, size in zip(utterances, starts, sizes)]
        outputs.append(push_all(streams, pieces, [ivector for _, ivector in utterances]))
        starts += sizes
    for (feats, ivector), *rows in zip(utterances, *outputs, finish_all(streams)):
        assert_allclose(np.vstack(rows), whole(network, feats, ivector, 3), rtol=1e-4, atol=1e-4)


def test_a_batch_takes_few_products_however_its_streams_differ(monkeypatch):
    network = network_of("no context", "reference")
    streams, (feats, _) = [network.stream() for _ in range(30)], utterance(network, 60)
    push_all(streams, [feats[: 1 + number] for number in range(30)])
    products = []
    monkeypatch.setattr(network.device, "multiply", products.append)
    push_all(streams, [feats[: 30 - number] for number in range(30)])
    assert len(products) == 2 * 5  # two layers, five binary digits


def test_an_ivector_serves_from_its_push_on():
    config = INPUT + "input name=ivector dim=2\nlinear-component name=a dim=4 input=ReplaceIndex(ivector, t, 0)\n"
    network = Network.from_config(config + "relu-layer name=b dim=9 input=Sum(a, input)\n" + OUTPUT, rng=0)
    stream, (feats, _), ivector = network.stream(), utterance(network, 5), np.array([1.0, 2.0])
    assert_allclose(stream.push(feats, ivector), whole(network, feats, [1, 2]), atol=1e-5)
    ivector[:] = 3, 4  # the stream has its own copy
    assert_allclose(stream.push(feats), whole(network, feats, [1, 2]), atol=1e-5)
    assert_allclose(stream.push(feats, ivector), whole(network, feats, [3, 4]), atol=1e-5)


def test_a_node_at_the_ivectors_own_frame_follows_it():
    config = INPUT + "input name=ivector dim=2\nlinear-component name=a dim=4 input=ivector\n"
    network = Network.from_config(config + "relu-layer name=b dim=9 input=Sum(ReplaceIndex(a, t, 0), input)\n" + OUTPUT)
    stream, (feats, _) = network.stream(), utterance(network, 5)
    for ivector in ([1, 2], [3, 4], [5, 6]):
        assert_allclose(stream.push(feats, ivector), whole(network, feats, ivector), atol=1e-4)


def test_the_caller_may_refill_its_buffer():
    network = network_of("lstm")
    stream, (feats, _), buffer = network.stream(), utterance(network, 12), np.empty((2, 4), np.float32)
    rows = []
    for piece in np.split(feats, 6):
        buffer[:] = piece
        rows.append(stream.push(buffer))
    buffer[:] = 0
    assert_allclose(np.vstack([*rows, stream.finish()]), whole(network, feats, None), atol=1e-5)


@pytest.mark.parametrize(
    "options", [{"node": "a.relu"}, {"acoustic_scale": 0.5, "use_priors": True, "apply_exp": True}]
)
def test_the_keywords_are_those_of_compute(options):
    network = network_of("lstm").copy()
    network.priors = np.array([0.2, 0.3, 0.5], np.float32)
    feats, _ = utterance(network, 20)
    found = streamed(network.stream(np.int64(3), **options), feats, None, [9, 11])
    assert_allclose(found, whole(network, feats, None, 3, **options), rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize(
    ("layers", "message"),
    [
        (
            "fast-lstm-layer name=back cell-dim=4 delay=2\nfast-lstm-layer name=b cell-dim=4",
            "node 'back.* runs backwards",
        ),
        ("stats-layer name=stats config=mean(0:1:1:10000)", "node 'stats-pooling-0-10000' pools over the whole future"),
        (
            "relu-layer name=a dim=4 input=Sum(input, ReplaceIndex(input, t, 0))",
            "node 'a.affine' reads 'input' at a fixed",
        ),
    ],
)
def test_a_network_that_cannot_stream_is_refused_by_node(layers, message):
    with pytest.raises(ConfigError, match=message):
        Network.from_config(f"{INPUT}{layers}\n{OUTPUT}").stream()


def test_a_refused_push_changes_no_stream():
    network = network_of("tdnnf")
    streams, (feats, ivector) = [network.stream(), network.stream()], utterance(network, 20)
    for pieces, ivectors, message in [
        ([feats, feats[:, :3]], [ivector] * 2, "stream 1: the dimension of the features is 3"),
        ([feats, feats * np.nan], [ivector] * 2, "stream 1: NaN"),
        ([feats, feats], [ivector, None], "stream 1: the network needs an i-vector"),
        ([feats], None, "1 arrays of frames for 2 streams"),
    ]:
        with pytest.raises(ConfigError, match=message):
            push_all(streams, pieces, ivectors)
    with pytest.raises(ConfigError, match="only once"):
        push_all([streams[0]] * 2, [feats] * 2, [ivector] * 2)
    assert streams[0].push([]).shape == (0, 3)
    assert_allclose(streamed(streams[0], feats, ivector, [20]), whole(network, feats, ivector), atol=1e-4)
    with pytest.raises(ConfigError, match="has finished"):
        streams[0].push(feats, ivector)


def test_a_steady_push_replays_its_commands_without_the_executor(monkeypatch):
    network = network_of("tdnnf")
    stream, (feats, ivector) = network.stream(3), utterance(network, 120)
    rows = [stream.push(piece, ivector) for piece in np.split(feats[:84], 7)]
    with monkeypatch.context() as patch:
        patch.delattr(executor, "activate")
        rows += [stream.push(piece, ivector) for piece in np.split(feats[84:], 3)]
    assert_allclose(np.vstack([*rows, stream.finish()]), whole(network, feats, ivector, 3), atol=1e-4)


@pytest.mark.parametrize(
    "change",
    [
        lambda network: network.components["a.affine"].linear_params.set(np.ones((8, 8))),
        lambda network: np.asarray(network.components["a.affine"].linear_params, copy=False).fill(1),
        lambda network: setattr(network.components["a.affine"], "bias_params", network.device.zeros(1, 8)),
        lambda network: setattr(network.components["a.batchnorm"], "target_rms", 3.0),
    ],
)
def test_a_replay_follows_changes_to_the_components(change):
    network = network_of("tdnnf").copy()
    check(network, [12] * 8, 3)
    assert network.runner().replays.replays
    change(network)
    check(network, [12] * 4, 3)


def test_a_users_component_sees_each_row_once():
    rows_seen = []

    class Counting(TanhComponent, registered=False):
        def propagate(self, x, y, call):
            rows_seen.append(x.rows)
            super().propagate(x, y, call)

    config = """
        input-node name=input dim=2
        component-node name=a component=counting input=input
        output-node name=output input=Sum(Offset(a, -2), Offset(a, 3))
    """
    network = Network.from_config(config, components={"counting": Counting(dim=2)})
    streamed(network.stream(), utterance(network, 40)[0], None, [4] * 10)
    assert sum(rows_seen) == 2 + 40 + 3


def test_threads_may_each_run_a_stream():
    network = network_of("tdnnf").copy()
    utterances = [utterance(network, 240, seed) for seed in range(4)]
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(lambda each: streamed(network.stream(3), *each, [6] * 40), utterances))
    for rows, (feats, ivector) in zip(found, utterances):
        assert_allclose(rows, whole(network, feats, ivector, 3), atol=1e-4)


def test_a_stream_that_was_interrupted_does_not_go_on_with_rows_missing(monkeypatch):
    network = network_of("tdnnf")
    stream, (feats, ivector) = network.stream(3), utterance(network, 60)
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr("nnet.runtime.streaming.streams._deliver", lambda *_: 1 / 0)
        stream.push(feats, ivector)
    with pytest.raises(ConfigError, match="interrupted"):
        stream.finish()
