"""The docs are held to the code."""

import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import nnet
from nnet import limits

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")), *sorted(ROOT.glob("egs/*/README.md"))]


def page(name):
    return (ROOT / "docs" / f"{name}.md").read_text()


def blocks(text, language):
    return re.findall(rf"```{language}\n(.*?)```", text, re.S)


@pytest.mark.parametrize(
    "path", [path for path in PAGES if "```python" in path.read_text()], ids=lambda path: path.name
)
def test_the_python_examples_run(path, tmp_path):
    nnet.Network.from_config("input name=input dim=40\noutput-layer name=output dim=3").write(tmp_path / "final.mdl")
    if "import torch" in path.read_text() and not os.environ.get("CI"):
        pytest.importorskip("torch")
    script = f"import sys; sys.path.insert(0, {str(ROOT)!r})\n" + "".join(blocks(path.read_text(), "python"))
    done = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_the_example_confs_train(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "train").mkdir()
    with nnet.TableWriter("ark,scp:feats.ark,train/feats.scp") as table:
        table["a"] = np.random.default_rng(0).standard_normal((3, 40))
    Path("train/ali.ark").write_text("a 0 1 2\n")
    for name, text in zip(("first", "second"), blocks(page("training"), "conf"), strict=True):
        Path(name).write_text(text)
    cli("train", "first")
    Path("exp/first/final.raw").rename("final.mdl")
    cli("train", "second", "--feats=ark:feats.ark", "--targets=ark:train/ali.ark")
    assert nnet.read("exp/second/final.raw").output_dims == {"output": 10}


def test_every_conf_option_is_explained(cli):
    options = set(re.findall(r"^  (--[\w.-]+)=", cli("train", "--help").out, re.M))
    text = "".join(map(page, ["training", "training-step", "programs", "kaldi-differences", "audio", "chain"]))
    assert len(options) > 40 and options <= set(re.findall(r"`(--[\w.-]+)", text))


def test_the_limits_and_the_api_are_listed():
    listed = {name: int(value.replace(",", "")) for name, value in re.findall(r"`(MAX_\w+)` \| (\S+)", page("limits"))}
    assert listed == {name: value for name, value in vars(limits).items() if name.isupper()}
    assert [name for name in nnet.__all__ if name not in page("python")] == []


@pytest.mark.parametrize("path", PAGES, ids=lambda path: str(path.relative_to(ROOT)))
def test_links_lead_somewhere(path):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", path.read_text()):
        assert (linked := path.parent / (target or path.name)).exists(), target
        assert not anchor or f"# {anchor.replace('-', ' ')}\n" in linked.read_text().lower(), anchor
