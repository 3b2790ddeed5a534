"""Model folders: from audio to what Kaldi's programs give together."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import soundfile
from conftest import ROOT
from support.speech_cases import (
    ACOUSTIC,
    MFCC_CONF,
    assert_tables_agree,
    relative_error,
    speech,
    write_array,
    write_files,
)

import nnet
from nnet.speech import Speaker, read_audio, read_folder

XVECTOR_NNET = "xvector/exp/xvector_nnet_1a"


def append(path, text):
    Path(path).write_text(Path(path).read_text() + text)


@pytest.mark.parametrize(("flags", "want"), [([], "alone"), (["--utt2spk=ark:utt2spk"], "carried")])
def test_outputs_are_kaldis(flags, want, results, cli, tmp_path):
    cli("compute", "--dither=0", *flags, "online", "scp:wav.scp", f"ark:{tmp_path}/out")
    assert_tables_agree(tmp_path / "out", f"out-{want}.ark", 1e-3)


@pytest.mark.parametrize("folder", ["vosk", "old-vosk"])
def test_vosks_layouts(folder, work, cli):
    cli("compute", "--dither=0", folder, "audio", "ark:out")
    assert_tables_agree("out", "out-alone.ark", 1e-3)
    assert read_folder(folder).front_end.extractor.options.max_count == 100


@pytest.mark.parametrize(("folder", "place"), [("vosk", "vosk/am"), ("old-vosk", "old-vosk"), ("online", "online")])
def test_online_cmvn(folder, place, work, cli):
    shutil.copy("vosk/ivector/global_cmvn.stats", place)
    append(
        "online/conf/online.conf", "--cmvn-config=/x/conf/online_cmvn.conf\n--global-cmvn-stats=/x/global_cmvn.stats"
    )
    cli("compute", "--dither=0", "--utt2spk=utt2spk", folder, "audio", "ark:out")
    assert_tables_agree("out", "out-cmvn.ark", 1e-3)


NETWORKS = {
    "ivectors": (ACOUSTIC, {}),
    "plain": ("input name=input dim=10\noutput-layer name=output input=Append(-7,0,4) dim=3 param-stddev=0.1", {}),
    "recurrent": (
        "input name=input dim=10\nfast-lstm-layer name=a cell-dim=4\noutput-layer name=output dim=3 param-stddev=1",
        {"frames_per_chunk": 20, "extra_left_context": 30, "extra_left_context_initial": 0},
    ),
}


@pytest.mark.parametrize("name", NETWORKS)
def test_a_long_recording_is_cut_without_a_trace(name, work, monkeypatch):
    config, options = NETWORKS[name]
    nnet.Network.from_config(config, rng=0).write("vosk/am/final.mdl")
    shutil.copy("vosk/ivector/global_cmvn.stats", "vosk/am")
    monkeypatch.setattr("nnet.speech.folders.pieces.PIECE_FRAMES", 1)
    monkeypatch.setattr("nnet.speech.audio.reading.BLOCK", 7000)
    folder, audio, speakers = read_folder("vosk"), speech(23, 8000, 0), (Speaker(), Speaker())
    period = folder.front_end.ivector_period
    for _ in range(2):
        inputs = folder.inputs(audio, speaker=speakers[0])
        want = folder.network.compute(*inputs, frame_subsampling_factor=3, online_ivector_period=period, **options)
        np.testing.assert_allclose(folder.compute(audio, speaker=speakers[1], **options), want, atol=2e-3)


PEAKS = """
import tracemalloc, numpy as np, soundfile, nnet.speech
folder = nnet.speech.read_folder("vosk", dither=0)
for minutes in (2, 6, 18):  # the first compiles; it takes a few pieces to reach the plateau
    soundfile.write("silence.flac", np.zeros(minutes * 60 * 8000, np.int16), 8000)
    tracemalloc.start()
    output = folder.compute("silence.flac")
    print(tracemalloc.get_traced_memory()[1] - output.nbytes)
    tracemalloc.stop()
    assert output.shape == (minutes * 2000, 4) and np.isfinite(output).all()
"""


def test_memory_is_flat_and_digital_silence_is_finite(work):
    """In a process of its own, where no other test's leavings can be resized."""
    printed = subprocess.check_output([sys.executable, "-c", PEAKS], env={**os.environ, "PYTHONPATH": str(ROOT)})
    _, short, long = map(int, printed.split())
    assert long < short + 1_000_000  # twelve minutes of features would be 2.9 MB


def test_overrides_and_the_key_of_a_single_file(work, cli):
    cli(
        "compute",
        "--frame-subsampling-factor=1",
        "--max-count=1",
        "--node=b.relu",
        "vosk",
        "audio/ann-1.wav",
        "ark:out",
    )
    ((key, got),) = nnet.read_table("ark:out")
    assert (key, got.shape) == ("ann-1", (88, 16))
    for max_count in (1, 100):
        want = read_folder("vosk", max_count=max_count, frame_subsampling_factor=1).compute(
            "audio/ann-1.wav", node="b.relu"
        )
        assert (relative_error(got, want) < 1e-5) == (max_count == 1)
    with pytest.raises(nnet.ConfigError, match="did you mean 'dither'"):
        read_folder("vosk", ditter=0)


def test_any_rate_is_resampled_with_one_warning(work, caplog):
    folder = read_folder("vosk")
    assert len(folder.compute(speech(1, 44100, 0), 44100)) == 33 and not caplog.text
    for _ in range(2):
        assert len(folder.compute((speech(1, 6000, 0), 6000))) == 33
    assert caplog.text.count("a bandwidth of 3000 Hz, but the model listens up to 3800 Hz") == 1


