"""Feeds the programs mutations of valid files. For a long run:  python tests/fuzz.py 100000 [FIRST_SEED]"""

import contextlib
import io
import re
import resource
import shutil
import signal
import sys
import tempfile
import traceback
import zipfile
from pathlib import Path
from random import Random
from typing import NamedTuple

sys.path.insert(0, str(Path(__file__).parent))

from programs import kaldi_jobs as jobs

import nnet
from nnet.cli import run
from nnet.formats.fst import read_fst
from nnet.training import checkpoint

SECONDS = 30
NUMBERS = [b"0", b"-1", b"1", b"2", b"3", b"1000", b"1e30", b"nan", b"inf", b"2147483647", b"-2147483648", b"9" * 30]
RAW_NUMBERS = [0, -1, 1, 2, 7, 1000, 2**31 - 1, -(2**31)]
CHAIN_NETWORK = "input name=input dim=2\noutput-layer name=output dim=6 include-log-softmax=false param-stddev=0.1"
WORDS = [b"(", b")", b",", b"[", b"]", b"=", b"'", b"\n", b" ", b"\0", b"\xff", b"#", b"Offset(", b"IfDefined(", b"<"]


def mutated(data, rng):
    for _ in range(rng.choice([1, 1, 1, 2, 4])):
        at, span = rng.randrange(len(data) + 1), rng.choice([1, 1, 4, 30])
        numbers = list(re.finditer(rb"(?<=[ =(,])-?\d[\d.]*|(?<=\x04)....", data, re.S))
        words = list(re.finditer(rb"[A-Za-z][\w.-]+", data))
        match rng.randrange(10):
            case 0:
                data = data[:at]
            case 1:
                data = data[:at] + data[at + span :]
            case 2:
                data = data[:at] + rng.randbytes(span) + data[at + span :]
            case 3:
                data = data[:at] + rng.choice(WORDS) + data[at:]
            case 4 if words:
                old, new = rng.choice(words), rng.choice(words)
                data = data[: old.start()] + new[0] + data[old.end() :]
            case 5:
                lines = data.split(b"\n")
                lines[rng.randrange(len(lines))] = rng.choice(lines)
                data = b"\n".join(lines)
            case 6:  # in an FST, no size byte shows where a number is
                data = data[:at] + rng.choice(RAW_NUMBERS).to_bytes(4, "little", signed=True) + data[at + 4 :]
            case _ if numbers:
                old, binary = rng.choice(numbers), rng.choice(RAW_NUMBERS)
                new = binary.to_bytes(4, "little", signed=True) if data[old.start() - 1] == 4 else rng.choice(NUMBERS)
                data = data[: old.start()] + new + data[old.end() :]
    return data


def with_a_changed_value(value, rng):
    """For a checkpoint whose checksum is right."""
    if isinstance(value, dict | list) and value and rng.random() < 0.85:
        key = rng.choice(list(value) if isinstance(value, dict) else range(len(value)))
        value[key] = with_a_changed_value(value[key], rng)
        return value
    return mutated(value, rng) if isinstance(value, bytes) else rng.choice([None, -1, 0, 2**40, 1e300, "x", [], {}])


class Job(NamedTuple):
    weight: int  # how often it is drawn
    command: str  # which reads the file `case`
    sources: list  # the files that `case` is a mutation of


def samples(pattern):
    return sorted(Path("formats").glob(pattern))


def run_job(command):
    """A program, or one of the library's readers."""
    match command:
        case ["read-fst"]:
            with contextlib.suppress(nnet.NnetError):
                fst = read_fst("case")
                assert len(fst.source) == len(fst.final[fst.nextstate]) == len(fst.weight)
        case ["read-table", kind]:
            with contextlib.suppress(nnet.NnetError):
                list(nnet.read_table("ark:case", kind))
        case _:
            run(command)


