"""A conf that names audio trains as one that names the same audio's features."""

from pathlib import Path

import numpy as np
import pytest
from support.speech_cases import SECONDS, relative_error

import nnet
from nnet.speech import FbankOptions, Features, read_folder
from nnet.speech.folders.xvectors import speech_frames
from nnet.speech.training import train_from_audio

LAYERS = "input name=input dim=10\noutput-layer name=output input=Append(-1,0,1) dim=4\n"
OPTIONS = "--targets=ark:labels.txt\n--num-epochs=1\n--learning-rate=1e-4\n"


def write_labels(subsampling):
    rng = np.random.default_rng(0)
    with nnet.TableWriter("ark,t:labels.txt", "ints") as table:
        for key, feats in nnet.read_table("ark:feats.ark"):
            table[key] = rng.integers(0, 4, len(feats[::subsampling]))


def output_weights(path):
    return np.hstack([array.ravel() for array in nnet.read(path).weights()["output.affine"].values()])


def assert_same_change(start=0):
    got, want = (output_weights(f"{out}/final.raw") - start for out in ("from-audio", "from-feats"))
    assert relative_error(got, want) < 1e-2


def test_a_conf_trains_from_audio(work, cli, monkeypatch):
    write_labels(1)
    features = "--audio=audio\n--valid-audio=wav.scp\n--mfcc-config=online/conf/mfcc.conf\n--dither=0\n"
    Path("audio.conf").write_text(OPTIONS + features + "--valid-targets=ark:labels.txt\n" + LAYERS)
    Path("feats.conf").write_text(OPTIONS + "--feats=ark:feats.ark\n" + LAYERS)
    monkeypatch.chdir("online")  # a conf's paths are relative to it
    assert f"Done {len(SECONDS)} utterances" in cli("train", "../audio.conf", "--out=from-audio").err
    cli("train", "../feats.conf", "--out=from-feats")
    assert_same_change()  # an output layer starts at zero


def test_a_folder_brings_its_front_end(work, cli):
    write_labels(3)
    Path("conf").write_text(OPTIONS + "--objective=linear")  # the model has no log-softmax
    cli("train", "conf", "--model=vosk", "--audio=wav.scp", "--utt2spk=utt2spk", "--dither=0", "--out=from-audio")
    flags = "--online-ivectors=ark:carried.ark", "--online-ivector-period=10", "--frame-subsampling-factor=3"
    cli("train", "conf", "--model=vosk/am/final.mdl", "--feats=ark:feats.ark", *flags, "--out=from-feats")
    assert_same_change(output_weights("vosk/am/final.mdl"))


def test_the_result_runs_on_audio(work, cli):
    write_labels(1)
    Path("conf").write_text(OPTIONS + "--audio=audio\n--mfcc-config=vosk/conf/mfcc.conf\n" + LAYERS)
    cli("train", "conf", "--out=run")
    cli("compute", "--mfcc-config=vosk/conf/mfcc.conf", "--dither=0", "run", "audio/ann-1.wav", "ark:out")
    want = nnet.read("run/final.raw").compute(dict(nnet.read_table("ark:feats.ark"))["ann-1"])
    assert relative_error(dict(nnet.read_table("ark:out"))["ann-1"], want) < 1e-4


def test_a_speaker_model_trains_on_the_frames_that_it_embeds(work, cli):
    folder = read_folder("xvector")
    with nnet.TableWriter("ark:voiced.ark") as table:
        for key, feats in nnet.read_table("ark:feats.ark"):
            table[key] = speech_frames(feats, folder.xvector_options, folder.vad_options)
    Path("labels.txt").write_text("".join(f"{key} {len(key) % 2}\n" for key in SECONDS))
    Path("conf").write_text(OPTIONS + "--model=xvector\n")
    cli("train", "conf", "--audio=audio", "--dither=0", "--out=from-audio")
    cli("train", "conf", "--feats=ark:voiced.ark", "--out=from-feats")
    assert_same_change(output_weights(folder.layout.network))


@pytest.mark.parametrize(
    ("flags", "message"),
    [("--audio=audio --feats=ark:feats.ark", "give either --audio"), ("--audio=absent", "absent: there is no such")],
)
def test_bad_confs(flags, message, work, cli):
    Path("conf").write_text(OPTIONS + LAYERS)
    assert message in cli("train", "conf", *flags.split(), status=1).err


