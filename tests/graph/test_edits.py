"""Edits, and what is checked before a model is written. Their results are compared with Kaldi's in tests/programs."""

import re
import zipfile
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from support import kaldi_jobs as jobs

import nnet
from nnet.components import AffineComponent, component_types
from nnet.components.contract.protocols import leaves
from nnet.components.tally import Tally
from nnet.devices import Matrix
from nnet.graph.edits.collapse import collapsed
from nnet.graph.edits.directives import DIRECTIVES

CONFIG = """
input-node name=input dim=40
component name=big type=AffineComponent input-dim=40 output-dim=40
component name=small type=AffineComponent input-dim=40 output-dim=8
component name=norm type=BatchNormComponent dim=8
component-node name=big component=big input=input
component-node name=small component=small input=big
component-node name=norm component=norm input=small
output-node name=output input=small
output-node name=output-xent input=norm
"""


@pytest.fixture
def network(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    made = nnet.Network.from_config(CONFIG, rng=0)
    made.write("in.raw")
    return made


@pytest.fixture
def mdl(network):
    """An acoustic model with five pdfs and five outputs."""
    with zipfile.ZipFile(jobs.STORED) as archive:
        model = nnet.read(archive.extract("layers.mdl"))
    model.add_config("dim-range-node name=pdfs input-node=last dim-offset=0 dim=5\noutput-node name=output input=pdfs")
    model.write("fit.mdl")
    return "fit.mdl"


NOTHING_TO_DO = {
    "remove-output-nodes name=outpt-xent": "no output node matches 'outpt-xent'; did you mean 'output-xent'",
    "set-dropout-proportion proportion=0.1": "no dropout component matches '*'",
}
FINDING_NOTHING = {
    "set-learning-rate name=bgi learning-rate=0": "no trained component matches 'bgi'",
    "set-learning-rate-factor name=norm learning-rate-factor=0": "no trained component matches 'norm'",
    "set-dropout-proportion name=drop* proportion=0.1": "no dropout component matches 'drop*'",
    "convert-to-fixed-affine name=tdnn*": "no affine component matches 'tdnn*'",
    "reduce-rank name=norm rank=2": "no affine component matches 'norm'",
    "apply-svd name=smal bottleneck-dim=2": "did you mean 'small'",
}


@pytest.mark.parametrize("edit", FINDING_NOTHING)
def test_a_pattern_that_finds_nothing_is_refused(edit, network, cli):
    log = cli("copy", f"--edits={edit}", "in.raw", "out.raw", status=1).err
    assert re.search(f"edits:1: .*{re.escape(FINDING_NOTHING[edit])}", log)
    assert not Path("out.raw").exists()


@pytest.mark.parametrize("edit", NOTHING_TO_DO)
def test_the_edits_that_kaldis_scripts_give_to_any_model_only_warn(edit, network, cli):
    log = cli("copy", f"--edits={edit}", "in.raw", "out.raw").err
    assert re.search(f"WARNING .* edits:1: .*{re.escape(NOTHING_TO_DO[edit])}", log)
    assert Path("out.raw").read_bytes() == Path("in.raw").read_bytes()


def test_every_directive_with_a_pattern_is_among_those():
    others = {"rename-node", "remove-orphans", "remove-orphan-nodes", "remove-orphan-components"}
    assert {edit.split()[0] for edit in FINDING_NOTHING | NOTHING_TO_DO} == DIRECTIVES.keys() - others


def test_a_file_of_edits_may_have_semicolons(network, cli):
    Path("edits").write_bytes(b"# no; edit\r\nremove-output-nodes name=output-xent; remove-orphans; # nor; this\r\n")
    assert "WARNING" not in cli("copy", "--edits-config=edits", "in.raw", "out.raw").err
    network.edit(Path("edits"))
    assert list(nnet.read("out.raw").components) == list(network.components) == ["big", "small"]
    Path("edits").write_text("remove-orphans; remove-orphans\nremove-orphans; remove-orphan")
    assert "edits:2: unknown edit" in cli("copy", "--edits-config=edits", "in.raw", "out.raw", status=1).err


def test_a_misspelt_key_changes_nothing(network):
    with pytest.raises(nnet.ConfigError, match="did you mean 'name'"):
        network.edit("set-learning-rate nmae=big learning-rate=0")
    assert all(component.learning_rate for component in network.updatable().values())


def test_an_energy_threshold_judges_each_layer_alone(network, kaldi):
    """Kaldi compares `small` with the rank that it chose for `big`, and skips it."""
    edit = "apply-svd name=* energy-threshold=0.7 shrinkage-threshold=0.99"
    kaldi("nnet3-copy", f"--edits={edit}", "in.raw", "kaldi.raw")
    network.edit(edit)
    theirs = nnet.read("kaldi.raw")
    assert theirs.dim("big_a") == network.dim("big_a") >= 8
    assert "small" in theirs.components and "small_a" in network.components


@given(st.floats(0.05, 0.99), st.integers(0, 9))
def test_a_bottleneck_is_the_narrowest_that_keeps_the_energy(energy, seed):
    network = nnet.Network.from_config(CONFIG, rng=seed)
    whole = np.square(network.weights()["big"]["linear_params"]).sum()
    network.edit(f"apply-svd name=big energy-threshold={energy} shrinkage-threshold=9")
    first, second = (network.weights()[name]["linear_params"] for name in ("big_a", "big_b"))
    assert np.square(second @ first).sum() >= energy * whole * (1 - 1e-5)
    assert np.square(second[:, :-1] @ first[:-1]).sum() < energy * whole * (1 + 1e-5)


def test_an_affine_subclass_with_its_own_function_is_not_merged(network):
    class Doubled(AffineComponent, registered=False):
        def propagate(self, x, y, call):
            super().propagate(x, y, call)
            y.set(2 * y.numpy())

    assert list(collapsed(network).components) == ["norm", "big.small"]
    network.rebuild(network.nodes.values(), {**network.components, "big": Doubled(input_dim=40, output_dim=40, rng=0)})
    assert list(collapsed(network).components) == ["big", "small", "norm"]


def test_merging_keeps_the_function_across_offsets():
    config = """input name=input dim=3
    affine-layer name=a dim=7 input=Append(-1, 0)
    output-layer name=output dim=4 input=Append(-2, 1) param-stddev=1 bias-stddev=1"""
    network, x = nnet.Network.from_config(config, rng=0), np.random.default_rng(0).normal(size=(9, 3))
    assert len(collapsed(network).components) == len(network.components) - 1
    assert_allclose(collapsed(network).forward(x)[0], network.forward(x)[0], atol=1e-5)


@pytest.mark.parametrize(
    "flag",
    [
        "--nnet-config=config",
        "--set-raw-nnet=in.raw",
        "--edits=rename-node old-name=output new-name=old; rename-node old-name=output-side new-name=output",
    ],
)
def test_a_mdl_whose_outputs_are_not_its_pdfs_gets_a_warning(flag, mdl, cli):
    Path("config").write_text("output-node name=output input=Append(input, input)")
    assert "WARNING" not in cli("am-copy", mdl, "same.mdl").err
    log = cli("am-copy", flag, mdl, "out.mdl").err
    outputs, pdfs = nnet.read("out.mdl").dim("output"), nnet.read(mdl).dim("output")
    assert re.search(f"WARNING .* {outputs} outputs.* {pdfs} pdfs", log)


def test_am_copy_sets_and_clears_the_test_mode_of_batch_norm_alone(mdl, cli):
    for mode in (True, False):
        cli("am-copy", f"--batchnorm-test-mode={mode}", mdl, mdl)
        components = nnet.read(mdl).components
        assert (components["norm"].test_mode, components["drop"].test_mode) == (mode, False)


@pytest.mark.parametrize("binary", [True, False])
@pytest.mark.parametrize(
    ("name", "field", "value"),
    [
        ("small", "linear_params", np.nan),
        ("big", "bias_params", -np.inf),
        ("small", "learning_rate", np.nan),
        ("norm", "count", np.inf),
    ],
)
def test_nan_is_refused_by_name_and_the_old_file_stays(name, field, value, binary, network):
    old, component = Path("in.raw").read_bytes(), network.components[name]
    if field.endswith("params"):
        getattr(component, field).set(np.full(getattr(component, field).shape, value))
    else:
        setattr(component, field, value)
    with pytest.raises(nnet.NnetError, match=f"component '{name}'.*NaN or infinity"):
        network.write("in.raw", binary)
    assert Path("in.raw").read_bytes() == old


@pytest.mark.parametrize("kind", component_types().values(), ids=component_types())
def test_whatever_is_written_can_be_read(kind, network):
    """Each number and array of each type is spoilt in turn."""
    sound = kind(**kind.random_config(np.random.default_rng(0)), rng=0)
    for entry in sound.fields:
        for bad in (np.nan, np.inf):
            component = sound.copy()
            part = leaves(component)[-1]
            value = getattr(part, entry.name, None)
            if isinstance(value, Matrix) and value.size:
                value.set(np.full(value.shape, bad))
            elif isinstance(value, float | Tally) and np.isnan(bad):
                entry.put(part, bad)
            network.rebuild(network.nodes.values(), {**network.components, "spoilt": component})
            with suppress(nnet.ConfigError):
                network.write("in.raw")
            nnet.read("in.raw")


def test_a_command_is_not_started_for_a_model_with_nan(network):
    network.components["big"].learning_rate = np.nan
    with pytest.raises(nnet.NnetError, match="'big'"):
        network.write("| cat > in.raw")
    nnet.read("in.raw")


def test_bad_priors_are_refused(mdl):
    model = nnet.read(mdl)
    model.priors = np.full(model.dim("output"), np.nan)
    with pytest.raises(nnet.NnetError, match="prior"):
        model.write(mdl)
    assert np.isfinite(nnet.read(mdl).priors).all()


@pytest.mark.parametrize(
    ("line", "complaint"),
    [
        ("output-node name=far input=Offset(Offset(big, 100000), 100000)", "node 'far'.*100000"),
        (f"component name={'n' * 5000} type=TanhComponent dim=1", "limit of 4096"),
    ],
    ids=["offsets", "name"],
)
def test_a_graph_that_could_not_be_read_back_is_not_written(line, complaint, network, cli):
    Path("config").write_text(line)
    assert re.search(f"ERROR .*{complaint}", cli("init", "in.raw", "config", "out.raw", status=1).err)
    assert not Path("out.raw").exists()
