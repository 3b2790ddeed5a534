"""Real jobs, under the mpiexec that the dev extra installs."""

import os
import subprocess
import sys
from argparse import Namespace
from pathlib import Path

import pytest
from conftest import ROOT
from numpy.testing import assert_allclose
from training import toy
from training.test_resume import SIGNALLED

import nnet
from nnet.cli import device_flags
from nnet.training.source import balanced
from nnet.training.step import Stepper
from nnet.training.step_options import StepOptions

TRAIN = ROOT / "bin/nnet-train"


def mpiexec(*ranks):
    """Each rank is the arguments of a Python process."""
    command = [Path(sys.executable).with_name("mpiexec")]
    for args in ranks:
        command += ["-n", "1", sys.executable, *args, ":"]
    return subprocess.run(list(map(str, command[:-1])), capture_output=True, text=True, timeout=120)


def test_xor_on_two_ranks(tmp_path):
    done = mpiexec(*[(TRAIN, ROOT / "conf/xor.conf", f"--out={tmp_path}")] * 2)
    assert done.returncode == 0 and done.stderr.count("Wrote model") == 1, done.stderr
    assert_allclose([float(line.split()[-1]) for line in done.stdout.splitlines()], [0, 1, 1, 0], atol=0.1)


def test_averaging_equals_the_same_steps_in_one_process(tmp_path):
    """Seven minibatches an epoch: a full round of 2 + 2, then one of 2 + 1."""
    config = "input name=input dim=3\nrelu-batchnorm-layer name=h dim=5 self-repair-scale=0 l2-regularize=0.1\n"
    config += "output-layer name=output dim=2"
    options = {"num_epochs": 2, "minibatch_size": 4, "average_interval": 2, "stats_minibatches": 0}
    conf = toy.write(tmp_path, 27)
    flags = "".join(f"--{key.replace('_', '-')}={value}\n" for key, value in options.items())
    conf.write_text(f"--feats=ark:feats.ark\n--targets=ark:labels.ark\n--learning-rate=0.01\n{flags}{config}")
    done = mpiexec(*[(TRAIN, conf, f"--out={tmp_path}")] * 2)
    assert done.returncode == 0, done.stderr

    models = [nnet.Network.from_config(config, rng=0) for _ in range(2)]
    steppers = [Stepper(model, StepOptions(l2_regularize_factor=0.5), 0) for model in models]
    batcher = toy.source(models[0], *toy.data(27), **options)
    for epoch in range(2):
        batches = balanced(batcher.epoch(epoch), batcher.cost, 2, 4)
        for together in (batches[:4], batches[4:]):
            for number, batch in enumerate(together):
                models[number % 2].set_learning_rate(0.02)
                steppers[number % 2].step(batcher.minibatch(batch))
            mean = models[0].copy()
            mean.add(1, models[1])
            for model in models:
                model.scale(0)
                model.add(0.5, mean)
    got, wanted = nnet.read(tmp_path / "final.raw").weights(), models[0].weights()
    assert len(batches) == 7
    for name in ("h.affine", "h.batchnorm", "output.affine"):
        for field, values in wanted[name].items():
            assert_allclose(got[name][field], values, atol=1e-4)


def test_a_round_keeps_its_batches_and_shares_their_frames_evenly():
    frames = [40, 10, 30, 20, 1, 3, 2]
    assert balanced(frames, int, 2, 4) == [40, 30, 10, 20, 2, 3, 1]
    assert balanced(frames, int, 1, 1) == frames


@pytest.mark.parametrize("ranks", [1, 2, 3])
def test_a_killed_rank_ends_the_job_and_any_number_of_ranks_resume_it(ranks, tmp_path):
    job = toy.write(tmp_path), f"--out={tmp_path}", "--checkpoint-interval=0", "--average-interval=2"
    if ranks == 2:
        assert mpiexec(*[(TRAIN, *job)] * 2).returncode == 0
        unbroken = (tmp_path / "final.raw").read_bytes()
    assert mpiexec((TRAIN, *job), ("-c", SIGNALLED, "SIGKILL", "step", 8, *job)).returncode != 0
    done = mpiexec(*[(TRAIN, *job)] * ranks)
    assert done.returncode == 0 and "resuming at step" in done.stderr, done.stderr
    assert toy.accuracy(nnet.read(tmp_path / "final.raw")) > 0.9
    assert ranks != 2 or (tmp_path / "final.raw").read_bytes() == unbroken


def test_an_error_in_one_rank_ends_the_job_with_its_cause(tmp_path):
    job = TRAIN, toy.write(tmp_path), f"--out={tmp_path}"
    done = mpiexec(job, (*job, f"--feats=ark:{tmp_path}/absent.ark"))
    assert done.returncode != 0 and "rank 1" in done.stderr and "absent.ark" in done.stderr
    assert "Traceback" not in done.stderr


def test_without_mpi4py_it_refuses(program, tmp_path):
    (tmp_path / "mpi4py.py").write_text("raise ImportError('no mpi4py')")
    env = os.environ | {"PMI_SIZE": "2", "PYTHONPATH": str(tmp_path)}
    done = program("nnet-train", ROOT / "conf/xor.conf", f"--out={tmp_path}/out", env=env, check=False, text=True)
    assert done.returncode == 1 and "[mpi]" in done.stderr and not (tmp_path / "out").exists()


@pytest.mark.parametrize("flags", [("cuda", "no"), ("", "yes"), ("", "optional")])
def test_ranks_take_the_gpus_in_turn(flags, monkeypatch):
    monkeypatch.setattr(device_flags, "count_devices", lambda kind: 2)
    monkeypatch.setattr(device_flags, "get_device", str)
    args = Namespace(device=flags[0], use_gpu=flags[1], num_threads=None)
    assert [device_flags.open_device(args, turn) for turn in range(3)] == ["cuda", "cuda:1", "cuda:0"]
