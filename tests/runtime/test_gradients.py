"""A whole network as a function: `forward`, its exact gradient, batches, pickles and file objects."""

import copy
import io
import multiprocessing
import pickle
from dataclasses import replace

import numpy as np
import pytest

import nnet
from nnet.components.contract.updatable import empty_gradient
from nnet.devices.gpu.counting import CountingDevice

NETWORKS = {
    "tdnnf": """
        input name=ivector dim=3
        input name=input dim=4
        relu-batchnorm-dropout-layer name=first input=Append(-1,0,1,ReplaceIndex(ivector,t,0)) dim=8 \
            dropout-proportion=0.2 dropout-per-dim=true self-repair-scale=0.1
        tdnnf-layer name=second dim=8 bottleneck-dim=3 time-stride=1
        tdnnf-layer name=third dim=8 bottleneck-dim=3 time-stride=3
        output-layer name=output dim=5 param-stddev=1
        """,
    "lstm": """
        input name=input dim=4
        fast-lstmp-layer name=ahead cell-dim=6 recurrent-projection-dim=2 non-recurrent-projection-dim=2 delay=-1 \
            clipping-threshold=0.01 zeroing-interval=2 zeroing-threshold=0.01 dropout-proportion=0.3
        lstm-layer name=back cell-dim=3 delay=2 self-repair-scale-nonlinearity=0.1
        output-layer name=output dim=5 param-stddev=1
        """,
    "pooling": """
        input name=input dim=4
        relu-batchnorm-layer name=frames input=Append(-1,0,1) dim=6
        stats-layer name=stats config=mean+stddev(0:1:1:1000)
        tanh-layer name=dense dim=4
        output-layer name=output dim=5 param-stddev=1
        """,
}


def make(name, device="reference"):
    """A network that has statistics, and a batch for it."""
    network, rng = nnet.Network.from_config(NETWORKS[name], device, rng=0), np.random.default_rng(1)
    inputs = {"input": rng.standard_normal((3, 11, 4))}
    if "ivector" in network.input_dims:
        inputs["ivector"] = rng.standard_normal((3, 3))
    network.forward(*inputs.values(), rng=0)
    return network, inputs


def slope(objective):
    return (objective(1e-6) - objective(-1e-6)) / 2e-6


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("tdnnf", {}),
        ("tdnnf", {"frame_subsampling_factor": 3}),
        ("tdnnf", {"node": "second.linear"}),
        ("lstm", {}),
        ("pooling", {"embedding": True}),
    ],
    ids=str,
)
def test_gradients_match_finite_differences(name, options, training):
    (network, inputs), rng = make(name), np.random.default_rng(2)
    y, backward = network.forward(*inputs.values(), training=training, rng=5, **options)
    dy = rng.standard_normal(y.shape)
    grads, weights = backward(dy), network.weights()

    def objective(inputs):
        return (network.forward(*inputs.values(), training=training, rng=5, **options)[0] * dy).sum()

    assert grads.inputs.keys() == inputs.keys()
    for node, gradient in grads.inputs.items():
        direction = rng.standard_normal(gradient.shape)
        measured = slope(lambda step: objective(inputs | {node: inputs[node] + step * direction}))  # noqa: B023
        assert (gradient * direction).sum() == pytest.approx(measured, rel=1e-5), node

    def with_moved(component, field, change):
        network.set_weights({component: {field: weights[component][field] + change}})
        value = objective(inputs)
        network.set_weights({component: {field: weights[component][field]}})
        return value

    assert sum(array.size for fields in grads.weights.values() for array in fields.values()) == network.num_parameters
    for component, fields in grads.weights.items():
        for field, gradient in fields.items():
            direction = rng.standard_normal(gradient.shape)
            measured = slope(lambda step: with_moved(component, field, step * direction))  # noqa: B023
            assert (gradient * direction).sum() == pytest.approx(measured, rel=1e-5, abs=1e-7), (component, field)


@pytest.mark.parametrize("name", NETWORKS)
def test_each_device_gives_the_gradient_of_the_reference(name, device):
    def gradients(device):
        network, inputs = make(name, device)
        # The last frame would pool only itself, and the root of a variance of zero has no derivative.
        y, backward = network.forward(*inputs.values(), rng=5, embedding=name == "pooling")
        grads = backward(np.cos(np.arange(y.size)).reshape(y.shape))
        arrays = [*grads.inputs.values(), *(array for fields in grads.weights.values() for array in fields.values())]
        return np.concatenate([array.ravel() for array in arrays])

    wanted = gradients("reference")
    np.testing.assert_allclose(gradients(device), wanted, atol=1e-4 * np.abs(wanted).max())


