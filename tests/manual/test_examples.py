"""Each page's examples run, in order, in a folder of stand-ins."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from conftest import ROOT, require
from support.manual.pages import PAGES, blocks
from support.manual.stand_ins import write_stand_ins

KALDI = os.environ.get("KALDI_BIN", "").split(":")[0]

# A command that matches is left out. The others on its line still run.
NOT_RUN = [
    r"^(python3 -m venv|\. \.venv/|pip install|micromamba)",  # .ci/run runs the README's
    r"^\.ci/|^mkdocs |\bpytest |tests/",  # the checks themselves
    r"^git clone",  # a stand-in has the data set's name
    r"\btaskset |egs/benchmark/",  # timings
    r"--device=cuda|^oclgrind ",  # GPUs
    r"python egs/(digits|adapt|margin_softmax|recurrent)/run\.py",  # test_recipes.py runs these, and checks the scores
    r"python egs/finetune/run\.py",  # it needs the Korean model
]
if not KALDI:
    NOT_RUN += ["ark:nnet3-", r"^nnet-compute-prob 2\.raw"]  # the second reads what the first trains

# The commands that get further flags, to be quick. The tutorial runs as it stands.
SHORTENED = {
    r"^nnet-component-test$": "--num-components=2",  # tests/components has the rest
    r"^nnet-finetune (?!--grammar)": "--num-epochs=1 --score=false ",
}


def as_run(shell_text):
    lines = []
    for line in shell_text.replace("\\\n", "").splitlines():
        commands = [each for each in line.split(" && ") if not any(re.search(pattern, each) for pattern in NOT_RUN)]
        line = " && ".join(commands)
        for pattern, flags in SHORTENED.items():
            line = re.sub(pattern, rf"\g<0> {flags}", line)
        lines.append(line.replace(" && ", "\n"))  # `bash -e` overlooks a failure before &&
    return "\n".join(lines).strip()


def script_of(page):
    """One Python program, so that a block can use what those before it defined or wrote."""
    statements = []
    for language, title, text in blocks(page):
        if title:
            statements.append(f"_Path({title!r}).write_text({text!r}, 'utf-8')")
        elif language == "python":
            statements.append(text)
        elif language == "sh" and as_run(text):
            statements.append(f"_run(['bash', '-euxo', 'pipefail', '-c', {as_run(text)!r}], check=True)")
        elif language == "xconfig":  # each builds on the one before
            statements.append(f"_network = _with_layers({text!r}, _network)")
        else:
            assert language in ("sh", "text"), f"a block of kind '{language}' needs a title, and a command that uses it"
    return "\n".join([PRELUDE, *statements]) if statements else ""


PRELUDE = """
from pathlib import Path as _Path
from subprocess import run as _run

_network = None

def _with_layers(text, network):
    import nnet

    if text.startswith("existing"):
        network.add_config(text)
        return network
    new = nnet.Network.from_config(text)
    return network or new
"""
SCRIPTS = {name: script for name, page in PAGES.items() if (script := script_of(page))}


@pytest.fixture(scope="module")
def stand_ins(tmp_path_factory, tones):
    folder = tmp_path_factory.mktemp("stand-ins")
    write_stand_ins(folder, tones)
    return folder


@pytest.fixture(scope="module")
def environment(tmp_path_factory):
    """This checkout's programs come first on the PATH, whatever is installed."""
    tools = tmp_path_factory.mktemp("tools")
    (tools / "nnet").write_text('#!/bin/sh\nexec python -m nnet "$@"\n')
    (tools / "nnet").chmod(0o755)
    folders = [tools, ROOT / "bin", Path(sys.executable).parent, os.environ["PATH"], KALDI]
    return os.environ | {"PATH": os.pathsep.join(str(each) for each in folders if each), "PYTHONPATH": str(ROOT)}


@pytest.fixture
def run(stand_ins, environment, tmp_path):
    shutil.copytree(stand_ins, tmp_path, symlinks=True, dirs_exist_ok=True)

    def run_script(script):
        if "import torch" in script:
            require("torch")
        (tmp_path / "page.py").write_text(script, "utf-8")
        command = [sys.executable, "-u", "page.py"]
        return subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, encoding="utf-8")

    return run_script


def case(name):
    """With Kaldi, a page that names its programs runs more lines, and so is another test."""
    return pytest.param(name, id=f"{name}-with-kaldi" if KALDI and "ark:nnet3-" in SCRIPTS[name] else name)


@pytest.mark.parametrize("name", [case(name) for name in SCRIPTS if name != "docs/tutorial.md"])
def test_the_examples_run(name, run):
    done = run(SCRIPTS[name])
    assert done.returncode == 0, done.stderr[-3000:]


def test_the_tutorial_makes_a_better_model(run, tmp_path):
    done = run(SCRIPTS["docs/tutorial.md"])
    assert done.returncode == 0, done.stderr[-3000:]
    before, after = map(float, re.findall(r"^word error rate ([\d.]+)%", done.stdout, re.M))
    assert after < before / 2
    assert len(list(tmp_path.glob("test/[0-4]_*.txt"))) == 5 * 2 * 2  # digits, speakers and takes


@pytest.mark.parametrize("command", ["nnet-info absent.mdl && true", "nnet-info absent.mdl | cat"])
def test_a_failing_command_fails_its_page(command, run):
    done = run(script_of(f"```sh\npip install . && {command}\n```\n"))
    assert done.returncode != 0 and "absent.mdl: cannot read" in done.stderr
