"""Programs that were written against a release still run: its docs' examples and its recipes, kept unchanged.

The only edits that an example gets are the upgrade steps of CHANGELOG.md.
"""

import os
import pkgutil
import re
import shutil
import subprocess
import sys

import pytest
from conftest import ROOT, require
from support.manual.pages import blocks
from support.toy_language import DATA, write_corpus

import nnet

RELEASED = ROOT / "tests/data/released"

# Each upgrade step, as a pattern in a program and its replacement.
UPGRADE_STEPS = {
    r"(from nnet\.xconfig\.layer import Layer, |@)layer\b": r"\1layer_type",
}


def program_of(page):
    program = "".join(block.text for block in blocks(page) if block.language == "python")
    for pattern, replacement in UPGRADE_STEPS.items():
        program = re.sub(pattern, replacement, program)
    return program


def released_pages():
    """Release e905328 is kept whole. Of a later one, one file holds the examples, under the name of each page."""
    for path in sorted(RELEASED.glob("e905328/**/*.md")):
        yield f"e905328-{path.name}", path.read_text("utf-8")
    for path in sorted(RELEASED.glob("*/examples.md")):
        for page in path.read_text("utf-8").split("\n## ")[1:]:
            yield f"{path.parent.name}-{page.split()[0]}", page


PROGRAMS = {name: program for name, page in released_pages() if (program := program_of(page))}


@pytest.fixture
def python(tmp_path):
    """Runs Python in a copy of the files of release e905328, with today's nnet."""
    shutil.copytree(RELEASED / "e905328", tmp_path, dirs_exist_ok=True)

    def run(*args):
        environment = os.environ | {"PYTHONPATH": str(ROOT)}
        done = subprocess.run([sys.executable, *args], cwd=tmp_path, env=environment, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout

    return run


def write_tuned_model(folder):
    """What the tutorial's commands have made by the time that its Python runs."""
    shutil.copytree(DATA / "model", folder / "tuned", ignore=shutil.ignore_patterns("graph"))
    shutil.copytree(DATA / "ngram", folder / "tuned/graph")
    ((words, _),) = write_corpus(folder / "test", 1, seed=0).values()
    (folder / "phrases.txt").write_text(" ".join(words), "utf-8")


@pytest.mark.parametrize("name", PROGRAMS)
def test_the_examples_of_the_docs(name, python, tmp_path):
    for package in re.findall(r"^import (torch|vosk)$", PROGRAMS[name], re.M):
        require(package)
    nnet.Network.from_config("input name=input dim=40\noutput-layer name=output dim=3").write(tmp_path / "final.mdl")
    if "tutorial" in name:
        write_tuned_model(tmp_path)
    python("-c", PROGRAMS[name])


@pytest.mark.parametrize("path", sorted(RELEASED.glob("*/names.txt")), ids=lambda path: path.parent.name)
def test_the_names_in_the_docs_and_the_reference(path):
    assert len([pkgutil.resolve_name(name) for name in path.read_text("utf-8").split()]) > 100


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