@pytest.mark.parametrize("name", NETWORKS)
def test_forward_at_inference_is_compute_and_both_take_a_batch(name):
    network, inputs = make(name)
    options = {"frame_subsampling_factor": 3}
    each = [network.compute(*one, **options) for one in zip(*inputs.values())]
    np.testing.assert_allclose(network.compute(*inputs.values(), **options), each)
    np.testing.assert_allclose(network.forward(*inputs.values(), training=False, **options)[0], each)
    y, backward = network.forward(*(array[0] for array in inputs.values()), training=False, **options)
    np.testing.assert_allclose(y, each[0])
    assert [array.shape for array in backward(y).inputs.values()] == [array.shape[1:] for array in inputs.values()]


def test_an_embedding_is_that_of_embed():
    network, inputs = make("pooling")
    y, _ = network.forward(inputs["input"], training=False, embedding=True, node="dense.affine")
    np.testing.assert_allclose(y, [network.embed(x, min_chunk_size=1, node="dense.affine") for x in inputs["input"]])


def test_only_training_changes_the_network_and_only_its_statistics():
    network, inputs = make("tdnnf")
    before = network.weights()
    y, backward = network.forward(*inputs.values(), training=False)
    trained = backward(y).weights
    np.testing.assert_equal(network.weights(), before)
    y, backward = network.forward(2 * inputs["input"], inputs["ivector"], rng=0)
    backward(y)
    after = network.weights()
    np.testing.assert_equal([after[name] for name in trained], [before[name] for name in trained])
    assert (after["first.batchnorm"]["stats_var"] != before["first.batchnorm"]["stats_var"]).any()


def test_mistakes_are_named():
    network, inputs = make("tdnnf")
    x, ivector = inputs.values()
    for arguments, complaint in [
        ((x,), "needs an i-vector"),
        ((x, ivector[:2]), "2 i-vectors for a batch of 3"),
        ((x[..., :3], ivector), "dimension of the features is 3"),
        ((x[:0], ivector[:0]), "the features"),
        ((x * np.nan, ivector), "NaN"),
    ]:
        for call in (network.forward, network.compute):
            with pytest.raises(nnet.ConfigError, match=complaint):
                call(*arguments)
    y, backward = network.forward(x, ivector)
    with pytest.raises(nnet.ConfigError, match=r"dy has shape \[11, 5\]"):
        backward(y[0])
    with pytest.raises(nnet.ConfigError, match="real numbers"):
        backward(y * 1j)
    with pytest.raises(nnet.ConfigError, match="nothing in the network pools"):
        network.forward(x, ivector, embedding=True)


def assert_same_gradients(first, second):
    np.testing.assert_equal(first._asdict(), second._asdict())


@pytest.mark.parametrize("name", ["tdnnf", "lstm"])
def test_backward_can_run_again_with_the_same_dropout(name):
    network, inputs = make(name, "cpu")
    y, backward = network.forward(*inputs.values(), rng=np.random.default_rng(3))
    first = backward(y)
    stored = as_bytes(network)
    backward(np.ones_like(y))
    assert_same_gradients(backward(y), first)
    assert as_bytes(network) == stored


def test_a_later_pass_in_training_leaves_the_gradient_of_one_at_inference():
    network, inputs = make("tdnnf")
    y, backward = network.forward(*inputs.values(), training=False)
    wanted = backward(y)
    y, backward = network.forward(*inputs.values(), training=False)
    network.forward(5 * inputs["input"], inputs["ivector"])
    assert_same_gradients(backward(y), wanted)


def test_a_frozen_layer_uses_and_keeps_its_statistics():
    network, inputs = make("pooling")
    x = inputs["input"] + 3
    network.edit("set-learning-rate-factor name=frames.* learning-rate-factor=0")
    stored = network.components["frames.batchnorm"].to_bytes()
    y, backward = network.forward(x)
    wanted, wanted_backward = network.forward(x, training=False)
    np.testing.assert_array_equal(y, wanted)
    assert_same_gradients(backward(y), wanted_backward(y))
    assert network.components["frames.batchnorm"].to_bytes() == stored

    network.components["frames.batchnorm"].zero_stats()  # with none to keep, it gathers some
    network.forward(x)
    assert network.components["frames.batchnorm"].count > 0


