"""What a type checker tells a user of the API."""

import re
import runpy
import subprocess
import sys

from conftest import ROOT

SCRIPT = """
import numpy as np
import nnet
from nnet.components import AffineComponent

network = nnet.read("final.mdl")
feats = np.zeros((5, 3))
network.compute(feats, frame_subsampling_factor=3)
nnet.train(network, [feats], [np.zeros(5, int)], num_epochs=2, optimizer="adam")
y, backward = network.forward(feats)
dx: np.ndarray = backward(y).inputs["input"]
layer: nnet.components.UpdatableComponent = AffineComponent(input_dim=3, output_dim=2)
nnet.raed("final.mdl")  # wrong
nnet.components.AfineComponent  # wrong
network.compute(feats, frame_subsampling=3)  # wrong
nnet.compute_all(network, [("a", feats)], use_prior=True)  # wrong
nnet.train(network, [feats], [feats], num_epoch=2)  # wrong
nnet.train(network, [feats], [feats], num_epochs="2")  # wrong
AffineComponent(input_dim=3, output_dim=2).vectorise()  # wrong
text: str = network.compute(feats)  # wrong
"""


def test_mypy_rejects_the_wrong_lines_and_no_others(tmp_path):
    (tmp_path / "user.py").write_text(SCRIPT)
    # With the project's own options, so that this and a plain `mypy` share one cache.
    command = [sys.executable, "-m", "mypy", tmp_path / "user.py"]
    report = subprocess.run(command, cwd=ROOT, capture_output=True, text=True).stdout
    rejected = {int(number) for number in re.findall(r"user\.py:(\d+): error", report)}
    assert rejected == {number for number, line in enumerate(SCRIPT.splitlines(), 1) if "# wrong" in line}, report


def test_the_typed_keywords_are_up_to_date():
    script = runpy.run_path(str(ROOT / ".ci/write_keywords.py"))
    assert script["STUB"].read_text("utf-8") == script["stub"](), "run: python .ci/write_keywords.py"