def test_audio_that_is_too_short_is_skipped(work, cli):
    soundfile.write("audio/blip.wav", np.zeros(100), 8000)
    log = cli("compute", "vosk", "audio", "ark:out").err
    assert "blip.wav: the audio is too short" in log and "Done 5 utterances, failed for 1" in log
    with pytest.raises(nnet.ConfigError, match="too short"):
        read_folder("vosk").compute(b"")


def test_a_copy_of_a_folder_reads_its_own_files(work):
    conf = Path("online/conf/online.conf")
    conf.write_text(conf.read_text().replace("/export/b02/exp/chain/tdnn_online", str(work / "online")))
    shutil.copytree("online", "copy")
    assert read_folder("copy").layout.feature_conf == Path("copy/conf/mfcc.conf")


@pytest.mark.parametrize(
    ("folder", "names"),
    [
        ("vosk", ["am/final.mdl", "conf/mfcc.conf", "ivector/splice.conf", "ivector/final.ie"]),
        ("old-vosk", ["mfcc.conf", "ivector/final.mat"]),
        ("online", ["conf/mfcc.conf", "ivector_extractor/final.mat", "ivector_extractor/final.dubm"]),
        ("online", ["conf/ivector_extractor.conf", "ivector_extractor/final.ie"]),
        ("xvector", ["exp/xvector_nnet_1a/final.raw", "conf/mfcc.conf"]),
    ],
)
def test_one_error_lists_all_that_is_missing(folder, names, work, cli):
    for name in names:
        Path(folder, name).unlink()
    assert cli("info", folder, status=1).err.endswith(f" lacks {', '.join(names)}\n")


def test_one_error_lists_all_sizes_that_disagree(work, cli):
    write_array(work / "vosk/ivector/final.mat", np.ones((9, 41)))
    append("vosk/conf/mfcc.conf", "--num-ceps=12\n")
    nnet.Network.from_config(ACOUSTIC.replace("dim=20", "dim=30")).write("vosk/am/final.mdl")
    log = cli("compute", "vosk", "audio", "ark:out", status=1).err
    faults = "stats has 10", "has 41 columns", "dubm takes 8", "ie takes 8", "mdl takes 10", "i-vectors of 30"
    assert all(fault in log for fault in faults) and log.count("\n") == 1


@pytest.mark.parametrize(
    ("folder", "files", "message"),
    [
        ("online", {"conf/online.conf": "--feature-type=lpc"}, "--feature-type=lpc"),
        ("vosk", {"conf/mfcc.conf": "--num-cep=3"}, "mfcc.conf:1: unknown option --num-cep; did you mean '--num-ceps'"),
        ("vosk", {"conf/model.conf": "--frame-subsampling-factor=x"}, "model.conf:1: --frame-subsampling-factor=x"),
        ("xvector", {}, "use nnet-xvector-compute"),
    ],
)
def test_what_cannot_run_is_named(folder, files, message, work, cli):
    write_files(work / folder, files)
    assert message in cli("compute", folder, "audio", "ark:out", status=1).err


@pytest.mark.parametrize("program", ["compute", "xvector-compute"])
def test_a_model_that_is_no_folder(program, work, cli):
    assert "vsok: cannot read" in cli(program, "--dither=0", "vsok", "audio", "ark:out", status=1).err
    assert "give the model's whole folder" in cli(program, "vosk/am/final.mdl", "8000.wav", "ark:out", status=1).err


def test_a_folder_that_is_no_model(work, cli):
    assert "did you mean vosk?" in cli("info", ".", status=1).err
    assert "audio: this model folder lacks final.mdl, mfcc.conf" in cli("info", "audio", status=1).err


def test_info(work, cli):
    write_files(work, {"vosk/graph/HCLG.fst": ""})
    printed = cli("info", "vosk").out
    expected = "sample-rate: 8000 Hz", "i-vectors: 20 dim", "4 dimensions every 30 ms", "graph: graph/HCLG.fst"
    assert all(line in printed for line in expected) and printed.endswith(cli("info", "vosk/am/final.mdl").out)
    assert "an x-vector of 6 dimensions" in cli("info", "xvector").out


@pytest.mark.parametrize("folder", ["xvector", XVECTOR_NNET])
@pytest.mark.parametrize(("flags", "want"), [([], "xvectors.ark"), (["--whiten"], "whitened.ark")])
def test_xvectors_are_kaldis(folder, flags, want, results, cli, tmp_path):
    cli("xvector-compute", "--dither=0", *flags, folder, "scp:wav.scp", f"ark:{tmp_path}/out")
    assert_tables_agree(tmp_path / "out", want, 1e-3, "vector")


def test_vosks_speaker_model(work, cli):
    shutil.copytree(f"{XVECTOR_NNET}/xvectors_train", "spk")
    write_files(work, {"spk/mfcc.conf": MFCC_CONF})
    nnet.read(f"{XVECTOR_NNET}/final.raw").with_output("embedding.affine").write("spk/final.ext.raw")
    folder = read_folder("spk", dither=0, vad_config="xvector/conf/vad.conf")
    want = dict(nnet.read_table("ark:whitened.ark", "vector"))["bob-2"]
    assert relative_error(folder.embed(read_audio("audio/bob-2.wav"), whiten=True), want) < 1e-3
    with pytest.raises(nnet.ConfigError, match="no frame is loud enough"):
        folder.embed(np.zeros(8000))
    assert np.isfinite(folder.embed(np.zeros(8000), vad=False)).all()
    Path("spk/mean.vec").unlink()
    assert "lacks mean.vec" in cli("xvector-compute", "--whiten", "spk", "audio", "ark:out", status=1).err
    assert "use nnet-compute" in cli("xvector-compute", "vosk", "audio", "ark:out", status=1).err
