"""Each NAME.expanded, and idct.mat, is what Kaldi's script makes of NAME.xconfig."""

from collections import defaultdict
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from nnet.errors import ConfigError
from nnet.formats.text.config import parse_config, read_config
from nnet.graph.descriptor_parser import parse_descriptor
from nnet.xconfig import expand, is_xconfig
from nnet.xconfig.layer import LAYER_TYPES

DATA = Path(__file__).parents[1] / "data" / "xconfig"
CASES = ["dense", "single", "context", "convolution", "lstm", "gru"]


def meaning(key, text):
    if key == "input":
        return str(parse_descriptor(text))
    try:
        return [f"{float(word):.9g}" for word in text.split(",")]
    except ValueError:
        return text.lower() if text in ("True", "False") else text


def normal(lines):
    """The components in order, then the nodes in order: how the two interleave means nothing."""
    ordered = sorted(lines, key=lambda line: line.first != "component")
    return [(line.first, {key: meaning(key, text) for key, text in line.values.items()}) for line in ordered]


def stored(name):
    return expand(read_config(DATA / f"{name}.xconfig", DATA))


def expanded(text, existing=None, folder=None):
    return expand(parse_config(text, "x", folder), existing)


def find(lines, first, name):
    (line,) = (line for line in lines if (line.first, line.values["name"]) == (first, name))
    return line.values


def matrix(lines, name):
    rows = find(lines, "component", name)["matrix"].strip("[]").split(";")
    return np.array([row.split() for row in rows], float)


@pytest.mark.parametrize("name", CASES)
def test_layers_expand_as_in_kaldi(name):
    want = read_config(DATA / f"{name}.expanded")
    assert normal(stored(name)) == normal(want)
    assert is_xconfig(read_config(DATA / f"{name}.xconfig")) and not is_xconfig(want)


@pytest.mark.parametrize("name", CASES)
def test_kaldi_builds_the_expansion(name, kaldi, tmp_path):
    (tmp_path / "config").write_text("".join(line.text + "\n" for line in stored(name)))
    model = kaldi("nnet3-init", "--binary=false", tmp_path / "config", "-", cwd=DATA).stdout
    assert model.count(b"<ComponentName>") == sum(line.first == "component" for line in stored(name))


def test_the_stored_cases_have_every_keyword_and_option():
    lines = [line for file in DATA.glob("*.xconfig") for line in read_config(file)]
    assert {line.first for line in lines} == set(LAYER_TYPES) - {"existing"}
    used = defaultdict(set)
    for line in lines:
        used[LAYER_TYPES[line.first].build].update(line.values)
    for line in lines:
        build, defaults = LAYER_TYPES[line.first]
        assert set(defaults) - used[build] <= {"input"}, line.first


def test_idct_is_kaldis_and_writes_no_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    lines = expanded((DATA / "idct.xconfig").read_text())
    want = np.loadtxt((DATA / "idct.mat").read_text().strip("[] \n").splitlines())
    np.testing.assert_allclose(matrix(lines, "idct"), want, atol=1e-8)
    assert not list(tmp_path.iterdir())


@given(st.integers(1, 30))
def test_idct_without_a_lifter_is_orthogonal(dim):
    weights = matrix(expanded(f"input name=input dim={dim}\nidct-layer name=a cepstral-lifter=0"), "a")
    np.testing.assert_allclose(weights @ weights.T, np.eye(dim), atol=1e-7)


def test_a_transform_file_is_found_beside_the_xconfig(tmp_path, caplog):
    (tmp_path / "l'été =1.mat").write_text("[ 1 0 ]")
    text = 'input name=input dim=1\nfixed-affine-layer name=lda affine-transform-file="l\'été =1.mat"'
    lines = expanded(text, folder=tmp_path)
    assert find(lines, "component", "lda")["matrix"] == "l'été =1.mat"
    assert [(line.place, line.folder) for line in lines] == [(f"x:{n}", tmp_path) for n in (1, 2, 2)]
    assert not caplog.text


def test_a_missing_transform_file_is_refused_with_a_layer_that_can_take_its_place(tmp_path):
    layer = "fixed-affine-layer name=lda input=Append(0,1) affine-transform-file=lda.mat"
    with pytest.raises(ConfigError, match=r"x:2: the transform 'lda\.mat' does not exist") as refusal:
        expanded(f"input name=input dim=2\n{layer}", folder=tmp_path)
    remedy = str(refusal.value).split("'")[-2]
    assert find(expanded(f"input name=input dim=2\n{remedy}"), "component", "lda")["dim"] == "4"


@pytest.mark.parametrize(
    "text, want",
    [
        ("[-1]", "b.relu"),
        ("[ -2 ] @ 3", "Offset(a.tanh, 3)"),
        ("[-2].affine@-1", "Offset(a.affine, -1)"),
        ("Append(-1, +0, input@0)", "Append(Offset(b.relu, -1), b.relu, input)"),
        ("Offset(2, -2)", "b.relu"),
    ],
)
def test_shorthand(text, want):
    lines = expanded(f"input name=input dim=2\ntanh-layer name=a\nrelu-layer name=b\noutput name=o input={text}")
    assert find(lines, "output-node", "o")["input"] == want


@pytest.mark.parametrize(
    "keyword, node",
    [
        ("lstm", "c_t"),
        ("lstmp", "c_t"),
        ("fast-lstm", "c"),
        ("fast-lstmp", "c_t"),
        ("pgru", "h_t"),
        ("fast-pgru", "c_t"),
    ],
)
def test_cells_can_be_read(keyword, node):
    lines = expanded(
        f"input name=input dim=2\n{keyword}-layer name=a cell-dim=8\nno-op-component name=b input=a.{node}"
    )
    assert find(lines, "component", "b")["dim"] == "8"
    assert any(line.first.endswith("node") and line.values["name"] == f"a.{node}" for line in lines)


def test_existing_nodes_come_from_a_model_or_from_lines():
    text = "relu-layer name=new input=Append(old.relu@-1, old.relu) dim=3\noutput-layer name=output dim=2"
    lines = expanded(text, {"old.relu": 5, "output.affine": 9, "output": 9})
    assert find(lines, "component", "new.affine")["input-dim"] == "10"
    assert normal(lines) == normal(expanded("existing name=old.relu dim=5\n" + text))


def test_an_existing_node_can_be_replaced_but_may_not_hide_a_layer():
    existing = {"input": 2, "old": 5}
    lines = expanded("linear-component name=old input=input dim=3\nno-op-component name=b", existing)
    assert find(lines, "component", "b")["dim"] == "3"
    with pytest.raises(ConfigError, match="x:2: 'old' is both a new layer and a node of the existing model"):
        expanded("relu-layer name=old input=input dim=3\nno-op-component name=b", existing)


@pytest.mark.parametrize(("nested", "want"), [("", "0.0"), ("learning-rate-factor=3", "3")])
def test_affine_layer_applies_its_learning_rate_factor_unless_its_nested_options_have_one(nested, want):
    text = f'input name=i dim=2\naffine-layer name=a learning-rate-factor=0 ng-affine-options="{nested}"'
    assert find(expanded(text), "component", "a")["learning-rate-factor"] == want


def test_files_as_people_save_them():
    clean = (DATA / "dense.xconfig").read_text()
    messy = "\ufeff# réseau\r\n\r\n" + clean.replace(" ", " \t").replace("\n", " # note\r\n").rstrip()
    assert normal(expanded(messy)) == normal(expanded(clean))
    assert find(expanded("input name=вход dim=2\noutput name=出力"), "output-node", "出力")["input"] == "вход"
