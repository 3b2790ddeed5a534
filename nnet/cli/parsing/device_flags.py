"""The flags that choose a device, and measure it."""

from __future__ import annotations

import logging
import os
import time
from typing import TYPE_CHECKING, Any

from nnet.cli.parsing.flags import Arguments, Flags
from nnet.cli.parsing.kaldi_flags import COMPUTATION_FLAGS, CUDA_FLAGS
from nnet.devices import Device, get_device
from nnet.devices.choice import count_devices, freest_gpu
from nnet.devices.errors import BusyError
from nnet.devices.precision import PRECISIONS
from nnet.errors import DeviceError, located
from nnet.options import Options, option

if TYPE_CHECKING:
    from nnet.training.ranks import Ranks

_PAUSES = {"yes": 20, "true": 20, "optional": 2, "wait": 5}  # seconds before trying busy GPUs again, as in Kaldi

log = logging.getLogger("nnet")


class DeviceOptions(Options):
    device: str = option("", "cpu (the default), cuda[:N] or opencl[:N]; see `nnet devices`")
    use_gpu: str = option(
        "no",
        "without --device: yes takes the freest CUDA GPU, wait waits for one, and optional may use the cpu",
        choices=("no", "yes", "wait", "optional", "false", "true"),
    )
    num_threads: int | None = option(None, "threads of the cpu device (default: every core)", at_least=1)
    profile: bool = option(False, "print the time and GFLOPS of each component; this slows the job")


class PrecisionOptions(Options):
    precision: str = option(
        "float32",
        "of the matrix products: float32, or faster and less exact: bf16, int8, or on CUDA tf32",
        choices=PRECISIONS,
    )


def add_device_options(flags: Flags) -> None:
    with flags.group("device"):
        flags.options(DeviceOptions)
    flags.ignore(*CUDA_FLAGS)


def add_job_options(flags: Flags) -> None:
    """For a program that runs a network on tables. `job_keywords` gives the values."""
    add_device_options(flags)
    flags.table_options()
    flags.ignore(*COMPUTATION_FLAGS)


def job_keywords(args: Arguments) -> dict[str, Any]:
    return {"device": open_device(args), "profile": args.profile, "allow_pipes": args.allow_pipes}


def open_device(args: Arguments, local_rank: int | None = None) -> Device:
    """The MPI ranks on one machine have a `local_rank`, and share out its GPUs, unless --device gives a number."""
    device = _shared_out(args.device, local_rank) if args.device else _kaldi_choice(args.use_gpu, local_rank)
    if args.num_threads:
        from nnet.devices.cpu.device import CpuDevice

        if isinstance(device, CpuDevice):
            device.threads = min(args.num_threads, os.cpu_count() or 1)  # they spin, so more would only wait
    return device


def device_of_rank(args: Arguments, ranks: Ranks) -> Device:
    """Ranks on one machine take its GPUs in turn, and divide any cores that they share."""
    from nnet.devices.cpu.device import CpuDevice

    device = open_device(args, ranks.local if ranks.neighbours > 1 else None)
    if ranks.neighbours > 1 and not args.num_threads and isinstance(device, CpuDevice):
        device.threads = max(1, min(device.threads, (os.cpu_count() or 1) // ranks.neighbours))
    return device


def _shared_out(name: str, local_rank: int | None) -> Device:
    if local_rank and name in ("cuda", "opencl"):
        name = f"{name}:{local_rank % count_devices(name)}"
    return get_device(name)


def _kaldi_choice(use_gpu: str, local_rank: int | None) -> Device:
    if use_gpu in ("no", "false"):
        return get_device("cpu")
    try:
        with located(f"--use-gpu={use_gpu}"):
            return _wait_for_gpu(use_gpu, local_rank)
    except DeviceError as error:
        if use_gpu != "optional":
            raise
        log.warning("using the cpu, because %s", error)
        return get_device("cpu")


def _wait_for_gpu(use_gpu: str, local_rank: int | None) -> Device:
    """If the GPUs are busy, `wait` tries until one is free, and the others try once more."""
    pause = _PAUSES[use_gpu]
    has_paused = False
    while True:
        try:
            return freest_gpu() if local_rank is None else _shared_out("cuda", local_rank)
        except BusyError as error:
            if not has_paused:
                log.warning("%s; trying again %s %d s", error, "every" if use_gpu == "wait" else "in", pause)
            elif use_gpu != "wait":
                raise
        time.sleep(pause)
        has_paused = True
