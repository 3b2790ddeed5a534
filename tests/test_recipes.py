"""Each recipe, on a little data. The digits are tones that stand in for recordings."""

import re
import subprocess
import sys

import pytest
from conftest import ROOT, require

import nnet


def recipe(name, *args):
    done = subprocess.run([sys.executable, ROOT / "egs" / name / "run.py", *args], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def answers(printed):
    return [float(line.split()[-1]) for line in printed.splitlines()]


def test_xor():
    assert answers(recipe("xor")) == pytest.approx([0, 1, 1, 0], abs=0.1)


def test_a_custom_component_trains_saves_loads_and_passes_the_driver(program, tmp_path):
    folder = ROOT / "egs/custom_component"
    printed = program("nnet-train", folder / "swish.conf", f"--out={tmp_path}", text=True).stdout
    assert answers(printed) == pytest.approx([0, 1, 1, 0], abs=0.1)
    assert b"SwishComponent" in program("nnet-info", f"--import={folder}/swish.py", tmp_path / "final.raw").stdout
    assert b"unknown component type" in program("nnet-info", tmp_path / "final.raw", check=False).stderr
    program("nnet-component-test", f"--import={folder}/swish.py", "--type=Swish", "--num-components=3")


def test_digits(tones, tmp_path):
    assert int(re.search(r"(\d+)/100 right", recipe("digits", tones, f"--out={tmp_path}"))[1]) >= 95
    assert next(iter(nnet.read_table(f"ark:{tmp_path}/test-feats.ark")))[0] == "0_s0_0"


def test_adapt(tones, tmp_path):
    before, after = map(
        int, re.findall(r"(\d+)/100 right", recipe("adapt", tones, "--speaker=s1", f"--out={tmp_path}"))
    )
    assert before < after and after >= 90


@pytest.mark.parametrize("way", [[], ["--torch"]], ids=["objective", "torch"])
def test_margin_softmax(way, tones, tmp_path):
    if way:
        require("torch")
    printed = recipe("margin_softmax", tones, "--num-epochs=15", f"--out={tmp_path}", *way)
    assert int(re.search(r"(\d+)/100 right", printed)[1]) >= 95


def test_recurrent():
    window, lstm = map(float, re.findall(r"([\d.]+)%", recipe("recurrent")))
    assert window < 70 and lstm > 95


def test_the_benchmark_fills_its_table():
    row = recipe("benchmark", "--nets", "cnn", "--tasks", "compute", "--scale=0.01", "--runs=1").splitlines()[-1]
    assert re.fullmatch(r"\| compute \| cnn \| [\d.]+ s, \d+ MiB \|.*\| \d+% \| [\d.]+ s \|.*\| [\d.]+ s \|", row)
