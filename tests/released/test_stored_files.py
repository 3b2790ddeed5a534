"""What users stored with a release opens in every later one. Add a folder for each new format; never remake one."""

import shutil

import numpy as np
import pytest
from conftest import ROOT

import nnet


@pytest.fixture(params=sorted(path.name for path in (ROOT / "tests/data/released").iterdir() if path.name.isdigit()))
def folder(request, tmp_path):
    return shutil.copytree(ROOT / "tests/data/released" / request.param, tmp_path / "release")


def test_its_model_opens_whole(folder):
    nnet.read(folder / "final.raw").write(folder / "copy.raw")
    assert (folder / "copy.raw").read_bytes() == (folder / "final.raw").read_bytes()


def test_its_conf_resumes_from_its_checkpoint_and_ends_at_its_model(folder, cli):
    wanted = nnet.read(folder / "final.raw").weights()
    assert "resuming at step 9" in cli("train", folder / "toy.conf", f"--out={folder}").err
    for name, fields in nnet.read(folder / "final.raw").weights().items():
        for field, values in fields.items():
            np.testing.assert_allclose(values, wanted[name][field], atol=1e-4)
