"""Predict what training and inference cost on an H200, without a GPU. See README.md.

python egs/benchmark/gpu_cost/run.py [JOB...] [--precisions float32 tf32 bf16] [--kernels=10]
"""

import argparse
import gc
import logging
import os
import tempfile
import time
from pathlib import Path
from typing import NamedTuple
from unittest.mock import patch

os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # idle threads spin, and would count as host time

import jobs
import numpy as np
from timeline import LoggingDevice, Prediction

NETWORKS = ["tdnnf", "lstm", "cnn", "xvector"]
CHAIN = ["chain-full", "chain-large"]
JOBS = [*CHAIN, *(f"{task}-{name}" for task in ("train", "compute") for name in NETWORKS)]
MORE_JOBS = ["train-xvector-chunks", *(f"compute-{name}" for name in CHAIN)]
COLUMNS = ["elapsed", "busy", "cuBLAS", "launches", "GFLOP", "reading", "step", "helpers"]
WARM_STEPS, STEPS = 24, 16  # the natural gradient's updates settle to one step in four
WARM_ROUNDS, ROUNDS = 10, 10  # of 100,000 frames


class Result(NamedTuple):
    prediction: Prediction  # of all the units
    units: int
    flops: float  # from here on, for one unit
    reading: float  # CPU seconds
    step: float  # of the thread that drives the device
    helpers: float  # of all other threads


def realistic_eigh(matrices, eigh=np.linalg.eigh):
    """The device reads as zeros, whose decomposition would take no time."""
    size = matrices.shape[-1]
    gram = 1 / (1 + np.abs(np.subtract.outer(np.arange(size), np.arange(size)))) + np.diag(np.arange(size))
    return eigh(np.broadcast_to(gram.astype(matrices.dtype), matrices.shape))


@patch.object(np.linalg, "eigh", realistic_eigh)
def measure(job, precision, den_fst=None, chain_egs=None):
    """Run the job on a device that does nothing."""
    device, reading = LoggingDevice(), 0.0
    if job.startswith("compute-"):
        work, warm_up, units = jobs.inference(job.removeprefix("compute-"), device, precision), WARM_ROUNDS, ROUNDS
    else:
        with tempfile.TemporaryDirectory() as folder:
            name = job.removeprefix("train-")
            work, reading = jobs.training(name, device, precision, Path(folder), den_fst, chain_egs)
        warm_up, units = WARM_STEPS, STEPS
    work(warm_up)
    gc.collect()  # or the garbage of the first steps and of earlier jobs would count as host time
    device.synchronize()
    first_event, flops = len(device.events) - 1, device.flops
    all_threads, this_thread = time.process_time(), time.thread_time()
    work(units)
    device.synchronize()
    step = (time.thread_time() - this_thread) / units
    helpers = max(0, (time.process_time() - all_threads) / units - step)
    return Result(device.predict(first_event), units, (device.flops - flops) / units, reading, step, helpers)


def report(job, precision, result, kernels):
    prediction, scale = result.prediction, 1000 / result.units
    busy = prediction.busy.total()
    predicted = [scale * each for each in (prediction.elapsed, busy, prediction.busy["cuBLAS"])]
    counted = [prediction.launches.total() / result.units, result.flops / 1e9]
    figures = [*predicted, *counted, 1000 * result.reading, 1000 * result.step, 1000 * result.helpers]
    print(f"{job:21}{precision:8}" + "".join(f"{figure:10.1f}" for figure in figures), flush=True)
    for name, seconds in prediction.busy.most_common(kernels):
        print(f"{'':39}{scale * seconds:10.2f}{prediction.launches[name] / result.units:20.1f}  {name[:80]}")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("jobs", nargs="*", default=JOBS, help=f"of {', '.join(JOBS + MORE_JOBS)}")
    parser.add_argument("--precisions", nargs="+", default=LoggingDevice.precisions, choices=LoggingDevice.precisions)
    parser.add_argument("--kernels", type=int, default=0, help="list this many of the costliest kernels")
    parser.add_argument("--den-fst", help="a denominator of 3,280 pdfs, in place of a made-up one")
    parser.add_argument("--chain-egs", help="merged egs for it, of which the first is used")
    args = parser.parse_args()
    if unknown := set(args.jobs) - {*JOBS, *MORE_JOBS}:
        parser.error(f"unknown job {unknown.pop()}")
    logging.getLogger("nnet").setLevel(logging.ERROR)  # the networks are untrained, which does not matter here
    print("For each minibatch, or 100,000 frames. No GPU has run: the first three columns are predictions.")
    print(f"{'':29}{'PREDICTED ms, H200':>30}{'counted':>20}{'MEASURED CPU ms, this host':>30}")
    print(f"{'':29}" + "".join(f"{word:>10}" for word in COLUMNS))
    for job in args.jobs:
        for precision in args.precisions:
            report(job, precision, measure(job, precision, args.den_fst, args.chain_egs), args.kernels)


if __name__ == "__main__":
    main()
