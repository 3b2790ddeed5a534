import runpy
import zipfile

import numpy as np
import onnx
import onnxruntime
import pytest
from conftest import ROOT
from numpy.testing import assert_allclose
from support import kaldi_jobs as jobs

import nnet
from nnet.components.contract import base as registry

REFUSED = {"Distribute": "index x"}


@pytest.fixture(scope="session")
def stored(tmp_path_factory):
    with zipfile.ZipFile(jobs.STORED) as archive:
        archive.extractall(folder := tmp_path_factory.mktemp("models"))
    return folder


def session(path):
    onnx.checker.check_model(model := onnx.load(path), full_check=True)
    assert {node.domain for node in model.graph.node} == {""}
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])


def assert_exports(network, path, **options):
    nnet.export_onnx(network, path, **options)
    runner, rng = session(path), np.random.default_rng(0)
    embeds = runner.get_modelmeta().custom_metadata_map["embedding"] == "true"
    for batch, length in [(1, 1), (3, 8), (2, 31)][embeds:]:
        shapes = {"input": (batch, length), "ivector": (batch,)}
        given = {
            name: rng.standard_normal((*shapes[name], dim), np.float32) for name, dim in network.input_dims.items()
        }
        for row, got in enumerate(runner.run(["output"], given)[0]):
            feats, ivector = given["input"][row], given["ivector"][row] if "ivector" in given else None
            if embeds:
                wanted = network.embed(feats, min_chunk_size=1)[None]
            else:
                wanted = network.compute(feats, ivector, frames_per_chunk=1200, **options)
            assert_allclose(got, wanted, atol=1e-4 * np.abs(wanted).max(), rtol=0, strict=True)


@pytest.mark.parametrize("name", [name for name in jobs.NETWORKS if name not in REFUSED])
def test_every_component_and_descriptor(name, stored, tmp_path):
    assert_exports(network := nnet.read(stored / f"{name}.raw"), tmp_path / "a.onnx")
    if name != "embedding":
        assert_exports(network, tmp_path / "b.onnx", frame_subsampling_factor=3)


@pytest.mark.parametrize(
    "layer",
    [
        "fast-lstmp-layer cell-dim=6 recurrent-projection-dim=2 non-recurrent-projection-dim=2 delay=-3",
        "lstm-layer cell-dim=4 delay=1",
        "fast-opgru-layer cell-dim=6 recurrent-projection-dim=2 non-recurrent-projection-dim=2",
        "gru-layer cell-dim=4",
    ],
)
def test_recurrent_layers(layer, tmp_path):
    config = f"input name=input dim=3\n{layer} name=r input=Append(-1,0,1)\noutput name=output"
    assert_exports(nnet.Network.from_config(config, rng=0), tmp_path / "a.onnx", frame_subsampling_factor=3)


def test_a_users_component_needs_no_export_code(tmp_path, monkeypatch):
    monkeypatch.setattr(registry, "_types", dict(registry._types))
    swish = runpy.run_path(ROOT / "egs/custom_component/swish.py")["SwishComponent"](dim=3, rng=0)
    config = (
        "input-node name=input dim=3\ncomponent-node name=s component=s input=input\noutput-node name=output input=s"
    )
    assert_exports(nnet.Network.from_config(config, components={"s": swish}), tmp_path / "a.onnx")


def test_the_program_gives_kaldis_stored_output_and_metadata(stored, cli, tmp_path):
    cli("export", "--frame-subsampling-factor=3", stored / "ivector.raw", tmp_path / "a.onnx")
    job = next(job for job in jobs.COMPUTE_JOBS if "factor=3 --ivectors" in job)
    names = "feats.ark", "whole.ark", jobs.result_name(job)
    feats, ivector, wanted = (dict(nnet.read_table(f"ark:{stored / name}", "auto"))["utt53"] for name in names)
    runner = session(tmp_path / "a.onnx")
    assert_allclose(runner.run(None, {"input": feats[None], "ivector": ivector})[0][0], wanted, atol=1e-4)
    facts = {"left_context": "1", "right_context": "0", "frame_subsampling_factor": "3"}
    assert facts.items() <= runner.get_modelmeta().custom_metadata_map.items()


def test_a_model_folder_gives_its_subsampling(cli, tmp_path):
    nnet.Network.from_config("input name=input dim=13\noutput-layer name=output dim=3").write(tmp_path / "final.raw")
    (tmp_path / "mfcc.conf").write_text("--num-ceps=13\n")
    (tmp_path / "frame_subsampling_factor").write_text("3\n")
    for flags, wanted in [([], "3"), (["--frame-subsampling-factor=1"], "1")]:
        cli("export", *flags, tmp_path, tmp_path / "a.onnx")
        assert session(tmp_path / "a.onnx").get_modelmeta().custom_metadata_map["frame_subsampling_factor"] == wanted


def test_an_inner_node(stored, tmp_path):
    assert_exports(nnet.read(stored / "layers.mdl"), tmp_path / "a.onnx", node="next")


@pytest.mark.parametrize("name", REFUSED)
def test_a_refusal_names_the_node_and_the_reason(name, stored, cli, tmp_path):
    log = cli("export", stored / f"{name}.raw", tmp_path / "a.onnx", status=1).err
    assert "node '" in log and REFUSED[name] in log and not list(tmp_path.iterdir())
