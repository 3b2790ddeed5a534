"""Features and the resampler: beside Kaldi, and in pieces."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.speech_cases import FEATURES, assert_tables_agree, relative_error, speech

import nnet
from nnet.speech import Audio, FbankOptions, Features, MfccOptions, write_features, write_ivectors
from nnet.speech.features.cmvn import subtract_sliding_mean
from nnet.speech.features.extraction import FeatureStream
from nnet.speech.resample import Resampler, resample

SIGNAL = speech(0.2, 8000, 1).astype(np.float32)
cuts = st.lists(st.integers(0, len(SIGNAL)), max_size=8).map(sorted)


@pytest.mark.parametrize("name", FEATURES)
def test_features_are_kaldis(name, results, cli, tmp_path):
    kind, rate, flags = FEATURES[name]
    cli("features", f"--type={kind}", "--dither=0", *flags.split(), f"scp:{rate}.scp", f"ark:{tmp_path}/out")
    assert_tables_agree(tmp_path / "out", f"feats-{name}.ark", 1e-4)


def in_pieces(stream, signal, cuts):
    pieces = [stream.push(piece) for piece in np.split(signal, cuts)]
    return np.concatenate([*pieces, stream.push(signal[:0], last=True)])


@given(st.sampled_from([4000, 7999, 11025, 16000, 44100]), st.integers(0, len(SIGNAL)), cuts)
def test_resampling_in_pieces_changes_nothing(rate, length, cuts):
    whole = resample(SIGNAL[:length], 8000, rate)
    assert len(whole) == np.ceil(length * rate / 8000)
    np.testing.assert_allclose(in_pieces(Resampler(8000, rate), SIGNAL[:length], cuts), whole, atol=2e-3)


@pytest.mark.parametrize(("rate", "new_rate"), [(8000, 16000), (44100, 16000), (22050, 8000)])
def test_a_tone_stays_the_same_tone(rate, new_rate):
    before, after = (np.sin(2 * np.pi * 440 * np.arange(each) / each) for each in (rate, new_rate))
    np.testing.assert_allclose(resample(before, rate, new_rate)[50:-50], after[50:-50], atol=2e-3)


@given(st.booleans(), st.sampled_from([3, 10, 12.4, 45]), st.integers(0, len(SIGNAL)), cuts)
def test_features_in_pieces_are_the_same_even_with_dither(snip_edges, shift, length, cuts):
    features = Features(FbankOptions(sample_frequency=8000, snip_edges=snip_edges, frame_shift=shift))
    pieces = in_pieces(FeatureStream(features, 8000, "key"), SIGNAL[:length], cuts)
    np.testing.assert_allclose(pieces, features.compute(Audio(SIGNAL[:length], 8000, "key")), atol=1e-4)


def test_dither_has_its_variance_and_is_seeded_by_the_key():
    features, silence = Features(MfccOptions(dither=3)), np.zeros(16000)
    first, again, other = (features.compute(Audio(silence, 16000, key)) for key in "aab")
    assert (first == again).all() and relative_error(first, other) > 0.1
    assert np.exp(first[:, 0]).mean() == pytest.approx(9 * 399, rel=0.03)


@given(st.integers(1, 40), st.integers(1, 50))
def test_the_sliding_mean(frames, window):
    feats = np.random.default_rng(0).standard_normal((frames, 2))
    starts = [max(min(frame - window // 2, frames - window), 0) for frame in range(frames)]
    means = [feats[start : start + window].mean(axis=0) for start in starts]
    want = feats - means
    subtract_sliding_mean(feats, window)
    np.testing.assert_allclose(feats, want, atol=1e-9)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--num-ceps=30", "--num-ceps=30 is more than --num-mel-bins=23"),
        ("--num-mel-bins=200", "--num-mel-bins=200 is too many"),
        ("--high-freq=9000", "no band within 0 to 8000 Hz"),
        ("--frame-shift=0", "--frame-shift"),
        ("--window-type=hann", "expected one of povey"),
        ("--type=fbank --num-ceps=3", "--num-ceps is no option of fbank features"),
        ("--vtln-warp=1.1 --vtln-low=10", "must lie inside"),
        ("--sample-frequency=8000", "16000.wav: the sample rate is 16000 Hz, but --sample-frequency is 8000"),
        ("--min-duration=1", "under --min-duration"),
    ],
)
def test_bad_options(flags, message, work, cli):
    assert message in cli("features", *flags.split(), "16000.wav", "ark:out", status=1).err
    assert not (work / "out").exists()


def test_warps_by_speaker_and_durations(work, cli):
    (work / "warps").write_text("ann 0.9\n")
    (work / "speakers").write_text("a ann\n")
    flags = "--dither=0", "--preemphasis-coefficient=0", "--vtln-map=ark:warps", "--utt2spk=ark:speakers"
    cli("features", *flags, "--write-utt2dur=ark,t:utt2dur", "scp:16000.scp", "ark:out")
    assert_tables_agree("out", "feats-warp-down.ark", 1e-4)
    assert (work / "utt2dur").read_text() == "a 0.26\n"


def test_options_are_checked_in_python_too():
    assert MfccOptions(num_ceps="12", use_energy="false") == MfccOptions(num_ceps=12, use_energy=False)
    with pytest.raises(nnet.ConfigError, match=r"--num-ceps=1\.5: expected an integer"):
        MfccOptions(num_ceps=1.5)


def test_python_does_the_programs_jobs(work):
    write_features("wav.scp", "ark:ours", config="online/conf/mfcc.conf", dither=0)
    write_ivectors("spk2utt", "ark:feats.ark", "ark:ivectors", config="online/conf/ivector_extractor.conf")
    assert_tables_agree("ours", "feats.ark", 1e-4)
    assert_tables_agree("ivectors", "carried.ark", 1e-3)
