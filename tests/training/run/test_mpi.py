"""Real jobs, under the mpiexec that the dev extra installs."""

import os
import subprocess
import sys
from argparse import Namespace
from pathlib import Path

import numpy as np
import pytest
from conftest import ROOT
from numpy.testing import assert_allclose
from support import toy_training as toy
from support.toy_training import SIGNALLED, write_egs

import nnet
from nnet import launcher
from nnet.cli.parsing import device_flags
from nnet.devices.gpu.opencl import device as opencl
from nnet.formats.io.jobs import locked
from nnet.training.data.source import balanced
from nnet.training.ranks import join_job
from nnet.training.run import checkpoint
from nnet.training.step.options import StepOptions
from nnet.training.step.stepper import Stepper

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


def test_the_model_does_not_keep_the_rate_that_two_ranks_took(tmp_path):
    conf = toy.write(tmp_path)
    conf.write_text(f"--feats=feats.ark\n--targets=labels.ark\n--num-epochs=1\n--out=.\n{toy.NETWORK}")
    done = mpiexec(*[(TRAIN, conf)] * 2)
    assert done.returncode == 0, done.stderr
    start, model = nnet.Network.from_config(toy.NETWORK), nnet.read(tmp_path / "final.raw")
    assert model.components["narrow"].learning_rate == start.components["narrow"].learning_rate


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


