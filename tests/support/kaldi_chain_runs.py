"""Chain training on a tiny random language, by Kaldi. Run as a script, it remakes tests/data/chain."""

import os
import subprocess
import tempfile
from dataclasses import replace
from pathlib import Path
from shutil import copy

import numpy as np

import nnet
from nnet.formats.egs import NnetIo
from nnet.formats.tables.table import TableWriter, read_table

STORED = Path(__file__).parents[1] / "data" / "chain"
PDFS, FRAMES, UTTERANCES = 24, 36, 6
WORDS = [[2], [3], [2, 3], [3, 1]]

XCONFIG = f"""
input name=ivector dim=2
input name=input dim=4
relu-batchnorm-layer name=hidden input=Append(-1,0,1,ReplaceIndex(ivector,t,0)) dim=6 self-repair-scale=0
output-layer name=output input=hidden include-log-softmax=false dim={PDFS} param-stddev=0.5
output-layer name=output-xent input=hidden dim={PDFS} param-stddev=0.5
output-layer name=other input=hidden include-log-softmax=false dim={PDFS} param-stddev=0.5
"""

USUAL = ["--xent-regularize=0.1", "--leaky-hmm-coefficient=0.1", "--l2-regularize=0.01"]
RUNS = {  # the egs, and the flags
    "constrained": ("constrained", USUAL),
    "unconstrained": ("unconstrained", USUAL),
    "e2e": ("e2e", []),
    "unweighted": ("constrained", ["--apply-deriv-weights=false", "--momentum=0.5"]),
    "backstitch": ("e2e", [*USUAL, "--backstitch-training-scale=0.3"]),
    "weighted": ("weighted", USUAL),
    "two-outputs": ("two-outputs", ["--l2-regularize=0.01"]),
    "forgetting": ("forgetting", ["--lwf-scale=0.2", "--lwf-den-scale=0.3"]),
}

# KIND.single has one sequence in an example, and KIND.cegs three.
_SCRIPT = f"""
gmm-init-biphone topo 4 0.mdl tree
chain-est-phone-lm ark:sentences phone_lm.fst
chain-make-den-fst tree 0.mdl phone_lm.fst den.fst normalization.fst
fstcompile L.txt | fstarcsort --sort_type=olabel > L.fst
options="--left-context=2 --right-context=2 --frame-subsampling-factor=3 --compress=false
         --online-ivectors=ark:ivectors --online-ivector-period=36"
supervise() {{ chain-get-supervision --frame-subsampling-factor=3 "$@" tree 0.mdl ark:phones ark:-; }}
cut() {{ nnet3-chain-get-egs $options --num-frames=18 $1 normalization.fst ark:feats ark,s,cs:- ark:$2.single; }}
supervise | cut --deriv-weights-rspecifier=ark:weights constrained
supervise --convert-to-pdfs=false | cut --transition-model=0.mdl unconstrained
compile-train-graphs --transition-scale=0 --self-loop-scale=0 tree 0.mdl L.fst ark:text ark:- |
  nnet3-chain-e2e-get-egs $options --num-frames={FRAMES} normalization.fst ark:feats ark,s,cs:- 0.mdl ark:e2e.single
for kind in constrained unconstrained e2e; do
  nnet3-chain-merge-egs --minibatch-size=3 ark:$kind.single ark:$kind.cegs
done
"""


def write_lines(path, rows):
    path.write_text("".join(" ".join(map(str, row)) + "\n" for row in rows))


