"""For `.ci/installs`: the main jobs, run by the installed programs. Only the data comes from the checkout."""

import shutil
import subprocess
import sys
from importlib.metadata import distribution
from pathlib import Path

import numpy as np

import nnet

ROOT = Path(__file__).resolve().parents[1]
sys.path.append(str(ROOT / "tests"))

from support.speech_cases import assert_tables_agree, unpack_stored  # noqa: E402
from support.toy_language import DATA, write_corpus  # noqa: E402


def run(program: str, *arguments: str) -> str:
    command = [Path(sys.prefix, "bin", program), *arguments]
    done = subprocess.run(command, capture_output=True, encoding="utf-8")
    assert done.returncode == 0, f"{program}: {done.stderr}"
    return done.stdout


def every_program_starts() -> None:
    assert Path(nnet.__file__).is_relative_to(sys.prefix), nnet.__file__
    for script in distribution("nnet").entry_points:
        assert run(script.name, "--version") == f"{script.name} {nnet.__version__}\n"


def xor_is_learnt() -> None:
    for folder in ("conf", "egs/xor"):
        shutil.copytree(ROOT / folder, folder)
    answers = [float(line.split()[-1]) for line in run("nnet-train", "conf/xor.conf").splitlines()]
    np.testing.assert_allclose(answers, [0, 1, 1, 0], atol=0.1)


def a_model_folder_gives_kaldis_output() -> None:
    stored = Path("stored")
    stored.mkdir()
    unpack_stored(stored)
    run("nnet-compute", "--dither=0", "stored/online", "stored/audio", "ark:ours.ark")
    assert_tables_agree("ours.ark", stored / "out-alone.ark", 1e-3)


def fine_tuning_improves_a_model() -> None:
    shutil.copytree(DATA / "model", "model")
    write_corpus(Path("recordings"), 20, seed=1, pitch=1.25)
    run("nnet-finetune", "--num-epochs=3", "model", "recordings", "tuned")

    fits = []
    for folder in ("model", "tuned"):
        run("nnet-align", "--scores=scores.txt", folder, "recordings")
        fits.append(np.loadtxt("scores.txt", usecols=1).mean())
    assert fits[1] > fits[0], f"the transcripts fit no better: {fits}"


for job in (every_program_starts, xor_is_learnt, a_model_folder_gives_kaldis_output, fine_tuning_improves_a_model):
    job()
    print(job.__name__.replace("_", " "))