@pytest.mark.parametrize(
    ("both", "second", "complaint"),
    [
        ([], ["--feats=ark:absent.ark"], "rank 1: absent.ark"),
        ([], ["--mistake"], "rank 1: unknown option --mistake"),
        (["--targets=ark:absent.ark"], [], ") absent.ark"),
        ([], ["--feats=ark:fewer/feats.ark"], "rank 1 differs from rank 0 in: data"),
        (["--targets=ark:wrong.ark"], [], "out of the network's range"),
    ],
    ids=["one rank's file", "before it joins", "every rank's file", "another table", "every rank in a step"],
)
def test_an_error_ends_the_job_with_one_message(both, second, complaint, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("fewer").mkdir()
    toy.write(Path("fewer"), 9)
    toy.write_table("wrong.ark", {key: labels + 5 for key, labels in toy.data()[1].items()}, "ints")
    job = TRAIN, toy.write(tmp_path), "--out=out", *both
    done = mpiexec(job, (*job, *second))
    assert done.returncode != 0 and complaint in done.stderr, done.stderr
    assert done.stderr.count("ERROR") == 1 and "Traceback" not in done.stderr


def test_a_script_started_by_mpi4py_ends_every_rank_if_it_fails_early():
    script = "from mpi4py import MPI\nassert MPI.COMM_WORLD.rank == 0, 'my own mistake'\n"
    script += "import nnet\nnnet.train(None, mpi=True)"
    done = mpiexec(*[("-m", "mpi4py", "-c", script)] * 2)
    assert done.returncode != 0 and "MPI_Abort" in done.stderr, done.stderr


EARLY_FAILURES = {
    "an exception": "import nnet\nassert not rank, 'my own mistake'",
    "after MPI began": "import nnet\nfrom mpi4py import MPI\nassert not rank, 'my own mistake'",
    "sys.exit, before the import": "if rank: sys.exit('my own mistake')\nimport nnet",
}


@pytest.mark.parametrize("failure", EARLY_FAILURES)
def test_a_script_that_fails_before_it_trains_ends_every_rank(failure):
    if "sys.exit" in failure and sys.platform != "linux":
        pytest.skip("it takes /proc")
    script = (
        f"import os, sys\nrank = int(os.environ['PMI_RANK'])\n{EARLY_FAILURES[failure]}\nnnet.train(None, mpi=True)"
    )
    done = mpiexec(*[("-c", script)] * 2)
    assert done.returncode != 0 and "my own mistake" in done.stderr, done.stderr


SLURM_SHELL = {"SLURM_STEP_NUM_TASKS": "4", "SLURM_PROCID": "0", "SLURM_TASK_PID": "1"}


@pytest.mark.parametrize(
    ("variables", "has_terminal", "size"),
    [
        ({"SLURM_PTY_PORT": "1", "PMI_SIZE": "4"}, True, 1),
        ({"SLURM_PTY_PORT": "1", "PMI_SIZE": "2", "MPI_LOCALNRANKS": "2"}, True, 2),  # mpiexec, typed into the shell
        ({"SLURM_PTY_PORT": "1"}, False, 4),  # srun, likewise
        ({"SLURM_PTY_PORT": "1", "SLURM_TASK_PID": str(os.getpid())}, True, 4),  # srun --pty nnet-train
    ],
)
def test_a_shell_from_srun_is_told_from_a_job(variables, has_terminal, size, monkeypatch):
    monkeypatch.setattr(os, "environ", SLURM_SHELL | variables)
    monkeypatch.setattr(launcher, "_has_terminal", lambda: has_terminal)
    assert launcher.launched_size() == size


@pytest.mark.parametrize(("task", "status"), [("0", 0), ("1", 1)])
def test_of_slurm_tasks_that_mpi_does_not_join_only_the_first_trains(task, status, program, tmp_path):
    job = toy.write(tmp_path), f"--out={tmp_path}", "--num-epochs=2"
    done = program("nnet-train", *job, env=os.environ | SLURM_SHELL | {"SLURM_PROCID": task}, check=False)
    assert done.returncode == status and (tmp_path / "final.raw").exists() == (status == 0), done.stderr


def test_a_folder_that_another_run_holds_ends_every_rank(tmp_path):
    with locked(tmp_path):
        done = mpiexec(*[(TRAIN, toy.write(tmp_path), f"--out={tmp_path}")] * 2)
    assert done.returncode != 0 and done.stderr.count("another run is using this folder") == 1, done.stderr


# Each rank draws its own network, and prints it before and after. Messages and pieces are tiny, to need many.
OWN_WEIGHTS = """
import sys
sys.path[:0] = sys.argv[1:3]
import nnet, numpy as np
from nnet.training import ranks
from nnet.training.run import checkpoint
from support import toy_training as toy

ranks._MESSAGE_BYTES = checkpoint._PIECE_BYTES = 100
rank = ranks.join_job().rank
network = nnet.Network.from_config(toy.NETWORK)
np.save(f"before{rank}", network.components["hidden.affine"].vectorize())

def keep(metrics):
    if rank == 0:
        open("kept", "wb").write(open("checkpoint.msgpack", "rb").read())

options = toy.QUICK | {"learning_rate": 1e-7, "num_epochs": 1, "checkpoint_interval": 0}
nnet.train(network, *toy.data(), mpi=True, out=".", callback=keep, **options)
np.save(f"after{rank}", network.components["hidden.affine"].vectorize())
"""


def test_ranks_start_from_the_first_ones_weights_and_a_checkpoint_has_a_part_for_each(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    done = mpiexec(*[("-c", OWN_WEIGHTS, ROOT, ROOT / "tests")] * 2)
    assert done.returncode == 0, done.stderr
    assert not np.allclose(np.load("before0.npy"), np.load("before1.npy"), atol=0.01)
    for rank in range(2):
        assert_allclose(np.load(f"after{rank}.npy"), np.load("before0.npy"), atol=1e-4)
    first, second, third = (checkpoint.load(Path("kept"), rank) for rank in range(3))
    assert first["stepper"]["rng"] == third["stepper"]["rng"] != second["stepper"]["rng"]
    assert len(first["model"]) > 10 and "statistics" not in first["stepper"]


@pytest.mark.parametrize("variables", [{"SLURM_STEP_NUM_TASKS": "1", "PMIX_RANK": "0"}, {"PMIX_RANK": "0"}])
def test_one_rank_needs_no_mpi4py(variables, monkeypatch):
    monkeypatch.setitem(sys.modules, "mpi4py", None)
    monkeypatch.setattr(os, "environ", variables)
    assert join_job.__wrapped__().size == 1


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


@pytest.mark.parametrize(("gpus", "wanted"), [(2, [0, 1, 0, 1]), (1, [0, 0, 0, 0]), (0, [0, 1, 0, 1])])
def test_opencl_ranks_get_a_cpu_only_where_there_is_no_gpu(gpus, wanted, monkeypatch):
    kinds = pytest.importorskip("pyopencl").device_type
    hardware = [Namespace(type=kinds.GPU)] * gpus + [Namespace(type=kinds.CPU)] * 2
    monkeypatch.setattr(opencl, "opencl_hardware", lambda: hardware)
    monkeypatch.setattr(opencl, "describe", lambda: hardware)
    monkeypatch.setattr(device_flags, "get_device", lambda name: int(name.partition(":")[2] or 0))
    args = Namespace(device="opencl", use_gpu="no", num_threads=None)
    assert [device_flags.open_device(args, turn) for turn in range(4)] == wanted


def test_three_ranks_learn_from_egs_and_leave_another_branch_alone(tmp_path):
    """A mean of three equal numbers is rounded, so the branch must stay out of the averaging."""
    branch = "relu-layer name=x input=narrow dim=9\noutput-layer name=side dim=2"
    start = nnet.Network.from_config(toy.NETWORK + branch, rng=0)
    start.write(tmp_path / "start.raw")
    write_egs(tmp_path / "egs.ark", 120)
    options = "--egs=egs.ark --valid-egs=egs.ark --keep-best --minibatch-size=8 --learning-rate=0.02"
    (tmp_path / "conf").write_text(f"--model=start.raw\n--out=.\n{options}")
    done = mpiexec(*[(TRAIN, tmp_path / "conf")] * 3)
    assert done.returncode == 0 and done.stderr.count("over 640 targets") == 4, done.stderr
    model = nnet.read(tmp_path / "final.raw")
    assert toy.accuracy(model) > 0.8
    assert model.components["x.affine"].to_bytes() == start.components["x.affine"].to_bytes()
