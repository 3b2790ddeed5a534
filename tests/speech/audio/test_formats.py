"""Compressed and unusual sound files: whole, in segments, and cut short."""

import functools
import io
import os
import subprocess
import sys

import av
import numpy as np
import pytest
import soundfile
from conftest import ROOT
from support.speech_cases import relative_error, speech

import nnet
from nnet.speech import Recording, find_recordings

RATE = 16000
SIGNAL = speech(4, RATE, 0)


def by_libsndfile(container, encoding=None, samples=SIGNAL):
    soundfile.write(file := io.BytesIO(), samples, RATE, encoding, format=container)
    return file.getvalue()


def by_ffmpeg(container, codec, **options):
    with av.open(file := io.BytesIO(), "w", container, options) as output:
        stream = output.add_stream(codec, RATE, layout="mono")
        frame = av.AudioFrame.from_ndarray(SIGNAL[None], "s16", "mono")
        frame.sample_rate, frame.pts = RATE, 0
        output.mux([*stream.encode(frame), *stream.encode(None)])
    return file.getvalue()


# name: how to make it, and its relative error
FORMATS = {
    "wav": (lambda: by_libsndfile("WAV"), 1e-9),
    "24-bit wav": (lambda: by_libsndfile("WAV", "PCM_24"), 1e-9),
    "gsm": (lambda: by_libsndfile("WAV", "GSM610"), 0.3),
    "adpcm": (lambda: by_libsndfile("WAV", "MS_ADPCM"), 0.2),
    **{name: (functools.partial(by_libsndfile, name), 1e-9) for name in ("RF64", "W64", "NIST", "AIFF", "AU", "CAF")},
    "flac": (lambda: by_libsndfile("FLAC"), 1e-9),
    "vorbis": (lambda: by_libsndfile("OGG"), 0.2),
    "opus": (lambda: by_libsndfile("OGG", "OPUS"), 0.2),
    "mp3": (lambda: by_libsndfile("MP3"), 0.2),
    "m4a": (lambda: by_ffmpeg("ipod", "aac"), 0.2),
    "webm": (lambda: by_ffmpeg("webm", "libopus"), 0.2),
}


@functools.cache
def encoded(name):
    return FORMATS[name][0]()


def samples_of(data, **segment):
    return Recording("a", data, **segment).read().samples


@pytest.mark.parametrize("name", FORMATS)
def test_a_whole_file_has_its_samples_in_their_places(name):
    audio = Recording("a", encoded(name)).read()
    assert audio.rate == RATE and 0 <= len(audio.samples) - len(SIGNAL) < 1024  # a last frame may be padded
    assert relative_error(audio.samples[: len(SIGNAL)], SIGNAL.astype(float)) < FORMATS[name][1]


@pytest.mark.parametrize("name", FORMATS)
def test_a_segment_is_that_part_of_the_whole(name):
    whole = samples_of(encoded(name))
    shifts = range(-8, 9) if name == "webm" else [0]  # its times are in whole milliseconds
    for start, end in (0.25, 1), (2.5625, 3.75):
        got, first = samples_of(encoded(name), start=start, end=end), int(start * RATE)
        assert len(got) == (end - start) * RATE
        errors = [relative_error(got[50:-50], whole[first + shift :][50 : len(got) - 50]) for shift in shifts]
        assert min(errors) < max(FORMATS[name][1] / 10, 1e-9)
    with pytest.raises(nnet.ConfigError, match="not within the recording, which lasts 4"):
        samples_of(encoded(name), start=9, end=10)


