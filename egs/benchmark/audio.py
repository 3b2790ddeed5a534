"""Time a model folder on audio: beside Kaldi's three programs, on long recordings, and as streams."""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path

os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # numpy's threads would spin against nnet's

import numpy as np
import soundfile
from run import MEASURE, numbers_from

import nnet
from nnet.speech import Audio, Features, MfccOptions, ModelFolder, find_recordings, finish_all, push_all, read_folder
from nnet.speech.resample import resample

PUSH_SECONDS = 0.2
UTTERANCE_SECONDS = 15
BATCH = 64


def measure(*commands: list[object]) -> tuple[float, float]:
    """The seconds that these processes take, one after another, and the peak memory of the largest in MiB."""
    found = [numbers_from("-c", MEASURE, *command) for command in commands]
    return sum(seconds for seconds, _ in found), max(memory for _, memory in found)


def our_program(folder: ModelFolder, script: Path) -> list[object]:
    return [sys.executable, "-m", "nnet", "compute", "--dither=0", folder.layout.folder, script, "ark:/dev/null"]


def kaldis_programs(kaldi_bin: Path, folder: ModelFolder, script: Path) -> list[list[object]]:
    """Features, i-vectors and the network, with the folder's own settings."""
    layout, extractor = folder.layout, folder.front_end.extractor
    feats, ivectors = f"ark:{script}.feats", f"ark:{script}.ivectors"
    flags = ["--dither=0", "--allow-upsample", "--allow-downsample", f"--config={layout.feature_conf or ''}"]
    commands: list[list[object]] = [
        [kaldi_bin / f"compute-{layout.feature_type}-feats", *flags, f"scp:{script}", feats]
    ]
    compute = [kaldi_bin / "nnet3-compute", "--use-gpu=no"]
    compute.append(f"--frame-subsampling-factor={folder.frame_subsampling_factor}")
    if extractor:
        settings = {**extractor.files._asdict(), **vars(extractor.options)}
        flags = [f"--{name.replace('_', '-')}={value}" for name, value in settings.items()]
        commands.append([kaldi_bin / "ivector-extract-online2", *flags, f"ark:{script}.spk2utt", feats, ivectors])
        compute += [f"--online-ivectors={ivectors}", f"--online-ivector-period={extractor.options.ivector_period}"]
    if layout.cmvn_stats:
        flags, normalized = [f"--config={layout.cmvn_conf or ''}"], f"ark:{script}.normalized"
        commands.append([kaldi_bin / "apply-cmvn-online", *flags, layout.cmvn_stats, feats, normalized])
        feats = normalized
    return [*commands, [*compute, layout.network, feats, "ark:/dev/null"]]


def write_script(stem: Path, sounds: list[Audio]) -> Path:
    """A wav.scp of 16-bit WAVs, which Kaldi can read, and beside it a spk2utt with a speaker for each."""
    stem.mkdir()
    keys = [f"{number:06}" for number in range(len(sounds))]
    for key, sound in zip(keys, sounds):
        soundfile.write(stem / f"{key}.wav", sound.samples.clip(-32768, 32767).astype(np.int16), sound.rate)
    script = stem / "wav.scp"
    script.write_text("".join(f"{key} {stem / key}.wav\n" for key in keys))
    Path(f"{script}.spk2utt").write_text("".join(f"{key} {key}\n" for key in keys))
    return script


def beside_kaldi(title: str, folder: ModelFolder, script: Path, runs: int) -> float:
    """Print a line, and give our seconds."""
    builds = [Path(each) for each in os.environ.get("KALDI_BIN", "").split(":") if each]
    ours, theirs = [], []
    measure(our_program(folder, script))  # fills the kernel cache
    for _ in range(runs):  # in turn, so that a slow spell is shared
        ours.append(measure(our_program(folder, script))[0])
        theirs += [measure(*kaldis_programs(build, folder, script))[0] for build in builds]
    comparison = f", Kaldi {min(theirs):.2f} s, Kaldi / nnet {min(theirs) / min(ours):.2f}" if theirs else ""
    print(f"wav to output, {title}: nnet {min(ours):.2f} s{comparison}", flush=True)
    return min(ours)


