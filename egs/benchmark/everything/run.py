"""Time each program and public function, on one recording and on many, beside the fastest peer that is installed."""

import argparse
import logging
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # numpy's threads would spin against nnet's

from inputs import Inputs
from jobs import DECODING, ON_AUDIO, ON_THE_MODEL, Contestants, Function, Program

import nnet
from nnet.speech import find_recordings

COLUMNS = "job", "input", "nnet's program", "peer", "peer / nnet", "nnet's function", "peer", "peer / nnet"
LONG_RUN = 1.5  # seconds; a contestant that has taken so long in all is not run again

# A process of its own, as a child's peak memory starts at its parent's.
MEASURE = """
import resource, subprocess, sys, time
start = time.perf_counter()
status = subprocess.call(sys.argv[1:], stdout=subprocess.DEVNULL)
wall, usage = time.perf_counter() - start, resource.getrusage(resource.RUSAGE_CHILDREN)
print(wall, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024)
sys.exit(status)
"""


class Result(NamedTuple):
    seconds: float
    name: str
    mebibytes: float = 0

    def __str__(self) -> str:
        name = "" if self.name == "nnet" else f"{self.name} "
        return f"{name}{self.seconds:.3g} s" + (f", {self.mebibytes:.0f} MiB" if self.mebibytes else "")


def run_once(contestant: Program | Function, cpu_time: bool) -> Result:
    if isinstance(contestant, Function):
        clock = time.process_time if cpu_time else time.perf_counter
        start = clock()
        contestant.call()
        return Result(clock() - start, contestant.name)
    seconds = peak = 0.0
    for command in contestant.commands:
        done = subprocess.run([sys.executable, "-S", "-c", MEASURE, *map(str, command)], capture_output=True, text=True)
        if done.returncode:
            sys.exit(f"error: {' '.join(map(str, command))}\n{done.stderr[-1000:]}")
        wall, cpu, memory = map(float, done.stdout.split())
        seconds, peak = seconds + (cpu if cpu_time else wall), max(peak, memory)
    return Result(seconds, contestant.name, peak)


def best_run(contestant: Program | Function, data: Inputs, args: argparse.Namespace) -> Result:
    results: list[Result] = []
    while len(results) < args.runs and sum(result.seconds for result in results) < LONG_RUN:
        data.clear_output()
        results.append(run_once(contestant, args.cpu_time))
    return min(results)


def cells(contestants: Contestants, data: Inputs, args: argparse.Namespace) -> list[str]:
    results = [(type(contestant), best_run(contestant, data, args)) for contestant in contestants]
    row = []
    for kind in (Program, Function):
        ours = min((each for way, each in results if way is kind and each.name == "nnet"), default=None)
        peer = min((each for way, each in results if way is kind and each.name != "nnet"), default=None)
        row += [str(ours or "-"), str(peer or "-"), f"{peer.seconds / ours.seconds:.2f}" if ours and peer else "-"]
    return row if results else []


def main() -> None:
    jobs = {job.__name__.replace("_", "-"): job for job in ON_AUDIO + DECODING + ON_THE_MODEL}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, help="a Vosk folder, with i-vectors")
    parser.add_argument("recordings", help="a folder of audio; the jobs on words need a .txt beside each recording")
    parser.add_argument("--jobs", nargs="+", default=jobs, choices=jobs, metavar="JOB", help=" ".join(jobs))
    parser.add_argument("--runs", type=int, default=4, help="a quick job's figure is the best of this many")
    parser.add_argument("--cpu-time", action="store_true", help="in place of wall time, for a busy machine")
    args = parser.parse_args()

    logging.getLogger("nnet").setLevel(logging.ERROR)
    recordings = list(find_recordings(args.recordings))
    with tempfile.TemporaryDirectory() as scratch:
        small = Inputs(args.model, recordings[:1], Path(scratch, "small"))
        few = Inputs(args.model, recordings[:4], Path(scratch, "few"))
        large = Inputs(args.model, recordings, Path(scratch, "large"))
        print("|", " | ".join(COLUMNS), "|\n|" + "---|" * len(COLUMNS))
        for name in args.jobs:
            job = jobs[name]
            for data in [few] if job in ON_THE_MODEL else [small, few if job in DECODING else large]:
                if row := cells(job(data), data, args):
                    size = "the model" if job in ON_THE_MODEL else f"{data.seconds:.0f} s"
                    print("|", " | ".join([name, size, *row]), "|", flush=True)


if __name__ == "__main__":
    try:
        main()
    except nnet.NnetError as error:
        sys.exit(f"error: {error}")
