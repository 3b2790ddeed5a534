"""Made-up speech, small model folders, and what Kaldi's programs make of them.

Kaldi trains the extractor. Run this file, with KALDI_BIN set, to rewrite the stored results.
"""

import os
import subprocess
import tempfile
import zipfile
from pathlib import Path

import numpy as np
import soundfile

import nnet
from nnet.formats.io.files import write_object

STORED = Path(__file__).parents[1] / "data" / "speech-results.zip"
SECONDS = {"ann-1": 0.9, "ann-2": 12.3, "ann-3": 1.4, "bob-1": 0.03, "bob-2": 2.1}
MFCC_CONF = "--sample-frequency=8000\n--use-energy=false\n--num-mel-bins=15\n--num-ceps=10\n--high-freq=-200\n"

# name: the type, the sample rate of the audio, and flags
FEATURES = {
    "mfcc": ("mfcc", 16000, ""),
    "hires": ("mfcc", 16000, "--use-energy=false --num-mel-bins=40 --num-ceps=40 --low-freq=20 --high-freq=-400"),
    "mirrored": ("mfcc", 16000, "--snip-edges=false --window-type=hamming --raw-energy=false --subtract-mean"),
    "htk": ("mfcc", 16000, "--htk-compat --energy-floor=1e7 --window-type=hanning --cepstral-lifter=0"),
    "htk-c0": ("mfcc", 16000, "--htk-compat --use-energy=false --window-type=sine --remove-dc-offset=false"),
    "unpadded": ("mfcc", 16000, "--round-to-power-of-two=false --frame-length=20 --frame-shift=12.5"),
    "gaps": ("mfcc", 16000, "--frame-length=16 --frame-shift=40 --snip-edges=false --window-type=rectangular"),
    "warp-down": ("mfcc", 16000, "--vtln-warp=0.9 --preemphasis-coefficient=0"),
    "fbank": ("fbank", 16000, ""),
    "warp-up": ("fbank", 16000, "--vtln-warp=1.12 --vtln-low=60 --vtln-high=7000 --use-energy"),
    "linear": ("fbank", 16000, "--use-log-fbank=false --use-power=false --window-type=blackman --blackman-coeff=0.4"),
    "fbank-htk": ("fbank", 16000, "--use-energy --htk-compat --num-mel-bins=80"),
    "plp": ("plp", 16000, ""),
    "plp-c0": ("plp", 16000, "--use-energy=false --htk-compat --lpc-order=16 --cepstral-scale=10 --vtln-warp=0.9"),
    "cd": ("fbank", 44100, "--sample-frequency=44100"),
    "from-8000": ("mfcc", 8000, "--allow-upsample"),
    "from-11025": ("fbank", 11025, "--allow-upsample"),
    "from-16001": ("fbank", 16001, "--allow-downsample"),
    "from-44100": ("mfcc", 44100, "--allow-downsample --snip-edges=false"),
    "from-48000": ("fbank", 48000, "--allow-downsample"),
}

# name: flags beside the folder's ivector_extractor.conf
IVECTORS = {
    "plain": "",
    "unlimited": "--max-count=0 --max-remembered-frames=50 --ivector-period=7",
    "normalized": "--online-cmvn-iextractor --cmvn-config=variance.conf --num-gselect=20 --min-post=0",
    "weighted": "--frame-weights-rspecifier=ark:weights.ark --length-tolerance=2 --posterior-scale=0.3",
    "repeated": "--repeat --ivector-period=100",
    "greedy": "--greedy-ivector-extractor --ivector-period=50",
}

PITCH_CONF = "--sample-frequency=8000\n--delta-pitch-noise-stddev=0\n"
FIRST_PASS = "--simulate-first-pass-online --frames-per-chunk"