def long_recordings(folder: ModelFolder, signal: np.ndarray, scratch: Path, minutes: float) -> None:
    for name, samples in (("speech", signal), ("digital silence", np.zeros(1, np.int16))):
        for length in (minutes / 10, minutes):
            sound = Audio(np.resize(samples, int(60 * length * folder.sample_rate)), folder.sample_rate)
            seconds, memory = measure(our_program(folder, write_script(scratch / f"{name[:3]}-{length}", [sound])))
            rows = 60 * length / folder.frame_shift / folder.frame_subsampling_factor
            beyond = memory - 4 * rows * folder.network.dim("output") / 2**20
            print(f"{length:g} minutes of {name}: {seconds:.2f} s, {beyond:.0f} MiB beyond the output", flush=True)


def processor_seconds(job: Callable[[], object], runs: int) -> float:
    """The best, after one run to warm up."""
    times = []
    for _ in range(runs + 1):
        start = time.process_time()
        job()
        times.append(time.process_time() - start)
    return min(times[1:])


def stream_share(folder: ModelFolder, sounds: list[Audio], runs: int) -> float:
    """Seconds of the processor for each second of audio, with these sounds streamed side by side."""
    step = round(PUSH_SECONDS * folder.sample_rate)

    def job() -> None:
        streams = [folder.stream() for _ in sounds]
        for start in range(0, len(sounds[0].samples), step):
            push_all(streams, [sound.samples[start : start + step] for sound in sounds])
        finish_all(streams)

    return processor_seconds(job, runs) / sum(sound.duration() for sound in sounds)


def compare_mfcc(sounds: list[Audio], runs: int) -> None:
    """Our features beside those of kaldi-native-fbank."""
    import kaldi_native_fbank

    rate = sounds[0].rate
    ours = Features(MfccOptions(sample_frequency=rate, dither=0, num_mel_bins=40, num_ceps=40))
    options = kaldi_native_fbank.MfccOptions()
    options.frame_opts.samp_freq, options.frame_opts.dither = rate, 0
    options.mel_opts.num_bins = options.num_ceps = 40

    def theirs(sound: Audio) -> np.ndarray:
        extractor = kaldi_native_fbank.OnlineMfcc(options)
        extractor.accept_waveform(rate, sound.samples.tolist())
        extractor.input_finished()
        return np.array([extractor.get_frame(frame) for frame in range(extractor.num_frames_ready)])

    for name, compute in (("nnet", ours.compute), ("kaldi-native-fbank", theirs)):
        seconds = processor_seconds(lambda compute=compute: [compute(sound) for sound in sounds], runs)
        print(f"MFCC alone, {name}: {seconds:.3f} s")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, help="an acoustic model's folder")
    parser.add_argument("recordings", help="a folder of audio, or a wav.scp")
    parser.add_argument("--runs", type=int, default=2, help="each figure is the best of this many")
    parser.add_argument("--scale", type=float, default=1, help="below 1, take this share of the audio")
    args = parser.parse_args()

    folder, listed = read_folder(args.model, dither=0), list(find_recordings(args.recordings))
    rate = folder.sample_rate
    sounds = [recording.read() for recording in listed[: max(round(args.scale * len(listed)), 1)]]
    signal = np.concatenate([resample(sound.samples, sound.rate, rate) for sound in sounds]).round()
    count = max(round(args.scale * BATCH), 1)
    joined = [Audio(row, rate) for row in np.resize(signal, (count, UTTERANCE_SECONDS * rate))]
    with tempfile.TemporaryDirectory() as scratch:
        title = f"{len(sounds)} recordings of {len(signal) / rate:.0f} s in all"
        beside_kaldi(title, folder, write_script(Path(scratch, "given"), sounds), args.runs)
        title = f"{count} utterances of {UTTERANCE_SECONDS} s at {rate} Hz"
        seconds = beside_kaldi(title, folder, write_script(Path(scratch, "joined"), joined), args.runs)
        long_recordings(folder, signal, Path(scratch), 60 * args.scale)
    print(f"a stream, {1000 * PUSH_SECONDS:g} ms a push: {stream_share(folder, joined[:1], args.runs):.2%} of a core")
    ratio = stream_share(folder, joined, args.runs) / (seconds / (count * UTTERANCE_SECONDS))
    print(f"{count} batched streams: {ratio:.2f} times nnet-compute's cost per frame, on the same utterances")
    if find_spec("kaldi_native_fbank"):
        compare_mfcc(joined, args.runs)


if __name__ == "__main__":
    try:
        main()
    except (nnet.NnetError, subprocess.CalledProcessError) as error:
        sys.exit(f"error: {error}")
