"""Small files with the names that the manual's examples use."""

import shutil

import numpy as np
from conftest import ROOT
from support.kaldi_chain_runs import STORED as CHAIN
from support.kaldi_training_runs import io
from support.speech_cases import unpack_stored
from support.toy_language import DATA, write_corpus

import nnet
from nnet.formats.sparse import SparseMatrix

NETWORK = """
input name=input dim=40
relu-batchnorm-layer name=tdnn1 input=Append(-1,0,1) dim=8
output-layer name=output dim=3
"""


def write_stand_ins(folder, tones):
    for name in ("conf", "egs"):
        shutil.copytree(ROOT / name, folder / name, ignore=shutil.ignore_patterns("__pycache__"))
    (folder / "free-spoken-digit-dataset").mkdir()
    (folder / "free-spoken-digit-dataset/recordings").symlink_to(tones)
    write_model_and_recordings(folder)
    write_front_ends(folder)
    write_networks_and_tables(folder)
    write_chain_folder(folder)


def write_model_and_recordings(folder):
    """A Vosk model of the toy language, and a voice that is higher than any it has heard."""
    shutil.copytree(DATA / "model", folder / "model", ignore=shutil.ignore_patterns("graph"))
    shutil.copytree(DATA / "ngram", folder / "model/graph")
    said = write_corpus(folder / "recordings", 20, seed=1, pitch=1.25)
    write_corpus(folder / "test", 8, seed=2, pitch=1.25)
    shutil.copy(folder / "test/s2u000.wav", folder / "speech.wav")
    (folder / "labels.txt").write_text("".join(f"{key} {len(words)}\n" for key, (words, _) in said.items()))


def write_front_ends(folder):
    """An x-vector model, and what Kaldi's programs for features and i-vectors take."""
    stored = folder / "stored"
    stored.mkdir()
    unpack_stored(stored)
    shutil.copy(stored / "online/conf/mfcc.conf", folder / "conf")
    (stored / "extractor.conf").rename(folder / "conf/ivector_extractor.conf")
    (stored / "xvector").rename(folder / "speaker-model")
    for name in ("online", "audio", "wav.scp", "spk2utt"):
        (stored / name).rename(folder / name)
    shutil.rmtree(stored)


def write_networks_and_tables(folder):
    rng = np.random.default_rng(0)
    feats, labels = rng.standard_normal((12, 40)), rng.integers(3, size=12)
    network = nnet.Network.from_config(NETWORK, rng=0)
    nnet.train(network, [feats], [labels], num_epochs=1)  # so that its batch-norm has statistics
    for name in ("final.mdl", "0.raw", "1.raw"):
        network.write(folder / name)

    (folder / "train").mkdir()
    with nnet.TableWriter(f"ark,scp:{folder}/train/feats.ark,{folder}/train/feats.scp") as table:
        table["a"] = feats
    (folder / "train/ali.ark").write_text(f"a {' '.join(map(str, labels))}\n")

    example = [io("input", range(-1, 11), feats), io("output", range(10), SparseMatrix.one_hot(labels[1:-1], 3))]
    for name in ("1.egs", "valid.egs", "egs/egs.1.ark", "egs/valid_diagnostic.egs"):
        with nnet.TableWriter(f"ark:{folder / name}", "example") as table:
            for number in range(64):  # one whole minibatch
                table[f"eg{number}"] = example


def write_chain_folder(folder):
    (folder / "exp/chain/egs").mkdir(parents=True)
    sources = {
        "exp/chain/0.raw": "start.raw",
        "exp/chain/den.fst": "den.fst",
        "exp/chain/egs/cegs.1.ark": "constrained.single",
        "exp/chain/egs/valid_diagnostic.cegs": "constrained.single",
        "merged.cegs": "constrained.cegs",
    }
    for name, source in sources.items():
        shutil.copy(CHAIN / source, folder / name)
