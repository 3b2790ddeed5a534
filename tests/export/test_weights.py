"""`precision="int8"`: the file is small, and gives nearly the outputs of float32."""

import numpy as np
import onnx
import onnxruntime
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import nnet
from nnet import ConfigError, Network
from nnet.export.weights import IntegerWeights, integer_types

FIRST = "input name=input dim=16\nrelu-layer name=first dim=256 input=Append(-1,0,1)"
LAST = "output-layer name=output dim=256 include-log-softmax=false param-stddev=0.1"
MIDDLES = {
    "tdnnf": "tdnnf-layer name=middle dim=256 bottleneck-dim=128 time-stride=1",
    "lstm": "fast-lstmp-layer name=middle cell-dim=128 recurrent-projection-dim=64 delay=-1",
    "convolution": "conv-relu-layer name=middle height-in=2 height-out=2 num-filters-out=128 time-offsets=-1,0,1 "
    "height-offsets=-1,0,1",
    "pooling": "stats-layer name=middle config=mean+stddev(0:1:1:10000)",
}
FEATS = np.random.default_rng(0).normal(size=(1, 100, 16)).astype(np.float32)


def network_with(middle):
    return Network.from_config("\n".join([FIRST, middle, LAST]), rng=0)


def output_of(path, **more):
    return onnxruntime.InferenceSession(path).run(["output"], {"input": FEATS, **more})[0]


def error_of(got, exact):
    return np.sqrt(np.square(got - exact).mean()) / exact.std()


@pytest.mark.parametrize("kind", MIDDLES)
def test_a_third_of_the_size_and_nearly_the_same(kind, tmp_path):
    network, whole, small = network_with(MIDDLES[kind]), tmp_path / "whole.onnx", tmp_path / "small.onnx"
    nnet.export_onnx(network, whole)
    before = whole.read_bytes()
    nnet.export_onnx(network, small, precision="int8")
    nnet.export_onnx(network, whole)
    assert whole.read_bytes() == before
    assert small.stat().st_size < whole.stat().st_size / 3
    assert 1e-4 < error_of(output_of(small), output_of(whole)) < 0.02


def test_a_stream_agrees_and_the_runtime_expands_the_weights_once(tmp_path, cli):
    network = network_with(MIDDLES["lstm"])
    network.write(tmp_path / "in.raw")
    nnet.export_onnx(network, tmp_path / "whole.onnx", precision="int8")
    cli("export", "--precision=int8", "--streaming", tmp_path / "in.raw", tmp_path / "step.onnx")
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    options.optimized_model_filepath = str(tmp_path / "loaded.onnx")
    facts = onnxruntime.InferenceSession(tmp_path / "step.onnx", options).get_modelmeta().custom_metadata_map
    assert facts["precision"] == "int8"
    for name, has_bytes in (("step.onnx", True), ("loaded.onnx", False)):
        types = {each.data_type for each in onnx.load(tmp_path / name).graph.initializer}
        assert (onnx.TensorProto.INT8 in types) == has_bytes
    start = {"state": np.zeros((1, int(facts["state_dim"])), np.float32), "time": np.array(0), "final": np.array(True)}
    assert_allclose(output_of(tmp_path / "step.onnx", **start), output_of(tmp_path / "whole.onnx"), atol=1e-4)


def test_the_first_layer_and_one_that_errs_get_int16():
    network = network_with("relu-layer name=middle dim=256")
    first, middle = (network.weights()[name] for name in ("first.affine", "middle.affine"))
    first["bias_params"] += 1000  # the middle layer takes this away again, which needs all its weights' digits
    middle["bias_params"] -= 1000 * middle["linear_params"].sum(axis=1)
    network.set_weights({"first.affine": first, "middle.affine": middle})
    assert integer_types(network) == {"first.affine": np.int16, "middle.affine": np.int16, "output.affine": np.int8}


@given(st.integers(0, 1000), st.sampled_from([np.int8, np.int16]))
def test_each_input_keeps_its_digits_whatever_its_size(seed, kind):
    rng = np.random.default_rng(seed)
    sizes = 10.0 ** rng.integers(-6, 6, (20, 1))
    weights = (sizes * rng.normal(size=(20, 30))).astype(np.float32)
    weights[3], weights[:, 5] = 0, 0
    errors = IntegerWeights.of(weights, kind).floats() - weights
    assert np.abs(errors / sizes).max() < 5 / np.iinfo(kind).max


def test_other_precisions_are_refused(tmp_path):
    with pytest.raises(ConfigError, match="float32, int8"):
        nnet.export_onnx(network_with(""), tmp_path / "out.onnx", precision="bf16")
