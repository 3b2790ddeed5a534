"""`precision=` and --precision: which layers are rounded, how much the results change, and what a user is told."""

import logging

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from support.devices.other_processors import OtherProcessor

import nnet
from nnet import ConfigError, Network
from nnet.formats.tables.table import TableWriter, read_table
from nnet.runtime.precision import calibration

TDNN = """
    input name=input dim=16
    relu-layer name=first dim=64 input=Append(-1,0,1)
    relu-layer name=second dim=64 input=Append(-1,0,1)
    tdnnf-layer name=third dim=64 bottleneck-dim=32 time-stride=1
    output-layer name=output dim=32 param-stddev=0.1
"""
POOLING = """
    input name=input dim=16
    relu-layer name=first dim=64 input=Append(-1,0,1)
    relu-layer name=second dim=64
    stats-layer name=pool config=mean+stddev(0:1:1:10000)
    output-layer name=output dim=32 include-log-softmax=false param-stddev=0.1
"""
LSTM = """
    input name=input dim=16
    relu-layer name=first dim=64
    fast-lstmp-layer name=lstm cell-dim=64 recurrent-projection-dim=32 non-recurrent-projection-dim=32 delay=-1
    output-layer name=output dim=32 param-stddev=0.1
"""
FEATS = np.random.default_rng(0).normal(size=(120, 16)).astype(np.float32)
BOUNDS = {"int8": 0.03, "bf16": 0.01}

devices = pytest.mark.parametrize("name", ["cpu", "reference"])
precisions = pytest.mark.parametrize("precision", BOUNDS)


def network_for(config, name, precision):
    network = Network.from_config(config, name, rng=0)
    if network.with_precision(precision).precisions.usual == "float32":
        pytest.skip(f"this CPU has nothing for {precision}")
    return network


def error_of(got, exact):
    return np.sqrt(np.square(got - exact).mean()) / exact.std()


@devices
@precisions
@pytest.mark.parametrize("config", [TDNN, LSTM], ids=["tdnn", "lstm"])
def test_outputs_change_a_little_and_a_stream_agrees(name, precision, config):
    network = network_for(config, name, precision)
    exact = network.compute(FEATS, frames_per_chunk=120)
    rounded = network.compute(FEATS, frames_per_chunk=120, precision=precision)
    assert 1e-5 < error_of(rounded, exact) < BOUNDS[precision]
    stream = network.stream(precision=precision)
    streamed = np.vstack([*map(stream.push, np.split(FEATS, 12)), stream.finish()])
    assert 1e-5 < error_of(streamed, exact) < BOUNDS[precision]
    assert_array_equal(network.compute(FEATS, frames_per_chunk=120), exact)


def test_an_acoustic_model_that_pools():
    config = TDNN.replace(
        "    output-layer",
        """    stats-layer name=pool config=mean+stddev(-9:1:1:9)
    output-layer input=Append(third, pool)""",
    )
    network = network_for(config, "cpu", "int8")
    assert 1e-5 < error_of(network.compute(FEATS, precision="int8"), network.compute(FEATS)) < BOUNDS["int8"]


@devices
@precisions
def test_embedding(name, precision):
    network = network_for(POOLING, name, precision)
    assert 1e-6 < error_of(network.embed(FEATS, precision=precision), network.embed(FEATS)) < BOUNDS[precision]


@devices
@precisions
def test_features_of_very_different_sizes(name, precision):
    network = network_for(TDNN, name, precision)
    weights = network.weights()["first.affine"]
    bias = weights["bias_params"] - 100 * weights["linear_params"][:, ::16].sum(axis=1)
    network.set_weights({"first.affine": {"bias_params": bias}})
    feats = FEATS + np.eye(1, 16) * 100  # as the first of the MFCCs is
    assert error_of(network.compute(feats, precision=precision), network.compute(feats)) < 2 * BOUNDS[precision]


def with_lopsided_layer(device):
    """The same function, but one input of `second` is a thousand times the others."""
    network = Network.from_config(TDNN, device, rng=0)
    first, second = (network.weights()[name] for name in ("first.affine", "second.affine"))
    first["linear_params"][0] *= 1000
    first["bias_params"][0, 0] *= 1000
    second["linear_params"][:, ::64] /= 1000
    network.set_weights({"first.affine": first, "second.affine": second})
    return network


def test_a_layer_that_errs_is_found_and_remembered(tmp_path, monkeypatch):
    monkeypatch.setenv("NNET_CACHE_DIR", str(tmp_path))
    chosen = with_lopsided_layer("reference").with_precision("int8").precisions
    assert "second.affine" in chosen.sensitive
    assert "output.affine" not in chosen.sensitive
    monkeypatch.setattr(calibration.Probe, "choose", None)
    assert with_lopsided_layer("reference").with_precision("int8").precisions == chosen