# name: the type, and flags
PITCH = {
    "raw": ("raw-pitch", ""),
    "centred": ("raw-pitch", "--snip-edges=false --min-f0=70 --max-f0=300"),
    "chunked": ("raw-pitch", "--frames-per-chunk=30"),
    "latent": ("raw-pitch", f"{FIRST_PASS}=7 --max-frames-latency=20 --nccf-ballast-online"),
    "processed": ("pitch", "--config=pitch.conf"),
    "aishell": ("pitch", f"--config=pitch.conf {FIRST_PASS}=10 --normalization-right-context=25"),
    "delayed": ("pitch", "--config=pitch.conf --delay=3 --add-raw-log-pitch --add-pov-feature=false --delta-window=3"),
}

ACOUSTIC = """
input name=ivector dim=20
input name=input dim=10
relu-layer name=a input=Append(-1,0,1,ReplaceIndex(ivector,t,0)) dim=16
relu-layer name=b input=Append(-6,0,3) dim=16
output-layer name=output dim=4 include-log-softmax=false param-stddev=0.3
"""
XVECTOR = """
input name=input dim=10
relu-layer name=a input=Append(-2,0,2) dim=12
stats-layer name=stats config=mean+stddev(0:1:1:10000)
relu-layer name=embedding dim=6
output-layer name=output dim=3
"""

RECIPE = r"""
compute-mfcc-feats --config=online/conf/mfcc.conf --dither=0 scp:wav.scp ark:feats.ark
ie=online/ivector_extractor
compute-cmvn-stats ark:feats.ark $ie/global_cmvn.stats
project="splice-feats --left-context=2 --right-context=1 ark:- ark:- | transform-feats $ie/final.mat ark:- ark:- |"
raw="ark:copy-feats ark:feats.ark ark:- | $project"
normalized="ark:apply-cmvn-online $ie/global_cmvn.stats ark:feats.ark ark:- | $project"
gmm-global-init-from-feats --num-gauss=16 --num-iters=8 --num-threads=1 "$normalized" $ie/final.dubm
ivector-extractor-init --ivector-dim=20 --use-weights=false "gmm-global-to-fgmm $ie/final.dubm - |" $ie/final.ie
for iteration in 1 2; do
  ivector-extractor-acc-stats $ie/final.ie "$raw" "ark:gmm-global-get-post $ie/final.dubm '$normalized' ark:- |" acc
  ivector-extractor-est --gaussian-min-count=5 $ie/final.ie acc $ie/final.ie
done
ivector-extractor-copy --binary=false $ie/final.ie text.ie
gmm-global-copy --binary=false $ie/final.dubm text.dubm

compute="nnet3-compute --use-gpu=no --frame-subsampling-factor=3 --online-ivector-period=10"
ivector-extract-online2 --config=extractor.conf ark:utt2utt ark:feats.ark ark:alone.ark
ivector-extract-online2 --config=extractor.conf ark:spk2utt ark:feats.ark ark:carried.ark
$compute --online-ivectors=ark:alone.ark online/final.mdl ark:feats.ark ark:out-alone.ark
$compute --online-ivectors=ark:carried.ark online/final.mdl ark:feats.ark ark:out-carried.ark
apply-cmvn-online --spk2utt=ark:spk2utt $ie/global_cmvn.stats ark:feats.ark ark:- |
  $compute --online-ivectors=ark:carried.ark online/final.mdl ark:- ark:out-cmvn.ark

x=xvector/exp/xvector_nnet_1a
compute-vad --config=xvector/conf/vad.conf ark:feats.ark ark:vad.ark
apply-cmvn-sliding --center --cmn-window=300 ark:feats.ark ark:- | select-voiced-frames ark:- ark:vad.ark ark:- |
  nnet3-xvector-compute --use-gpu=no --min-chunk-size=25 --chunk-size=400 \
  "nnet3-copy --nnet-config=$x/extract.config $x/final.raw - |" ark:- ark:xvectors.ark
ivector-subtract-global-mean $x/xvectors_train/mean.vec ark:xvectors.ark ark:- |
  transform-vec $x/xvectors_train/transform.mat ark:- ark:- | ivector-normalize-length ark:- ark:whitened.ark
rm acc vad.ark

process-kaldi-pitch-feats --delta-pitch-noise-stddev=0 \
  "ark:compute-kaldi-pitch-feats --sample-frequency=8000 scp:wav.scp ark:- |" ark:pitch-in-two-steps.ark
dump="online2-wav-dump-features --chunk-length=0.2 --mfcc-config=decoder.conf"
$dump "ark:echo a a |" scp:44100.scp ark:decoder-from-44100.ark
$dump --add-pitch --online-pitch-config=pitch.conf "ark:echo a ann-2 |" scp:wav.scp ark:decoder-pitch.ark
"""


