"""Pitch features: beside Kaldi's programs and its online decoder, in folders, and in streams."""

import shutil
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.speech_cases import ACOUSTIC, PITCH, PITCH_CONF, relative_error, speech, write_files

import nnet
from nnet.speech import Features, PitchOptions, read_audio, read_folder
from nnet.speech.features.extraction import FeatureStream
from nnet.speech.pitch.viterbi import Viterbi

SIGNAL = speech(1.5, 8000, 1).astype(np.float32)


def table(name):
    return dict(nnet.read_table(f"ark:{name}", "matrix"))


def assert_frames_agree(got, want):
    """Where two paths tie, rounding chooses between them. That may move a frame's pitch by one step, of 0.5%."""
    assert got.shape == want.shape
    errors = abs(got - want) / np.maximum(abs(want), 1)
    assert (errors.max(axis=1) > 1e-3).mean() < 0.02 and errors.max() < 0.05


@pytest.mark.parametrize("name", PITCH)
def test_pitch_is_kaldis(name, results, cli, tmp_path):
    kind, flags = PITCH[name]
    cli("features", f"--type={kind}", "--sample-frequency=8000", *flags.split(), "pitch.scp", f"ark:{tmp_path}/out")
    got, want = table(tmp_path / "out"), table(f"pitch-{name}.ark")
    assert list(got) == list(want)
    for key in want:
        assert_frames_agree(got[key], want[key])


@given(st.integers(1, 70), st.sampled_from([0, 2**-12, 2**-4]), st.integers(0, 99))
def test_the_search_is_the_exhaustive_one(states, penalty, seed):
    local = np.random.default_rng(seed).integers(0, 64, (6, states)) / 64  # exact in float32, with many ties
    previous, costs = Viterbi(states, penalty).advance(local), np.zeros(states)
    for frame in range(6):
        paths = costs + penalty * np.subtract.outer(np.arange(states), np.arange(states)) ** 2
        assert np.array_equal(previous[frame], paths.argmin(axis=1))
        costs = paths.min(axis=1) + local[frame]


@settings(max_examples=20)
@given(st.booleans(), st.booleans(), st.integers(0, len(SIGNAL)), st.lists(st.integers(0, len(SIGNAL)), max_size=5))
def test_the_pushes_do_not_matter(live, snip_edges, length, cuts):
    features = Features(PitchOptions(sample_frequency=8000, snip_edges=snip_edges, normalization_right_context=9))
    whole = FeatureStream(features, 8000, "key", live).push(SIGNAL[:length], last=True)
    stream = FeatureStream(features, 8000, "key", live)
    pieces = [*map(stream.push, np.split(SIGNAL[:length], sorted(cuts))), stream.push(SIGNAL[:0], last=True)]
    np.testing.assert_allclose(np.concatenate(pieces), whole, atol=0.03)


def test_the_slope_has_its_noise():
    plain, noisy = (Features(PitchOptions(8000, delta_pitch_noise_stddev=each)).compute(SIGNAL) for each in (0, 0.01))
    assert np.array_equal(plain[:, :2], noisy[:, :2]) and (noisy - plain)[:, 2].std() == pytest.approx(0.1, rel=0.2)


def test_a_live_stream_of_silence_is_finite_and_does_not_grow():
    stream, held = FeatureStream(Features(PitchOptions(8000)), 8000, live=True), []
    tracemalloc.start()
    for _ in range(3):
        assert np.isfinite(stream.push(np.zeros(48_000, np.float32))).all()
        held.append(tracemalloc.get_traced_memory()[0])
    tracemalloc.stop()
    assert held[2] < held[1] + 50_000  # six seconds of the search's pointers are 500 kB


@pytest.fixture(params=["vosk", "old-vosk", "online"])
def folder(request, work):
    files = {"vosk/conf/pitch.conf": PITCH_CONF, "old-vosk/pitch.conf": PITCH_CONF, "online/conf/p.conf": PITCH_CONF}
    conf = Path("online/conf/online.conf")
    write_files(work, {**files, conf: conf.read_text() + "--add-pitch=true\n--online-pitch-config=/x/conf/p.conf\n"})
    nnet.Network.from_config(ACOUSTIC.replace("dim=10", "dim=13"), rng=0).write("online/final.mdl")
    for place in "vosk/am", "old-vosk":
        shutil.copy("online/final.mdl", place)
    return read_folder(request.param, dither=0)


def test_a_folder_appends_pitch_and_its_ivectors_do_not_see_it(folder):
    feats, ivectors = folder.inputs("audio/ann-2.wav")
    assert relative_error(feats[:, :10], table("feats.ark")["ann-2"]) < 1e-4
    assert_frames_agree(feats[:, 10:], table("pitch-in-two-steps.ark")["ann-2"])
    assert relative_error(ivectors, table("alone.ark")["ann-2"]) < 1e-3
    want = folder.network.compute(feats, ivectors, frame_subsampling_factor=3, online_ivector_period=10)
    assert relative_error(folder.compute("audio/ann-2.wav"), want) < 1e-3
    assert len(folder.compute(speech(1, 44100, 0), 44100)) == 33


def test_a_stream_has_the_pitch_of_kaldis_online_decoder(folder):
    samples = read_audio("audio/ann-2.wav").samples
    feats = FeatureStream(folder.front_end.features, 8000, live=True).push(samples, last=True)
    assert_frames_agree(feats, table("decoder-pitch.ark")["ann-2"])
    stream = folder.stream()
    early = stream.push(samples)
    assert len(early) > 360 and len(early) + len(stream.finish()) == len(folder.compute(samples)) == 410


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--sample-frequency=16000", "pitch.conf: the pitch's --sample-frequency"),
        ("--add-raw-log-pitch", "mfcc.conf with pitch gives 14 features"),
        ("--min-f0=500", "pitch.conf: --min-f0=500 must be below"),
        ("--max-f0=3000", "too high"),
        ("--delta-pitch=1e-9", "more than 4096 pitches"),
    ],
)
def test_a_bad_pitch_conf(line, message, work, cli):
    nnet.Network.from_config(ACOUSTIC.replace("dim=10", "dim=13"), rng=0).write("vosk/am/final.mdl")
    assert "there is no pitch.conf" in cli("info", "vosk", status=1).err
    Path("vosk/conf/pitch.conf").write_text(line)
    assert message in cli("info", "vosk", status=1).err