def test_batch_norm_of_one_row_is_refused():
    network = nnet.Network.from_config(NETWORKS["pooling"].replace("tanh-layer", "relu-batchnorm-layer"), rng=0)
    x = np.random.default_rng(0).standard_normal((2, 11, 4))
    network.forward(x, embedding=True)
    network.forward(x[0], embedding=True, training=False)
    before = network.components["dense.batchnorm"].to_bytes()
    with pytest.raises(nnet.ConfigError, match=r"'dense.batchnorm' would have the statistics of just one row"):
        network.forward(x[0], embedding=True)
    assert network.components["dense.batchnorm"].to_bytes() == before


COMPOSITE = """
    input-node name=input dim=3
    component name=c type=CompositeComponent num-components=2 component2='type=BatchNormComponent dim=3' \
        component1='type=AffineComponent input-dim=3 output-dim=3'
    component-node name=c component=c input=input
    output-node name=output input=c
    """


def test_a_batch_norm_inside_a_composite_gathers_statistics():
    network, x = nnet.Network.from_config(COMPOSITE, rng=0), np.random.default_rng(0).standard_normal((9, 3)) + 5
    y, backward = network.forward(x)
    backward(y), backward(y)
    assert network.components["c"].children[1].count == pytest.approx(0.8 * 9)
    np.testing.assert_allclose(network.compute(x), y, atol=1e-4)


@pytest.mark.parametrize("config", [COMPOSITE, NETWORKS["lstm"]], ids=["composite", "lstm"])
def test_empty_gradients_are_made_on_the_device(config):
    network = nnet.Network.from_config(config, CountingDevice(), rng=0)
    before = replace(network.device.traffic)
    gradients = [empty_gradient(component) for component in network.updatable().values()]
    assert network.device.traffic == before
    assert sum(gradient.num_parameters for gradient in gradients) == network.num_parameters


def test_sequences_of_different_lengths_are_no_batch():
    network, _ = make("pooling")
    for call in (network.forward, network.compute, network.embed, network.components["frames.affine"]):
        with pytest.raises(nnet.ConfigError, match="sequences of one length"):
            call([np.zeros((5, 4)), np.zeros((6, 4))])


def as_bytes(network):
    file = io.BytesIO()
    network.write(file)
    return file.getvalue()


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda network: pickle.loads(pickle.dumps(network))])
@pytest.mark.parametrize("name", NETWORKS)
def test_a_network_that_has_run_can_be_cloned(name, clone, device):
    network, inputs = make(name, device)
    y, data = network.compute(*inputs.values()), as_bytes(network)
    twin = clone(network)
    assert twin.device is device and as_bytes(twin) == data
    np.testing.assert_array_equal(twin.compute(*inputs.values()), y)
    twin.scale(0)
    assert as_bytes(network) == data == as_bytes(nnet.read(io.BytesIO(data)))


def test_a_network_travels_to_another_process():
    network, inputs = make("lstm", "cpu")
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        outputs = pool.map(network.compute, inputs["input"])
    np.testing.assert_allclose(outputs, network.compute(inputs["input"]), atol=1e-5)


def test_a_forward_pass_fetches_no_weights_from_the_device(monkeypatch):
    network = nnet.Network.from_config("input name=input dim=7\noutput-layer name=output dim=11 param-stddev=1", rng=0)
    before, fetched, fetch = network.weights(), [], nnet.devices.Matrix.numpy
    with monkeypatch.context() as patch:
        patch.setattr(nnet.devices.Matrix, "numpy", lambda matrix: fetched.append(matrix.shape) or fetch(matrix))
        network.forward(np.ones((3, 7)))
    assert (3, 11) in fetched and (11, 7) not in fetched
    np.testing.assert_equal(network.weights(), before)


def test_a_batch_norm_after_a_relu_keeps_no_output_unless_a_subclass_may_need_it(monkeypatch):
    def gradient_and_outputs_given():
        network, inputs = make("tdnnf", "cpu")
        given, norm = [], network.components["second.batchnorm"]
        backprop = norm.backprop
        norm.backprop = lambda x, y, *rest: given.append(y is not None) or backprop(x, y, *rest)
        y, backward = network.forward(*inputs.values(), rng=0)
        return backward(np.sin(y)).inputs["input"].tobytes(), given

    recomputed, given = gradient_and_outputs_given()
    assert given == [False]
    monkeypatch.setattr(nnet.components.BatchNormComponent, "can_recompute", False)
    assert gradient_and_outputs_given() == (recomputed, [True])
    monkeypatch.undo()

    class OwnBackprop(nnet.components.BatchNormComponent, registered=False):
        def backprop(self, x, y, dy, dx, to_update, call): ...

    assert not OwnBackprop.can_recompute