class Fuzzer:
    """Works in the current folder."""

    def __init__(self):
        with zipfile.ZipFile(jobs.STORED) as archive:
            archive.extractall()
        shutil.copytree(jobs.DATA / "formats", "formats")
        shutil.copytree(jobs.DATA / "released" / "1", "released")
        models = [f"{name}.raw" for name in jobs.NETWORKS if "-wide" not in name] + ["layers.mdl"]
        for model in models:
            nnet.read(model).write(f"{model}.txt", binary=False)
        Path("feats.scp").write_text("a feats.ark:6[0:0]\nb feats.ark:55[3:9,0:6]\n")
        Path("short.ark").write_text("a [\n" + "1 2 3 4 5 6 7\n" * 9 + "]\n")
        jobs.write_egs(Path("layers.raw"))
        configs, xconfigs = (sorted(jobs.DATA.glob(pattern)) for pattern in ("networks/*.config", "xconfig/*.xconfig"))
        shutil.copytree(jobs.DATA / "xconfig", ".", dirs_exist_ok=True)
        Path("rows.ark").write_text("a [ 1 0.5 2 0.5 ] \nb [ 0 1 ]\nc [ 3 1 ]\n")
        Path("names.ark").write_text("a anna\nb bo\n")
        Path("any.xconfig").write_text(
            "input name=input dim=4\ncomponent-layer name=a type=PnormComponent output-dim=2"
        )
        nnet.Network.from_config(CHAIN_NETWORK, rng=0).write("chain.raw")
        den, chain_egs = "formats/chain/den.fst", "formats/chain/e2e-merged.cegs"
        train = "train released/toy.conf"
        self.jobs = [
            Job(20, "compute case ark:short.ark ark:out", models),
            Job(20, "info case", [f"{model}.txt" for model in models] + models),
            Job(20, "init case out", configs),
            Job(8, "init case out", [*xconfigs, "any.xconfig"]),
            Job(12, "compute layers.raw ark:case ark:out", ["short.ark", "feats.ark", *samples("*.ark")]),
            Job(5, "compute layers.raw scp:case ark:out", ["feats.scp"]),
            Job(10, "compute-prob layers.raw ark:case", ["layers.egs", *samples("*.egs*")]),
            Job(2, "copy --edits-config=case layers.raw out", ["edits.txt"]),
            Job(1, f"{train} --targets=ark:case --num-epochs=1 --restart --out=new", ["released/labels.ark"]),
            Job(2, f"{train} --out=released", ["released/checkpoint.msgpack"]),
            Job(8, "read-fst", samples("chain/*.fst")),
            Job(10, "read-table chain", samples("chain/*.cegs*")),
            Job(3, f"chain-compute-prob chain.raw case ark:{chain_egs}", [den]),
            Job(6, f"chain-compute-prob chain.raw {den} ark:case", samples("chain/*.cegs*")),
            Job(4, "read-table auto", ["rows.ark", "names.ark"]),
        ]
        self.checkpoint = Path("released/checkpoint.msgpack").read_bytes()

    def prepare(self, seed):
        """Writes one case, and returns the command that reads it."""
        rng = Random(seed)
        _, job, sources = rng.choices(self.jobs, [job.weight for job in self.jobs])[0]
        if job.endswith("released"):
            (path := Path(sources[0])).write_bytes(self.checkpoint)
            change_checkpoint(path, rng)
        else:
            Path("case").write_bytes(mutated(Path(rng.choice(sources)).read_bytes(), rng))
        return job.split()

    def complaint(self, seed):
        """What is wrong with how the program takes this case, if anything."""
        command, log = self.prepare(seed), io.StringIO()
        signal.signal(signal.SIGALRM, too_slow)
        signal.alarm(SECONDS)
        try:
            with contextlib.redirect_stderr(log), contextlib.redirect_stdout(io.StringIO()):
                run_job(command)
        except Exception:
            return f"seed {seed}: {' '.join(command)}: {traceback.format_exc(-3)}"
        finally:
            signal.alarm(0)
        return f"seed {seed}: {' '.join(command)}: {log.getvalue()}" if "out of memory" in log.getvalue() else None


def change_checkpoint(path, rng):
    state = checkpoint.load(path)
    del state["ranks"]
    key = rng.choice([*state, "stepper", "stepper", "stepper"])
    state[key] = with_a_changed_value(state[key], rng)
    stepper = state.pop("stepper")
    checkpoint.save(path, state, 1, [checkpoint.pack(stepper)])


def too_slow(*_):
    raise RuntimeError(f"it took more than {SECONDS} s")


def main(count, first=0):
    resource.setrlimit(resource.RLIMIT_AS, (6 << 30, 6 << 30))
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        fuzzer, failures = Fuzzer(), 0
        for complaint in filter(None, map(fuzzer.complaint, range(first, first + count))):
            failures += 1
            print(complaint, flush=True)
    print(f"{count} inputs, {failures} failures")
    return failures > 0


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