def write_language(folder, rng):
    """Phone 1 is silence. An utterance has two words."""
    (folder / "topo").write_text(
        "<Topology> <TopologyEntry> <ForPhones> 1 2 3 </ForPhones> <State> 0 <ForwardPdfClass> 0 <SelfLoopPdfClass> 1 "
        "<Transition> 0 0.5 <Transition> 1 0.5 </State> <State> 1 </State> </TopologyEntry> </Topology>\n"
    )
    lexicon = [(0, 0, 1, 0), (0, 0, 2, 1), (0, 0, 3, 2), (0, 1, 2, 3), (1, 0, 3, 0), (0, 2, 3, 4), (2, 0, 1, 0), (0,)]
    write_lines(folder / "L.txt", lexicon)
    texts = rng.integers(len(WORDS), size=(60, 2))
    sentences = [[1, *WORDS[first], *WORDS[second], 1] for first, second in texts]
    keys = [f"u{number}" for number in range(UTTERANCES)]
    write_lines(folder / "sentences", ([f"s{number}", *phones] for number, phones in enumerate(sentences)))
    write_lines(folder / "text", ([key, *(words + 1)] for key, words in zip(keys, texts)))
    write_lines(folder / "weights", ([key, "[", *rng.uniform(0.2, 1, FRAMES // 3).round(2), "]"] for key in keys))
    lengths = [4 + rng.multinomial(FRAMES - 4 * len(each), [1 / len(each)] * len(each)) for each in sentences]
    timed = [" ; ".join(f"{phone} {length}" for phone, length in zip(*each)) for each in zip(sentences, lengths)]
    write_lines(folder / "phones", zip(keys, timed))
    for name, shape in (("feats", (FRAMES, 4)), ("ivectors", (1, 2))):
        with TableWriter(f"ark:{folder}/{name}") as table:
            for key in keys:
                table[key] = rng.standard_normal(shape).astype(np.float32)


def write_rare_egs(folder, rng):
    """Kinds that none of Kaldi's programs makes from the others."""
    with TableWriter(f"ark:{folder}/weighted.cegs", "chain") as table:
        for kind, weight in (("constrained", 0.8), ("unconstrained", 0.5)):
            example = next(iter(dict(read_table(f"ark:{folder}/{kind}.cegs", "chain")).values()))
            output = replace(example.outputs[0], supervision=replace(example.outputs[0].supervision, weight=weight))
            table[kind] = replace(example, outputs=[output])
    examples = dict(read_table(f"ark:{folder}/e2e.cegs", "chain"))
    with TableWriter(f"ark:{folder}/two-outputs.cegs", "chain") as table:
        for (key, example), second in zip(examples.items(), reversed(examples.values())):
            table[key] = replace(example, outputs=[*example.outputs, replace(second.outputs[0], name="other")])
    with TableWriter(f"ark:{folder}/forgetting.cegs", "chain") as table:
        for key, example in examples.items():
            indexes = example.outputs[0].indexes
            by_sequence = indexes[indexes[:, 0].argsort(kind="stable")]
            posteriors = rng.dirichlet(np.ones(PDFS), len(indexes)).astype(np.float32)
            table[key] = replace(example, inputs=[*example.inputs, NnetIo("__LWF-posteriors", by_sequence, posteriors)])


def make(programs, folder, seed=0):
    """start.raw, den.fst and egs; then for each of RUNS a model, and the logs of training and of measuring it."""

    def run(*command):
        path = {"PATH": f"{programs}:{os.environ['PATH']}", "LC_ALL": "C"}
        done = subprocess.run(command, cwd=folder, env=os.environ | path, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        lines = [line for line in done.stderr.splitlines(True) if "Overall" in line or "parsed" in line]
        return "".join(line.partition(") ")[2] for line in lines)

    rng = np.random.default_rng(seed)
    write_language(folder, rng)
    run("bash", "-euo", "pipefail", "-c", _SCRIPT)
    write_rare_egs(folder, rng)
    nnet.Network.from_config(XCONFIG, rng=seed).write(folder / "start.raw")
    for name, (egs, flags) in RUNS.items():
        data = "den.fst", f"ark:{egs}.cegs"
        log = run("nnet3-chain-train", "--use-gpu=no", *flags, "start.raw", *data, f"{name}.raw")
        (folder / f"{name}.txt").write_text(log)
        if name == egs:
            (folder / f"{name}-prob.txt").write_text(run("nnet3-chain-compute-prob", *flags, f"{name}.raw", *data))


if __name__ == "__main__":
    STORED.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory() as work:
        make(os.environ["KALDI_BIN"].split(":")[0], Path(work))
        for path in Path(work).iterdir():
            if path.suffix in (".raw", ".cegs", ".single", ".txt", ".fst") and path.stem not in ("L", "phone_lm"):
                copy(path, STORED)
    (STORED / "normalization.fst").unlink()
