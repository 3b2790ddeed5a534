"""The jobs. Each yields its contestants: nnet's program and function, and their peers."""

import os
import sys
from collections.abc import Callable, Iterator
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

import examples
import numpy as np
import peers
from inputs import Inputs

import nnet
from nnet.speech import finish_all, push_all

NOWHERE = f"ark:{os.devnull}"
PUSH_SECONDS = 0.2
PUSH_FRAMES = 24


class Program(NamedTuple):
    name: str
    commands: list[list[object]]  # run one after another


class Function(NamedTuple):
    name: str
    call: Callable[[], object]


Contestants = Iterator[Program | Function]


def ours(*arguments: object) -> Program:
    return Program("nnet", [[sys.executable, "-m", "nnet", *arguments]])


def kaldis(*commands: list[object]) -> Contestants:
    for build in filter(None, os.environ.get("KALDI_BIN", "").split(":")):
        yield Program("Kaldi", [[Path(build, str(name)), *arguments] for name, *arguments in commands])


def _beside_kaldi(*command: object) -> Contestants:
    yield ours(*command)
    yield from kaldis(list(command))


def peer(module: str, prepare: Callable[..., peers.Call], *arguments: object) -> Contestants:
    if find_spec(module):
        yield Function(module, prepare(*arguments))


def _feature_command(data: Inputs, script: Path, output: str) -> list[object]:
    layout = data.folder.layout
    program = f"compute-{layout.feature_type}-feats"
    return [program, f"--config={layout.feature_conf}", "--dither=0", f"scp:{script}", output]


def _extractor_flags(data: Inputs) -> list[str]:
    extractor = data.folder.front_end.extractor
    settings = {**extractor.files._asdict(), **vars(extractor.options)}
    return [f"--{name.replace('_', '-')}={value}" for name, value in settings.items()]


def _compute_arguments(data: Inputs, feats: str, ivectors: str) -> list[object]:
    flags = [f"--online-ivectors={ivectors}", f"--online-ivector-period={data.folder.front_end.ivector_period}"]
    flags += ["--use-gpu=no", f"--frame-subsampling-factor={data.subsampling}"]
    return [*flags, data.folder.layout.network, feats, NOWHERE]


def features(data: Inputs) -> Contestants:
    command = _feature_command(data, data.wav_scp, NOWHERE)
    yield from _beside_kaldi(*command)
    yield Function("nnet", lambda: [data.folder.front_end.features.compute(samples) for samples in data.samples])
    yield from peer("kaldi_native_fbank", peers.native_fbank, data)


def pitch(data: Inputs) -> Contestants:
    flag = f"--sample-frequency={data.rate}"
    command = ["compute-and-process-kaldi-pitch-feats", flag, f"scp:{data.wav_scp}", NOWHERE]
    yield from _beside_kaldi(*command)
    yield Function(
        "nnet", lambda: nnet.speech.write_features(data.wav_scp, NOWHERE, type="pitch", sample_frequency=data.rate)
    )


def ivectors(data: Inputs) -> Contestants:
    """The function makes the features too."""
    command = ["ivector-extract-online2", *_extractor_flags(data), f"ark:{data.spk2utt}", data.feats, NOWHERE]
    yield from _beside_kaldi(*command)
    yield Function("nnet", lambda: [data.folder.inputs(samples) for samples in data.samples])


def read_table(data: Inputs) -> Contestants:
    table = data.feats
    yield Function("nnet", lambda: list(nnet.read_table(table)))
    yield from peer("kaldi_native_io", peers.native_io_reading, data)


def write_table(data: Inputs) -> Contestants:
    matrices = [feats for feats, _ in data.utterances]
    yield Function("nnet", lambda: data.write_table(data.out.name, matrices))
    yield from peer("kaldi_native_io", peers.native_io_writing, data)


