"""Feeds the parsers and programs mutations of valid files.

python tests/fuzz.py 1000000                       # that many inputs, shared among all targets
python tests/fuzz.py 1 --only=tree --first=1234    # repeat a failure
"""

import argparse
import contextlib
import logging
import os
import re
import resource
import signal
import sys
import tempfile
import traceback
import warnings
from collections import Counter
from pathlib import Path
from random import Random

sys.path.insert(0, str(Path(__file__).parent))

from support.fuzzing import samples
from support.fuzzing.targets import all_targets

import nnet

CPU_SECONDS = 10
WALL_SECONDS = 300  # for a wait that uses no CPU
MEMORY = 6 << 30  # bytes of address space
STARTS_A_PROGRAM = {"subprocess.Popen", "os.system", "os.exec", "os.posix_spawn", "os.spawn"}


class Fault(BaseException):
    """Not an Exception, so that the code under test does not catch it."""


def refuse_commands(event, arguments):
    """An audit hook: whatever a mutated file says, no command runs."""
    if event in STARTS_A_PROGRAM:
        raise Fault(f"it tried to run {arguments[:2]}")


def too_slow(*_):
    raise Fault("it took too long")


def confine():
    resource.setrlimit(resource.RLIMIT_AS, (MEMORY, MEMORY))
    signal.signal(signal.SIGPROF, too_slow)
    signal.signal(signal.SIGALRM, too_slow)
    os.environ.pop("NNET_ALLOW_PIPES", None)
    os.dup2(os.open(os.devnull, os.O_RDONLY), sys.stdin.fileno())
    sys.addaudithook(refuse_commands)
    warnings.simplefilter("error", RuntimeWarning)  # numpy's, which users would see with a line of our source
    logging.getLogger("nnet").addHandler(logging.NullHandler())


def outcome(target, data):
    """`read` or `refused`, or else what is wrong with how the input was taken."""
    target.path.write_bytes(data)
    signal.setitimer(signal.ITIMER_PROF, CPU_SECONDS)
    signal.alarm(WALL_SECONDS)
    try:
        target.read(target.path)
    except nnet.NnetError as error:
        blamed = str(target.path) if target.blamed is None else target.blamed
        return "refused" if re.search(blamed, str(error)) else f"the error does not name {blamed}: {str(error)[:400]!r}"
    except (Exception, Fault):
        return traceback.format_exc(-3)
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        signal.alarm(0)
    return "read"


def fuzz(target, seeds):
    """Counts the outcomes, and prints the failures. The target's file is left as it was."""
    original = target.path.read_bytes() if target.path.exists() else None
    if not any(outcome(target, sample) == "read" for sample in target.samples):
        sys.exit(f"{target.name}: even its valid samples are not read")
    counts = Counter()
    for seed in seeds:
        rng = Random(f"{target.name} {seed}")
        result = outcome(target, target.mutate(rng.choice(target.samples), rng))
        if result not in ("read", "refused"):
            print(f"FAILED --only={target.name} --first={seed}: {result.encode(errors='replace').decode()}", flush=True)
            result = "failed"
        counts[result] += 1
    if original is None:
        target.path.unlink()
    else:
        target.path.write_bytes(original)
    return counts


def shares(count, targets):
    """By weight, and at least one each. The first target takes what rounding leaves."""
    total = sum(target.weight for target in targets)
    others = [max(1, count * target.weight // total) for target in targets[1:]]
    return [max(1, count - sum(others)), *others]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("count", type=int, help="the number of inputs")
    parser.add_argument("--only", default=".*", help="a regular expression for the names of the targets")
    parser.add_argument("--first", type=int, default=0, help="the seed of each target's first input")
    args = parser.parse_args()
    totals = Counter()
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        samples.write_all()
        targets = [target for target in all_targets() if re.fullmatch(args.only, target.name)]
        if not targets:
            parser.error(f"no target matches {args.only}")
        confine()
        for target, count in zip(targets, shares(args.count, targets)):
            counts = fuzz(target, range(args.first, args.first + count))
            summary = ", ".join(f"{counts[result]} {result}" for result in ("read", "refused", "failed"))
            print(f"{target.name}: {count} inputs, {summary}", flush=True)
            totals += counts
    print(f"{totals.total()} inputs, {totals['failed']} failures")
    return totals["failed"] > 0


if __name__ == "__main__":
    sys.exit(main())