def speech(seconds, rate, seed):
    """Buzzes with formants, between pauses, over faint noise."""
    rng, time = np.random.default_rng(seed), np.arange(int(seconds * rate)) / rate
    syllable = (time * 6).astype(int)
    pitch, formant = rng.uniform([90, 300], [220, 2800], (int(seconds * 6) + 1, 2))[syllable].T
    loudness = np.append(2000, rng.choice([0, 300, 2000], int(seconds * 6)))[syllable]
    phase = 2 * np.pi * np.cumsum(pitch) / rate
    buzz = sum(np.sin(k * phase) / (1 + ((k * pitch - formant) / 200) ** 2) for k in range(1, 17))
    return (loudness * buzz + rng.normal(40, 10, len(time))).astype(np.int16)


def write_files(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def write_array(path, array):
    path.parent.mkdir(parents=True, exist_ok=True)
    with write_object(path, True) as writer:
        (writer.write_matrix if array.ndim == 2 else writer.write_vector)(array.astype(np.float32))


def write_audio(folder):
    (folder / "audio").mkdir()
    for seed, (key, seconds) in enumerate(SECONDS.items()):
        soundfile.write(folder / "audio" / f"{key}.wav", speech(seconds, 8000, seed), 8000)
    for rate in {rate for _, rate, _ in FEATURES.values()}:
        soundfile.write(folder / f"{rate}.wav", speech(0.26, rate, 0), rate)
        (folder / f"{rate}.scp").write_text(f"a {rate}.wav\n")


def extractor_conf(folder):
    return f"""--splice-config={folder}/conf/splice.conf
--cmvn-config={folder}/conf/online_cmvn.conf
--lda-matrix={folder}/ivector_extractor/final.mat
--global-cmvn-stats={folder}/ivector_extractor/global_cmvn.stats
--diag-ubm={folder}/ivector_extractor/final.dubm
--ivector-extractor={folder}/ivector_extractor/final.ie
--max-count=100
"""


def write_inputs(folder):
    elsewhere, nnet_dir = "/export/b02/exp/chain/tdnn_online", "xvector/exp/xvector_nnet_1a"
    files = {
        "wav.scp": "".join(f"{key} audio/{key}.wav\n" for key in SECONDS),
        "utt2spk": "".join(f"{key} {key[:3]}\n" for key in SECONDS),
        "utt2utt": "".join(f"{key} {key}\n" for key in SECONDS),
        "spk2utt": "ann ann-1 ann-2 ann-3\nbob bob-1 bob-2\n",
        "extractor.conf": extractor_conf("online"),
        "pitch.conf": PITCH_CONF,
        "pitch.scp": "a audio/ann-1.wav\nb audio/ann-2.wav\n",
        "decoder.conf": MFCC_CONF + "--dither=0\n--allow-downsample\n",
        "variance.conf": "--norm-vars\n--cmn-window=90\n--speaker-frames=40\n--global-frames=20\n--skip-dims=0:3\n",
        "online/frame_subsampling_factor": "3\n",
        "online/conf/mfcc.conf": MFCC_CONF,
        "online/conf/splice.conf": "--left-context=2\n--right-context=1\n",
        "online/conf/online_cmvn.conf": "# nothing but a comment\n",
        "online/conf/ivector_extractor.conf": extractor_conf(elsewhere),
        "online/conf/online.conf": f"--feature-type=mfcc\n--mfcc-config={elsewhere}/conf/mfcc.conf\n"
        f"--ivector-extraction-config={elsewhere}/conf/ivector_extractor.conf\n--endpoint.silence-phones=1:2\n",
        "xvector/conf/mfcc.conf": MFCC_CONF,
        "xvector/conf/vad.conf": "--vad-energy-threshold=25\n--vad-frames-context=2\n--vad-proportion-threshold=0.3\n",
        f"{nnet_dir}/extract.config": "output-node name=output input=embedding.affine\n",
        f"{nnet_dir}/min_chunk_size": "25\n",
        f"{nnet_dir}/max_chunk_size": "400\n",
    }
    write_files(folder, files)
    rng = np.random.default_rng(0)
    write_array(folder / "online/ivector_extractor/final.mat", rng.normal(0, 0.03, (8, 41)))
    write_array(folder / nnet_dir / "xvectors_train/mean.vec", rng.normal(size=6))
    write_array(folder / nnet_dir / "xvectors_train/transform.mat", rng.normal(size=(4, 7)))
    nnet.Network.from_config(ACOUSTIC, rng=0).write(folder / "online/final.mdl")
    nnet.Network.from_config(XVECTOR, rng=0).write(folder / nnet_dir / "final.raw")
    with nnet.TableWriter(f"ark:{folder}/weights.ark", "vector") as table:
        for key, seconds in SECONDS.items():
            weights = rng.choice(np.float32([0, 0.01, 0.5, 1]), max(int(seconds * 100) - 3, 1))
            table[key] = weights if weights.any() else weights + 1  # a zero i-vector has no relative error


def run_kaldi(folder):
    """Fill a folder with the inputs, and with Kaldi's results."""
    write_audio(folder)
    write_inputs(folder)
    script = RECIPE
    for name, (kind, rate, flags) in FEATURES.items():
        script += f"compute-{kind}-feats --dither=0 {flags} scp:{rate}.scp ark:feats-{name}.ark\n"
    for name, (kind, flags) in PITCH.items():
        program = "compute-kaldi-pitch-feats" if kind == "raw-pitch" else "compute-and-process-kaldi-pitch-feats"
        script += f"{program} --sample-frequency=8000 {flags} scp:pitch.scp ark:pitch-{name}.ark\n"
    for name, flags in IVECTORS.items():
        script += (
            f"ivector-extract-online2 --config=extractor.conf {flags} ark:spk2utt ark:feats.ark ark:iv-{name}.ark\n"
        )
    environment = {**os.environ, "PATH": f"{os.environ['KALDI_BIN']}:{os.environ['PATH']}"}
    command = ["bash", "-e", "-o", "pipefail", "-c", script]
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]


def unpack_stored(folder):
    write_audio(folder)
    with zipfile.ZipFile(STORED) as archive:
        archive.extractall(folder)


def relative_error(got, want):
    assert got.shape == want.shape
    return np.linalg.norm(got - want) / np.linalg.norm(want)


def assert_tables_agree(got, want, margin, kind="matrix"):
    got, want = (dict(nnet.read_table(f"ark:{path}", kind)) for path in (got, want))
    assert list(got) == list(want)
    errors = {key: relative_error(got[key], want[key]) for key in want}
    assert all(error < margin for error in errors.values()), errors


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch, zipfile.ZipFile(STORED, "w", zipfile.ZIP_DEFLATED) as archive:
        run_kaldi(Path(scratch))
        for path in sorted(Path(scratch).rglob("*")):
            if path.is_file() and path.suffix != ".wav":
                archive.write(path, path.relative_to(scratch))
