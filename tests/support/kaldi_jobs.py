"""Jobs that our programs must do as Kaldi's do. Run as a script, it stores Kaldi's results for the tests.

A job is a command without its `nnet-` or `nnet3-`, which writes the file OUT.
"""

import os
import re
import shlex
import subprocess
import tempfile
import zipfile
from pathlib import Path

import numpy as np

import nnet
from nnet.formats.egs import NnetIo
from nnet.formats.sparse import SparseMatrix

DATA = Path(__file__).parents[1] / "data"
STORED = DATA / "kaldi-results.zip"
NETWORKS = {path.stem: path.read_text() for path in sorted((DATA / "networks").glob("*.config"))}
RANDOM_TRAINING = "Dropout|SpecAugment|orthonormal"

LAYERS = """
input-node name=input dim=7
component name=wide type=NaturalGradientAffineComponent input-dim=7 output-dim=9
component-node name=wide component=wide input=input
component name=next type=AffineComponent input-dim=18 output-dim=8
component-node name=next component=next input=Append(Offset(wide, -1), wide)
component name=norm type=BatchNormComponent dim=8
component-node name=norm component=norm input=next
component name=drop type=DropoutComponent dim=8 dropout-proportion=0.25
component-node name=drop component=drop input=norm
component name=last type=RepeatedAffineComponent input-dim=8 output-dim=6 num-repeats=2
component-node name=last component=last input=drop
output-node name=output input=last
component name=side type=AffineComponent input-dim=9 output-dim=2
component-node name=side component=side input=wide
output-node name=output-side input=side
"""

MORE = """
component name=extra type=TanhComponent dim=6
component-node name=extra component=extra input=last
output-node name=output input=extra
"""

EDITS = [
    "set-learning-rate name=n* learning-rate=0.25",
    "set-learning-rate-factor name=wide learning-rate-factor=0.5",
    "set-dropout-proportion name=d* proportion=0.125",
    "convert-to-fixed-affine name=wide",
    "rename-node old-name=output-side new-name=output-2",
    "remove-output-nodes name=output-*; remove-orphan-nodes",
    "remove-output-nodes name=output-*; remove-orphan-nodes; remove-orphan-components",
    "remove-output-nodes name=output-*; remove-orphans",
    "reduce-rank name=next rank=3",
]
MODEL_JOBS = [
    *(f"copy --edits='{edits}' layers.raw OUT" for edits in EDITS),
    "copy --edits-config=edits.txt layers.raw OUT",
    "copy --learning-rate=0.5 --scale=0.5 layers.raw OUT",
    "copy --nnet-config=more.config layers.raw OUT",
    "copy --prepare-for-test=true layers.raw OUT",
    "copy --binary=false layers.mdl OUT",
    "init layers.raw more.config OUT",
    "average layers.raw other.raw OUT",
    "average --weights=1:3 layers.raw other.raw OUT",
    "am-copy --binary=false layers.mdl OUT",
    "am-copy --raw=true --scale=2 layers.mdl OUT",
    "am-copy --set-raw-nnet=other.raw --learning-rate=0.5 layers.mdl OUT",
    "am-copy --convert-repeated-to-block=true layers.mdl OUT",
]
# Singular vectors have no fixed sign, so these models are compared by what they compute.
SVD_JOBS = [
    "copy --edits='apply-svd name=next bottleneck-dim=3' layers.raw OUT",
    "copy --edits='apply-svd name=next energy-threshold=0.7 shrinkage-threshold=1' layers.raw OUT",
]


def flags_in(name, program):
    return re.findall(rf"^# {program}:(.*)", NETWORKS[name], re.M)


def compute_jobs():
    yield "compute --use-priors=true layers.mdl ark:feats.ark ark:OUT"
    yield "compute --apply-exp=true --acoustic-scale=0.5 layers.raw ark,s,cs:feats.ark ark,t:OUT"
    yield "compute layers.raw 'ark:cat feats.ark |' 'ark:| cat >OUT'"
    yield "compute --ivectors=ark:speakers.ark --utt2spk=ark:utt2spk ivector.raw ark:feats.ark ark:OUT"
    ivectors = ["--ivectors=ark:whole.ark", "--online-ivectors=ark:online.ark --online-ivector-period=10"]
    for name, config in NETWORKS.items():
        if name.endswith("-wide"):  # these are for the natural gradient, and take other features
            continue
        for flags in ["", *flags_in(name, "compute")]:
            for more in ivectors if "name=ivector" in config else [""]:
                yield f"compute {flags} {more} {name}.raw ark:feats.ark ark:OUT"
        for flags in flags_in(name, "xvector-compute"):
            yield f"xvector-compute {flags} {name}.raw ark:feats.ark ark:OUT"


