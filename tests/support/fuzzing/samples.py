"""Small valid files of every kind, written into the current folder."""

import io
import shutil
import zipfile
from pathlib import Path

import numpy as np
import soundfile
from support import kaldi_jobs, speech_cases

import nnet
from nnet.formats.fst import read_fst
from nnet.formats.io.files import write_object
from nnet.formats.tree import read_tree, write_tree

DATA = kaldi_jobs.DATA
MODELS = [f"{name}.raw" for name in kaldi_jobs.NETWORKS if "-wide" not in name] + ["layers.raw", "layers.mdl"]
RATE = 8000
SAMPLES = (3000 * np.sin(np.arange(1200) ** 1.2)).astype(np.int16)

CHAIN_NETWORK = "input name=input dim=2\noutput-layer name=output dim=6 include-log-softmax=false param-stddev=0.1"
SOUND_FORMATS = {
    "pcm.wav": ("WAV", "PCM_16"),
    "float.wav": ("WAV", "FLOAT"),
    "ulaw.wav": ("WAV", "ULAW"),
    "extensible.wav": ("WAVEX", "PCM_24"),
    "long.rf64": ("RF64", "PCM_16"),
    "a.flac": ("FLAC", "PCM_16"),
    "a.aiff": ("AIFF", "PCM_16"),
    "a.sph": ("NIST", "PCM_16"),
    "a.mp3": ("MP3", "MPEG_LAYER_III"),
    "a.ogg": ("OGG", "VORBIS"),
}
TEXTS = {
    "feats.scp": "a feats.ark:6[0:0]\nb feats.ark:55[3:9,0:6]\n",
    "short.ark": "a [\n" + "1 2 3 4 5 6 7\n" * 9 + "]\n",
    "rows.ark": "a [ 1 0.5 2 0.5 ] \nb [ 0 1 ]\nc [ 3 1 ]\n",
    "names.ark": "a anna\nb bo\n",
    "any.xconfig": "input name=input dim=4\ncomponent-layer name=a type=PnormComponent output-dim=2",
    "data/wav.scp": "a sound/pcm.wav\nb sound/ulaw.wav\n",
    "data/segments": "a-1 a 0 0.1\na-2 a 0.05 -1\nb-1 b 0.0 0.12 0\n",
    "data/utt2spk": "a-1 ann\na-2 ann\nb-1 bob\n",
    "data/text": "a-1 do a dog\na-2 It's a café.\nb-1 either\n",
    "transcribed/a.txt": "It's a dog-café, Mr. [noise] 3.5!\n",
    "manifest.csv": 'id,audio,text,speaker,start,end\na,sound/pcm.wav,"do, dog",ann,0,0.1\nb,sound/a.flac,its,bo,,\n',
    "manifest.tsv": "sound/pcm.wav\tdo a dog\nsound/ulaw.wav\teither\n",
    "respellings.txt": "doggy dog a\nadieu a do\n",
    "lexicon.txt": "do 2 3\ndog 2 3 4\ncafé 4 6 2\n",
    "lexiconp.txt": "do 1.0 2 3\neither 0.5 3 5 2\neither 0.5 4 5 2\n",
    "grammar.txt": "a dog\nit's a café\n",
    "phones.txt": "<eps> 0\nsil 1\nd 2\no 3\ng 4\ni 5\na 6\n#0 7\n",
    "warps.txt": "ann 0.9\nbob 1.1\n",
    "fbank.conf": "--sample-frequency=8000 # Hz\n--window-type=hamming\n--frame-length=20\n--frame-shift=12.5\n"
    "--snip-edges=false\n--vtln-warp=1.1\n--vtln-low=60\n--low-freq=20\n--num-mel-bins=12\n--energy-floor=1\n",
    "speech/online/conf/online_cmvn.conf": "--cmn-window=5\n--global-frames=2\n--norm-vars=true\n--skip-dims=0:1\n",
    "tuned.run/run.json": '{"format": "nnet-finetune 1", "training": [[0, 0, 2, 0.0, 1.5]], "published": ["ab am/x"]}',
    "compute.conf": "--frames-per-chunk=20 # frames\n--apply-exp\n--acoustic-scale='0.5' --use-gpu=no\n",
    "all.edits": "set-dropout-proportion name=d* proportion=0.125; set-learning-rate-factor learning-rate-factor=2\n"
    "apply-svd name=next bottleneck-dim=3\nreduce-rank name=wide rank=3\nconvert-to-fixed-affine name=wide\n"
    "remove-output-nodes name=output-side\nremove-orphans\n",
}


def write_all():
    with zipfile.ZipFile(kaldi_jobs.STORED) as archive:
        archive.extractall(members=[*MODELS, "feats.ark", "edits.txt"])
    with zipfile.ZipFile(speech_cases.STORED) as archive:
        archive.extractall("speech")
    shutil.copytree(DATA / "formats", "formats")
    shutil.copytree(DATA / "finetuning", "finetuning")
    shutil.copytree(DATA / "released" / "1", "released")
    shutil.copytree(DATA / "xconfig", ".", dirs_exist_ok=True)
    for name, text in TEXTS.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text, encoding="utf-8")
    kaldi_jobs.write_egs(Path("layers.raw"))
    nnet.Network.from_config(CHAIN_NETWORK, rng=0).write("chain.raw")
    write_tree("tree.txt", read_tree("finetuning/tree"))
    with nnet.TableWriter("ark:fsts.ark", "fst") as binary, nnet.TableWriter("ark,t:fsts.txt", "fst") as text:
        binary["a"] = text["a"] = read_fst("formats/chain/vector.fst")
    _write_models()
    _write_sounds()


def _write_models():
    """Each as text too, and each type of component by itself."""
    Path("components").mkdir()
    for model in MODELS:
        network = nnet.read(model)
        network.write(f"{model}.txt", binary=False)
        for component in network.components.values():
            for suffix, binary in (("bin", True), ("txt", False)):
                if not (path := Path(f"components/{type(component).__name__}.{suffix}")).exists():
                    with write_object(path, binary) as writer:
                        component.write(writer)


def _write_sounds():
    Path("sound").mkdir()
    for name, (container, encoding) in SOUND_FORMATS.items():
        soundfile.write(f"sound/{name}", SAMPLES, RATE, encoding, format=container)
    shutil.copy("sound/pcm.wav", "transcribed/a.wav")
    wav = io.BytesIO()
    soundfile.write(wav, SAMPLES[:20], RATE, format="WAV")
    Path("wavs.ark").write_bytes(b"a " + wav.getvalue() + b"b " + wav.getvalue())
