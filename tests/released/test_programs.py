"""Programs that were written against a release still run: its docs' examples and its recipes, kept unchanged."""

import os
import re
import shutil
import subprocess
import sys

import pytest
from conftest import ROOT

import nnet

RELEASE = ROOT / "tests/data/released/e905328"
PAGES = [path for path in sorted(RELEASE.rglob("*.md")) if "```python" in path.read_text("utf-8")]


@pytest.fixture
def python(tmp_path):
    """Runs Python in a copy of the release's files, with today's nnet."""
    shutil.copytree(RELEASE, tmp_path, dirs_exist_ok=True)

    def run(*args):
        environment = os.environ | {"PYTHONPATH": str(ROOT)}
        done = subprocess.run([sys.executable, *args], cwd=tmp_path, env=environment, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout

    return run


@pytest.mark.parametrize("page", PAGES, ids=lambda path: path.name)
def test_the_examples_of_the_docs(page, python, tmp_path):
    nnet.Network.from_config("input name=input dim=40\noutput-layer name=output dim=3").write(tmp_path / "final.mdl")
    python("-c", "".join(re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.S)))


@pytest.mark.parametrize(
    "command",
    ["egs/xor/run.py", "-m nnet train conf/xor.conf", "-m nnet train egs/custom_component/swish.conf"],
)
def test_xor(command, python):
    answers = [float(line.split()[-1]) for line in python(*command.split()).splitlines()]
    assert answers == pytest.approx([0, 1, 1, 0], abs=0.1)


def test_the_custom_component_passes_the_driver(python):
    python(
        "-m", "nnet", "component-test", "--import=egs/custom_component/swish.py", "--type=Swish", "--num-components=3"
    )


def test_digits(python, tones):
    assert int(re.search(r"(\d+)/100 right", python("egs/digits/run.py", tones))[1]) >= 95


def test_adapt(python, tones):
    before, after = map(int, re.findall(r"(\d+)/100 right", python("egs/adapt/run.py", tones, "--speaker=s1")))
    assert before < after and after >= 90


def test_recurrent(python):
    window, lstm = map(float, re.findall(r"([\d.]+)%", python("egs/recurrent/run.py")))
    assert window < 70 and lstm > 95