def _from_audio(data: Inputs, script: Path) -> Contestants:
    feats, ivectors = f"ark:{data.out}.feats", f"ark:{data.out}.ivectors"
    keys = [line.split()[0] for line in script.read_text().splitlines()]
    spk2utt = data.write("alone", [f"{key} {key}" for key in keys])
    yield ours("compute", "--dither=0", data.model, f"scp:{script}", NOWHERE)
    yield from kaldis(
        _feature_command(data, script, feats),
        ["ivector-extract-online2", *_extractor_flags(data), f"ark:{spk2utt}", feats, ivectors],
        ["nnet3-compute", *_compute_arguments(data, feats, ivectors)],
    )
    yield Function("nnet", lambda: sum(1 for _ in data.folder.compute_all(script)))


def compute_audio(data: Inputs) -> Contestants:
    return _from_audio(data, data.wav_scp)


def compute_joined_audio(data: Inputs) -> Contestants:
    data.write_wav(data.scratch / "joined.wav", np.concatenate(data.samples))
    return _from_audio(data, data.write("joined.scp", [f"joined {data.scratch / 'joined.wav'}"]))


def compute_features(data: Inputs) -> Contestants:
    """The programs take online i-vectors. The functions take one for each utterance, as the ONNX graph does."""
    ivectors = data.write_table("ivectors.ark", [rows for _, rows in data.utterances])
    command = ["nnet3-compute", *_compute_arguments(data, data.feats, ivectors)]
    yield from _beside_kaldi(*command)
    network, step = data.folder.network, {"frame_subsampling_factor": data.subsampling}
    yield Function("nnet", lambda: [network.compute(x, rows[-1], **step) for x, rows in data.utterances])
    yield from peer("onnxruntime", peers.onnx_computing, data)


def stream_features(data: Inputs) -> Contestants:
    def stream(feats: np.ndarray, ivectors: np.ndarray) -> None:
        stream = data.folder.network.stream(data.subsampling)
        for start in range(0, len(feats), PUSH_FRAMES):
            stream.push(feats[start : start + PUSH_FRAMES], ivectors[-1])
        stream.finish()

    yield Function("nnet", lambda: [stream(*utterance) for utterance in data.utterances])
    yield from peer("onnxruntime", peers.onnx_streaming, data, PUSH_FRAMES)


def _stream_together(data: Inputs, sounds: list[np.ndarray]) -> None:
    streams, step = [data.folder.stream() for _ in sounds], round(PUSH_SECONDS * data.rate)
    for start in range(0, max(map(len, sounds)), step):
        push_all(streams, [samples[start : start + step] for samples in sounds])
    finish_all(streams)


def stream_audio(data: Inputs) -> Contestants:
    yield Function("nnet", lambda: [_stream_together(data, [samples]) for samples in data.samples])


def stream_audio_together(data: Inputs) -> Contestants:
    signal, count = np.concatenate(data.samples), len(data.samples)
    yield Function("nnet", lambda: _stream_together(data, np.array_split(signal, count)))


def xvectors(data: Inputs) -> Contestants:
    network = nnet.Network.from_config(Path(__file__).parents[1] / "xvector.xconfig", rng=0)
    utterances = [np.resize(feats, (len(feats), network.dim("input"))) for feats, _ in data.utterances]
    nnet.train(network, [utterances[0][:50]] * 2, range(2), num_epochs=1)  # for batch-norm's statistics
    network.write(model := data.scratch / "xvector.raw")
    command = ["nnet3-xvector-compute", "--use-gpu=no", model, data.write_table("xvector.ark", utterances), NOWHERE]
    yield from _beside_kaldi(*command)
    yield Function("nnet", lambda: [network.embed(feats) for feats in utterances])
    yield from peer("onnxruntime", peers.onnx_embedding, data, network, utterances)


def torch_bridge(data: Inputs) -> Contestants:
    """Training steps of a TDNN, on 16 chunks of 100 frames: one step for each 16 s of audio."""
    dim, width, layers = 40, 512, 3
    batches = list(np.random.default_rng(0).standard_normal((1 + int(data.seconds / 16), 16, 100, dim), np.float32))
    if find_spec("torch"):
        lines = [f"relu-batchnorm-layer name=tdnn{each} input=Append(-1,0,1) dim={width}" for each in range(layers)]
        config = "\n".join([f"input name=input dim={dim}", *lines, "output name=output"])
        module = nnet.torch.Module(nnet.Network.from_config(config, rng=0))
        yield Function("nnet", peers.torch_steps(module, module.parameters(), batches))
        yield Function("torch", peers.torch_tdnn(dim, width, layers, batches))