def test_a_run_keeps_the_options_of_its_features(work, cli):
    write_labels(1)
    Path("conf").write_text(OPTIONS + "--audio=audio\n--sample-frequency=8000\n--dither=0\n--out=run\n" + LAYERS)
    cli("train", "conf", "--num-ceps=10")
    cli("train", "conf", "--feature-type=fbank", "--num-mel-bins=9", "--use-energy")
    want = FbankOptions(sample_frequency=8000, dither=0, num_mel_bins=9, use_energy=True)
    feats = Features(want).compute("audio/ann-1.wav")
    np.testing.assert_array_equal(read_folder("run").inputs("audio/ann-1.wav").feats, feats)
    assert not Path("run/mfcc.conf").exists()
    cli("train", "conf", "--fbank-config=run/fbank.conf")  # a run's own conf may set the next run's features
    np.testing.assert_array_equal(read_folder("run").inputs("audio/ann-1.wav").feats, feats)


MINE = "--num-ceps=10 --sample-frequency=8000 # mine\n"


def test_a_conf_of_the_users_stays_in_the_folder_if_it_gives_the_same_features(work, cli):
    write_labels(2)
    Path("conf").write_text(OPTIONS + "--audio=audio\n--dither=0\n--out=run\n" + LAYERS)
    Path("run").mkdir()
    Path("run/mfcc.conf").write_text(MINE)
    cli("train", "conf", "--mfcc-config=run/mfcc.conf", "--frame-subsampling-factor=2")
    assert read_folder("run").frame_subsampling_factor == 2 and Path("run/mfcc.conf").read_text() == MINE


@pytest.mark.parametrize(
    ("name", "text"),
    [("mfcc.conf", MINE + "--low-freq=300"), ("cmvn_opts", "--norm-means=true"), ("final.mdl", "")],
)
def test_a_folder_that_would_run_the_new_model_wrongly_is_refused(name, text, work, cli):
    write_labels(1)
    Path("conf").write_text(OPTIONS + MINE + "--audio=audio\n--out=run\n" + LAYERS)
    Path("run").mkdir()
    Path("run", name).write_text(text)
    assert name in cli("train", "conf", status=1).err
    assert [path.name for path in Path("run").iterdir()] == [name]


def test_a_run_with_pitch_makes_a_folder_with_pitch(work, cli):
    write_labels(1)
    Path("pitch.conf").write_text("--max-f0=300")
    Path("conf").write_text(OPTIONS + MINE + "--audio=audio\n--out=run\n" + LAYERS.replace("dim=10", "dim=13"))
    cli("train", "conf", "--online-pitch-config=pitch.conf")
    assert read_folder("run").front_end.features.pitch.max_f0 == 300
    cli("train", "conf", "--num-ceps=13")
    assert not Path("run/pitch.conf").exists()


def test_python_trains_from_audio_as_the_program_does(work, cli, capfd):
    write_labels(1)
    Path("conf").write_text(OPTIONS + MINE + "--audio=audio\n--out=program\n" + LAYERS)
    assert "ann-1: [" in cli("train", "conf", "--print-predictions").out
    network, options = nnet.Network.from_config(LAYERS, rng=0), {"num_ceps": 10, "sample_frequency": 8000}
    train_from_audio(network, "audio", "ark:labels.txt", out="python", num_epochs=1, learning_rate=1e-4, **options)
    for name in ("final.raw", "mfcc.conf", "frame_subsampling_factor"):
        assert Path("python", name).read_bytes() == Path("program", name).read_bytes()
    nnet.train(network, "ark:feats.ark", "ark:labels.txt", out="python", num_epochs=1)
    assert not Path("python/mfcc.conf").exists()  # it described the earlier model
    with pytest.raises(nnet.ConfigError, match="unknown option 'num_cep'; did you mean 'num_ceps'"):
        train_from_audio(network, "audio", "ark:labels.txt", num_cep=10)


@pytest.mark.parametrize("flag", ["--feature-type=fbank", "--fbank-config=online/conf/mfcc.conf"])
def test_flags_for_two_kinds_of_features_are_refused(flag, work, cli):
    write_labels(1)
    Path("audio.conf").write_text(OPTIONS + "--audio=audio\n--mfcc-config=online/conf/mfcc.conf\n" + LAYERS)
    assert "cannot go" in cli("train", "audio.conf", flag, status=1).err
