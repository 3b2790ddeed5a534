"""A caller's samples mean the same from -1 to 1 as on the 16-bit scale, and a fork does not disturb their work."""

import os
import threading

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.speech_cases import relative_error, speech

import nnet
from nnet.speech import Audio, Features, MfccOptions, read_folder
from nnet.speech.forks import fork_waits

SIGNAL = speech(1.5, 8000, 0)
FEATURES = Features(MfccOptions(sample_frequency=8000))


@pytest.fixture(scope="module")
def folder(stored_speech):
    return read_folder(stored_speech / "online")


def streamed(stream, signal, cuts):
    return np.concatenate([*map(stream.push, np.split(signal, cuts)), stream.finish()])


def test_every_form_of_samples_gives_the_same_features(caplog):
    want, unit = FEATURES.compute(SIGNAL), SIGNAL / 32768
    forms = SIGNAL.tobytes(), SIGNAL.astype(float), (SIGNAL, 8000), SIGNAL.tolist(), SIGNAL.astype(np.int32)
    for audio in (*forms, unit, (unit.astype(np.float32), 8000), Audio(unit, 8000), Audio(unit, 8000).read()):
        assert np.array_equal(FEATURES.compute(audio), want)
    assert not caplog.text


def test_overshoot_and_near_silence_keep_their_scales():
    loud, faint = SIGNAL * (1.3 / abs(SIGNAL).max()), np.sign(SIGNAL)
    assert relative_error(FEATURES.compute(loud), FEATURES.compute(loud * 32768)) < 1e-6
    assert np.array_equal(FEATURES.compute(faint.astype(float)), FEATURES.compute(faint))
    assert np.array_equal(Audio(faint / 2, 8000, full_scale=32768).read().samples, faint / 2)


@pytest.mark.parametrize("bad", [np.full(9, np.nan), np.zeros((9, 2)), b"odd", (SIGNAL, 0), SIGNAL.astype(int) << 16])
def test_bad_samples(bad):
    with pytest.raises(nnet.ConfigError):
        FEATURES.compute(bad)


def test_a_folder_takes_floats(folder, stored_speech):
    assert np.array_equal(folder.compute(SIGNAL / 32768, 8000), folder.compute(SIGNAL))
    np.testing.assert_equal(folder.inputs((SIGNAL / 32768, 8000)), folder.inputs(SIGNAL))
    speakers = read_folder(stored_speech / "xvector")
    assert np.array_equal(speakers.embed(SIGNAL / 32768), speakers.embed(SIGNAL))


STARTS = {"silent": np.zeros(3000), "faint": np.sign(SIGNAL[:3000]), "fractions": np.sin(np.arange(3000)) / 3}


@settings(max_examples=20)
@given(st.sampled_from(list(STARTS)), st.sampled_from([1, 32768]), st.lists(st.integers(0, 4000), max_size=4))
def test_a_streams_quiet_start_has_the_scale_of_the_rest(folder, start, divisor, cuts):
    signal = np.concatenate([STARTS[start], SIGNAL])
    want = streamed(folder.stream(full_scale=32768), signal, [])
    assert relative_error(streamed(folder.stream(), signal / divisor, sorted(cuts)), want) < 1e-5


def test_floats_from_16_bit_samples_are_not_held_back(folder):
    assert len(folder.stream().push(SIGNAL[:3200] / 32768)) == len(folder.stream().push(SIGNAL[:3200])) > 0


def test_a_stream_that_changes_its_scale_is_refused(folder):
    stream = folder.stream()
    stream.push(SIGNAL / 32768)
    with pytest.raises(nnet.ConfigError, match="full_scale=32768"):
        stream.push(SIGNAL.astype(float))


@pytest.mark.skipif(os.name == "nt", reason="Windows never forks")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_fork_waits_for_another_threads_product():
    inside, forked, overlapped = threading.Event(), threading.Event(), []

    def multiply():
        with fork_waits():
            inside.set()
            overlapped.append(forked.wait(0.3))

    thread = threading.Thread(target=multiply)
    thread.start()
    inside.wait()
    if not (child := os.fork()):
        os._exit(len(FEATURES.compute(SIGNAL)) != 148)
    forked.set()
    thread.join()
    assert os.waitpid(child, 0)[1] == 0 and overlapped == [False]
