"""What mpiexec or srun tells this process, and how a rank that fails early ends the job. It imports no MPI.

MPICH's mpiexec ends a job when a rank dies of a signal. It does not when a rank exits before it has joined, and the
other ranks then wait for that rank for ever.
"""

from __future__ import annotations

import os
import signal
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from types import TracebackType

_MPIEXEC_SIZES = "OMPI_COMM_WORLD_SIZE", "MV2_COMM_WORLD_SIZE"  # Open MPI's and MVAPICH's
_SIZES = *_MPIEXEC_SIZES, "PMI_SIZE", "SLURM_STEP_NUM_TASKS"
_MPICH_NEIGHBOURS = "MPI_LOCALNRANKS"  # the ranks on this machine; only MPICH's mpiexec sets it
_POLL_SECONDS = 0.5


def launched_size() -> int | None:
    """How many processes a launcher says that it started. A launcher that speaks only PMIx does not say."""
    if may_be_in_slurm_shell() and "SLURM_PTY_PORT" in os.environ and _has_terminal():
        return 1
    for name in _SIZES:
        if os.environ.get(name, "").isdigit():
            return int(os.environ[name])
    return None if "PMIX_RANK" in os.environ else 1


def may_be_in_slurm_shell() -> bool:
    """Whether Slurm's variables may be only those of a shell, as from `srun -n4 --pty bash`, which is task 0."""
    environ = os.environ
    is_from_mpiexec = any(name in environ for name in (*_MPIEXEC_SIZES, _MPICH_NEIGHBOURS))
    is_first_task = "SLURM_STEP_NUM_TASKS" in environ and environ.get("SLURM_PROCID", "0") == "0"
    return is_first_task and not is_from_mpiexec and environ.get("SLURM_TASK_PID") != str(os.getpid())


def _has_terminal() -> bool:
    """The tasks of another srun, typed into such a shell, inherit its variables but not its terminal."""
    try:
        os.close(os.open("/dev/tty", os.O_RDONLY))
    except OSError:
        return False
    return True


def end_job_on_uncaught_error() -> None:
    """From now on, an exception that ends this rank ends the other ranks too."""
    if launched_size() == 1 or sys.flags.interactive:
        return
    report = sys.excepthook

    def report_and_end(kind: type[BaseException], error: BaseException, traceback: TracebackType | None) -> None:
        report(kind, error, traceback)
        with suppress(OSError, ValueError):
            sys.stdout.flush()
            sys.stderr.flush()
        mpi = sys.modules.get("mpi4py.MPI")
        if mpi and mpi.Is_initialized() and not mpi.Is_finalized():
            if mpi.COMM_WORLD.size > 1:
                time.sleep(_POLL_SECONDS)  # the launcher drops any output that it has not yet passed on
                mpi.COMM_WORLD.Abort(1)
        elif _MPICH_NEIGHBOURS in os.environ and not mpi:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
            signal.raise_signal(signal.SIGTERM)

    sys.excepthook = report_and_end


@contextmanager
def watching_neighbours() -> Iterator[None]:
    """While this rank joins the job, end the job if a rank on this machine has exited, as by `sys.exit`.

    The watcher is a process of its own, because joining holds the GIL.
    """
    parent = Path(f"/proc/{os.getppid()}/comm")
    if _MPICH_NEIGHBOURS not in os.environ or not parent.exists() or not parent.read_text().startswith("hydra"):
        yield
        return
    import subprocess

    with subprocess.Popen([sys.executable, "-I", "-S", __file__, str(os.getppid()), str(os.getpid())]) as watcher:
        try:
            yield
        finally:
            watcher.kill()


def _watch(launcher: int, rank: int) -> None:
    """Both are process ids. The launcher's children are the ranks of this machine."""
    while os.getppid() == rank:
        time.sleep(_POLL_SECONDS)
        try:
            children = Path(f"/proc/{launcher}/task/{launcher}/children").read_text().split()
        except OSError:
            return
        if sum(map(_is_running, children)) < int(os.environ[_MPICH_NEIGHBOURS]):
            print("ERROR (nnet) a rank ended before it joined the MPI job, so the job is ended", file=sys.stderr)
            os.kill(rank, signal.SIGKILL)
            return


def _is_running(process: str) -> bool:
    try:
        return "\nState:\tZ" not in Path(f"/proc/{process}/status").read_text()
    except OSError:
        return False


if __name__ == "__main__":
    _watch(*map(int, sys.argv[1:]))