COMPUTE_JOBS = [" ".join(job.split()) for job in compute_jobs()]
TRAIN_JOBS = {
    name: f"train {name}.raw ark:{name}.egs OUT"
    for name, text in NETWORKS.items()
    if not re.search(RANDOM_TRAINING, text)
}


def result_name(job):
    return re.sub(r"[^\w.=]+", "-", job.replace("OUT", ""))


def arguments(job, out):
    return [word.replace("OUT", str(out)) for word in shlex.split(job)]


def write_tables(folder):
    rng = np.random.default_rng(0)
    feats = {f"utt{length:02}": rng.standard_normal((length, 7)) for length in (1, 53)}
    tables = {
        "feats": ("matrix", feats),
        "online": ("matrix", {key: rng.standard_normal((-(-len(x) // 10), 4)) for key, x in feats.items()}),
        "whole": ("vector", {key: rng.standard_normal(4) for key in feats}),
        "speakers": ("vector", {"speaker": rng.standard_normal(4)}),
    }
    for name, (kind, values) in tables.items():
        with nnet.TableWriter(f"ark:{folder}/{name}.ark", kind) as table:
            for key, value in values.items():
                table[key] = value.astype(np.float32)
    (folder / "utt2spk").write_text("".join(f"{key} speaker\n" for key in feats))


def write_egs(model):
    """Two minibatches of four sequences, beside the model. They follow from its shape, so they are not stored."""
    network, rng = nnet.read(model), np.random.default_rng(0)
    (left, right), length = network.context(), np.lcm(6, network.modulus())

    def io(name, times, dim):
        indexes = np.array([(n, t, 0) for n in range(4) for t in times], np.int32)
        if network.objectives.get(name) == "linear":
            return NnetIo(name, indexes, SparseMatrix.one_hot(rng.integers(dim, size=len(indexes)), dim))
        return NnetIo(name, indexes, rng.standard_normal((len(indexes), dim)))

    times = {"input": range(-left - 2, length + right + 2), "ivector": [0]}
    with nnet.TableWriter(f"ark:{model.with_suffix('.egs')}", "example") as table:
        for key in "ab":
            dims = network.input_dims | network.output_dims
            table[key] = [io(name, times.get(name, range(length)), dim) for name, dim in dims.items()]


def make(programs, folder):
    """The input files, and the result of each job."""

    def run(job, out="", stdin=""):
        name, *args = arguments(job, out)
        done = subprocess.run(
            [programs / f"nnet3-{name}", *args], cwd=folder, input=stdin.encode(), capture_output=True
        )
        assert done.returncode == 0, done.stderr
        return done.stdout

    write_tables(folder)
    (folder / "more.config").write_text(MORE)
    (folder / "edits.txt").write_text(f"# two edits\n{EDITS[0]}\n\n{EDITS[4]}\n")
    for seed, (name, config) in enumerate((NETWORKS | {"layers": LAYERS, "other": LAYERS}).items()):
        run(f"init --srand={seed} - {name}.raw", stdin=config)
        write_egs(folder / f"{name}.raw")
        run(f"train --use-gpu=no {name}.raw ark:{name}.egs {name}.raw")  # so that its statistics have values
    (folder / "priors.txt").write_text("[ 1 2 3 4 5 6 ]")
    (folder / "transitions").write_bytes((DATA / "formats" / "plain.trans").read_bytes())
    run("am-init transitions layers.raw layers.mdl")
    run("am-adjust-priors layers.mdl priors.txt layers.mdl")
    for job in (*MODEL_JOBS, *SVD_JOBS, *COMPUTE_JOBS, *TRAIN_JOBS.values()):
        run(re.sub("^(train|.*compute) ", r"\1 --use-gpu=no ", job), result_name(job))
    (folder / "layers.info").write_bytes(run("am-info layers.mdl"))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as work, zipfile.ZipFile(STORED, "w", zipfile.ZIP_DEFLATED) as archive:
        make(Path(os.environ["KALDI_BIN"].split(":")[0]), Path(work))
        for path in sorted(Path(work).iterdir()):
            if path.suffix != ".egs":
                archive.write(path, path.name)
