"""A folder runs as its network was trained: with its CMVN, its subsampling, and its recurrent state."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import soundfile
from support.speech_cases import ACOUSTIC, MFCC_CONF, SECONDS, assert_tables_agree, relative_error, speech, write_files

import nnet
from nnet.formats.io.files import read_object
from nnet.formats.transitions import TransitionModel
from nnet.speech import Speaker, read_folder

pytestmark = pytest.mark.usefixtures("work")

PLAIN = "input name=input dim=10\noutput-layer name=output input=Append(-2,0,1) dim=3 param-stddev=0.1"
LSTM = "fast-lstm-layer name=a cell-dim=4 {}\noutput-layer name=output dim=3 param-stddev=1"
RECURRENT = {
    "plain": "input name=input dim=10\n" + LSTM.format(""),
    "ivectors": "input name=ivector dim=20\ninput name=input dim=10\n"
    + LSTM.format("input=Append(input,ReplaceIndex(ivector,t,0))"),
}


def plain_folder(files):
    write_files(Path("net"), {"mfcc.conf": MFCC_CONF + "--dither=0\n", **files})
    nnet.Network.from_config(PLAIN, rng=0).write("net/final.raw")
    return read_folder("net")


@pytest.mark.parametrize("flags", ["", "--norm-means=true --norm-vars=true --skip-dims=1", "--norm-means=false"])
@pytest.mark.parametrize("speakers", ["utt2spk", "utt2utt"])
def test_cmvn_opts_is_apply_cmvn(flags, speakers, kaldi, cli):
    plain_folder({"cmvn_opts": flags + "\n"})
    shutil.copy("online/ivector_extractor/global_cmvn.stats", "net")  # training leaves it, used or not
    kaldi("compute-cmvn-stats", f"--spk2utt=ark:{speakers.replace('utt2spk', 'spk2utt')}", "ark:feats.ark", "ark:stats")
    kaldi("apply-cmvn", *flags.split(), f"--utt2spk=ark:{speakers}", "ark:stats", "ark:feats.ark", "ark:normalized")
    cli("compute", "net/final.raw", "ark:normalized", "ark:want")
    cli("compute", *(["--utt2spk=utt2spk"] if speakers == "utt2spk" else []), "net", "audio", "ark:got")
    assert_tables_agree("got", "want", 1e-3)


def test_cmvn_by_utterance_and_by_speaker():
    raw = [plain_folder({}).inputs(f"audio/{key}.wav").feats for key in ("ann-1", "ann-2")]
    folder, speaker, both = plain_folder({"cmvn_opts": "--norm-vars=true"}), Speaker(), np.concatenate(raw)
    want = (raw[0] - raw[0].mean(axis=0)) / raw[0].std(axis=0)
    assert relative_error(folder.inputs("audio/ann-1.wav", speaker=speaker).feats, want) < 1e-5
    assert relative_error(folder.compute("audio/ann-1.wav"), folder.network.compute(want)) < 1e-5
    want = (raw[1] - both.mean(axis=0)) / both.std(axis=0)
    assert relative_error(folder.inputs("audio/ann-2.wav", speaker=speaker).feats, want) < 1e-5
    outputs = dict(folder.compute_all("audio", {"ann-1": "ann", "ann-2": "ann"}))
    want = folder.network.compute((raw[0] - both.mean(axis=0)) / both.std(axis=0))
    assert relative_error(outputs["ann-1"], want) < 1e-5
    with pytest.raises(nnet.ConfigError, match=r"cmvn_opts: .* cannot stream"):
        folder.stream()


def test_the_online_cmvn_marker_makes_cmvn_opts_online(cli):
    files = {"cmvn_opts": "--config=conf/online_cmvn.conf\n", "online_cmvn": ""}
    write_files(Path("online"), files)
    shutil.copy("online/ivector_extractor/global_cmvn.stats", "online")
    cli("compute", "--dither=0", "--utt2spk=utt2spk", "online", "audio", "ark:out")
    assert_tables_agree("out", "out-cmvn.ark", 1e-3)


def hmm(*states):
    return " ".join(f"<State> {number} {text} </State>" for number, text in enumerate([*states, ""]))


TOPOLOGIES = {
    "chain": (3, hmm("<ForwardPdfClass> 0 <SelfLoopPdfClass> 1 <Transition> 0 0.5 <Transition> 1 0.5")),
    "earliest chain": (3, hmm(*(f"<PdfClass> {n} <Transition> 1 0.5 <Transition> 2 0.5" for n in range(2)))),
    "hybrid": (1, hmm(*(f"<PdfClass> {n} <Transition> {n} 0.5 <Transition> {n + 1} 0.5" for n in range(3)))),
}


@pytest.mark.parametrize("name", TOPOLOGIES)
def test_a_chain_model_that_states_no_subsampling(name):
    factor, states = TOPOLOGIES[name]
    tuples = "<Tuples> 1 1 0 0 1 </Tuples>" if name == "chain" else "<Triples> 1 1 0 0 </Triples>"
    topology = f"<Topology> <TopologyEntry> <ForPhones> 1 </ForPhones> {states} </TopologyEntry> </Topology>"
    Path("head").write_text(
        f"<TransitionModel> {topology} {tuples} <LogProbs> [ 0 0 0 ] </LogProbs> </TransitionModel>"
    )
    network = nnet.Network.from_config(ACOUSTIC, rng=0)
    with read_object("head") as reader:
        network.transitions = TransitionModel.read(reader)
    network.write("online/final.mdl")
    Path("online/frame_subsampling_factor").write_text("2\n")
    assert read_folder("online").frame_subsampling_factor == 2
    Path("online/frame_subsampling_factor").unlink()
    assert read_folder("online").frame_subsampling_factor == factor


@pytest.mark.parametrize("batch_frames", [700, 24_000])
@pytest.mark.parametrize("name", RECURRENT)
def test_a_recurrent_folder_carries_its_state(name, batch_frames, monkeypatch):
    monkeypatch.setattr("nnet.speech.folders.recurrent._BATCH_FRAMES", batch_frames)
    nnet.Network.from_config(RECURRENT[name], rng=0).write("vosk/am/final.mdl")
    monkeypatch.setattr("nnet.speech.folders.pieces.PIECE_FRAMES", 300)
    monkeypatch.setattr("nnet.speech.audio.decoder.BLOCK", 7000)
    soundfile.write("audio/blip.wav", np.zeros(100), 8000)
    folder, failures = read_folder("vosk", dither=0), []
    outputs = dict(folder.compute_all("audio", on_failure=failures.append))
    assert list(outputs) == list(SECONDS) and "too short" in str(*failures)
    for key, got in outputs.items():
        stream, samples = folder.stream(), soundfile.read(f"audio/{key}.wav")[0]
        assert relative_error(got, np.concatenate([stream.push(samples), stream.finish()])) < 1e-4
    blocks = list(folder.outputs("audio/ann-2.wav"))
    assert len(blocks) > 2 and relative_error(np.concatenate(blocks), outputs["ann-2"]) < 1e-4
    assert relative_error(folder.compute("audio/ann-2.wav", frames_per_chunk=50), outputs["ann-2"]) > 1e-3
    if name == "plain":
        feats = folder.inputs("audio/ann-2.wav").feats
        whole = folder.network.compute(feats, frame_subsampling_factor=3, frames_per_chunk=2000)
        assert relative_error(outputs["ann-2"], whole) < 1e-4


def test_a_backward_recurrence_gets_context_on_both_sides():
    nnet.Network.from_config("input name=input dim=10\n" + LSTM.format("delay=3"), rng=0).write("vosk/am/final.mdl")
    folder, audio = read_folder("vosk"), speech(4, 8000, 0)
    context = {"extra_left_context": 50, "extra_right_context": 50}
    ends = {"extra_left_context_initial": 0, "extra_right_context_final": 0}
    feats = folder.inputs(audio).feats
    want = folder.network.compute(feats, frame_subsampling_factor=3, frames_per_chunk=150, **context, **ends)
    assert relative_error(folder.compute(audio), want) < 1e-5
