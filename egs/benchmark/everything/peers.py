"""The same work in other libraries. Each function prepares, and returns what is to be timed."""

from collections.abc import Callable
from pathlib import Path

import numpy as np
from inputs import Inputs

import nnet

Call = Callable[[], object]


def native_fbank(data: Inputs) -> Call:
    import kaldi_native_fbank

    ours, options = data.folder.front_end.features.options, kaldi_native_fbank.MfccOptions()
    options.frame_opts.samp_freq, options.frame_opts.dither = data.rate, 0
    options.mel_opts.num_bins, options.num_ceps = ours.num_mel_bins, ours.dim

    def features(samples: np.ndarray) -> np.ndarray:
        extractor = kaldi_native_fbank.OnlineMfcc(options)
        extractor.accept_waveform(data.rate, samples.tolist())
        extractor.input_finished()
        return np.array([extractor.get_frame(frame) for frame in range(extractor.num_frames_ready)])

    return lambda: [features(samples) for samples in data.samples]


def native_io_reading(data: Inputs) -> Call:
    import kaldi_native_io

    def read() -> list[np.ndarray]:
        with kaldi_native_io.SequentialFloatMatrixReader(data.feats) as table:
            return [matrix.copy() for _, matrix in table]  # it reuses the memory

    return read


def native_io_writing(data: Inputs) -> Call:
    import kaldi_native_io

    def write() -> None:
        with kaldi_native_io.FloatMatrixWriter(f"ark:{data.out}") as table:
            for path, (feats, _) in zip(data.wavs, data.utterances):
                table.write(path.stem, feats)

    return write


def _session(network: nnet.Network, path: Path, **options: object) -> object:
    import onnxruntime

    nnet.export_onnx(network, path, **options)
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = nnet.get_device("cpu").threads
    return onnxruntime.InferenceSession(path, settings, providers=["CPUExecutionProvider"])


def onnx_computing(data: Inputs) -> Call:
    session = _session(data.folder.network, data.scratch / "whole.onnx", frame_subsampling_factor=data.subsampling)
    return lambda: [session.run(None, {"input": x[None], "ivector": rows[-1:]}) for x, rows in data.utterances]


def onnx_embedding(data: Inputs, network: nnet.Network, utterances: list[np.ndarray]) -> Call:
    session = _session(network, data.scratch / "xvector.onnx")
    return lambda: [session.run(None, {"input": feats[None]}) for feats in utterances]


def onnx_streaming(data: Inputs, frames: int) -> Call:
    options = {"frame_subsampling_factor": data.subsampling, "streaming": True}
    session = _session(data.folder.network, data.scratch / "step.onnx", **options)
    state_dim = int(session.get_modelmeta().custom_metadata_map["state_dim"])

    def stream(feats: np.ndarray, ivectors: np.ndarray) -> None:
        state, time = np.zeros((1, state_dim), np.float32), np.array(0)
        for start in range(0, len(feats), frames):
            given = {"input": feats[None, start : start + frames], "ivector": ivectors[-1:]}
            given |= {"final": np.array(start + frames >= len(feats)), "state": state, "time": time}
            _, state, time = session.run(["output", "next_state", "next_time"], given)

    return lambda: [stream(*utterance) for utterance in data.utterances]


def vosk_decoding(data: Inputs) -> Call:
    """Reading the model is timed too, as it is in nnet's functions."""
    import vosk

    vosk.SetLogLevel(-1)

    def decode() -> None:
        model = vosk.Model(str(data.model))
        recognizer = vosk.KaldiRecognizer(model, data.rate)  # one for all, which is much the fastest way
        for samples in data.samples:
            recognizer.AcceptWaveform(samples.tobytes())
            recognizer.FinalResult()

    return decode


def torch_steps(module: Callable, parameters: object, batches: list[np.ndarray]) -> Call:
    import torch

    torch.set_num_threads(nnet.get_device("cpu").threads)
    optimizer = torch.optim.SGD(parameters, lr=1e-3)

    def train() -> None:
        for batch in batches:
            optimizer.zero_grad()
            module(torch.from_numpy(batch)).square().mean().backward()
            optimizer.step()

    return train


def torch_tdnn(dim: int, width: int, layers: int, batches: list[np.ndarray]) -> Call:
    from torch import nn

    module = nn.Sequential()
    for inputs in [dim] + [width] * (layers - 1):
        module += nn.Sequential(nn.Conv1d(inputs, width, 3), nn.ReLU(), nn.BatchNorm1d(width, affine=False))

    def padded(x: object) -> object:
        return module(nn.functional.pad(x.transpose(1, 2), (layers, layers), "replicate"))

    return torch_steps(padded, module.parameters(), batches)
