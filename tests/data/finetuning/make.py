"""Make this folder again: `KALDI_BIN=... PYTHONPATH=.:tests python tests/data/finetuning/make.py`.

model/ is a Vosk folder for the toy language of tests/support/toy_language.py, with HCLG.fst and a network trained from
nothing. lookahead/ and ngram/ are its graphs in the two forms of the lookahead pair.
"""

import shutil
import tempfile
from pathlib import Path

from support.kaldi_graphs import build_graphs, shell, write_rows
from support.toy_language import DATA, LEXICON, RATE, write_corpus

import nnet
from nnet.finetuning.run import finetune

NETWORK = """
input name=input dim=10
batchnorm-component name=norm
relu-batchnorm-layer name=front input=Append(-1,0,1) dim=24
tdnnf-layer name=block dim=24 bottleneck-dim=12 time-stride=3
output-layer name=output include-log-softmax=false dim=84
"""


def make_ngram(work):
    """As with an ARPA model: the words get the labels of HCLr.fst, and are named only inside Gr.fst."""
    relabel = dict(map(int, line.split()) for line in (work / "relabel").read_text().splitlines())
    labels = {word: relabel.get(label, label) for label, word in enumerate(LEXICON, 1)}
    write_rows(work / "symbols", [("<eps>", 0), *labels.items()])
    write_rows(work / "unigram", [(0, 1, "<eps>", "<eps>"), *((1, 1, word, word, 2.0) for word in LEXICON), (1,)])
    script = f"""
        mkdir -p {DATA}/ngram
        cp lookahead/HCLr.fst lookahead/disambig_tid.int {DATA}/ngram
        fstcompile --isymbols=symbols --osymbols=symbols --keep_isymbols --keep_osymbols unigram | fstarcsort |
            fstconvert --fst_type=ngram > {DATA}/ngram/Gr.fst
    """
    shell(script, work)


def make_untrained(work, folder):
    for name in ("am", "conf", "graph"):
        (folder / name).mkdir(parents=True)
    nnet.Network.from_config(NETWORK, rng=0).write(work / "0.raw")
    shell(f"nnet3-am-init 0.mdl 0.raw {folder}/am/final.mdl; cp HCLG.fst words.txt {folder}/graph", work)
    (folder / "conf/mfcc.conf").write_text(f"--sample-frequency={RATE}\n--num-ceps=10\n--dither=0\n")
    (folder / "conf/model.conf").write_text(
        "--beam=10\n--lattice-beam=1\n--acoustic-scale=1.0\n--frame-subsampling-factor=3\n--endpoint.silence-phones=1\n"
    )


with tempfile.TemporaryDirectory() as name:
    build_graphs(work := Path(name))
    make_ngram(work)
    shutil.copy(work / "tree", DATA)
    shutil.copytree(work / "lookahead", DATA / "lookahead", dirs_exist_ok=True)
    make_untrained(work, work / "untrained")
    write_corpus(work / "audio", 200, seed=100)
    options = {
        "score": False,
        "keep_batchnorm_stats": False,
        "interpolation": 1.0,
        "penalty": 0.0,
        "speed_perturbation": 0.0,
    }
    finetune(work / "untrained", work / "audio", work / "trained", learning_rate=0.01, num_epochs=6, **options)
    shutil.copytree(work / "trained", DATA / "model", ignore=shutil.ignore_patterns("finetune"), dirs_exist_ok=True)