def test_layers_are_judged_on_features_like_those_of_training():
    """One feature is far from 0. Standard noise would make an input of `second` far larger than the others."""
    config = TDNN.replace("relu-layer name=first", "batchnorm-component name=norm\nrelu-layer name=first")
    network, mean = Network.from_config(config, "reference", rng=0), np.eye(1, 16) * -30
    first = network.weights()["first.affine"]
    first["linear_params"][:, ::16] = np.eye(64, 1) * 100
    second = network.weights()["second.affine"]
    second["linear_params"][:, ::64] = 0
    first["bias_params"][0, 0] = -2000
    norm = {"stats_mean": mean, "stats_var": np.ones((1, 16))}
    network.set_weights({"norm": norm, "first.affine": first, "second.affine": second})
    assert "second.affine" not in network.with_precision("int8").precisions.sensitive
    assert error_of(network.compute(FEATS + mean, precision="int8"), network.compute(FEATS + mean)) < BOUNDS["int8"]


def test_silence_first_changes_nothing():
    after_silence = dict(
        nnet.compute_all(network_for(TDNN, "cpu", "int8"), [("a", np.zeros((500, 16))), ("b", FEATS)], precision="int8")
    )
    alone = network_for(TDNN, "cpu", "int8").compute(FEATS, precision="int8")
    assert_allclose(after_silence["b"], alone, atol=1e-5)


def test_a_twin_follows_its_network():
    network = network_for(TDNN, "cpu", "int8")
    twin = network.with_precision("int8")
    assert network.with_precision("int8").runner() is twin.runner() is network.runner(precision="int8")
    network.scale(0.5)
    assert error_of(twin.compute(FEATS), network.compute(FEATS)) < BOUNDS["int8"]
    assert_array_equal(twin.compute(FEATS, precision="float32"), network.compute(FEATS))
    network.add_config("output-node name=output input=second.relu")
    assert network.compute(FEATS, precision="int8").shape == (120, 64)


@pytest.mark.parametrize(("precision", "substitute"), [("bf16", "int16"), ("tf32", "float32")])
def test_a_missing_precision_is_told_once(precision, substitute, caplog):
    network = Network.from_config(TDNN, OtherProcessor("avx2"), rng=0)
    with caplog.at_level(logging.WARNING, "nnet"):
        assert [network.with_precision(precision).precisions.usual for _ in range(2)] == [substitute] * 2
    (message,) = caplog.messages
    assert precision in message
    assert substitute in message


@pytest.mark.parametrize("precision", ["int4", "int16", "BF16", 8, ["int8"]])
def test_unknown_precision(precision):
    with pytest.raises(ConfigError, match="precision must be one of float32, tf32, bf16, int8"):
        Network.from_config(TDNN, "reference").compute(FEATS, precision=precision)


def test_training_in_bf16_follows_float32():
    device, targets = OtherProcessor("avx512-vnni"), {"a": FEATS.argmax(axis=1).astype(np.int32)}
    changes = []
    for precision in ("float32", "bf16"):
        network = Network.from_config(TDNN, device, rng=0)
        before = network.weights()["second.affine"]["linear_params"]
        nnet.train(
            network, {"a": FEATS}, targets, num_epochs=3, learning_rate=0.001, objective="linear", precision=precision
        )
        changes.append(network.weights()["second.affine"]["linear_params"] - before)
    assert 1e-4 < error_of(changes[1], changes[0]) < 0.2
    with pytest.raises(ConfigError, match="--precision=int8: expected one of float32, tf32, bf16"):
        nnet.train(network, {"a": FEATS}, targets, objective="linear", precision="int8")


@pytest.mark.parametrize(("program", "config"), [("compute", TDNN), ("xvector-compute", POOLING)], ids=["tdnn", "pool"])
def test_flag(program, config, cli, tmp_path):
    network = network_for(config, "cpu", "int8")
    network.write(tmp_path / "in.raw")
    with TableWriter(f"ark:{tmp_path}/feats.ark", "matrix") as writer:
        writer.write("a", FEATS)
    cli(program, "--precision=int8", tmp_path / "in.raw", f"ark:{tmp_path}/feats.ark", f"ark:{tmp_path}/out.ark")
    ((_, output),) = read_table(f"ark:{tmp_path}/out.ark", "matrix" if program == "compute" else "vector")
    exact = network.compute(FEATS) if program == "compute" else network.embed(FEATS)
    assert 1e-5 < error_of(output, exact) < BOUNDS["int8"]