def train(data: Inputs) -> Contestants:
    model = data.folder.layout.network
    return _beside_kaldi("nnet3-train", "--use-gpu=no", model, examples.labelled_egs(data), data.out)


def compute_prob(data: Inputs) -> Contestants:
    return _beside_kaldi("nnet3-compute-prob", data.folder.layout.network, examples.labelled_egs(data))


def chain_train(data: Inputs) -> Contestants:
    files = data.folder.layout.network, examples.denominator(data), examples.chain_egs(data)
    return _beside_kaldi("nnet3-chain-train", "--use-gpu=no", *files, data.out)


def chain_compute_prob(data: Inputs) -> Contestants:
    files = data.folder.layout.network, examples.denominator(data), examples.chain_egs(data)
    return _beside_kaldi("nnet3-chain-compute-prob", *files)


def align(data: Inputs) -> Contestants:
    yield ours("align", data.model, data.corpus)
    yield Function("nnet", lambda: nnet.align(data.model, data.corpus))


def transcribe(data: Inputs) -> Contestants:
    yield ours("transcribe", data.model, data.corpus)
    yield Function("nnet", lambda: nnet.transcribe(data.model, data.corpus))
    yield from peer("vosk", peers.vosk_decoding, data)


def score(data: Inputs) -> Contestants:
    yield ours("score", data.model, data.corpus)


def finetune(data: Inputs) -> Contestants:
    """One epoch, which needs some recordings to hold back."""
    if len(data.wavs) > 1:
        yield ours("finetune", "--num-epochs=1", "--repeats=1", data.model, data.corpus, data.out)


def adapt_lm(data: Inputs) -> Contestants:
    lines = [path.read_text(encoding="utf-8").strip() for path in sorted(data.corpus.glob("*.txt"))]
    yield ours("adapt-lm", data.model, data.write("text", lines), data.out)


def recover(data: Inputs) -> Contestants:
    yield ours("recover", data.model, data.out)


def info(data: Inputs) -> Contestants:
    yield ours("info", model := data.folder.layout.network)
    yield from kaldis(["nnet3-info", model])
    yield Function("nnet", lambda: nnet.describe_model(model))


def copy(data: Inputs) -> Contestants:
    yield ours("copy", model := data.folder.layout.network, data.out)
    yield from kaldis(["nnet3-copy", model, data.out])
    yield Function("nnet", lambda: nnet.copy_model(model, data.out))


def am_info(data: Inputs) -> Contestants:
    return _beside_kaldi("nnet3-am-info", data.folder.layout.network)


def am_copy(data: Inputs) -> Contestants:
    return _beside_kaldi("nnet3-am-copy", data.folder.layout.network, data.out)


def average(data: Inputs) -> Contestants:
    nnet.copy_model(data.folder.layout.network, model := data.scratch / "model.raw")
    yield ours("average", model, model, data.out)
    yield from kaldis(["nnet3-average", model, model, data.out])
    yield Function("nnet", lambda: nnet.average_models([model, model], data.out))


def init(data: Inputs) -> Contestants:
    yield ours("init", config := Path(__file__).parents[1] / "tdnnf.xconfig", data.out)
    yield Function("nnet", lambda: nnet.init_model(config, data.out))


def export(data: Inputs) -> Contestants:
    if find_spec("onnx"):
        yield ours("export", data.model, data.out)
        yield Function("nnet", lambda: nnet.export_model(data.model, data.out))


ON_AUDIO = [
    *(features, pitch, ivectors, read_table, write_table, compute_audio, compute_joined_audio, compute_features),
    *(stream_features, stream_audio, stream_audio_together, xvectors, torch_bridge, align, finetune),
    *(train, compute_prob, chain_train, chain_compute_prob),
]
DECODING = [transcribe, score]  # Vosk's search is too slow for all the recordings
ON_THE_MODEL = [info, copy, am_info, am_copy, average, init, export, recover, adapt_lm]