@pytest.mark.parametrize("name", FORMATS)
def test_half_a_file_is_an_error(name):
    with pytest.raises(nnet.FormatError, match=r"cut short|it is damaged"):
        samples_of(encoded(name)[: len(encoded(name)) // 2])


def test_a_permissive_list_skips_a_file_that_is_cut_short(tmp_path):
    (tmp_path / "a.wav").write_bytes(encoded("wav")[:-500])
    (tmp_path / "b.wav").write_bytes(encoded("wav"))
    (tmp_path / "wav.scp").write_text("a a.wav\nb b.wav\n")
    assert [each.key for each in find_recordings(f"scp,p:{tmp_path}/wav.scp")] == ["b"]


def test_a_browsers_webm_states_no_length():
    assert len(samples_of(by_ffmpeg("webm", "libopus", live="1"))) == len(SIGNAL)


@pytest.mark.parametrize("container", ["matroska", "ipod"])
def test_a_gap_in_the_times_is_silence(container):
    """So the times of a whole recording are those of its segments, and of its subtitles."""
    with av.open(file := io.BytesIO(), "w", container) as output:
        stream = output.add_stream("alac", RATE, layout="mono")
        frame = av.AudioFrame.from_ndarray(SIGNAL[None], "s16", "mono")
        frame.sample_rate, frame.pts = RATE, 0
        packets = [packet for packet in (*stream.encode(frame), *stream.encode(None)) if packet.size]
        for packet in packets[5:]:
            packet.pts = packet.dts = packet.pts + RATE
        output.mux(packets)
    want = np.insert(SIGNAL, 5 * 4096, np.zeros(RATE))
    assert np.array_equal(samples_of(file.getvalue()), want)
    for start, end in (1, 2), (2.125, 3), (4, 4.5):
        assert np.array_equal(
            samples_of(file.getvalue(), start=start, end=end), want[int(start * RATE) : int(end * RATE)]
        )


def cover_art(size):
    picture = b"\0image/jpeg\0\3\0\xff\xd8\xff\xe0" + np.random.default_rng(0).bytes(size)
    frame = b"APIC" + len(picture).to_bytes(4, "big") + b"\0\0" + picture
    return b"ID3\3\0\0" + bytes(len(frame) >> shift & 127 for shift in (21, 14, 7, 0)) + frame


@pytest.mark.parametrize(("before", "after"), [(b"", b""), (cover_art(300_000), b"TAG" + bytes(125))], ids=len)
def test_an_mp3_that_states_no_length_is_read_to_its_end(before, after):
    """Its loud start has a higher bit rate than the rest, so a length that is estimated from that is wrong."""
    data = by_libsndfile("MP3", samples=np.concatenate([SIGNAL, np.zeros(3 * RATE, np.int16), SIGNAL]))
    data = before + data[data.index(data[:2], data.index(b"Xing")) :] + after
    whole = samples_of(data)
    assert 11 <= len(whole) / RATE < 11.2
    np.testing.assert_allclose(samples_of(data, start=10.5, end=11), whole[168_000:176_000], atol=0.1)


@pytest.mark.parametrize("name", ["mp3", "vorbis"])
def test_joined_files_are_both_read(name):
    assert 8 <= Recording("a", 2 * encoded(name)).duration() < 8.3


def test_channels_of_a_compressed_file():
    data = by_libsndfile("FLAC", samples=np.column_stack([SIGNAL, -SIGNAL]))
    assert np.array_equal(samples_of(data, channel=1), -SIGNAL)


def test_a_playlist_is_not_followed(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "other.wav").write_bytes(encoded("wav"))
    with pytest.raises(nnet.FormatError, match="cannot be read as"):
        samples_of(b"ffconcat version 1.0\nfile other.wav\n")


def test_a_pcm_wav_does_not_import_ffmpeg(tmp_path):
    (tmp_path / "a.wav").write_bytes(encoded("wav"))
    script = "import sys, nnet.cli; assert not nnet.cli.run(['features', 'a.wav', 'ark:b']) and 'av' not in sys.modules"
    subprocess.run(
        [sys.executable, "-c", script], cwd=tmp_path, env={**os.environ, "PYTHONPATH": str(ROOT)}, check=True
    )
