"""The streaming export gives, chunk by chunk, what `compute` gives for the whole utterance."""

import zipfile

import numpy as np
import onnxruntime
import pytest
from numpy.testing import assert_allclose
from support import kaldi_jobs as jobs

import nnet

REFUSED = {"Distribute": "index x", "embedding": "whole utterance", "bidirectional": "from the end"}
LAYERS = [
    "fast-lstmp-layer name=r cell-dim=6 recurrent-projection-dim=2 non-recurrent-projection-dim=2 delay=-3",
    "gru-layer name=r cell-dim=4\nrelu-layer name=s input=Append(-3,0,6) dim=3\nlstm-layer name=t cell-dim=3",
    "tdnnf-layer name=a dim=9 bottleneck-dim=2 time-stride=1\ntdnnf-layer name=b dim=9 bottleneck-dim=2 time-stride=3",
    "stats-layer name=s config=mean(-12:3:6:6)\nrelu-layer name=r input=Append(first,s) dim=4",
    "attention-relu-renorm-layer name=a key-dim=2 value-dim=2 num-left-inputs=3 num-right-inputs=2 time-stride=3"
    " num-left-inputs-required=0 num-right-inputs-required=0",
]


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    with zipfile.ZipFile(jobs.STORED) as archive:
        archive.extractall(folder := tmp_path_factory.mktemp("models"))
    return folder


def session(network, path, **options):
    nnet.export_onnx(network, path, streaming=True, **options)
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads, settings.log_severity_level = 1, 4
    return onnxruntime.InferenceSession(path, settings)


def streamed(runner, chunks, **others):
    facts = runner.get_modelmeta().custom_metadata_map
    state, time, outputs = np.zeros((len(chunks[0]), int(facts["state_dim"])), np.float32), np.array(0), []
    for chunk in chunks:
        given = {"input": chunk, "final": np.array(chunk is chunks[-1]), "state": state, "time": time}
        output, state, time = runner.run(None, given | others)
        outputs.append(output)
    return outputs


def assert_streams(network, path, subsampling):
    runner, rng = session(network, path, frame_subsampling_factor=subsampling), np.random.default_rng(0)
    multiple = int(runner.get_modelmeta().custom_metadata_map["chunk_multiple"])
    for sizes, rest in [([], 1), ([1], 0), ([1] * 12, 2), ([4, 1, 7], 0), ([2], 31)]:
        ends = multiple * np.cumsum(sizes, dtype=int)
        feats = rng.standard_normal((2, multiple * sum(sizes) + rest, network.dim("input")), np.float32)
        others = {name: rng.standard_normal((2, dim), np.float32) for name, dim in network.input_dims.items()}
        del others["input"]
        got = np.concatenate(streamed(runner, np.split(feats, ends, axis=1), **others), axis=1)
        wanted = network.compute(feats, **others, frames_per_chunk=6000, frame_subsampling_factor=subsampling)
        assert_allclose(got, wanted, atol=1e-4 * np.abs(wanted).max(), rtol=0, strict=True)


@pytest.mark.parametrize("name", [name for name in jobs.NETWORKS if name not in REFUSED])
def test_every_component_and_descriptor(name, stored, tmp_path):
    for subsampling in (1, 3):
        assert_streams(nnet.read(stored / f"{name}.raw"), tmp_path / "a.onnx", subsampling)


@pytest.mark.parametrize("layers", LAYERS, ids=lambda text: text.split()[0])
def test_layers(layers, tmp_path):
    config = f"input name=input dim=3\ntanh-layer name=first input=Append(-1,0,1) dim=9\n{layers}\noutput name=output"
    network = nnet.Network.from_config(config, rng=0)
    for subsampling in (1, 3):
        assert_streams(network, tmp_path / "a.onnx", subsampling)


def test_a_component_across_time_inside_a_recurrence(tmp_path):
    network = nnet.Network.from_config(
        """
        input-node name=input dim=2
        component name=mix type=TdnnComponent input-dim=5 output-dim=3 time-offsets=-1,0,1
        component name=state type=TanhComponent dim=3
        component-node name=mix component=mix input=Append(input, IfDefined(Offset(state, -2)))
        component-node name=state component=state input=mix
        output-node name=output input=state
        """,
        rng=0,
    )
    assert_streams(network, tmp_path / "a.onnx", 1)
    nnet.export_onnx(network, tmp_path / "b.onnx")
    feats = np.random.default_rng(0).standard_normal((2, 17, 2), np.float32)
    (got,) = onnxruntime.InferenceSession(tmp_path / "b.onnx").run(None, {"input": feats})
    assert_allclose(got, network.compute(feats), atol=1e-5)


def test_outputs_lag_by_the_right_context_and_a_misfit_chunk_fails(tmp_path):
    network = nnet.Network.from_config("input name=input dim=1\noutput name=output input=Append(-4,0,5)")
    runner, feats = session(network, tmp_path / "a.onnx", frame_subsampling_factor=3), np.ones((1, 14, 1), np.float32)
    assert [len(output[0]) for output in streamed(runner, np.split(feats, [3, 6, 12], axis=1))] == [0, 1, 2, 2]
    with pytest.raises(Exception, match="multiple of 3 frames"):
        streamed(runner, np.split(feats, [4], axis=1))


@pytest.mark.parametrize("name", REFUSED)
def test_a_refusal_gives_the_reason(name, stored, cli, tmp_path):
    log = cli("export", "--streaming", stored / f"{name}.raw", tmp_path / "a.onnx", status=1).err
    assert REFUSED[name] in log and not list(tmp_path.iterdir())


def test_a_backward_recurrence_is_refused_by_name(tmp_path):
    network = nnet.Network.from_config(
        "input name=input dim=3\ngru-layer name=back cell-dim=4 delay=1\noutput name=output"
    )
    with pytest.raises(nnet.ConfigError, match=r"'back\."):
        session(network, tmp_path / "a.onnx")
