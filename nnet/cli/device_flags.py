"""The flags that choose a device, and measure it."""

from __future__ import annotations

import logging
import os
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager

from nnet.cli.flags import CUDA_FLAGS, Flags, at_least, one_of
from nnet.devices import Device, get_device
from nnet.devices.choice import count_devices
from nnet.errors import DeviceError, located
from nnet.network import Network
from nnet.progress import write_line
from nnet.runtime.profile import Profile

_USE_GPU = one_of("no", "yes", "wait", "optional", "false", "true")


def add_device_options(flags: Flags) -> None:
    with flags.group("device"):
        flags.option("device", "", "cpu (the default), cuda[:N] or opencl[:N]; see `nnet devices`", metavar="NAME")
        flags.option("use-gpu", "no", "without --device: yes or wait is cuda; optional is cuda if present", _USE_GPU)
        flags.option("num-threads", None, "threads of the cpu device (default: every core)", at_least(1), "N")
        flags.option("profile", False, "print the time and GFLOPS of each component; this slows the job")
    flags.ignore(*CUDA_FLAGS)


def open_device(args: Namespace, turn: int = 0) -> Device:
    """The processes of one job take a machine's GPUs in turn, unless the flag gives a number."""
    device = _in_turn(args.device, turn) if args.device else _kaldi_choice(args.use_gpu, turn)
    if args.num_threads:
        from nnet.devices.cpu.device import CpuDevice

        if isinstance(device, CpuDevice):
            device.threads = min(args.num_threads, os.cpu_count() or 1)  # they spin, so more would only wait
    return device


@contextmanager
def profiled(network: Network, args: Namespace) -> Iterator[None]:
    network.profile = Profile(network) if args.profile else None
    yield
    if network.profile:
        write_line(network.profile.report())


def _in_turn(name: str, turn: int) -> Device:
    if turn and name in ("cuda", "opencl"):
        name = f"{name}:{turn % count_devices(name)}"
    return get_device(name)


def _kaldi_choice(use_gpu: str, turn: int) -> Device:
    if use_gpu in ("no", "false"):
        return get_device("cpu")
    try:
        with located(f"--use-gpu={use_gpu}"):
            return _in_turn("cuda", turn)
    except DeviceError as error:
        if use_gpu != "optional":
            raise
        logging.getLogger("nnet").warning("using the cpu, for %s", error)
        return get_device("cpu")
